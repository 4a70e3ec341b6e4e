#include "tools/cli/node/checks.h"

static const char *const verdict_names[] = {
  [STOKER_FINE] = "ok", [STOKER_WARNING] = "warning", [STOKER_FAILURE] = "failure"
};

void
stoker_checks_add (json_t *checks, const char *name, StokerVerdict verdict, const char *fix,
                   const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *finding = g_strdup_vprintf (format, arguments);
  va_end (arguments);
  json_array_append_new (checks, json_pack ("{s:s, s:s, s:o, s:o}", "name", name, "result",
                                            verdict_names[verdict], "finding", stoker_json_text (finding),
                                            "fix", stoker_json_text (verdict == STOKER_FINE ? NULL : fix)));
}

gboolean
stoker_checks_have_failed (const json_t *checks)
{
  for (gsize i = 0; i < json_array_size (checks); i++)
    if (g_str_equal (json_string_value (json_object_get (json_array_get (checks, i), "result")),
                     verdict_names[STOKER_FAILURE]))
      return TRUE;
  return FALSE;
}

static void
print_check (const json_t *check)
{
  g_autofree char *name = stoker_cli_text (check, "name");
  g_autofree char *result = stoker_cli_text (check, "result");
  g_autofree char *finding = stoker_cli_text (check, "finding");
  g_autofree char *fix = stoker_cli_text (check, "fix");
  printf ("%-8s %-12s %s\n", result, name, finding);
  if (*fix)
    printf ("%-21s fix: %s\n", "", fix);
}

void
stoker_checks_print (const json_t *checks)
{
  for (gsize i = 0; i < json_array_size (checks); i++)
    print_check (json_array_get (checks, i));
}
