#include "lib/base/hash.h"
#include "lib/store/block-text.h"
#include "lib/store/whole.h"

/* Syncing along the way bounds the dirty pages, and leaves little for the last sync. */
#define SYNC_INTERVAL (32 * STOKER_MIB)

gboolean
stoker_sink_open (StokerSink *sink, StokerIo *io, const StokerPiece *block, guint file, GError **error)
{
  *sink = (StokerSink){ io, stoker_piece_file_path (block, file), .sums = g_string_new (NULL),
                        .partial = g_string_new (NULL) };
  return stoker_io_check (io, io->ops->open (io, sink->path, STOKER_IO_CREATE, &sink->file), sink->path,
                          "cannot create", error);
}

static void
add_chunk_sum (StokerSink *sink, const char *bytes, gsize size)
{
  guint64 sum = stoker_hash (bytes, size, stoker_chunk_seed (sink->path) + sink->sums->len / sizeof sum);
  g_string_append_len (sink->sums, (char *)&sum, sizeof sum);
  sink->byte_sum += stoker_byte_sum (bytes, size);
}

static void
add_sums (StokerSink *sink, const char *bytes, gsize size)
{
  for (gsize taken = 0; size; bytes += taken, size -= taken) {
    taken = MIN (size, STOKER_CHUNK - sink->partial->len);
    if (taken == STOKER_CHUNK) {
      add_chunk_sum (sink, bytes, taken);
    } else if (g_string_append_len (sink->partial, bytes, (gssize)taken)->len == STOKER_CHUNK) {
      add_chunk_sum (sink, sink->partial->str, STOKER_CHUNK);
      g_string_truncate (sink->partial, 0);
    }
  }
}

gboolean
stoker_sink_write (StokerSink *sink, const void *bytes, gsize size, GError **error)
{
  StokerIo *io = sink->io;
  ssize_t result = 0;
  if (sink->unsynced >= SYNC_INTERVAL) {
    result = io->ops->sync (io, sink->file);
    sink->unsynced = 0;
  }
  add_sums (sink, bytes, size);
  if (result >= 0 && size)
    result = io->ops->write (io, sink->file, bytes, size, sink->size);
  sink->size += size;
  sink->unsynced += size;
  return stoker_io_check (io, result, sink->path, "cannot write", error);
}

gboolean
stoker_sink_finish (StokerSink *sink, GError **error)
{
  if (sink->partial->len)
    add_chunk_sum (sink, sink->partial->str, sink->partial->len);
  g_string_free (g_steal_pointer (&sink->partial), TRUE);
  return stoker_io_finish (sink->io, &sink->file, sink->path, error);
}

void
stoker_sink_clear (StokerSink *sink)
{
  if (sink->file)
    sink->io->ops->close (sink->io, sink->file);
  if (sink->sums)
    g_string_free (sink->sums, TRUE);
  if (sink->partial)
    g_string_free (sink->partial, TRUE);
  g_free (sink->path);
  *sink = (StokerSink){ 0 };
}
