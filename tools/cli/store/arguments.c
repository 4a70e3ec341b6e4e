/* What the commands on stores have in common. */
#include "tools/cli/store/store.h"

GStrv
stoker_cli_store_parse (const char *command, char **words, const GOptionEntry *entries, guint least,
                        guint most)
{
  g_auto (GStrv) operands = stoker_cli_parse (command, words, entries);
  guint count = operands ? g_strv_length (operands) : least;
  if (count >= least && count <= most)
    return g_steal_pointer (&operands);
  stoker_cli_usage_error (command, count < least ? "too few arguments" : "too many arguments");
  return NULL;
}

gboolean
stoker_cli_store_number (const char *flag, const char *text, guint64 *number, GError **error)
{
  g_autofree char *trimmed = text ? g_strstrip (g_strdup (text)) : NULL;
  return !text || g_ascii_string_to_unsigned (trimmed, 10, 1, G_MAXINT64, number, NULL)
         || stoker_fail (error, STOKER_ERROR_USAGE, flag, "'%s' is no whole number from 1 up", text);
}

char *
stoker_cli_store_parse_query (const char *command, char **words, guint64 *generation, gboolean *as_json)
{
  g_autofree char *number = NULL;
  const GOptionEntry entries[] = { { "generation", .arg = G_OPTION_ARG_FILENAME, .arg_data = &number },
                                   { "json", .arg_data = as_json },
                                   { 0 } };
  g_auto (GStrv) paths = stoker_cli_store_parse (command, words, entries, 1, 1);
  g_autoptr (GError) error = NULL;
  if (paths && !stoker_cli_store_number ("--generation", number, generation, &error))
    stoker_cli_report (error);
  return paths && !error ? g_strdup (paths[0]) : NULL;
}

static void
show_progress (uint64_t done, uint64_t total, void *data)
{
  static gint64 next;
  if (stoker_now () < next)
    return;
  next = stoker_now () + 100 * STOKER_MS;
  stoker_cli_draw_progress (done, total);
}

StokerStore *
stoker_cli_store_open (const char *path, unsigned flags, GError **error)
{
  StokerStore *store = stoker_store_open (path, flags, error);
  if (store)
    stoker_store_set_progress (store, show_progress, NULL);
  return store;
}

char *
stoker_cli_store_ranges (const json_t *numbers)
{
  GString *text = g_string_new (NULL);
  for (gsize i = 0, count = json_array_size (numbers); i < count; i++) {
    json_int_t first = json_integer_value (json_array_get (numbers, i)), last = first;
    for (; json_integer_value (json_array_get (numbers, i + 1)) == last + 1; i++)
      last++;
    g_string_append_printf (text, "%s%lld", text->len ? ", " : "", first);
    if (last > first)
      g_string_append_printf (text, "-%lld", last);
  }
  return g_string_free (text, FALSE);
}
