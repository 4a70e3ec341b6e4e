#include "cache/revision.h"

#include "cache/aliases.h"
#include "cache/written.h"

#define NO_CHUNK G_MAXUINT64
#define LANDING_PATIENCE (STOKER_SECOND / 4)

struct StokerRevision {
  StokerChunks *chunks;
  StokerContent content;
  StokerKeep keep;
  gboolean is_adopted;

  /* The one chunk that has been taken out to be patched. */
  guint64 chunk;
  StokerBuffer *draft;
  guint32 known;          /* its units that are right up to their end, or the file's */
  gsize run_from, run_to; /* its last stretch of writes, which may add up to a unit */
};

StokerRevision *
stoker_revision_new (StokerCache *cache, const char *path, const StokerAttr *base)
{
  StokerRevision *revision = g_new (StokerRevision, 1);
  *revision = (StokerRevision){ .chunks = cache->chunks,
                                .content = { stoker_attr_content (base), base->size },
                                .keep = stoker_written_keep (cache, path),
                                .chunk = NO_CHUNK,
                                .draft = stoker_buffer_new (STOKER_CHUNK_SIZE) };
  /* A reader has its bytes before the cache does, and those would be left behind under the old key. */
  stoker_fetch_await_landing (cache->fetcher, &revision->content, stoker_now () + LANDING_PATIENCE);
  stoker_chunks_move (revision->chunks, &revision->content, stoker_written_new_id ().key);
  return revision;
}

void
stoker_revision_free (StokerRevision *revision)
{
  if (!revision->is_adopted)
    stoker_chunks_drop (revision->chunks, &revision->content);
  stoker_buffer_free (revision->draft);
  g_free (revision);
}

static gsize
draft_size (const StokerRevision *revision)
{
  guint64 start = revision->chunk * STOKER_CHUNK_SIZE;
  return MIN (revision->content.size - MIN (start, revision->content.size), STOKER_CHUNK_SIZE);
}

static guint32
draft_units (const StokerRevision *revision)
{
  return stoker_unit_mask (0, stoker_div_up (draft_size (revision), STOKER_UNIT_SIZE));
}

static void
put_back (StokerRevision *revision)
{
  if (revision->chunk != NO_CHUNK)
    stoker_chunks_put_units (revision->chunks, &revision->content, revision->chunk,
                             revision->known & draft_units (revision), revision->draft, &revision->keep);
  revision->chunk = NO_CHUNK;
}

static void
take_out (StokerRevision *revision, guint64 chunk, gboolean needs_bytes)
{
  if (chunk == revision->chunk)
    return;
  put_back (revision);
  revision->chunk = chunk;
  revision->run_from = revision->run_to = 0;
  revision->known =
      needs_bytes ? stoker_chunks_read (revision->chunks, &revision->content, chunk * STOKER_CHUNK_UNITS,
                                        draft_units (revision), revision->draft, &revision->keep.claim)
                  : 0;
  stoker_chunks_drop_some (revision->chunks, &revision->content, chunk, chunk + 1);
}

static void
patch (StokerRevision *revision, guint64 chunk, gsize from, const guint8 *data, gsize size)
{
  take_out (revision, chunk, size < STOKER_CHUNK_SIZE);
  memcpy (revision->draft + from, data, size);
  revision->content.size = MAX (revision->content.size, chunk * STOKER_CHUNK_SIZE + from + size);
  gboolean joins = from <= revision->run_to && from + size >= revision->run_from;
  revision->run_from = joins ? MIN (revision->run_from, from) : from;
  revision->run_to = joins ? MAX (revision->run_to, from + size) : from + size;

  guint first = stoker_div_up (revision->run_from, STOKER_UNIT_SIZE);
  guint end = revision->run_to == draft_size (revision) ? stoker_div_up (revision->run_to, STOKER_UNIT_SIZE)
                                                        : revision->run_to / STOKER_UNIT_SIZE;
  revision->known |= end > first ? stoker_unit_mask (first, end - first) : 0;
}

void
stoker_revision_write (StokerRevision *revision, guint64 offset, const guint8 *data, gsize size)
{
  if (size && offset > revision->content.size)
    stoker_revision_resize (revision, offset);
  for (gsize done = 0, step = 0; done < size; done += step) {
    gsize from = (offset + done) % STOKER_CHUNK_SIZE;
    step = MIN (size - done, STOKER_CHUNK_SIZE - from);
    patch (revision, (offset + done) / STOKER_CHUNK_SIZE, from, data + done, step);
  }
}

void
stoker_revision_resize (StokerRevision *revision, guint64 size)
{
  if (size == revision->content.size)
    return;
  guint64 edge = MIN (size, revision->content.size);
  gsize within = edge % STOKER_CHUNK_SIZE;
  take_out (revision, edge / STOKER_CHUNK_SIZE, within > 0);
  stoker_chunks_drop_some (revision->chunks, &revision->content, revision->chunk, G_MAXUINT64);
  revision->known &= stoker_unit_mask (0, size == edge ? stoker_div_up (within, STOKER_UNIT_SIZE)
                                                       : within / STOKER_UNIT_SIZE);
  revision->run_from = revision->run_to = 0;
  revision->content.size = size;
}

guint64
stoker_revision_size (const StokerRevision *revision)
{
  return revision->content.size;
}

void
stoker_revision_forget (StokerRevision *revision)
{
  revision->chunk = NO_CHUNK;
  stoker_chunks_drop (revision->chunks, &revision->content);
}

gboolean
stoker_revision_adopt (StokerRevision *revision, const StokerAttr *version)
{
  /* Where times are whole seconds, another node's edit may leave the version as it is. */
  if (version->size != revision->content.size || !stoker_time_unpack (version->ctime).tv_nsec)
    return FALSE;
  put_back (revision);
  if (stoker_chunks_move (revision->chunks, &revision->content, stoker_written_new_id ().key))
    stoker_alias_add (version, revision->content.id);
  revision->is_adopted = TRUE;
  return TRUE;
}
