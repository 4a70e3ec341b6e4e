/* An array of a graph that is to be partitioned: in memory, or in a file that is read piece by piece. */
#pragma once

#include "lib/store/input.h"

typedef struct {
  StokerTensor tensor; /* its name is the attribute's key: "x" */
  char *origin;        /* for messages: its file, or its full name */
  const guint8 *memory;
  StokerInput *input; /* where @memory is NULL */
  gsize index;
  void *owned; /* freed with it */
} StokerGraphArray;

/* These copy @tensor, under the name @key. @memory and @input must outlive the result. */
StokerGraphArray *stoker_graph_array_in_memory (const StokerTensor *tensor, const char *key,
                                                const char *origin, const void *memory);
StokerGraphArray *stoker_graph_array_in_file (StokerInput *input, gsize index, const char *key,
                                              const char *origin);
/* Takes over @values, from g_malloc(). With no @columns, it has one dimension. */
StokerGraphArray *stoker_graph_array_take (const char *key, const char *origin, StokerDtype dtype,
                                           guint64 rows, guint64 columns, void *values);
void stoker_graph_array_free (StokerGraphArray *array);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerGraphArray, stoker_graph_array_free)

guint64 stoker_graph_array_rows (const StokerGraphArray *array);
/* "(3, 4)" */
char *stoker_graph_array_shape_text (const StokerGraphArray *array);
/* Has it one item in each row, of a type that has an order? */
gboolean stoker_graph_array_is_ordered_column (const StokerGraphArray *array);

/* Any thread. */
gboolean stoker_graph_array_read (const StokerGraphArray *array, guint64 offset, gsize size, void *buffer,
                                  GError **error);

/* Reads @count integers from item @first on. Unsigned ones beyond gint64 become its largest. */
gboolean stoker_graph_array_read_integers (const StokerGraphArray *array, guint64 first, gsize count,
                                           gint64 *values, GError **error);
/* Fails unless it has an integer type. @what are its items: "node ids". */
gboolean stoker_graph_array_check_integers (const StokerGraphArray *array, const char *what, GError **error);

/* For an ordered column: a number for each row that compares as its value does, with NaN last. */
guint64 *stoker_graph_array_sort_keys (const StokerGraphArray *array, GError **error);
