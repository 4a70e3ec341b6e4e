/* bigfile blocks that are read and changed in place. A store writes its own blocks in whole.c. */
#include "lib/store/block.h"

#include "lib/store/cast.h"
#include "lib/store/memo.h"

#define OPEN_FILES 64
#define STEP STOKER_MIB

typedef struct {
  guint64 start;      /* in the table, in bytes */
  guint64 zeros_from; /* the file is known to be zero from here on */
  guint32 added;      /* to the header's sum, by writes that it does not have yet */
  gboolean unsynced;
} FileState;

struct StokerBlock {
  StokerIo *io;
  StokerBlockHeader header;
  gboolean has_header; /* a dataset's root has none */
  guint64 rows;
  GArray *attributes;
  gboolean header_changed, attributes_changed, assumes_zeros;
  StokerMemo *files;
  atomic_int close_failure; /* a negative errno from a file that the memo dropped */

  pthread_mutex_t lock; /* guards the items of states while rows are written */
  GArray *states;
};

#define FILE_OF(block, i) (&g_array_index ((block)->header.files, StokerBlockFile, i))
#define STATE_OF(block, i) (&g_array_index ((block)->states, FileState, i))
#define REFUSE(block, ...) stoker_io_fail ((block)->io, error, STOKER_ERROR_USAGE, "", __VA_ARGS__)

static void
drop_file (void *file, void *context)
{
  StokerBlock *block = context;
  int result = block->io->ops->close (block->io, file);
  if (result < 0)
    block->close_failure = result;
}

static StokerBlock *
new_block (StokerIo *io)
{
  StokerBlock *block = g_new0 (StokerBlock, 1);
  block->io = stoker_io_ref (io);
  stoker_item_type_parse ("i8", &block->header.type);
  block->header.files = g_array_new (FALSE, TRUE, sizeof (StokerBlockFile));
  block->attributes = stoker_attributes_new ();
  block->files = stoker_memo_new (OPEN_FILES, drop_file, block);
  block->states = g_array_new (FALSE, TRUE, sizeof (FileState));
  return block;
}

void
stoker_block_free (StokerBlock *block)
{
  if (!block)
    return;
  stoker_memo_free (block->files);
  g_array_unref (block->header.files);
  g_array_unref (block->attributes);
  g_array_unref (block->states);
  stoker_io_unref (block->io);
  g_free (block);
}

void
stoker_block_trim (StokerBlock *block)
{
  stoker_memo_trim (block->files);
}

const char *
stoker_block_dtype (const StokerBlock *block)
{
  return block->header.type.text;
}

uint64_t
stoker_block_nmemb (const StokerBlock *block)
{
  return block->header.nmemb;
}

uint64_t
stoker_block_rows (const StokerBlock *block)
{
  return block->rows;
}

size_t
stoker_block_file_count (const StokerBlock *block)
{
  return block->header.files->len;
}

guint64
stoker_block_row_bytes (const StokerBlock *block)
{
  return block->header.nmemb * block->header.type.width;
}

static guint64
file_size (const StokerBlock *block, guint file)
{
  return FILE_OF (block, file)->rows * stoker_block_row_bytes (block);
}

/* Gives a state to each file of the header that has none. */
static void
add_states (StokerBlock *block, gboolean zeros)
{
  for (guint i = block->states->len; i < block->header.files->len; i++) {
    FileState state = { block->rows * stoker_block_row_bytes (block), .zeros_from = zeros ? 0 : G_MAXUINT64 };
    g_array_append_val (block->states, state);
    block->rows += FILE_OF (block, i)->rows;
  }
}

/* ---- Opening ---- */

