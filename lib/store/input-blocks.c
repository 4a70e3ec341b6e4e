/* Listing the tensors of a bigfile dataset. Its attributes go to the extra, from which an export restores
 * them. */
#include "lib/store/block-text.h"
#include "lib/store/input-private.h"

static char *
text_attribute (const StokerBlock *block, const char *name)
{
  gsize count = 0;
  const StokerAttribute *attributes = stoker_block_attributes (block, &count);
  for (gsize i = 0; i < count; i++)
    if (g_str_equal (attributes[i].name, name) && g_str_equal (attributes[i].dtype, "<S1"))
      return g_strndup (attributes[i].data, attributes[i].count);
  return NULL;
}

/* A block that Stoker wrote tells its true dtype and shape, which hold unless another tool has grown it. */
static void
recall_shape (const StokerBlock *block, StokerTensor *tensor, guint64 room[STOKER_MAX_DIMS])
{
  g_autofree char *dtype = text_attribute (block, "stoker.dtype");
  StokerTensor told = { tensor->name, room, 0, stoker_dtype_parse (dtype) };
  for (guint ndim = 1; told.dtype && !told.ndim && ndim <= STOKER_MAX_DIMS; ndim++)
    if (stoker_block_get_attribute (block, "stoker.shape", "i8", room, ndim, NULL))
      told.ndim = ndim;
  if (stoker_tensor_check (&told, 0, NULL) && stoker_tensor_bytes (&told) == stoker_tensor_bytes (tensor)
      && g_str_equal (stoker_dtype_typestr (told.dtype), stoker_dtype_typestr (tensor->dtype)))
    *tensor = told;
}

static void
keep_attributes (StokerInput *input, const StokerBlock *block, const char *name)
{
  gsize count = 0;
  const StokerAttribute *attributes = stoker_block_attributes (block, &count);
  g_autoptr (GArray) foreign = g_array_new (FALSE, FALSE, sizeof *attributes);
  for (gsize i = 0; i < count; i++)
    if (!g_str_has_prefix (attributes[i].name, "stoker."))
      g_array_append_val (foreign, attributes[i]);
  if (!foreign->len)
    return;
  g_autoptr (GString) text = stoker_attributes_format (foreign);
  g_autofree char *valid = g_utf8_make_valid (text->str, -1), *key = g_utf8_make_valid (name, -1);
  json_object_set_new (stoker_input_section (input, "bigfile"), key, json_string (valid));
}

static gboolean
add_block (StokerInput *input, const char *path, const char *default_name, GError **error)
{
  g_autoptr (StokerBlock) block = stoker_block_open (path, error);
  if (!block)
    return FALSE;
  g_autofree char *own_name = text_attribute (block, "stoker.name");
  const char *name = own_name ? own_name : default_name;
  keep_attributes (input, block, name);
  if (!own_name && !stoker_block_nmemb (block) && !stoker_block_file_count (block))
    return TRUE;

  StokerItemType type = { 0 };
  stoker_item_type_parse (stoker_block_dtype (block), &type);
  guint64 shape[3] = { stoker_block_rows (block) }, room[STOKER_MAX_DIMS];
  StokerTensor tensor = { name, shape, 1, stoker_dtype_of_kind (type.kind, type.width) };
  if (stoker_block_nmemb (block) != 1)
    shape[tensor.ndim++] = stoker_block_nmemb (block);
  if (type.kind == 'S') {
    tensor.dtype = STOKER_DTYPE_U8;
    shape[tensor.ndim++] = type.width;
  }
  if (!tensor.dtype)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, path, "the dtype '%s' cannot be stored", type.text);
  recall_shape (block, &tensor, room);

  StokerOrigin *origin = stoker_input_add (input, &tensor, path, error);
  if (origin)
    origin->block = g_steal_pointer (&block);
  return origin != NULL;
}

gboolean
stoker_input_add_blocks (StokerInput *input, const char *path, gboolean *found, GError **error)
{
  g_autofree char *header = g_build_filename (path, "header", NULL);
  g_autofree char *attributes = g_build_filename (path, "attr-v2", NULL);
  g_autofree char *absolute = g_canonicalize_filename (path, NULL), *base = g_path_get_basename (absolute);
  g_auto (GStrv) names = stoker_block_list (path, error);
  if (!names)
    return FALSE;
  gboolean is_block = g_file_test (header, G_FILE_TEST_IS_REGULAR);
  *found = is_block || *names;
  if ((is_block || (*found && g_file_test (attributes, G_FILE_TEST_IS_REGULAR)))
      && !add_block (input, path, is_block && !*names ? base : ".", error))
    return FALSE;
  for (char **name = names; *name; name++) {
    g_autofree char *block = g_build_filename (path, *name, NULL);
    if (!add_block (input, block, *name, error))
      return FALSE;
  }
  return TRUE;
}
