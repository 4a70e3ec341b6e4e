/* Opens, makes and flushes bigfile blocks that are changed in place. A store writes its own in whole.c. */
#include "lib/store/block-private.h"

#define OPEN_FILES 64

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
  /* A line of the header has seven bytes or more, and an attribute is copied twice. */
  if (!stoker_io_reserve (
          block->io, g_str_equal (name, "header") ? 16 * size : 2 * size + MIN (16 * size, 2 * STOKER_MIB),
          name, error))
    return FALSE;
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

/* ---- Flushing ---- */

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

bool
stoker_block_grow (StokerBlock *block, const uint64_t *file_rows, size_t file_count, GError **error)
{
  guint first = block->states->len;
  if (!check_growth (block, file_rows, file_count, error))
    return false;
  for (gsize i = 0; i < file_count; i++)
    if (!stoker_block_make_zeros (block, first + i, file_rows[i] * stoker_block_row_bytes (block), error))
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
  if ((dtype && !stoker_block_parse_type (block, dtype, FALSE, &block->header.type, error))
      || (block->header.nmemb > G_MAXINT32 && !REFUSE (block, "a row has more than 2^31 items"))
      || !check_growth (block, file_rows, file_count, error) || !check_vacant (block, error))
    return NULL;

  int result = io->ops->mkdir (io, "");
  if (result != -EEXIST && !stoker_io_check (io, result, "", "cannot create", error))
    return NULL;
  return stoker_block_grow (block, file_rows, file_count, error) ? g_steal_pointer (&block) : NULL;
}
