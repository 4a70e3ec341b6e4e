/* What is known of dtypes and shapes. */
#pragma once

#include "lib/base/base.h"

#include <stoker.h>

G_STATIC_ASSERT (G_BYTE_ORDER == G_LITTLE_ENDIAN);

/* No tensor has more items, so sizes and offsets cannot overflow. */
#define STOKER_MAX_ITEMS ((guint64)1 << 56)

/* The type as NumPy and bigfile spell it, without a byte order: "f4". What they lack is unsigned integers. */
const char *stoker_dtype_typestr (StokerDtype dtype);
/* The bytes of one such item. */
guint stoker_dtype_width (StokerDtype dtype);
/* STOKER_DTYPE_NONE if no dtype is this @kind and @width. */
StokerDtype stoker_dtype_of_kind (char kind, guint64 width);

/* Checks the name, the dtype and the shape, and fails with @code. */
gboolean stoker_tensor_check (const StokerTensor *tensor, int code, GError **error);
gboolean stoker_tensor_check_name (const char *name, int code, GError **error);
/* Is the first dimension the number of rows? */
gboolean stoker_tensor_has_rows (const StokerTensor *tensor);
/* Do they differ in nothing but their names and their numbers of rows? */
gboolean stoker_tensor_same_rows (const StokerTensor *a, const StokerTensor *b);
/* "F32 [5, 3]" */
char *stoker_tensor_describe (const StokerTensor *tensor);

/* The copy's name and shape lie in one allocation, which stoker_tensor_clear() frees. */
StokerTensor stoker_tensor_copy (const StokerTensor *tensor);
void stoker_tensor_clear (StokerTensor *copy);
/* Changes a copy, if its first dimension is the number of rows. */
void stoker_tensor_set_rows (StokerTensor *copy, guint64 rows);

/* @total * @index / @count, without overflow: where the @index-th of @count even shares begins. */
static inline guint64
stoker_even_split (guint64 total, guint64 index, guint64 count)
{
  return (guint64)((unsigned __int128)total * index / count);
}
