/* The header of NumPy's .npy files. It is parsed, and never evaluated. */
#pragma once

#include "lib/store/tensor.h"

#define STOKER_NPY_MAGIC "\x93NUMPY"
#define STOKER_MAX_NPY_HEADER (16 * STOKER_KIB)

typedef struct {
  StokerDtype dtype;
  guint ndim;
  guint64 shape[STOKER_MAX_DIMS];
  gboolean big_endian, fortran_order;
  gsize size; /* the data follows */
} StokerNpyHeader;

/* @bytes are the file's first STOKER_MAX_NPY_HEADER, or all of it. */
gboolean stoker_npy_parse (const char *bytes, gsize size, StokerNpyHeader *header, const char *subject,
                           GError **error);
