#include "lib/store/formats/npy.h"

#include "lib/store/block-text.h"
#include "lib/store/layout.h"

#define MAGIC_SIZE 6

/* ---- Views ---- */

static void
add_header (StokerView *view, const char *typestr, const guint64 *shape, guint ndim)
{
  g_autoptr (GString) text = g_string_new_len (STOKER_NPY_MAGIC "\1\0", MAGIC_SIZE + 2);
  g_string_append_len (text, (char *)&(guint16){ STOKER_NPY_HEADER - MAGIC_SIZE - 4 }, 2);
  gboolean orderless = *typestr == 'S' || g_str_equal (typestr + 1, "1");
  g_string_append_printf (text, "{'descr': '%c%s', 'fortran_order': False, 'shape': (", orderless ? '|' : '<',
                          typestr);
  for (guint i = 0; i < ndim; i++)
    g_string_append_printf (text, "%s%" G_GUINT64_FORMAT, i ? ", " : "", shape[i]);
  g_string_append (text, ndim == 1 ? ",), }" : "), }");
  g_string_append_printf (text, "%*s\n", (int)(STOKER_NPY_HEADER - 1 - text->len), "");
  stoker_view_add_bytes (view, text->str, text->len);
}

StokerView *
stoker_npy_view (StokerSnapshot *snapshot, const StokerPart *part)
{
  guint64 room[STOKER_MAX_DIMS];
  StokerTensor shown = stoker_part_tensor (part, TRUE, room);
  StokerView *view = stoker_view_new (snapshot);
  add_header (view, stoker_dtype_typestr (shown.dtype), shown.shape, shown.ndim);
  stoker_view_add_part (view, part);
  stoker_view_set_subject (view, part);
  return view;
}

StokerView *
stoker_view_of_block (StokerBlock *block, GError **error)
{
  StokerItemType type = { 0 };
  stoker_item_type_parse (stoker_block_dtype (block), &type);
  if (type.kind != 'S' && !stoker_dtype_of_kind (type.kind, type.width)
      && strcmp (type.text + 1, "f16") != 0) {
    stoker_fail (error, STOKER_ERROR_UNSUPPORTED, type.text, "NumPy has no such type");
    stoker_block_free (block);
    return NULL;
  }
  guint64 shape[] = { stoker_block_rows (block), stoker_block_nmemb (block) };
  StokerView *view = stoker_view_new (NULL);
  add_header (view, type.text + 1, shape, shape[1] == 1 ? 1 : 2);
  stoker_view_add_block (view, block);
  return view;
}

/* ---- Parsing ---- */

static gboolean
take (const char **at, const char *text)
{
  *at += strspn (*at, " \t\r\n");
  if (!g_str_has_prefix (*at, text))
    return FALSE;
  *at += strlen (text);
  return TRUE;
}

static char *
take_string (const char **at)
{
  take (at, "u");
  const char *end = take (at, "'") || take (at, "\"") ? strchr (*at, (*at)[-1]) : NULL;
  char *text = end ? g_strndup (*at, end - *at) : NULL;
  *at = end ? end + 1 : *at;
  return text;
}

/* Counts dimensions past the limit without keeping them. */
static gboolean
take_shape (const char **at, StokerNpyHeader *header)
{
  if (!take (at, "("))
    return FALSE;
  for (header->ndim = 0; !take (at, ")"); header->ndim++) {
    if (!g_ascii_isdigit (**at))
      return FALSE;
    header->shape[header->ndim % STOKER_MAX_DIMS] = g_ascii_strtoull (*at, (char **)at, 10);
    take (at, "L"); /* Python 2 wrote it */
    if (!take (at, ",") && **at != ')')
      return FALSE;
  }
  return TRUE;
}

static gboolean
parse_descr (const char *descr, StokerNpyHeader *header, const char *subject, GError **error)
{
  StokerItemType type = { 0 };
  if (strchr (descr, 'O'))
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject,
                        "an object array is a pickle, and no pickle is ever loaded");
  if (stoker_item_type_parse (descr, &type))
    header->dtype = stoker_dtype_of_kind (type.kind, type.width);
  header->big_endian = type.big_endian;
  return header->dtype
         || stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject, "the dtype '%.40s' cannot be stored",
                         descr);
}

static gboolean
parse_dict (const char *at, StokerNpyHeader *header, const char *subject, GError **error)
{
  g_autofree char *descr = NULL;
  gboolean has_order = FALSE, has_shape = FALSE, sound = take (&at, "{");
  while (sound && !take (&at, "}")) {
    g_autofree char *key = take_string (&at);
    sound = key && take (&at, ":");
    if (sound && g_str_equal (key, "descr") && take (&at, "["))
      return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject,
                          "a structured array cannot be stored; save each field by itself");
    if (sound && !descr && g_str_equal (key, "descr"))
      sound = (descr = take_string (&at)) != NULL;
    else if (sound && g_str_equal (key, "fortran_order"))
      sound = has_order = (header->fortran_order = take (&at, "True")) || take (&at, "False");
    else
      sound = has_shape = sound && g_str_equal (key, "shape") && take_shape (&at, header);
    sound = sound && (take (&at, ",") || *at == '}');
  }
  if (!sound || !descr || !has_order || !has_shape)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "the .npy header is malformed");
  if (header->ndim > STOKER_MAX_DIMS)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject, "more than %d dimensions", STOKER_MAX_DIMS);
  return parse_descr (descr, header, subject, error);
}

gboolean
stoker_npy_parse (const char *bytes, gsize size, StokerNpyHeader *header, const char *subject, GError **error)
{
  *header = (StokerNpyHeader){ 0 };
  if (size < MAGIC_SIZE || memcmp (bytes, STOKER_NPY_MAGIC, MAGIC_SIZE) != 0)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject, "is no .npy array");
  if (size < MAGIC_SIZE + 6)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "the file is truncated in its header");
  guint8 version = bytes[MAGIC_SIZE];
  if (version < 1 || version > 3)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject, "unknown .npy format version %d", version);

  gsize length = 0, start = MAGIC_SIZE + (version == 1 ? 4 : 6);
  memcpy (&length, bytes + MAGIC_SIZE + 2, version == 1 ? 2 : 4);
  header->size = start + length;
  if (header->size > STOKER_MAX_NPY_HEADER)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject,
                        "the header has %zu bytes, and the limit is %d KiB", header->size,
                        (int)(STOKER_MAX_NPY_HEADER / STOKER_KIB));
  if (header->size > size)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "the file is truncated in its header");
  g_autofree char *text = g_strndup (bytes + start, length);
  return parse_dict (text, header, subject, error);
}
