/* The commands that work on paths: inspect, warm, evict, refresh and plan. */
#include "tools/cli/targets.h"

/* Sums the counts, and joins the lists, of one more mount's answer. */
static void
merge (json_t *total, json_t *answer)
{
  const char *key = NULL;
  json_t *value = NULL;
  json_object_foreach (answer, key, value) {
    json_t *so_far = json_object_get (total, key);
    if (json_is_integer (so_far))
      json_integer_set (so_far, json_integer_value (so_far) + json_integer_value (value));
    else if (json_is_array (so_far))
      json_array_extend (so_far, value);
    else
      json_object_set (total, key, value);
  }
}

/* Sends @request, which it frees, to each mount that has paths. A failure is reported, and the rest go on. */
static json_t *
ask_all (const StokerTargets *targets, json_t *request, int *status)
{
  g_autoptr (json_t) owned = request;
  json_t *total = json_pack ("{s:o}", "failures", json_copy (targets->strays));
  *status = 0;
  for (guint i = 0; i < targets->all->len; i++) {
    const StokerTarget *target = targets->all->pdata[i];
    g_autoptr (GError) error = NULL;
    g_autoptr (json_t) answer =
        target->paths->len ? stoker_cli_ask (target->mount, json_incref (owned), target->paths, &error)
                           : NULL;
    if (error)
      *status = stoker_cli_report (error);
    if (answer)
      merge (total, answer);
  }

  const json_t *failures = json_object_get (total, "failures");
  for (gsize i = 0; i < json_array_size (failures); i++) {
    g_autofree char *path = stoker_cli_text (json_array_get (failures, i), "path");
    g_autofree char *cause = stoker_cli_text (json_array_get (failures, i), "cause");
    fprintf (stderr, "stoker: %s: %s\n", path, cause);
    *status = STOKER_EXIT_FAILURE;
  }
  return total;
}

/* Prints "VERB N files, SIZE" if there were any, with the size under @size_key. */
static void
print_outcome (json_t *total, gboolean as_json, const char *verb, const char *size_key)
{
  if (size_key) /* no mount was asked if the list was empty */
    json_object_update_missing_new (total,
                                    json_pack ("{s:i, s:i, s:i}", "files", 0, "bytes", 0, size_key, 0));
  json_int_t files = json_integer_value (json_object_get (total, "files"));
  g_autofree char *size = size_key ? stoker_cli_size (total, size_key) : NULL;
  if (as_json)
    stoker_cli_print_json (total);
  else if (verb && files && isatty (STDOUT_FILENO))
    printf ("%s %s of %" JSON_INTEGER_FORMAT " file%s\n", verb, size, files, files == 1 ? "" : "s");
}

static int
run_on_paths (const char *command, char **words, const char *verb, const char *size_key)
{
  gboolean as_json = FALSE, pin = FALSE, partial = FALSE;
  g_autofree char *list = NULL;
  GOptionEntry entries[] = { { "json", .arg_data = &as_json },
                             { "from", .arg = G_OPTION_ARG_FILENAME, .arg_data = &list },
                             { "pin", .arg_data = &pin },
                             { "partial", .arg_data = &partial },
                             { 0 } };
  if (!g_str_equal (command, "warm"))
    entries[2] = (GOptionEntry){ 0 };
  g_auto (GStrv) operands = stoker_cli_parse (command, words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (!operands[0] && !list)
    return stoker_cli_usage_error (command, "needs a path");

  /* With a list, a lone mountpoint says which mount the list is for, and is not itself taken whole. */
  g_autoptr (StokerMount) home =
      list && operands[0] && !operands[1] ? stoker_cli_find_mount (operands[0], TRUE, NULL) : NULL;
  g_autoptr (StokerTargets) targets = stoker_targets_new (home);
  g_autoptr (GError) error = NULL;
  for (char **path = operands; *path && !home; path++)
    stoker_targets_add (targets, *path);
  if (list && !stoker_targets_add_list (targets, list, &error))
    return stoker_cli_report (error);

  int status = 0;
  g_autoptr (json_t) total = ask_all (
      targets, json_pack ("{s:s, s:b, s:b}", "command", command, "pin", pin, "partial", partial), &status);
  print_outcome (total, as_json, verb, size_key);
  return status;
}

int
stoker_cli_warm (char **words)
{
  return run_on_paths ("warm", words, "Cached", "cached_bytes");
}

int
stoker_cli_evict (char **words)
{
  return run_on_paths ("evict", words, "Evicted", "evicted_bytes");
}

int
stoker_cli_refresh (char **words)
{
  return run_on_paths ("refresh", words, NULL, NULL);
}

int
stoker_cli_plan (char **words)
{
  gboolean as_json = FALSE;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json }, { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("plan", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (!operands[0] || g_strv_length (operands) > 2)
    return stoker_cli_usage_error ("plan", "needs a mountpoint, and at most one list");

  g_autoptr (GError) error = NULL;
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (operands[0], FALSE, &error);
  g_autoptr (StokerTargets) targets = mount ? stoker_targets_new (mount) : NULL;
  if (!targets || !stoker_targets_add_list (targets, operands[1] ? operands[1] : "-", &error))
    return stoker_cli_report (error);

  int status = 0;
  g_autoptr (json_t) total = ask_all (targets, json_pack ("{s:s}", "command", "plan"), &status);
  print_outcome (total, as_json, "Planned", "bytes");
  return status;
}

static void
print_inspection (const json_t *facts)
{
  static const char *const sizes[][2] = { { "Pinned", "pinned_bytes" },
                                          { "Hits", "hit_bytes" },
                                          { "Misses", "miss_bytes" },
                                          { "Prefetch", "prefetched_bytes" } };
  g_autofree char *path = stoker_cli_text (facts, "path");
  g_autofree char *klass = stoker_cli_text (facts, "class");
  g_autofree char *pattern = stoker_cli_text (facts, "pattern");
  g_autofree char *cached = stoker_cli_size (facts, "cached_bytes");
  g_autofree char *size = stoker_cli_size (facts, "bytes");
  printf ("%s\n  Class     %s\n  Pattern   %s\n  Cached    %s of %s (%.0f%%)\n", path, klass, pattern, cached,
          size, 100 * json_number_value (json_object_get (facts, "cached_fraction")));
  for (gsize i = 0; i < G_N_ELEMENTS (sizes); i++) {
    g_autofree char *amount = stoker_cli_size (facts, sizes[i][1]);
    printf ("  %-9s %s\n", sizes[i][0], amount);
  }
}

int
stoker_cli_inspect (char **words)
{
  gboolean as_json = FALSE;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json }, { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("inspect", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) != 1)
    return stoker_cli_usage_error ("inspect", "needs one path");

  int status = 0;
  g_autoptr (StokerTargets) targets = stoker_targets_new (NULL);
  stoker_targets_add (targets, operands[0]);
  g_autoptr (json_t) facts = ask_all (targets, json_pack ("{s:s}", "command", "inspect"), &status);
  if (status && !json_integer_value (json_object_get (facts, "files")))
    return status;
  json_object_set_new (facts, "path", stoker_json_text (operands[0]));
  if (as_json)
    stoker_cli_print_json (facts);
  else
    print_inspection (facts);
  return status;
}
