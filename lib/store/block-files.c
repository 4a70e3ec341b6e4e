/* The bytes in a block's data files, and their sums. */
#include "lib/store/block-private.h"
#include "lib/store/cast.h"

#define STEP STOKER_MIB

static guint64
file_size (const StokerBlock *block, guint file)
{
  return FILE_OF (block, file)->rows * stoker_block_row_bytes (block);
}

typedef struct {
  StokerBlock *block;
  StokerIoMode mode;
  char name[12];
} DataFile;

static void *
load_file (void *data, gsize *weight, GError **error)
{
  const DataFile *wanted = data;
  StokerIo *io = wanted->block->io;
  void *file = NULL;
  int result = io->ops->open (io, wanted->name, wanted->mode, &file);
  *weight = 1;
  if (result == -ENOENT && wanted->mode == STOKER_IO_READ)
    stoker_io_fail (io, error, STOKER_ERROR_DAMAGED, wanted->name, "the file is missing");
  else if (stoker_io_check (io, result, wanted->name, "cannot open", error))
    return file;
  return NULL;
}

static StokerMemoItem *
open_file (StokerBlock *block, guint number, StokerIoMode mode, DataFile *file, GError **error)
{
  *file = (DataFile){ block, .mode = mode };
  g_snprintf (file->name, sizeof file->name, "%06X", number);
  return stoker_memo_get (block->files, block, (guint64)number * 4 + mode, load_file, file, error);
}

static gboolean
read_file (StokerBlock *block, guint number, guint64 offset, gsize size, void *buffer, GError **error)
{
  StokerIo *io = block->io;
  DataFile file;
  g_autoptr (StokerMemoItem) open = open_file (block, number, STOKER_IO_READ, &file, error);
  if (!open)
    return FALSE;
  ssize_t got = io->ops->read (io, open->value, buffer, size, offset);
  return stoker_io_check (io, got, file.name, "cannot read", error)
         && ((gsize)got == size
             || stoker_io_fail (io, error, STOKER_ERROR_DAMAGED, file.name,
                                "the file is truncated: the header gives it %" G_GUINT64_FORMAT " bytes",
                                file_size (block, number)));
}

/* Notes a write, and returns how many of its bytes may replace others than zero. */
static gsize
note_write (StokerBlock *block, guint number, guint64 offset, gsize size)
{
  FileState *state = STATE_OF (block, number);
  STOKER_LOCK_GUARD (&block->lock);
  gsize stale =
      block->assumes_zeros || offset >= state->zeros_from ? 0 : MIN (size, state->zeros_from - offset);
  state->zeros_from = MAX (state->zeros_from, offset + size);
  state->unsynced = TRUE;
  return stale;
}

static gboolean
write_file (StokerBlock *block, guint number, guint64 offset, gsize size, void *bytes, GError **error)
{
  StokerIo *io = block->io;
  DataFile file;
  g_autoptr (StokerMemoItem) open = open_file (block, number, STOKER_IO_UPDATE, &file, error);
  if (!open)
    return FALSE;
  gsize stale = note_write (block, number, offset, size);
  g_autofree guint8 *old = g_malloc (stale);
  ssize_t got = stale ? io->ops->read (io, open->value, old, stale, offset) : 0;
  if (!stoker_io_check (io, got, file.name, "cannot read", error)
      || !stoker_io_check (io, io->ops->write (io, open->value, bytes, size, offset), file.name,
                           "cannot write", error))
    return FALSE;

  guint32 change = stoker_byte_sum (bytes, size) - stoker_byte_sum (old, got);
  STOKER_LOCK_GUARD (&block->lock);
  STATE_OF (block, number)->added += change;
  return TRUE;
}

/* The last file that starts at or before @offset: the one that has that byte. */
static guint
file_at (const StokerBlock *block, guint64 offset)
{
  guint low = 0, high = block->states->len;
  while (high - low > 1) {
    guint middle = low + (high - low) / 2;
    *(STATE_OF (block, middle)->start <= offset ? &low : &high) = middle;
  }
  return low;
}

gboolean
stoker_block_transfer (StokerBlock *block, gboolean writing, guint64 offset, gsize size, guint8 *bytes,
                       GError **error)
{
  for (gsize length = 0; size; offset += length, bytes += length, size -= length) {
    guint number = file_at (block, offset);
    guint64 within = offset - STATE_OF (block, number)->start;
    length = MIN (size, file_size (block, number) - within);
    if (!(writing ? write_file : read_file) (block, number, within, length, bytes, error))
      return FALSE;
  }
  return TRUE;
}

