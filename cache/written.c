#include "cache/written.h"

#include "cache/model/aliases.h"

#include <sys/random.h>

struct StokerWritten {
  StokerCache *cache;
  StokerContent content; /* its size is where the furthest write ended */
  StokerAdmission keep;
  guint64 chunk;
  GByteArray *partial; /* the start of that chunk */
  GByteArray *head;    /* and of the first, which a writer often comes back to */
  gboolean is_spoiled, adopted;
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
  written->head = g_byte_array_new ();
  written->partial = g_byte_array_new ();
  written->keep = keep_for (cache, path);
  written->content.id = new_id ();
  return written;
}

void
stoker_written_free (StokerWritten *written)
{
  if (!written->adopted)
    stoker_chunks_drop (stoker_cache_chunks (written->cache), &written->content);
  g_byte_array_unref (written->partial);
  g_byte_array_unref (written->head);
  g_free (written);
}

void
stoker_written_put (StokerWritten *written, guint64 chunk, const guint8 *data, gsize size)
{
  stoker_chunks_put (stoker_cache_chunks (written->cache), &written->content, chunk * STOKER_CHUNK_UNITS,
                     data, size, &written->keep);
}

static void
patch (GByteArray *start, gsize offset, const guint8 *data, gsize size)
{
  if (offset > start->len)
    return;
  g_byte_array_set_size (start, MAX (start->len, offset + size));
  memcpy (start->data + offset, data, size);
}

static void
add_to_chunk (StokerWritten *written, guint64 chunk, gsize offset, const guint8 *data, gsize size)
{
  written->is_spoiled |= chunk && chunk < written->chunk;
  if (!chunk)
    patch (written->head, offset, data, size);
  if (!chunk || written->is_spoiled)
    return;
  if (chunk > written->chunk)
    g_byte_array_set_size (written->partial, 0);
  written->chunk = chunk;

  if (size < STOKER_CHUNK_SIZE)
    patch (written->partial, offset, data, size);
  if (size == STOKER_CHUNK_SIZE || written->partial->len == STOKER_CHUNK_SIZE) {
    stoker_written_put (written, written->chunk++, size == STOKER_CHUNK_SIZE ? data : written->partial->data,
                        STOKER_CHUNK_SIZE);
    g_byte_array_set_size (written->partial, 0);
  }
}

void
stoker_written_add (StokerWritten *written, guint64 offset, const guint8 *data, gsize size)
{
  while (size) {
    gsize lead = offset % STOKER_CHUNK_SIZE, step = MIN (size, STOKER_CHUNK_SIZE - lead);
    add_to_chunk (written, offset / STOKER_CHUNK_SIZE, lead, data, step);
    offset += step;
    data += step;
    size -= step;
    written->content.size = MAX (written->content.size, offset);
  }
}

void
stoker_written_finish (StokerWritten *written, guint64 size)
{
  const GByteArray *head = written->head, *tail = written->partial;
  if (head->len && head->len == MIN (size, STOKER_CHUNK_SIZE))
    stoker_written_put (written, 0, head->data, head->len);
  if (tail->len && written->chunk * STOKER_CHUNK_SIZE + tail->len == size)
    stoker_written_put (written, written->chunk, tail->data, tail->len);
  written->content.size = MAX (written->content.size, size);
}

/* Another node's write would set the mtime to the ctime's second, or a later one. */
gboolean
stoker_written_is_ambiguous (const StokerAttr *version)
{
  return !stoker_time_unpack (version->ctime).tv_nsec && version->mtime >= version->ctime;
}

gboolean
stoker_written_adopt (StokerWritten *written, const StokerAttr *version)
{
  written->adopted = !written->is_spoiled && !stoker_written_is_ambiguous (version)
                     && version->size >= written->content.size;
  if (written->adopted && written->content.size)
    stoker_alias_add (version, written->content.id);
  return written->adopted;
}
