#include "lib/store/delta.h"

#include "lib/base/hash.h"

#include <zstd.h>

#define MAX_CELLS 8192
#define MAX_VARINT 10
#define MAX_PAYLOAD (STOKER_CHUNK + MAX_CELLS * MAX_VARINT)
#define WRITE_SIZE (4 * STOKER_MIB)
/* After a frame that compression did not shrink by an eighth, this many are not tried. */
#define UNTRIED_FRAMES 31

static guint64
cell_size_of (const StokerFrame *frame, guint64 row_bytes)
{
  return frame->cell_count == 1 ? frame->end - frame->begin : row_bytes;
}

guint64 *
stoker_frames_locate (const StokerFrame *frames, const StokerDelta *delta, const StokerTensor *tensor)
{
  g_autofree guint64 *offsets = g_new (guint64, delta->frame_count);
  guint64 offset = delta->offset, reached = 0;
  guint64 row_bytes = stoker_tensor_row_bytes (tensor), size = stoker_tensor_bytes (tensor);
  for (guint64 i = 0; i < delta->frame_count; i++) {
    const StokerFrame *frame = &frames[i];
    if (frame->begin < reached || frame->end <= frame->begin || frame->end > size || !frame->cell_count
        || frame->cell_count > MAX_CELLS || !frame->stored_size || frame->stored_size > MAX_PAYLOAD
        || frame->codec > STOKER_CODEC_ZSTD
        || cell_size_of (frame, row_bytes) > STOKER_CHUNK / frame->cell_count)
      return NULL;
    offsets[i] = offset;
    offset += frame->stored_size;
    reached = frame->end;
  }
  return offset == delta->offset + delta->size ? g_steal_pointer (&offsets) : NULL;
}

static gboolean
take_varint (const guint8 **at, const guint8 *end, guint64 *value)
{
  *value = 0;
  for (guint shift = 0; *at < end && shift < 63; shift += 7) {
    guint8 byte = *(*at)++;
    *value |= (guint64)(byte & 0x7f) << shift;
    if (byte < 0x80)
      return TRUE;
  }
  return FALSE;
}

static StokerCells *
parse_payload (const StokerFrame *frame, const guint8 *payload, gsize size, guint64 row_bytes)
{
  gsize count = frame->cell_count, cell_size = cell_size_of (frame, row_bytes);
  if (size < count * cell_size)
    return NULL;
  gsize allocated = sizeof (StokerCells) + count * (sizeof (guint64) + cell_size);
  g_autofree StokerCells *cells = g_malloc (allocated);
  *cells = (StokerCells){ cell_size, count, allocated,
                          memcpy (cells->offsets + count, payload, count * cell_size) };

  const guint8 *at = payload + count * cell_size, *end = payload + size;
  guint64 offset = frame->begin, skipped = 0;
  for (gsize i = 0; i < count; i++) {
    if (i && (!take_varint (&at, end, &skipped) || !g_uint64_checked_mul (&skipped, skipped, row_bytes)))
      return NULL;
    if (offset > frame->end || skipped > frame->end - offset)
      return NULL;
    cells->offsets[i] = offset + skipped;
    offset += skipped + cell_size;
  }
  return offset == frame->end && at == end ? g_steal_pointer (&cells) : NULL;
}

StokerCells *
stoker_frame_decode (const StokerFrame *frame, const void *stored, guint64 row_bytes)
{
  if (frame->codec == STOKER_CODEC_RAW)
    return parse_payload (frame, stored, frame->stored_size, row_bytes);
  gsize room = frame->cell_count * (cell_size_of (frame, row_bytes) + MAX_VARINT);
  g_autofree guint8 *payload = g_malloc (room);
  gsize size = ZSTD_decompress (payload, room, stored, frame->stored_size);
  return ZSTD_isError (size) ? NULL : parse_payload (frame, payload, size, row_bytes);
}

struct StokerDeltaWriter {
  StokerIo *io;
  StokerPiece *piece;
  char *path;
  void *file; /* made at the first write */
  guint64 written;
  GString *unwritten;

  StokerDelta delta; /* the one in the making */
  GArray *frames;
  guint untried;
  ZSTD_CCtx *compressor;

  StokerFrame frame; /* the one in the making, whose cells end `unwritten` */
  gsize frame_start;
  GString *gaps;
  guint8 compressed[MAX_PAYLOAD];
};

StokerDeltaWriter *
stoker_delta_writer_new (StokerIo *io, const char *name)
{
  StokerDeltaWriter *writer = g_new0 (StokerDeltaWriter, 1);
  writer->io = io;
  writer->piece = stoker_piece_new (name, 0);
  writer->path = stoker_piece_path (writer->piece);
  writer->unwritten = g_string_new (NULL);
  writer->frames = g_array_new (FALSE, FALSE, sizeof (StokerFrame));
  writer->compressor = ZSTD_createCCtx ();
  writer->gaps = g_string_new (NULL);
  return writer;
}

