#include "lib/store/json.h"

static gboolean
nests_within (const char *text, gsize size, guint max_depth)
{
  gint64 depth = 0;
  gboolean quoted = FALSE;
  for (gsize i = 0; i < size && depth <= max_depth; i++) {
    if (text[i] == '"')
      quoted = !quoted;
    else if (quoted)
      i += text[i] == '\\';
    else
      depth += (text[i] == '[' || text[i] == '{') - (text[i] == ']' || text[i] == '}');
  }
  return depth <= max_depth;
}

json_t *
stoker_json_parse (const char *text, gsize size, guint max_depth, int code, const char *subject,
                   GError **error)
{
  if (!nests_within (text, size, max_depth)) {
    stoker_fail (error, code, subject, "the JSON nests more than %u deep", max_depth);
    return NULL;
  }
  json_error_t problem;
  g_autoptr (json_t) value = json_loadb (text, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
  if (json_is_object (value))
    return g_steal_pointer (&value);
  stoker_fail (error, code, subject, "no JSON object: %s", value ? "it is an array" : problem.text);
  return NULL;
}

json_t *
stoker_json_parse_value (StokerJsonText text, guint max_depth)
{
  return nests_within (text.at, text.size, max_depth) ? json_loadb (
             text.at, text.size, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, NULL)
                                                      : NULL;
}

/* Walking */

/* The prices are Jansson's, with malloc's overhead. A string is in the lexer's buffer too, which doubles. */
guint64
stoker_json_cost (StokerJsonText text)
{
  enum { OBJECT = 240, ARRAY = 144, VALUE = 104, BYTE = 3 };
  guint64 cost = VALUE + BYTE * (guint64)text.size;
  gboolean quoted = FALSE;
  for (gsize i = 0; i < text.size; i++) {
    char c = text.at[i];
    if (c == '"')
      quoted = !quoted;
    else if (quoted)
      i += c == '\\';
    else
      cost += c == '{' ? OBJECT : c == '[' ? ARRAY : c == ',' || c == ':' ? VALUE : 0;
  }
  return cost;
}

static StokerJsonText
trim (StokerJsonText text)
{
  while (text.size && g_ascii_isspace (*text.at))
    text = (StokerJsonText){ text.at + 1, text.size - 1 };
  while (text.size && g_ascii_isspace (text.at[text.size - 1]))
    text.size--;
  return text;
}

gboolean
stoker_json_enter (StokerJsonText *text, char opener)
{
  StokerJsonText whole = trim (*text);
  if (whole.size < 2 || *whole.at != opener || whole.at[whole.size - 1] != (opener == '[' ? ']' : '}'))
    return FALSE;
  *text = trim ((StokerJsonText){ whole.at + 1, whole.size - 2 });
  return TRUE;
}

gboolean
stoker_json_next (StokerJsonText *inside, StokerJsonText *value)
{
  gint64 depth = 0;
  gboolean quoted = FALSE;
  gsize end = 0;
  for (; end < inside->size && depth >= 0; end++) {
    char c = inside->at[end];
    if (c == '"')
      quoted = !quoted;
    else if (quoted)
      end += c == '\\';
    else if (!depth && (c == ',' || c == ':'))
      break;
    else
      depth += (c == '[' || c == '{') - (c == ']' || c == '}');
  }
  if (quoted || depth || end + 1 == inside->size)
    return FALSE;
  *value = trim ((StokerJsonText){ inside->at, end });
  if (!value->size)
    return FALSE;
  end = MIN (end + 1, inside->size);
  *inside = (StokerJsonText){ inside->at + end, inside->size - end };
  return TRUE;
}

gboolean
stoker_json_member (StokerJsonText object, const char *key, StokerJsonText *value)
{
  gsize length = strlen (key), count = 0;
  if (!stoker_json_enter (&object, '{'))
    return FALSE;
  for (StokerJsonText name, member;
       stoker_json_next (&object, &name) && stoker_json_next (&object, &member);) {
    if (name.size == length + 2 && *name.at == '"' && memcmp (name.at + 1, key, length) == 0) {
      *value = member;
      count++;
    }
  }
  return count == 1 && !object.size;
}

/* Values */

gboolean
stoker_json_natural (const json_t *value, guint64 max, guint64 *count)
{
  *count = json_integer_value (value);
  return json_is_integer (value) && json_integer_value (value) >= 0 && *count <= max;
}

const char *
stoker_json_c_string (const json_t *value)
{
  const char *text = json_string_value (value);
  return text && strlen (text) == json_string_length (value) ? text : NULL;
}

gboolean
stoker_json_tensor (const char *name, const json_t *dtype, const json_t *shape, guint64 room[STOKER_MAX_DIMS],
                    StokerTensor *tensor, GError **error)
{
  const char *dtype_name = stoker_json_c_string (dtype);
  *tensor = (StokerTensor){ name, room, json_array_size (shape), stoker_dtype_parse (dtype_name) };
  if (!stoker_tensor_check_name (name, STOKER_ERROR_UNSUPPORTED, error))
    return FALSE;
  if (!tensor->dtype)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, name, "unknown dtype '%.40s'",
                        dtype_name ? dtype_name : "");

  gboolean sound = json_is_array (shape);
  for (guint i = 0; sound && i < MIN (tensor->ndim, STOKER_MAX_DIMS); i++)
    sound = stoker_json_natural (json_array_get (shape, i), G_MAXINT64, &room[i]);
  if (!sound)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, name, "the shape is no list of sizes");
  return stoker_tensor_check (tensor, STOKER_ERROR_UNSUPPORTED, error);
}

static int
append_dumped (const char *text, size_t size, void *out)
{
  g_string_append_len (out, text, (gssize)size);
  return 0;
}

char *
stoker_json_dump (const json_t *value)
{
  GString *out = g_string_new (NULL);
  json_dump_callback (value, append_dumped, out, JSON_COMPACT);
  return g_string_free (out, FALSE);
}

void
stoker_json_append_string (GString *out, const char *text)
{
  g_string_append_c (out, '"');
  for (const char *at = text; *at; at++) {
    if ((guchar)*at < ' ') {
      g_string_append_printf (out, "\\u%04x", *at);
      continue;
    }
    if (*at == '"' || *at == '\\')
      g_string_append_c (out, '\\');
    g_string_append_c (out, *at);
  }
  g_string_append_c (out, '"');
}

void
stoker_json_append_count (GString *out, guint64 count)
{
  if (count >= 10)
    stoker_json_append_count (out, count / 10);
  g_string_append_c (out, (char)('0' + count % 10));
}

void
stoker_json_append_shape (GString *out, const StokerTensor *tensor)
{
  g_string_append_c (out, '[');
  for (guint i = 0; i < tensor->ndim; i++) {
    if (i)
      g_string_append_c (out, ',');
    stoker_json_append_count (out, tensor->shape[i]);
  }
  g_string_append_c (out, ']');
}
