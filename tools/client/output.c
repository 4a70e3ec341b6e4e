/* Arguments in, and errors, JSON and progress out. */
#include "tools/client/client.h"

int
stoker_cli_report (const GError *error)
{
  fprintf (stderr, "stoker: %s\n", error->message);
  return g_error_matches (error, STOKER_ERROR, STOKER_ERROR_USAGE) ? STOKER_EXIT_USAGE : STOKER_EXIT_FAILURE;
}

int
stoker_cli_usage_error (const char *command, const char *problem)
{
  g_autoptr (GError) error = NULL;
  stoker_fail (&error, STOKER_ERROR_USAGE, command, "%s; see `stoker %s --help`", problem, command);
  return stoker_cli_report (error);
}

GStrv
stoker_cli_parse (const char *command, char **words, const GOptionEntry *entries)
{
  g_autoptr (GOptionContext) context = g_option_context_new (NULL);
  g_auto (GStrv) operands = NULL;
  const GOptionEntry rest[] = {
    { G_OPTION_REMAINING, .arg = G_OPTION_ARG_FILENAME_ARRAY, .arg_data = &operands }, { 0 }
  };
  g_option_context_set_help_enabled (context, FALSE);
  g_option_context_add_main_entries (context, entries, NULL);
  g_option_context_add_main_entries (context, rest, NULL);

  g_auto (GStrv) arguments = g_strdupv (words - 1); /* the command's name stands for the program's */
  g_autoptr (GError) error = NULL;
  if (g_option_context_parse_strv (context, &arguments, &error))
    return operands ? g_steal_pointer (&operands) : g_new0 (char *, 1);
  stoker_cli_usage_error (command, error->message);
  return NULL;
}

void
stoker_cli_print_json (const json_t *value)
{
  json_dumpf (value, stdout, JSON_REAL_PRECISION (9));
  putchar ('\n');
}

void
stoker_cli_draw_progress (guint64 done, guint64 total)
{
  static const char full[] = "##############################";
  const int width = sizeof full - 1;
  if (!isatty (STDERR_FILENO))
    return;
  double share = total ? MIN ((double)done / (double)total, 1) : 1;
  g_autofree char *done_text = stoker_size_format (done);
  g_autofree char *total_text = stoker_size_format (total);
  fprintf (stderr, "\r[%-*.*s] %3.0f%%  %s of %s\033[K", width, (int)(share * width), full, 100 * share,
           done_text, total_text);
}

void
stoker_cli_clear_progress (void)
{
  if (isatty (STDERR_FILENO))
    fputs ("\r\033[K", stderr);
}

char *
stoker_cli_size (const json_t *object, const char *key)
{
  return stoker_size_format (json_integer_value (json_object_get (object, key)));
}

char *
stoker_cli_text (const json_t *object, const char *key)
{
  const char *text = json_string_value (json_object_get (object, key));
  return stoker_text_printable (text ? text : "");
}