/* A missing file is no failure. */
static gboolean
load_text (StokerBlock *block, const char *name, gboolean *found, GError **error)
{
  g_autoptr (GError) failure = NULL;
  g_autofree char *subject = g_build_filename (block->io->name, name, NULL);
  gsize size = 0;
  g_autofree char *text = stoker_io_load (block->io, name, STOKER_MAX_BLOCK_TEXT, &size, &failure);
  if (!text && failure->code == STOKER_ERROR_NOT_FOUND)
    return TRUE;
  if (!text) {
    g_propagate_error (error, g_steal_pointer (&failure));
    return FALSE;
  }
  *found = TRUE;
  if (g_str_equal (name, "header"))
    return stoker_block_header_parse (text, &block->header, subject, error);
  if (g_str_equal (name, "attr"))
    return stoker_attributes_parse_binary (text, size, block->attributes, subject, error);
  return stoker_attributes_parse (text, block->attributes, subject, error);
}

StokerBlock *
stoker_block_open_io (StokerIo *io, GError **error)
{
  g_autoptr (StokerBlock) block = new_block (io);
  gboolean has_attributes = FALSE;
  if (!load_text (block, "header", &block->has_header, error)
      || !load_text (block, "attr", &has_attributes, error)
      || !load_text (block, "attr-v2", &has_attributes, error))
    return NULL;
  if (!block->has_header && !has_attributes) {
    stoker_io_fail (io, error, STOKER_ERROR_NOT_FOUND, "", "not a bigfile block: there is no header");
    return NULL;
  }
  add_states (block, FALSE);
  return g_steal_pointer (&block);
}

StokerBlock *
stoker_block_open (const char *path, GError **error)
{
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  return stoker_block_open_io (io, error);
}

/* ---- Data files ---- */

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
  STOKER_HOLD (&block->lock);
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
  STOKER_HOLD (&block->lock);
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

static gboolean
transfer (StokerBlock *block, gboolean writing, guint64 offset, gsize size, guint8 *bytes, GError **error)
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
    return transfer (block, FALSE, offset, size, buffer, error);

  gsize before = offset % type->width, whole = stoker_round_up (before + size, type->width);
  g_autofree guint8 *items = g_malloc (whole);
  if (!transfer (block, FALSE, offset - before, whole, items, error))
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

/* ---- Rows ---- */

static gboolean
parse_type (const StokerBlock *block, const char *dtype, gboolean of_attribute, StokerItemType *type,
            GError **error)
{
  return (dtype && (of_attribute ? stoker_attribute_type_parse : stoker_item_type_parse) (dtype, type))
         || REFUSE (block, "'%s' is no type of bigfile", dtype ? dtype : "");
}

static gboolean
check_cast (const StokerBlock *block, const StokerItemType *from, const StokerItemType *to, GError **error)
{
  return stoker_cast_possible (from, to) || REFUSE (block, "cannot cast %s to %s", from->text, to->text);
}

static gboolean
move_rows (StokerBlock *block, gboolean writing, guint64 first_row, guint64 row_count, const char *dtype,
           guint8 *data, guint64 size, GError **error)
{
  StokerItemType stored = block->header.type, given = stored;
  if ((dtype && !parse_type (block, dtype, FALSE, &given, error))
      || !check_cast (block, writing ? &given : &stored, writing ? &stored : &given, error))
    return FALSE;
  if (first_row > block->rows || row_count > block->rows - first_row)
    return REFUSE (block,
                   "%" G_GUINT64_FORMAT " rows from row %" G_GUINT64_FORMAT
                   " are out of range; it has %" G_GUINT64_FORMAT,
                   row_count, first_row, block->rows);
  guint64 items = row_count * block->header.nmemb;
  if (size != items * given.width)
    return REFUSE (
        block, "the memory has the wrong size: %" G_GUINT64_FORMAT " bytes for rows of %" G_GUINT64_FORMAT,
        size, items * given.width);

  gboolean casts = !g_str_equal (stored.text, given.text);
  g_autofree guint8 *room = casts ? g_malloc (MIN (items, STEP) * stored.width) : NULL;
  for (guint64 done = 0; done < items; done += STEP) {
    gsize count = MIN (items - done, STEP);
    guint8 *theirs = data + done * given.width;
    if (casts && writing)
      stoker_cast (&given, theirs, &stored, room, count);
    if (!transfer (block, writing, (first_row * block->header.nmemb + done) * stored.width,
                   count * stored.width, casts ? room : theirs, error))
      return FALSE;
    if (casts && !writing)
      stoker_cast (&stored, room, &given, theirs, count);
  }
  return TRUE;
}

