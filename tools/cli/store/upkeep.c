/* stoker verify and stoker compact. */
#include "lib/base/text.h"
#include "lib/export/verify.h"
#include "tools/cli/store/store.h"

static json_int_t
number_of (const json_t *object, const char *key)
{
  return json_integer_value (json_object_get (object, key));
}

static void
print_problem (const json_t *problem)
{
  g_autofree char *generations = stoker_cli_store_ranges (json_object_get (problem, "generations"));
  g_autofree char *tensor = stoker_cli_text (problem, "tensor"),
                  *message = stoker_cli_text (problem, "message");
  printf ("generation %s", generations);
  if (*tensor)
    printf (", tensor '%s', rows %lld to %lld", tensor, number_of (problem, "first_row"),
            number_of (problem, "end_row") - 1);
  printf ("\n  %s\n", message);
}

static void
print_verdict (const json_t *report)
{
  const json_t *problems = json_object_get (report, "problems"),
               *hidden = json_object_get (report, "hidden_files");
  for (gsize i = 0; i < json_array_size (problems); i++)
    print_problem (json_array_get (problems, i));
  for (gsize i = 0; i < json_array_size (hidden); i++) {
    g_autofree char *name = stoker_text_printable (json_string_value (json_array_get (hidden, i)));
    printf ("%s: a real file that a view hides in a mount; it goes stale, and can be removed\n", name);
  }
  g_autofree char *generations = stoker_cli_store_ranges (json_object_get (report, "generations"));
  g_autofree char *size = stoker_cli_size (report, "checked_bytes");
  if (!json_array_size (problems))
    printf ("whole: generation %s, %s checked\n", *generations ? generations : "none", size);
}

static int
complain (const char *path, const json_t *report, gboolean checked_all)
{
  g_autoptr (GError) error = NULL;
  json_int_t whole = number_of (report, "newest_whole_generation");
  fflush (stdout);
  if (whole)
    stoker_fail (&error, STOKER_ERROR_DAMAGED, path, "damaged; the newest whole generation is %lld", whole);
  else
    stoker_fail (&error, STOKER_ERROR_DAMAGED, path, "damaged%s",
                 checked_all ? "; no generation is whole" : "");
  return stoker_cli_report (error);
}

int
stoker_cli_verify (char **words)
{
  gboolean as_json = FALSE;
  guint64 generation = 0;
  g_autofree char *path = stoker_cli_store_parse_query ("verify", words, &generation, &as_json);
  if (!path)
    return STOKER_EXIT_USAGE;
  g_autoptr (GError) error = NULL;
  g_autoptr (StokerStore) store = stoker_cli_store_open (path, 0, &error);
  g_autoptr (json_t) report = store ? stoker_store_report (store, generation, &error) : NULL;
  stoker_cli_clear_progress ();
  if (!report)
    return stoker_cli_report (error);

  (as_json ? stoker_cli_print_json : print_verdict) (report);
  return json_is_true (json_object_get (report, "ok")) ? 0 : complain (path, report, !generation);
}

static void
print_compaction (const json_t *report, gint64 grace_seconds)
{
  g_autofree char *size = stoker_cli_size (report, "rewritten_bytes");
  g_autofree char *dropped = stoker_cli_store_ranges (json_object_get (report, "dropped_generations"));
  printf ("generation %lld has no deltas; %s rewritten, %lld files removed\n",
          number_of (report, "generation"), size, number_of (report, "removed_files"));
  if (*dropped)
    printf ("dropped generation %s\n", dropped);
  if (*dropped && grace_seconds)
    printf ("their files stay for readers; a compaction after %" G_GINT64_FORMAT
            " s, or one with --grace 0, removes them\n",
            grace_seconds);
}

int
stoker_cli_compact (char **words)
{
  gboolean as_json = FALSE;
  g_autofree char *number = NULL, *duration = NULL;
  const GOptionEntry entries[] = { { "keep", .arg = G_OPTION_ARG_FILENAME, .arg_data = &number },
                                   { "grace", .arg = G_OPTION_ARG_FILENAME, .arg_data = &duration },
                                   { "json", .arg_data = &as_json },
                                   { 0 } };
  g_auto (GStrv) paths = stoker_cli_store_parse ("compact", words, entries, 1, 1);
  if (!paths)
    return STOKER_EXIT_USAGE;
  g_autoptr (GError) error = NULL;
  guint64 keep = 0;
  gint64 grace = STOKER_DEFAULT_GRACE_SECONDS * STOKER_SECOND;
  if (!stoker_cli_store_number ("--keep", number, &keep, &error)
      || (duration && !stoker_duration_parse (duration, &grace)
          && !stoker_fail (&error, STOKER_ERROR_USAGE, "--grace", "'%s' is no duration", duration)))
    return stoker_cli_report (error);

  gint64 grace_seconds = (gint64)stoker_div_up (grace, STOKER_SECOND);
  g_autoptr (StokerStore) store = stoker_cli_store_open (paths[0], 0, &error);
  g_autofree char *text = store ? stoker_store_compact (store, keep, grace_seconds, &error) : NULL;
  stoker_cli_clear_progress ();
  if (!text)
    return stoker_cli_report (error);
  g_autoptr (json_t) report = json_loads (text, 0, NULL);
  if (as_json)
    stoker_cli_print_json (report);
  else
    print_compaction (report, grace_seconds);
  return 0;
}
