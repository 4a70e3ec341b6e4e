/* JSON that is bounded when read, and the same in every release when written. */
#pragma once

#include "lib/store/tensor.h"

#include <jansson.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC (json_t, json_decref)

/* Returns an object. Refuses nesting past @max_depth before it allocates. */
json_t *stoker_json_parse (const char *text, gsize size, guint max_depth, int code, const char *subject,
                           GError **error);

/* A tree takes up to eighty times the room of its text. These walk the text instead, and allocate nothing.
 * They check only as much of it as it takes to find where each value ends. */
typedef struct {
  const char *at;
  gsize size;
} StokerJsonText;

/* The most memory that parsing it takes. */
guint64 stoker_json_cost (StokerJsonText text);
/* Makes @text, which is an array or an object as @opener says, into what lies between its brackets. */
gboolean stoker_json_enter (StokerJsonText *text, char opener);
/* Takes the next value off @inside; in an object, keys and values in turn. FALSE at the end, where the size
 * of
 * @inside is 0, or where it is malformed. */
gboolean stoker_json_next (StokerJsonText *inside, StokerJsonText *value);
/* The member of an object whose @key needs no escapes. FALSE if it has none or several, or is malformed. */
gboolean stoker_json_member (StokerJsonText object, const char *key, StokerJsonText *value);
/* NULL if it is malformed, or nests past @max_depth. */
json_t *stoker_json_parse_value (StokerJsonText text, guint max_depth);

/* FALSE unless @value is an integer from 0 to @max. */
gboolean stoker_json_natural (const json_t *value, guint64 max, guint64 *count);
/* NULL unless @value is a string without a NUL. */
const char *stoker_json_c_string (const json_t *value);
/* Fills in a tensor that borrows @name and @room, and checks it. */
gboolean stoker_json_tensor (const char *name, const json_t *dtype, const json_t *shape,
                             guint64 room[STOKER_MAX_DIMS], StokerTensor *tensor, GError **error);

/* Compact text, for g_free(). */
char *stoker_json_dump (const json_t *value);
void stoker_json_append_string (GString *out, const char *text);
void stoker_json_append_count (GString *out, guint64 count);
void stoker_json_append_shape (GString *out, const StokerTensor *tensor);
