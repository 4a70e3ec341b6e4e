/* A generation as one safetensors file. */
#include "lib/store/layout.h"

#define ALIGNMENT 4096

static void
append_metadata (GString *text, const json_t *metadata)
{
  /* transformers refuses a file whose format is not named. */
  const char *format = stoker_json_c_string (json_object_get (metadata, "format")), *key = NULL;
  const json_t *value = NULL;
  g_string_append (text, "\"__metadata__\":{\"format\":");
  stoker_json_append_string (text, format ? format : "pt");
  json_object_foreach ((json_t *)metadata, key, value) {
    if (g_str_equal (key, "format") || !stoker_json_c_string (value))
      continue;
    stoker_json_append_string (g_string_append_c (text, ','), key);
    stoker_json_append_string (g_string_append_c (text, ':'), stoker_json_c_string (value));
  }
  g_string_append_c (text, '}');
}

static void
append_tensor (GString *text, const StokerPart *part, guint64 offset)
{
  guint64 room[STOKER_MAX_DIMS + 1];
  StokerTensor shown = stoker_part_tensor (part, FALSE, room);
  if (shown.dtype == STOKER_DTYPE_C128) {
    shown.dtype = STOKER_DTYPE_F64;
    room[shown.ndim++] = 2;
  }
  stoker_json_append_string (g_string_append_c (text, ','), shown.name);
  stoker_json_append_string (g_string_append (text, ":{\"dtype\":"), stoker_dtype_name (shown.dtype));
  stoker_json_append_shape (g_string_append (text, ",\"shape\":"), &shown);
  stoker_json_append_count (g_string_append (text, ",\"data_offsets\":["), offset);
  stoker_json_append_count (g_string_append_c (text, ','), offset + stoker_part_bytes (part));
  g_string_append (text, "]}");
}

StokerView *
stoker_safetensors_view (StokerSnapshot *snapshot, StokerShard shard)
{
  gsize count = 0, placed = 0;
  const StokerTensor *tensors = stoker_snapshot_tensors (snapshot, &count);
  g_autofree StokerPart *parts = g_new0 (StokerPart, count);
  g_autoptr (GString) text = g_string_new ("{");
  append_metadata (text, stoker_snapshot_member (snapshot, "metadata"));

  /* There may be no gaps, so the wider types go first to keep every tensor aligned. */
  guint64 offset = 0;
  for (guint width = 16; width; width /= 2) {
    for (gsize i = 0; i < count; i++) {
      if (stoker_dtype_width (tensors[i].dtype) != width)
        continue;
      parts[placed] = stoker_part_of_shard (&tensors[i], shard);
      append_tensor (text, &parts[placed], offset);
      offset += stoker_part_bytes (&parts[placed++]);
    }
  }
  guint64 length = stoker_round_up (sizeof length + text->len + 1, ALIGNMENT) - sizeof length;
  g_string_append_printf (text, "}%*s", (int)(length - text->len - 1), "");

  StokerView *view = stoker_view_new (snapshot);
  stoker_view_add_bytes (view, &length, sizeof length);
  stoker_view_add_bytes (view, text->str, text->len);
  for (gsize i = 0; i < placed; i++)
    stoker_view_add_part (view, &parts[i]);
  return view;
}
