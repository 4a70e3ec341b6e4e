#include "daemon/protocol/unsent.h"

#include "lib/base/text.h"

#define MOST_TOLD 20

char *
stoker_drain_complaint (const json_t *report)
{
  const json_t *unsent = json_object_get (report, "unsent");
  json_int_t count = json_integer_value (json_object_get (report, "unsent_count"));
  if (!count)
    return NULL;
  GString *text = g_string_new (NULL);
  g_string_printf (text, "%d %s not on the share; %s:", (int)count, count == 1 ? "change is" : "changes are",
                   json_string_value (json_object_get (report, "advice")));
  for (gsize i = 0; i < MIN (json_array_size (unsent), MOST_TOLD); i++) {
    const json_t *entry = json_array_get (unsent, i);
    const char *cause = json_string_value (json_object_get (entry, "cause"));
    g_autofree char *path = stoker_text_printable (json_string_value (json_object_get (entry, "path")));
    g_string_append_printf (text, "\n  %s %s%s%s", json_string_value (json_object_get (entry, "action")),
                            path, cause ? ": " : "", cause ? cause : "");
  }
  json_int_t told = (json_int_t)MIN (json_array_size (unsent), MOST_TOLD);
  if (count > told)
    g_string_append_printf (text, told ? "\n  and %d more" : "\n  %d of other users", (int)(count - told));
  return g_string_free (text, FALSE);
}