void
stoker_delta_writer_free (StokerDeltaWriter *writer)
{
  if (writer->file)
    writer->io->ops->close (writer->io, writer->file);
  stoker_piece_unref (writer->piece);
  g_free (writer->path);
  g_string_free (writer->unwritten, TRUE);
  g_array_free (writer->frames, TRUE);
  ZSTD_freeCCtx (writer->compressor);
  g_string_free (writer->gaps, TRUE);
  g_free (writer);
}

static gboolean
write_out (StokerDeltaWriter *writer, GError **error)
{
  StokerIo *io = writer->io;
  GString *bytes = writer->unwritten;
  if (!bytes->len)
    return TRUE;
  if (!writer->file
      && !stoker_io_check (io, io->ops->open (io, writer->path, STOKER_IO_CREATE, &writer->file),
                           writer->path, "cannot create", error))
    return FALSE;
  ssize_t result = io->ops->write (io, writer->file, bytes->str, bytes->len, writer->written);
  writer->written += bytes->len;
  g_string_truncate (bytes, 0);
  return stoker_io_check (io, result, writer->path, "cannot write", error);
}

static void
compress_if_it_pays (StokerDeltaWriter *writer)
{
  if (writer->untried) {
    writer->untried--;
    return;
  }
  GString *bytes = writer->unwritten;
  gsize size = bytes->len - writer->frame_start;
  gsize packed = ZSTD_compressCCtx (writer->compressor, writer->compressed, sizeof writer->compressed,
                                    bytes->str + writer->frame_start, size, 1);
  if (ZSTD_isError (packed) || packed >= size - size / 8) {
    writer->untried = UNTRIED_FRAMES;
    return;
  }
  g_string_truncate (bytes, writer->frame_start);
  g_string_append_len (bytes, (char *)writer->compressed, (gssize)packed);
  writer->frame.codec = STOKER_CODEC_ZSTD;
}

static gboolean
end_frame (StokerDeltaWriter *writer, GError **error)
{
  StokerFrame *frame = &writer->frame;
  GString *bytes = writer->unwritten;
  if (!frame->cell_count)
    return TRUE;
  g_string_append_len (bytes, writer->gaps->str, (gssize)writer->gaps->len);
  g_string_truncate (writer->gaps, 0);
  compress_if_it_pays (writer);

  frame->stored_size = bytes->len - writer->frame_start;
  frame->sum = stoker_hash (bytes->str + writer->frame_start, frame->stored_size, 0);
  writer->delta.size += frame->stored_size;
  g_array_append_val (writer->frames, *frame);
  *frame = (StokerFrame){ 0 };
  return bytes->len < WRITE_SIZE || write_out (writer, error);
}

static gboolean
add_cell (StokerDeltaWriter *writer, guint64 offset, const char *data, gsize size, guint64 row_bytes,
          GError **error)
{
  StokerFrame *frame = &writer->frame;
  if (frame->cell_count) {
    guint64 skipped = (offset - frame->end) / row_bytes;
    for (; skipped >= 0x80; skipped >>= 7)
      g_string_append_c (writer->gaps, (char)(skipped | 0x80));
    g_string_append_c (writer->gaps, (char)skipped);
  } else {
    frame->begin = offset;
    writer->frame_start = writer->unwritten->len;
  }
  g_string_append_len (writer->unwritten, data, (gssize)size);
  frame->end = offset + size;
  frame->cell_count++;
  gboolean full = frame->cell_count == MAX_CELLS || (frame->cell_count + 1) * row_bytes > STOKER_CHUNK;
  return !full || end_frame (writer, error);
}

gboolean
stoker_delta_writer_add (StokerDeltaWriter *writer, guint64 row, const void *data, guint64 row_bytes,
                         GError **error)
{
  writer->delta.row_count++;
  for (guint64 done = 0; done < row_bytes; done += STOKER_CHUNK)
    if (!add_cell (writer, row * row_bytes + done, (const char *)data + done,
                   MIN (row_bytes - done, STOKER_CHUNK), row_bytes, error))
      return FALSE;
  return TRUE;
}

gboolean
stoker_delta_writer_end (StokerDeltaWriter *writer, StokerEntry *entry, GError **error)
{
  if (!end_frame (writer, error))
    return FALSE;
  StokerDelta *delta = &writer->delta;
  gsize table_size = writer->frames->len * sizeof (StokerFrame);
  if (table_size) {
    delta->file = writer->piece;
    delta->frame_count = writer->frames->len;
    delta->table_sum = stoker_hash (writer->frames->data, table_size, 0);
    g_string_append_len (writer->unwritten, writer->frames->data, (gssize)table_size);
    stoker_entry_add_delta (entry, delta);
  }
  *delta = (StokerDelta){ .offset = writer->written + writer->unwritten->len };
  g_array_set_size (writer->frames, 0);
  writer->untried = 0;
  return TRUE;
}

gboolean
stoker_delta_writer_finish (StokerDeltaWriter *writer, GError **error)
{
  return write_out (writer, error)
         && (!writer->file || stoker_io_finish (writer->io, &writer->file, writer->path, error));
}
