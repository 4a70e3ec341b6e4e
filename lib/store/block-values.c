/* A block's rows and attributes, in the type that the caller asks for. */
#include "lib/store/block-private.h"
#include "lib/store/cast.h"

#define STEP STOKER_MIB /* items */

gboolean
stoker_block_parse_type (const StokerBlock *block, const char *dtype, gboolean of_attribute,
                         StokerItemType *type, GError **error)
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
  if ((dtype && !stoker_block_parse_type (block, dtype, FALSE, &given, error))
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
    if (!stoker_block_transfer (block, writing, (first_row * block->header.nmemb + done) * stored.width,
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
  if (!stoker_block_parse_type (block, attribute->dtype, TRUE, &stored, error)
      || !stoker_block_parse_type (block, dtype, TRUE, &wanted, error)
      || !check_cast (block, &stored, &wanted, error))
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
  if (!stoker_block_parse_type (block, dtype, TRUE, &type, error))
    return false;
  if (!count || count > G_MAXUINT32 || count * type.width > 16 * STOKER_MIB)
    return REFUSE (block, "attribute '%s' must have from 1 item to 16 MiB", name);
  if (!exists && block->attributes->len >= STOKER_MAX_ATTRIBUTES)
    return REFUSE (block, "more than %d attributes", STOKER_MAX_ATTRIBUTES);
  stoker_attributes_set (block->attributes, name, &type, data, count);
  block->attributes_changed = TRUE;
  return true;
}