gboolean
stoker_block_read_bytes (StokerBlock *block, guint64 offset, gsize size, void *buffer, GError **error)
{
  const StokerItemType *type = &block->header.type;
  g_assert (offset + size <= block->rows * stoker_block_row_bytes (block));
  if (!size || !type->big_endian || type->kind == 'S')
    return stoker_block_transfer (block, FALSE, offset, size, buffer, error);

  gsize before = offset % type->width, whole = stoker_round_up (before + size, type->width);
  g_autofree guint8 *items = g_malloc (whole);
  if (!stoker_block_transfer (block, FALSE, offset - before, whole, items, error))
    return FALSE;
  stoker_swap_bytes (items, whole, type->width);
  memcpy (buffer, items + before, size);
  return TRUE;
}

void
stoker_block_needs (StokerBlock *block, guint64 offset, guint64 size, StokerNeed need, void *data)
{
  for (guint64 length = 0; size; offset += length, size -= length) {
    guint number = file_at (block, offset);
    guint64 within = offset - STATE_OF (block, number)->start;
    g_autofree char *name = g_strdup_printf ("%06X", number);
    length = MIN (size, file_size (block, number) - within);
    need (name, within, length, data);
  }
}

/* A file of that name may be left from a grow that never reached the header. */
gboolean
stoker_block_make_zeros (StokerBlock *block, guint number, guint64 size, GError **error)
{
  StokerIo *io = block->io;
  DataFile file;
  g_autoptr (StokerMemoItem) open = open_file (block, number, STOKER_IO_UPDATE, &file, error);
  if (!open)
    return FALSE;
  gint64 result = io->ops->size (io, open->value);
  if (result > 0)
    result = io->ops->truncate (io, open->value, 0);
  if (result >= 0 && size)
    result = io->ops->truncate (io, open->value, size);
  return stoker_io_check (io, result, file.name, "cannot create", error);
}

/* ---- Sums ---- */

bool
stoker_block_verify (StokerBlock *block, GError **error)
{
  g_autofree guint8 *bytes = g_malloc0 (STEP);
  for (guint i = 0; i < block->states->len; i++) {
    guint32 sum = 0, expected = FILE_OF (block, i)->sum + STATE_OF (block, i)->added;
    for (guint64 done = 0, size = file_size (block, i); done < size; done += STEP) {
      if (!read_file (block, i, done, MIN (size - done, STEP), bytes, error))
        return false;
      sum += stoker_byte_sum (bytes, MIN (size - done, STEP));
    }
    g_autofree char *name = g_strdup_printf ("%06X", i);
    if (sum != expected)
      return stoker_io_fail (block->io, error, STOKER_ERROR_DAMAGED, name,
                             "the checksum is %u, and the header says %u", sum, expected);
  }
  return true;
}

static gboolean
sync_rows (StokerBlock *block, GError **error)
{
  StokerIo *io = block->io;
  for (guint i = 0; i < block->states->len; i++) {
    if (!STATE_OF (block, i)->unsynced)
      continue;
    DataFile file;
    g_autoptr (StokerMemoItem) open = open_file (block, i, STOKER_IO_UPDATE, &file, error);
    if (!open || !stoker_io_check (io, io->ops->sync (io, open->value), file.name, "cannot write", error))
      return FALSE;
    STATE_OF (block, i)->unsynced = FALSE;
  }
  return stoker_io_check (io, block->close_failure, "", "cannot write", error);
}

gboolean
stoker_block_take_sums (StokerBlock *block, guint32 *sums, GError **error)
{
  if (!sync_rows (block, error))
    return FALSE;
  for (guint i = 0; i < block->states->len; i++) {
    sums[i] = STATE_OF (block, i)->added;
    STATE_OF (block, i)->added = 0;
  }
  return TRUE;
}

void
stoker_block_add_sums (StokerBlock *block, const guint32 *sums)
{
  for (guint i = 0; i < block->states->len; i++) {
    FILE_OF (block, i)->sum += sums[i];
    block->header_changed |= sums[i] != 0;
  }
}

void
stoker_block_assume_zeros (StokerBlock *block, gboolean zeros)
{
  block->assumes_zeros = zeros;
  /* Other processes may write to the files that this one made. */
  for (guint i = 0; i < block->states->len; i++)
    STATE_OF (block, i)->zeros_from = G_MAXUINT64;
}
