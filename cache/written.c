#include "cache/written.h"

#include "cache/model/aliases.h"

#include <sys/random.h>

struct StokerWritten {
  StokerCache *cache;
  StokerContent content;
  StokerAdmission keep;
  gboolean adopted;
};

static StokerAdmission
keep_for (const StokerCache *cache, const char *path)
{
  const StokerClassTraits *traits = stoker_class_traits (
      stoker_classify (stoker_cache_settings (cache)->class_rules, &(StokerFileFacts){ .path = path }));
  return (StokerAdmission){ .hint.set = traits->favoured ? STOKER_SET_FAVOURED : STOKER_SET_GENERAL,
                            .compress =
                                traits->compressible
                                && !(stoker_cache_settings (cache)->disabled & STOKER_RESPONSE_COMPRESSION),
                            .delivered = TRUE };
}

/* One that no version has. */
static StokerContentId
new_id (void)
{
  StokerContentId id = { 0 };
  if (getrandom (&id, sizeof id, 0) != sizeof id)
    g_error ("the kernel gives no random bytes");
  return id;
}

StokerWritten *
stoker_written_new (StokerCache *cache, const char *path)
{
  StokerWritten *written = g_new0 (StokerWritten, 1);
  written->cache = cache;
  written->keep = keep_for (cache, path);
  written->content.id = new_id ();
  return written;
}

void
stoker_written_free (StokerWritten *written)
{
  if (!written->adopted)
    stoker_chunks_drop (stoker_cache_chunks (written->cache), &written->content);
  g_free (written);
}

void
stoker_written_put (StokerWritten *written, guint64 chunk, const guint8 *data, gsize size)
{
  stoker_chunks_put (stoker_cache_chunks (written->cache), &written->content, chunk * STOKER_CHUNK_UNITS,
                     data, size, &written->keep);
}

void
stoker_written_finish (StokerWritten *written, guint64 size)
{
  written->content.size = size;
}

/* Could another node's write leave @version as it is? It would set the mtime to the ctime's second, or a
 * later one. */
static gboolean
is_ambiguous (const StokerAttr *version)
{
  return !stoker_time_unpack (version->ctime).tv_nsec && version->mtime >= version->ctime;
}

gboolean
stoker_written_adopt (StokerWritten *written, const StokerAttr *version)
{
  written->adopted = !is_ambiguous (version) && version->size >= written->content.size;
  if (written->adopted && written->content.size)
    stoker_alias_add (version, written->content.id);
  return written->adopted;
}
