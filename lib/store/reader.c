/* The bytes of a tensor: its base, chunk by chunk, and its deltas, frame by frame. */
#include "lib/base/hash.h"
#include "lib/store/snapshot.h"

#define SUMS_PER_PAGE (STOKER_CHUNK / sizeof (guint64))

/* What a loader is asked for. Its address of a StokerDataFile or a StokerDelta is the key in the memos. */
typedef struct {
  StokerReader *reader;
  const StokerPiece *piece;
  const StokerDataFile *file; /* NULL in a file of deltas */
  gboolean sums;              /* the checksums of file's slice, and not file */
  const StokerDelta *delta;
  const StokerFrameTable *table;
  guint64 index;
} Place;

void
stoker_reader_clear (StokerReader *reader)
{
  g_clear_pointer (&reader->bad_file, g_free);
}

static const StokerDataFile *
first_file (const StokerPiece *piece)
{
  return (StokerDataFile *)piece->files->data;
}

static char *
path_of (const Place *place)
{
  if (!place->file)
    return stoker_piece_path (place->piece);
  return place->sums ? stoker_piece_sums_path (place->piece, place->file->slice_start)
                     : stoker_piece_file_path (place->piece, place->file - first_file (place->piece));
}

/* Notes which bytes of the tensor a failure from here on would spoil. */
static void
stake (const Place *place, guint64 begin, guint64 end)
{
  StokerReader *reader = place->reader;
  if (place->file) {
    guint64 first = reader->entry->base_offset, last = first + reader->entry->base_size;
    begin = CLAMP (place->file->start + begin, first, last) - first;
    end = CLAMP (place->file->start + MIN (end, place->file->size), first, last) - first;
  }
  reader->bad_begin = begin;
  reader->bad_end = end;
}

static gboolean
blame (const Place *place, int code, const char *cause, GError **error)
{
  StokerReader *reader = place->reader;
  const StokerTensor *tensor = &reader->entry->tensor;
  guint64 row_bytes = stoker_tensor_row_bytes (tensor);
  g_free (reader->bad_file);
  reader->bad_file = path_of (place);
  return stoker_io_fail (reader->snapshot->io, error, code, reader->bad_file,
                         "%s, at rows %" G_GUINT64_FORMAT " to %" G_GUINT64_FORMAT " of tensor '%s'", cause,
                         reader->bad_begin / row_bytes, (MAX (reader->bad_end, 1) - 1) / row_bytes,
                         tensor->name);
}

static gboolean
blame_errno (const Place *place, gint64 result, GError **error)
{
  return result == -ENOENT ? blame (place, STOKER_ERROR_DAMAGED, "the file is missing", error)
                           : blame (place, STOKER_ERROR_FAILED, g_strerror ((int)-result), error);
}

static void *
load_file (void *data, gsize *weight, GError **error)
{
  const Place *place = data;
  StokerIo *io = place->reader->snapshot->io;
  g_autofree char *path = path_of (place);
  void *file = NULL;
  int result = io->ops->open (io, path, STOKER_IO_READ, &file);
  *weight = 1;
  if (result >= 0)
    return file;
  blame_errno (place, result, error);
  return NULL;
}

static StokerMemoItem *
open_place (const Place *place, GError **error)
{
  const void *owner = !place->file  ? (const void *)place->piece
                      : place->sums ? first_file (place->piece) + place->file->slice_start
                                    : place->file;
  return stoker_memo_get (place->reader->snapshot->files, owner, place->sums, load_file, (void *)place,
                          error);
}

/* Returns the bytes read, or -1. */
static gssize
read_some (const Place *place, void *buffer, gsize size, guint64 offset, GError **error)
{
  StokerIo *io = place->reader->snapshot->io;
  g_autoptr (StokerMemoItem) file = open_place (place, error);
  if (!file)
    return -1;
  ssize_t got = io->ops->read (io, file->value, buffer, size, offset);
  if (got < 0)
    blame_errno (place, got, error);
  return MAX (got, -1);
}

static gboolean
read_all (const Place *place, void *buffer, gsize size, guint64 offset, GError **error)
{
  gssize got = read_some (place, buffer, size, offset, error);
  return got >= 0
         && ((gsize)got == size || blame (place, STOKER_ERROR_DAMAGED, "the file is truncated", error));
}

