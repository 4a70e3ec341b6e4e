#include "lib/store/tensor.h"

static const struct {
  const char *name;
  guint bits;
  const char *typestr;
} dtypes[] = {
  [STOKER_DTYPE_BOOL] = { "BOOL", 8, "b1" },
  [STOKER_DTYPE_U8] = { "U8", 8, "u1" },
  [STOKER_DTYPE_I8] = { "I8", 8, "i1" },
  [STOKER_DTYPE_U16] = { "U16", 16, "u2" },
  [STOKER_DTYPE_I16] = { "I16", 16, "i2" },
  [STOKER_DTYPE_U32] = { "U32", 32, "u4" },
  [STOKER_DTYPE_I32] = { "I32", 32, "i4" },
  [STOKER_DTYPE_U64] = { "U64", 64, "u8" },
  [STOKER_DTYPE_I64] = { "I64", 64, "i8" },
  [STOKER_DTYPE_F16] = { "F16", 16, "f2" },
  [STOKER_DTYPE_BF16] = { "BF16", 16, "u2" },
  [STOKER_DTYPE_F32] = { "F32", 32, "f4" },
  [STOKER_DTYPE_F64] = { "F64", 64, "f8" },
  [STOKER_DTYPE_C64] = { "C64", 64, "c8" },
  [STOKER_DTYPE_C128] = { "C128", 128, "c16" },
  [STOKER_DTYPE_F8_E4M3] = { "F8_E4M3", 8, "u1" },
  [STOKER_DTYPE_F8_E5M2] = { "F8_E5M2", 8, "u1" },
  [STOKER_DTYPE_F8_E4M3FNUZ] = { "F8_E4M3FNUZ", 8, "u1" },
  [STOKER_DTYPE_F8_E5M2FNUZ] = { "F8_E5M2FNUZ", 8, "u1" },
  [STOKER_DTYPE_F8_E8M0] = { "F8_E8M0", 8, "u1" },
  [STOKER_DTYPE_F6_E2M3] = { "F6_E2M3", 6, "u1" },
  [STOKER_DTYPE_F6_E3M2] = { "F6_E3M2", 6, "u1" },
  [STOKER_DTYPE_F4] = { "F4", 4, "u1" },
};

const char *
stoker_dtype_name (StokerDtype dtype)
{
  return (gsize)dtype < G_N_ELEMENTS (dtypes) ? dtypes[dtype].name : NULL;
}

StokerDtype
stoker_dtype_parse (const char *name)
{
  for (gsize i = 1; name && i < G_N_ELEMENTS (dtypes); i++)
    if (g_str_equal (name, dtypes[i].name))
      return i;
  return STOKER_DTYPE_NONE;
}

unsigned
stoker_dtype_bits (StokerDtype dtype)
{
  return (gsize)dtype < G_N_ELEMENTS (dtypes) ? dtypes[dtype].bits : 0;
}

const char *
stoker_dtype_typestr (StokerDtype dtype)
{
  return dtypes[dtype].typestr;
}

guint
stoker_dtype_width (StokerDtype dtype)
{
  return MAX (dtypes[dtype].bits / 8, 1);
}

StokerDtype
stoker_dtype_of_kind (char kind, guint64 width)
{
  /* The true unsigned types come before those that borrow their spelling. */
  for (gsize i = 1; i < G_N_ELEMENTS (dtypes); i++)
    if (dtypes[i].typestr[0] == kind && stoker_dtype_width (i) == width)
      return i;
  return STOKER_DTYPE_NONE;
}

static guint64
bits_from_dimension (const StokerTensor *tensor, guint first)
{
  guint64 bits = stoker_dtype_bits (tensor->dtype);
  for (guint i = first; i < tensor->ndim; i++)
    bits *= tensor->shape[i];
  return bits;
}

gboolean
stoker_tensor_has_rows (const StokerTensor *tensor)
{
  return tensor->ndim > 0 && bits_from_dimension (tensor, 1) % 8 == 0;
}

