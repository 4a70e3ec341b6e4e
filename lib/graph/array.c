#include "lib/graph/array.h"

#include "lib/base/base.h"

#define TOP_BIT ((guint64)1 << 63)

typedef enum { KIND_OTHER, KIND_UNSIGNED, KIND_SIGNED, KIND_FLOAT } Kind;

static Kind
kind_of (StokerDtype dtype)
{
  switch (dtype) {
  case STOKER_DTYPE_U8:
  case STOKER_DTYPE_U16:
  case STOKER_DTYPE_U32:
  case STOKER_DTYPE_U64:
    return KIND_UNSIGNED;
  case STOKER_DTYPE_I8:
  case STOKER_DTYPE_I16:
  case STOKER_DTYPE_I32:
  case STOKER_DTYPE_I64:
    return KIND_SIGNED;
  case STOKER_DTYPE_F16:
  case STOKER_DTYPE_BF16:
  case STOKER_DTYPE_F32:
  case STOKER_DTYPE_F64:
    return KIND_FLOAT;
  default:
    return KIND_OTHER;
  }
}

StokerGraphArray *
stoker_graph_array_in_memory (const StokerTensor *tensor, const char *key, const char *origin,
                              const void *memory)
{
  StokerGraphArray *array = g_new0 (StokerGraphArray, 1);
  array->tensor = *tensor;
  array->tensor.name = g_strdup (key);
  array->tensor.shape = g_memdup2 (tensor->shape, tensor->ndim * sizeof *tensor->shape);
  array->origin = g_strdup (origin);
  array->memory = memory;
  return array;
}

StokerGraphArray *
stoker_graph_array_in_file (StokerInput *input, gsize index, const char *key, const char *origin)
{
  gsize count = 0;
  StokerGraphArray *array =
      stoker_graph_array_in_memory (&stoker_input_tensors (input, &count)[index], key, origin, NULL);
  array->input = input;
  array->index = index;
  return array;
}

StokerGraphArray *
stoker_graph_array_take (const char *key, const char *origin, StokerDtype dtype, guint64 rows,
                         guint64 columns, void *values)
{
  const guint64 shape[] = { rows, columns };
  const StokerTensor tensor = { .shape = shape, .ndim = columns ? 2 : 1, .dtype = dtype };
  StokerGraphArray *array = stoker_graph_array_in_memory (&tensor, key, origin, values);
  array->owned = values;
  return array;
}

void
stoker_graph_array_free (StokerGraphArray *array)
{
  if (!array)
    return;
  g_free ((char *)array->tensor.name);
  g_free ((guint64 *)array->tensor.shape);
  g_free (array->origin);
  g_free (array->owned);
  g_free (array);
}

guint64
stoker_graph_array_rows (const StokerGraphArray *array)
{
  return stoker_tensor_rows (&array->tensor);
}

char *
stoker_graph_array_shape_text (const StokerGraphArray *array)
{
  GString *text = g_string_new ("(");
  for (guint i = 0; i < array->tensor.ndim; i++)
    g_string_append_printf (text, "%s%" G_GUINT64_FORMAT, i ? ", " : "", array->tensor.shape[i]);
  return g_string_free (g_string_append (text, array->tensor.ndim == 1 ? ",)" : ")"), FALSE);
}

gboolean
stoker_graph_array_is_ordered_column (const StokerGraphArray *array)
{
  const StokerTensor *tensor = &array->tensor;
  return kind_of (tensor->dtype) != KIND_OTHER
         && (tensor->ndim == 1 || (tensor->ndim == 2 && tensor->shape[1] == 1));
}

gboolean
stoker_graph_array_read (const StokerGraphArray *array, guint64 offset, gsize size, void *buffer,
                         GError **error)
{
  if (size && array->input)
    return stoker_input_pull (array->index, offset, size, buffer, array->input, error);
  if (size)
    memcpy (buffer, array->memory + offset, size);
  return TRUE;
}

/* Reads items into the top bits of @values, so that sign bits line up whatever the width. */
static gboolean
read_high (const StokerGraphArray *array, guint64 first, gsize count, guint64 *values, GError **error)
{
  guint width = stoker_dtype_bits (array->tensor.dtype) / 8;
  if (!stoker_graph_array_read (array, first * width, count * width, values, error))
    return FALSE;
  for (gsize i = count; width < sizeof *values && i-- > 0;) {
    guint64 bits = 0;
    memcpy (&bits, (guint8 *)values + i * width, sizeof bits);
    values[i] = GUINT64_FROM_LE (bits) << (64 - 8 * width);
  }
  return TRUE;
}

gboolean
stoker_graph_array_read_integers (const StokerGraphArray *array, guint64 first, gsize count, gint64 *values,
                                  GError **error)
{
  if (!read_high (array, first, count, (guint64 *)values, error))
    return FALSE;
  guint shift = 64 - stoker_dtype_bits (array->tensor.dtype);
  gboolean has_sign = kind_of (array->tensor.dtype) == KIND_SIGNED;
  for (gsize i = 0; (shift || !has_sign) && i < count; i++)
    values[i] =
        has_sign ? values[i] >> shift : (gint64)MIN ((guint64)values[i] >> shift, (guint64)G_MAXINT64);
  return TRUE;
}

gboolean
stoker_graph_array_check_integers (const StokerGraphArray *array, const char *what, GError **error)
{
  Kind kind = kind_of (array->tensor.dtype);
  /* An empty list of NumPy's is float64. */
  return kind == KIND_SIGNED || kind == KIND_UNSIGNED || !stoker_tensor_bytes (&array->tensor)
         || stoker_fail (error, STOKER_ERROR_DAMAGED, array->origin,
                         "has the type %s, but %s must be integers", stoker_dtype_name (array->tensor.dtype),
                         what);
}

/* The bits of infinity, as read_high() gives them. */
static guint64
infinity_of (StokerDtype dtype)
{
  guint exponent_bits = dtype == STOKER_DTYPE_F16 ? 5 : dtype == STOKER_DTYPE_F64 ? 11 : 8;
  return TOP_BIT - (TOP_BIT >> exponent_bits);
}

guint64 *
stoker_graph_array_sort_keys (const StokerGraphArray *array, GError **error)
{
  gsize count = stoker_graph_array_rows (array);
  g_autofree guint64 *keys = g_new0 (guint64, count + 1);
  if (!read_high (array, 0, count, keys, error))
    return NULL;
  Kind kind = kind_of (array->tensor.dtype);
  guint64 infinity = infinity_of (array->tensor.dtype);
  for (gsize i = 0; kind != KIND_UNSIGNED && i < count; i++) {
    guint64 magnitude = keys[i] & ~TOP_BIT;
    if (kind == KIND_SIGNED)
      keys[i] ^= TOP_BIT;
    else if (magnitude > infinity)
      keys[i] = G_MAXUINT64;
    else
      keys[i] = keys[i] & TOP_BIT ? TOP_BIT - magnitude : TOP_BIT + magnitude;
  }
  return g_steal_pointer (&keys);
}