bool
stoker_block_read (StokerBlock *block, uint64_t first_row, uint64_t row_count, const char *dtype, void *data,
                   uint64_t size, GError **error)
{
  return move_rows (block, FALSE, first_row, row_count, dtype, data, size, error);
}

bool
stoker_block_write (StokerBlock *block, uint64_t first_row, uint64_t row_count, const char *dtype,
                    const void *data, uint64_t size, GError **error)
{
  return move_rows (block, TRUE, first_row, row_count, dtype, (guint8 *)data, size, error);
}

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

/* ---- Flushing ---- */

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

static gboolean
replace_text (StokerIo *io, const char *name, GString *given, GError **error)
{
  g_autoptr (GString) text = given;
  if (text->len > STOKER_MAX_BLOCK_TEXT)
    return stoker_io_fail (io, error, STOKER_ERROR_UNSUPPORTED, name, "would be larger than %d MiB",
                           (int)(STOKER_MAX_BLOCK_TEXT / STOKER_MIB));
  g_autofree char *temporary = g_strdup_printf (".%s-%d-%08x", name, getpid (), g_random_int ());
  if (stoker_io_save (io, temporary, text->str, text->len, error)
      && stoker_io_check (io, io->ops->rename (io, temporary, name), name, "cannot replace", error))
    return stoker_io_check (io, io->ops->sync_dir (io, ""), "", "cannot sync", error);
  io->ops->unlink (io, temporary);
  return FALSE;
}

bool
stoker_block_flush (StokerBlock *block, GError **error)
{
  g_autofree guint32 *sums = g_new0 (guint32, block->states->len + 1);
  if (!stoker_block_take_sums (block, sums, error))
    return false;
  stoker_block_add_sums (block, sums);

  if (block->attributes_changed) {
    if (!replace_text (block->io, "attr-v2", stoker_attributes_format (block->attributes), error))
      return false;
    /* attr-v2 now has what the older file had. */
    block->io->ops->unlink (block->io, "attr");
    block->attributes_changed = FALSE;
  }
  if (block->header_changed
      && !replace_text (block->io, "header", stoker_block_header_format (&block->header), error))
    return false;
  block->header_changed = FALSE;
  return true;
}

bool
stoker_block_close (StokerBlock *block, GError **error)
{
  bool flushed = !block || stoker_block_flush (block, error);
  stoker_block_free (block);
  return flushed;
}

/* ---- Making and growing ---- */

static gboolean
check_growth (const StokerBlock *block, const guint64 *file_rows, gsize file_count, GError **error)
{
  if (file_count && !block->has_header)
    return REFUSE (block, "a dataset's root holds no rows");
  if (file_count > STOKER_MAX_BLOCK_FILES - block->states->len)
    return REFUSE (block, "more than %d data files", STOKER_MAX_BLOCK_FILES);
  guint64 rows_left = ((guint64)1 << 56) / MAX (block->header.nmemb, 1) - block->rows;
  for (gsize i = 0; i < file_count; rows_left -= file_rows[i++])
    if (file_rows[i] > rows_left)
      return REFUSE (block, "more than 2^56 items");
  return TRUE;
}

/* A file of that name may be left from a grow that never reached the header. */
static gboolean
make_zeros (StokerBlock *block, guint number, guint64 size, GError **error)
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

bool
stoker_block_grow (StokerBlock *block, const uint64_t *file_rows, size_t file_count, GError **error)
{
  guint first = block->states->len;
  if (!check_growth (block, file_rows, file_count, error))
    return false;
  for (gsize i = 0; i < file_count; i++)
    if (!make_zeros (block, first + i, file_rows[i] * stoker_block_row_bytes (block), error))
      return false;

  for (gsize i = 0; i < file_count; i++)
    g_array_append_vals (block->header.files, &(StokerBlockFile){ .rows = file_rows[i] }, 1);
  add_states (block, TRUE);
  for (gsize i = 0; i < file_count; i++)
    STATE_OF (block, first + i)->unsynced = TRUE;
  block->header_changed = block->has_header;
  return stoker_block_flush (block, error);
}