/* ---- The base ---- */

static void *
load_sums (void *data, gsize *weight, GError **error)
{
  const Place *place = data;
  guint64 first = place->index * SUMS_PER_PAGE;
  *weight = MIN (stoker_div_up (place->file->size, STOKER_CHUNK) - first, SUMS_PER_PAGE) * sizeof (guint64);
  g_autofree guint64 *sums = g_malloc (*weight);
  stake (place, first * STOKER_CHUNK, (first + SUMS_PER_PAGE) * STOKER_CHUNK);
  return read_all (place, sums, *weight, (place->file->first_sum + first) * sizeof (guint64), error)
             ? g_steal_pointer (&sums)
             : NULL;
}

/* Reads whole chunks of a data file, and checks them. */
static gboolean
read_chunks (const Place *place, guint64 offset, gsize size, guint8 *buffer, GError **error)
{
  stake (place, 0, place->file->size);
  g_autoptr (StokerMemoItem) file = open_place (place, error);
  if (!file)
    return FALSE;
  stake (place, offset, offset + size);
  gssize got = read_some (place, buffer, size, offset, error);
  if (got < 0)
    return FALSE;

  g_autofree char *path = path_of (place);
  guint64 seed = stoker_chunk_seed (path);
  g_autoptr (StokerMemoItem) page = NULL;
  for (gsize done = 0; done < size; done += STOKER_CHUNK) {
    guint64 chunk = (offset + done) / STOKER_CHUNK;
    gsize length = MIN (size - done, STOKER_CHUNK);
    if (!page || chunk % SUMS_PER_PAGE == 0) {
      Place sums = { place->reader, place->piece, place->file, TRUE, .index = chunk / SUMS_PER_PAGE };
      g_clear_pointer (&page, stoker_memo_release);
      page = stoker_memo_get (place->reader->snapshot->bytes, place->file, sums.index * 2 + 1, load_sums,
                              &sums, error);
      if (!page)
        return FALSE;
    }
    gboolean cut = done + length > (gsize)got;
    if (cut
        || stoker_hash (buffer + done, length, seed + chunk)
               != ((guint64 *)page->value)[chunk % SUMS_PER_PAGE]) {
      stake (place, offset + done, cut ? place->file->size : offset + done + length);
      return blame (place, STOKER_ERROR_DAMAGED, cut ? "the file is truncated" : "a chunk fails its checksum",
                    error);
    }
  }
  return TRUE;
}

static void *
load_chunk (void *data, gsize *weight, GError **error)
{
  const Place *place = data;
  guint64 offset = place->index * STOKER_CHUNK;
  *weight = MIN (place->file->size - offset, STOKER_CHUNK);
  g_autofree guint8 *chunk = g_malloc (*weight);
  return read_chunks (place, offset, *weight, chunk, error) ? g_steal_pointer (&chunk) : NULL;
}

/* Whole chunks go straight to @buffer. One that is wanted in part is kept, as its rest is often wanted next.
 */
static gboolean
read_data_file (Place *place, guint64 offset, guint64 end, guint8 *buffer, GError **error)
{
  guint64 whole_end = end == place->file->size ? end : end - end % STOKER_CHUNK;
  for (gsize size = 0; offset < end; offset += size, buffer += size) {
    gsize within = offset % STOKER_CHUNK;
    if (!within && offset < whole_end) {
      size = whole_end - offset;
      if (!read_chunks (place, offset, size, buffer, error))
        return FALSE;
      continue;
    }
    place->index = offset / STOKER_CHUNK;
    g_autoptr (StokerMemoItem) chunk = stoker_memo_get (place->reader->snapshot->bytes, place->file,
                                                        place->index * 2, load_chunk, place, error);
    if (!chunk)
      return FALSE;
    size = MIN (end - offset, STOKER_CHUNK - within);
    memcpy (buffer, (guint8 *)chunk->value + within, size);
  }
  return TRUE;
}

static const StokerDataFile *
file_at (const StokerPiece *piece, guint64 offset)
{
  guint low = 0, high = piece->files->len;
  while (high - low > 1) {
    guint middle = low + (high - low) / 2;
    *(first_file (piece)[middle].start <= offset ? &low : &high) = middle;
  }
  return first_file (piece) + low;
}

