#include "cache/written.h"

#include "cache/aliases.h"

#include <sys/random.h>

struct StokerWritten {
  StokerCache *cache;
  char *path;
  StokerContent content; /* its size is where the furthest write ended */
  StokerKeep keep;
  guint64 chunk;
  GByteArray *partial; /* the start of that chunk */
  gboolean adopted;
};

StokerWritten *
stoker_written_new (StokerCache *cache, const char *path)
{
  StokerWritten *written = g_new0 (StokerWritten, 1);
  written->cache = cache;
  written->path = g_strdup (path);
  written->partial = g_byte_array_new ();
  written->keep.delivered = TRUE;
  if (getrandom (&written->content.id, sizeof written->content.id, 0) != sizeof written->content.id)
    g_error ("the kernel gives no random bytes");
  return written;
}

void
stoker_written_free (StokerWritten *written)
{
  if (!written->adopted)
    stoker_chunks_drop (written->cache->chunks, &written->content);
  g_byte_array_unref (written->partial);
  g_free (written->path);
  g_free (written);
}

static void
put (StokerWritten *written, guint64 chunk, const guint8 *data, gsize size)
{
  const StokerCacheSettings *settings = &written->cache->settings;
  if (chunk == 0) {
    StokerFileFacts facts = { .path = written->path, .size = size, .head = data, .head_size = size };
    const StokerClassTraits *traits = stoker_class_traits (stoker_classify (settings->class_rules, &facts));
    written->keep.claim.set = traits->favoured ? STOKER_SET_FAVOURED : STOKER_SET_GENERAL;
    written->keep.compress = traits->compressible && !(settings->disabled & STOKER_RESPONSE_COMPRESSION);
  }
  stoker_chunks_put (written->cache->chunks, &written->content, chunk * STOKER_CHUNK_UNITS, data, size,
                     &written->keep);
}

static void
add_to_chunk (StokerWritten *written, guint64 chunk, gsize offset, const guint8 *data, gsize size)
{
  GByteArray *partial = written->partial;
  if (chunk * STOKER_CHUNK_SIZE < written->content.size)
    stoker_chunks_drop_chunk (written->cache->chunks, &written->content, chunk);
  /* A patch of an earlier chunk, such as a header, leaves the end of the file as it is. */
  if (chunk != written->chunk && offset == 0 && (chunk > written->chunk || !partial->len)) {
    written->chunk = chunk;
    g_byte_array_set_size (partial, 0);
  }
  if (chunk != written->chunk || offset > partial->len)
    return;

  if (size < STOKER_CHUNK_SIZE) {
    g_byte_array_set_size (partial, MAX (partial->len, offset + size));
    memcpy (partial->data + offset, data, size);
  }
  if (size == STOKER_CHUNK_SIZE || partial->len == STOKER_CHUNK_SIZE) {
    put (written, chunk, size == STOKER_CHUNK_SIZE ? data : partial->data, STOKER_CHUNK_SIZE);
    g_byte_array_set_size (partial, 0);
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

guint64
stoker_written_end (const StokerWritten *written)
{
  return written->content.size;
}

void
stoker_written_finish (StokerWritten *written, guint64 size)
{
  GByteArray *tail = written->partial;
  if (tail->len && written->chunk * STOKER_CHUNK_SIZE + tail->len == size)
    put (written, written->chunk, tail->data, tail->len);
  g_byte_array_unref (tail);
  written->partial = g_byte_array_new ();
}

gboolean
stoker_written_adopt (StokerWritten *written, const StokerAttr *version)
{
  /* Where times are whole seconds, another node can rewrite a small file under the same version. */
  gboolean is_ambiguous = !stoker_time_unpack (version->ctime).tv_nsec && version->size < STOKER_CHUNK_SIZE;
  written->adopted = !is_ambiguous && version->size >= written->content.size;
  if (written->adopted && written->content.size)
    stoker_alias_add (version, written->content.id);
  return written->adopted;
}