static gboolean
check_vacant (StokerBlock *block, GError **error)
{
  StokerIo *io = block->io;
  void *file = NULL;
  int result = io->ops->open (io, block->has_header ? "header" : "attr-v2", STOKER_IO_READ, &file);
  if (result < 0)
    return result == -ENOENT || stoker_io_check (io, result, "", "cannot create", error);
  io->ops->close (io, file);
  return stoker_io_fail (io, error, STOKER_ERROR_CONFLICT, "", "there is a block already");
}

StokerBlock *
stoker_block_create (const char *path, const char *dtype, uint64_t nmemb, const uint64_t *file_rows,
                     size_t file_count, GError **error)
{
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  g_autoptr (StokerBlock) block = new_block (io);
  block->has_header = dtype || !g_str_has_suffix (path, "/.");
  block->attributes_changed = TRUE;
  block->header.nmemb = dtype ? nmemb : 0;
  file_count = dtype ? file_count : 0;
  if ((dtype && !parse_type (block, dtype, FALSE, &block->header.type, error))
      || (block->header.nmemb > G_MAXINT32 && !REFUSE (block, "a row has more than 2^31 items"))
      || !check_growth (block, file_rows, file_count, error) || !check_vacant (block, error))
    return NULL;

  int result = io->ops->mkdir (io, "");
  if (result != -EEXIST && !stoker_io_check (io, result, "", "cannot create", error))
    return NULL;
  return stoker_block_grow (block, file_rows, file_count, error) ? g_steal_pointer (&block) : NULL;
}

/* ---- Attributes ---- */

const StokerAttribute *
stoker_block_attributes (const StokerBlock *block, size_t *count)
{
  *count = block->attributes->len;
  return (StokerAttribute *)block->attributes->data;
}

bool
stoker_block_get_attribute (const StokerBlock *block, const char *name, const char *dtype, void *data,
                            uint64_t count, GError **error)
{
  guint index = 0;
  if (!stoker_attributes_find (block->attributes, name, &index))
    return stoker_io_fail (block->io, error, STOKER_ERROR_NOT_FOUND, "", "no attribute '%s'", name);
  const StokerAttribute *attribute = &g_array_index (block->attributes, StokerAttribute, index);
  StokerItemType stored, wanted;
  if (!parse_type (block, attribute->dtype, TRUE, &stored, error)
      || !parse_type (block, dtype, TRUE, &wanted, error) || !check_cast (block, &stored, &wanted, error))
    return false;
  if (count != attribute->count)
    return REFUSE (block, "attribute '%s' has %" G_GUINT64_FORMAT " items, not %" G_GUINT64_FORMAT, name,
                   attribute->count, count);
  stoker_cast (&stored, attribute->data, &wanted, data, count);
  return true;
}

bool
stoker_block_set_attribute (StokerBlock *block, const char *name, const char *dtype, const void *data,
                            uint64_t count, GError **error)
{
  guint index = 0;
  StokerItemType type = { 0 };
  gboolean exists = stoker_attributes_find (block->attributes, name, &index);
  if (!data) {
    if (exists)
      g_array_remove_index (block->attributes, index);
    block->attributes_changed |= exists;
    return true;
  }
  if (!stoker_attribute_name_is_valid (name))
    return REFUSE (block, "the name of attribute '%s' is empty or has white space", name);
  if (!parse_type (block, dtype, TRUE, &type, error))
    return false;
  if (!count || count > G_MAXUINT32 || count * type.width > 16 * STOKER_MIB)
    return REFUSE (block, "attribute '%s' must have from 1 item to 16 MiB", name);
  if (!exists && block->attributes->len >= STOKER_MAX_ATTRIBUTES)
    return REFUSE (block, "more than %d attributes", STOKER_MAX_ATTRIBUTES);
  stoker_attributes_set (block->attributes, name, &type, data, count);
  block->attributes_changed = TRUE;
  return true;
}