gboolean
stoker_reader_base (StokerReader *reader, guint64 offset, gsize size, guint8 *buffer, GError **error)
{
  guint64 begin = reader->entry->base_offset + offset, end = begin + size;
  for (guint64 at = begin; at < end;) {
    Place place = { reader, reader->entry->base, .file = file_at (reader->entry->base, at) };
    guint64 start = place.file->start, stop = MIN (end, start + place.file->size);
    if (!read_data_file (&place, at - start, stop - start, buffer + (at - begin), error))
      return FALSE;
    at = stop;
  }
  return TRUE;
}

/* ---- Deltas ---- */

/* A manifest's word is not enough for a large allocation. */
static gboolean
check_file_reaches (const Place *place, guint64 end, GError **error)
{
  StokerIo *io = place->reader->snapshot->io;
  g_autoptr (StokerMemoItem) file = open_place (place, error);
  if (!file)
    return FALSE;
  gint64 size = io->ops->size (io, file->value);
  if (size < 0)
    return blame_errno (place, size, error);
  return (guint64)size >= end || blame (place, STOKER_ERROR_DAMAGED, "the file is truncated", error);
}

static void *
load_table (void *data, gsize *weight, GError **error)
{
  const Place *place = data;
  const StokerDelta *delta = place->delta;
  const StokerTensor *tensor = &place->reader->entry->tensor;
  guint64 offset = delta->offset + delta->size, size = delta->frame_count * sizeof (StokerFrame);
  stake (place, 0, stoker_tensor_bytes (tensor));
  if (size > STOKER_MIB && !check_file_reaches (place, offset + size, error))
    return NULL;

  StokerIo *io = place->reader->snapshot->io;
  guint64 cost = size + delta->frame_count * sizeof (guint64);
  if (!stoker_io_reserve (io, cost, "blocks", error))
    return NULL;
  g_autofree StokerFrame *frames = g_malloc (size);
  gboolean is_read = read_all (place, frames, size, offset, error);
  guint64 *offsets = is_read && stoker_hash (frames, size, 0) == delta->table_sum
                         ? stoker_frames_locate (frames, delta, tensor)
                         : NULL;
  if (!offsets) {
    stoker_io_unreserve (io, cost);
    if (is_read)
      blame (place, STOKER_ERROR_DAMAGED, "the index of a delta fails its checksum", error);
    return NULL;
  }
  StokerFrameTable table = { g_steal_pointer (&frames), offsets, delta->frame_count };
  return g_memdup2 (&table, sizeof table);
}

const StokerFrameTable *
stoker_reader_table (StokerReader *reader, const StokerDelta *delta, GError **error)
{
  Place place = { reader, delta->file, .delta = delta };
  g_autoptr (StokerMemoItem) table =
      stoker_memo_get (reader->snapshot->tables, delta, 0, load_table, &place, error);
  return table ? table->value : NULL;
}