uint64_t
stoker_tensor_rows (const StokerTensor *tensor)
{
  return stoker_tensor_has_rows (tensor) ? tensor->shape[0] : 1;
}

uint64_t
stoker_tensor_row_bytes (const StokerTensor *tensor)
{
  return bits_from_dimension (tensor, stoker_tensor_has_rows (tensor) ? 1 : 0) / 8;
}

uint64_t
stoker_tensor_bytes (const StokerTensor *tensor)
{
  return bits_from_dimension (tensor, 0) / 8;
}

gboolean
stoker_tensor_check_name (const char *name, int code, GError **error)
{
  if (!name || !*name)
    return stoker_fail (error, code, "tensor", "the name is empty");
  if (strlen (name) > STOKER_MAX_NAME)
    return stoker_fail (error, code, "tensor", "the name '%.40s...' is longer than %d bytes", name,
                        STOKER_MAX_NAME);
  if (!g_utf8_validate (name, -1, NULL))
    return stoker_fail (error, code, name, "the name is not UTF-8");
  if (g_str_equal (name, "__metadata__"))
    return stoker_fail (error, code, name, "safetensors reserves this name");
  return TRUE;
}

gboolean
stoker_tensor_check (const StokerTensor *tensor, int code, GError **error)
{
  if (!stoker_tensor_check_name (tensor->name, code, error))
    return FALSE;
  if (!stoker_dtype_bits (tensor->dtype))
    return stoker_fail (error, code, tensor->name, "unknown dtype");
  if (tensor->ndim > STOKER_MAX_DIMS)
    return stoker_fail (error, code, tensor->name, "more than %d dimensions", STOKER_MAX_DIMS);
  if (tensor->ndim && !tensor->shape)
    return stoker_fail (error, code, tensor->name, "the shape is missing");

  guint64 items = 1;
  for (guint i = 0; i < tensor->ndim; i++)
    if (!g_uint64_checked_mul (&items, items, MAX (tensor->shape[i], 1)) || items > STOKER_MAX_ITEMS)
      return stoker_fail (error, code, tensor->name, "the shape has more than 2^56 items");
  if (bits_from_dimension (tensor, 0) % 8)
    return stoker_fail (error, code, tensor->name, "its items do not fill whole bytes");
  return TRUE;
}

gboolean
stoker_tensor_same_rows (const StokerTensor *a, const StokerTensor *b)
{
  if (a->dtype != b->dtype || a->ndim != b->ndim)
    return FALSE;
  for (guint i = stoker_tensor_has_rows (a) ? 1 : 0; i < a->ndim; i++)
    if (a->shape[i] != b->shape[i])
      return FALSE;
  return TRUE;
}

char *
stoker_tensor_describe (const StokerTensor *tensor)
{
  GString *text = g_string_new (stoker_dtype_name (tensor->dtype));
  g_string_append (text, " [");
  for (guint i = 0; i < tensor->ndim; i++)
    g_string_append_printf (text, "%s%" G_GUINT64_FORMAT, i ? ", " : "", tensor->shape[i]);
  return g_string_free (g_string_append_c (text, ']'), FALSE);
}

StokerTensor
stoker_tensor_copy (const StokerTensor *tensor)
{
  gsize name_size = strlen (tensor->name) + 1;
  guint64 *shape = g_malloc (tensor->ndim * sizeof *shape + name_size);
  for (guint i = 0; i < tensor->ndim; i++)
    shape[i] = tensor->shape[i];
  return (StokerTensor){ memcpy (shape + tensor->ndim, tensor->name, name_size), shape, tensor->ndim,
                         tensor->dtype };
}

void
stoker_tensor_clear (StokerTensor *copy)
{
  g_free ((void *)copy->shape);
  *copy = (StokerTensor){ 0 };
}

void
stoker_tensor_set_rows (StokerTensor *copy, guint64 rows)
{
  if (stoker_tensor_has_rows (copy))
    *(guint64 *)copy->shape = rows;
}
