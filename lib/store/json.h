/* JSON that is bounded when read, and the same in every release when written. */
#pragma once

#include "lib/store/tensor.h"

#include <jansson.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC (json_t, json_decref)

/* Returns an object. Refuses nesting past @max_depth before it allocates. */
json_t *stoker_json_parse (const char *text, gsize size, guint max_depth, int code, const char *subject,
                           GError **error);
/* FALSE unless @value is an integer from 0 to @max. */
gboolean stoker_json_natural (const json_t *value, guint64 max, guint64 *count);
/* NULL unless @value is a string without a NUL. */
const char *stoker_json_c_string (const json_t *value);
/* Fills in a tensor that borrows @name and @room, and checks it. */
gboolean stoker_json_tensor (const char *name, const json_t *dtype, const json_t *shape,
                             guint64 room[STOKER_MAX_DIMS], StokerTensor *tensor, GError **error);
json_t *stoker_json_shape (const StokerTensor *tensor);

/* Compact text, for g_free(). */
char *stoker_json_dump (const json_t *value);
void stoker_json_append_string (GString *out, const char *text);
void stoker_json_append_count (GString *out, guint64 count);
void stoker_json_append_shape (GString *out, const StokerTensor *tensor);