guint64
stoker_frame_table_seek (const StokerFrameTable *table, guint64 offset)
{
  guint64 low = 0, high = table->count;
  while (low < high) {
    guint64 middle = low + (high - low) / 2;
    if (table->frames[middle].end <= offset)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static void *
load_frame (void *data, gsize *weight, GError **error)
{
  const Place *place = data;
  const StokerFrame *frame = &place->table->frames[place->index];
  g_autofree guint8 *stored = g_malloc (frame->stored_size);
  stake (place, frame->begin, frame->end);
  if (!read_all (place, stored, frame->stored_size, place->table->offsets[place->index], error))
    return NULL;

  StokerCells *cells = NULL;
  if (stoker_hash (stored, frame->stored_size, 0) == frame->sum)
    cells = stoker_frame_decode (frame, stored, stoker_tensor_row_bytes (&place->reader->entry->tensor));
  if (cells)
    *weight = cells->allocated;
  else
    blame (place, STOKER_ERROR_DAMAGED, "a chunk of a delta fails its checksum", error);
  return cells;
}

StokerMemoItem *
stoker_reader_frame (StokerReader *reader, const StokerDelta *delta, const StokerFrameTable *table,
                     guint64 index, GError **error)
{
  Place place = { reader, delta->file, .table = table, .index = index };
  return stoker_memo_get (reader->snapshot->bytes, delta, index, load_frame, &place, error);
}

static gsize
first_cell_after (const StokerCells *cells, guint64 offset)
{
  gsize low = 0, high = cells->count;
  while (low < high) {
    gsize middle = low + (high - low) / 2;
    if (cells->offsets[middle] + cells->cell_size <= offset)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

gboolean
stoker_reader_overlay (StokerReader *reader, const StokerDelta *delta, guint64 offset, gsize size,
                       guint8 *buffer, guint8 *touched, GError **error)
{
  const StokerFrameTable *table = stoker_reader_table (reader, delta, error);
  if (!table)
    return FALSE;
  guint64 end = offset + size, row_bytes = stoker_tensor_row_bytes (&reader->entry->tensor);
  for (guint64 f = stoker_frame_table_seek (table, offset); f < table->count && table->frames[f].begin < end;
       f++) {
    g_autoptr (StokerMemoItem) frame = stoker_reader_frame (reader, delta, table, f, error);
    if (!frame)
      return FALSE;
    const StokerCells *cells = frame->value;
    for (gsize i = first_cell_after (cells, offset); i < cells->count && cells->offsets[i] < end; i++) {
      guint64 cell = cells->offsets[i], from = MAX (cell, offset), to = MIN (cell + cells->cell_size, end);
      memcpy (buffer + (from - offset), cells->data + i * cells->cell_size + (from - cell), to - from);
      if (touched)
        touched[from / row_bytes - offset / row_bytes] = TRUE;
    }
  }
  return TRUE;
}

/* ---- Both ---- */

gboolean
stoker_snapshot_read_bytes (StokerSnapshot *snapshot, const StokerTensor *tensor, guint64 offset, gsize size,
                            void *buffer, GError **error)
{
  const StokerEntry *entry = stoker_snapshot_entry (snapshot, tensor);
  g_auto (StokerReader) reader = { snapshot, .entry = entry };
  g_assert (offset + size <= stoker_tensor_bytes (tensor));
  if (!size)
    return TRUE;

  gsize based = offset < entry->base_size ? MIN (size, entry->base_size - offset) : 0;
  if (!stoker_reader_base (&reader, offset, based, buffer, error))
    return FALSE;
  memset ((guint8 *)buffer + based, 0, size - based);
  for (guint i = 0; i < entry->delta_count; i++)
    if (!stoker_reader_overlay (&reader, &entry->deltas[i], offset, size, buffer, NULL, error))
      return FALSE;
  return TRUE;
}

static void
base_needs (const StokerEntry *entry, guint64 offset, guint64 end, StokerNeed need, void *data)
{
  end = entry->base_offset + MIN (end, entry->base_size);
  for (guint64 at = entry->base_offset + offset; at < end;) {
    const StokerDataFile *file = file_at (entry->base, at);
    guint64 first = (at - file->start) / STOKER_CHUNK;
    guint64 last = stoker_div_up (MIN (end - file->start, file->size), STOKER_CHUNK);
    g_autofree char *sums = stoker_piece_sums_path (entry->base, file->slice_start);
    g_autofree char *path = stoker_piece_file_path (entry->base, file - first_file (entry->base));
    need (sums, (file->first_sum + first) * sizeof (guint64), (last - first) * sizeof (guint64), data);
    need (path, first * STOKER_CHUNK, MIN (last * STOKER_CHUNK, file->size) - first * STOKER_CHUNK, data);
    at = file->start + file->size;
  }
}

gboolean
stoker_snapshot_needs (StokerSnapshot *snapshot, const StokerTensor *tensor, guint64 offset, guint64 size,
                       StokerNeed need, void *data, GError **error)
{
  const StokerEntry *entry = stoker_snapshot_entry (snapshot, tensor);
  g_auto (StokerReader) reader = { snapshot, .entry = entry };
  base_needs (entry, offset, offset + size, need, data);
  for (guint i = 0; size && i < entry->delta_count; i++) {
    const StokerFrameTable *table = stoker_reader_table (&reader, &entry->deltas[i], error);
    if (!table)
      return FALSE;
    guint64 first = stoker_frame_table_seek (table, offset), stored = 0;
    for (guint64 f = first; f < table->count && table->frames[f].begin < offset + size; f++)
      stored += table->frames[f].stored_size;
    g_autofree char *path = stoker_piece_path (entry->deltas[i].file);
    if (stored)
      need (path, table->offsets[first], stored, data);
  }
  return TRUE;
}
