/* stoker sync, and the drain that comes before the end of a mount. */
#include "daemon/protocol/unsent.h"
#include "lib/base/path.h"
#include "lib/base/text.h"
#include "tools/cli/cli.h"

gboolean
stoker_cli_tell_of_unsent (const json_t *report)
{
  g_autofree char *complaint = stoker_drain_complaint (report);
  if (complaint)
    fprintf (stderr, "stoker: %s\n", complaint);
  return !complaint;
}

json_t *
stoker_cli_drain (const StokerMount *mount)
{
  g_autoptr (GPtrArray) none = g_ptr_array_new ();
  return stoker_cli_ask (mount, json_pack ("{s:s, s:b}", "command", "sync", "leaves", TRUE), none, NULL);
}

/* A path may be one of the mount's, or of the source's, as the errors name it, or relative to the mountpoint.
 */
static char *
path_inside (const StokerMount *mount, const char *source, const char *given, GError **error)
{
  g_autofree char *absolute = g_canonicalize_filename (given, NULL);
  g_autofree char *dir = g_path_get_dirname (absolute);
  g_autofree char *resolved_dir = stoker_mount_resolve_path (dir);
  g_autofree char *resolved = stoker_path_join (resolved_dir, stoker_path_name (absolute));
  g_autofree char *from_top = g_canonicalize_filename (given, mount->mountpoint);
  const char *inside = stoker_path_below (resolved, mount->mountpoint);
  inside = inside ? inside : stoker_path_below (resolved, source);
  inside = inside ? inside : stoker_path_below (from_top, mount->mountpoint);
  if (!inside)
    stoker_fail (error, STOKER_ERROR_FAILED, given, "does not lie in the mount %s", mount->mountpoint);
  return g_strdup (inside);
}

static GPtrArray *
paths_inside (const StokerMount *mount, char **given, GError **error)
{
  g_autoptr (GPtrArray) paths = g_ptr_array_new_with_free_func (g_free);
  g_autoptr (json_t) status =
      given ? stoker_cli_ask (mount, json_pack ("{s:s}", "command", "status"), NULL, NULL) : NULL;
  const char *source = json_string_value (json_object_get (status, "source"));
  for (; given && *given; given++) {
    char *path = path_inside (mount, source ? source : mount->mountpoint, *given, error);
    if (!path)
      return NULL;
    g_ptr_array_add (paths, path);
  }
  return g_steal_pointer (&paths);
}

int
stoker_cli_sync (char **words)
{
  gboolean as_json = FALSE, is_alone = FALSE, forces = FALSE;
  g_auto (GStrv) set_aside = NULL;
  g_autofree char *timeout_text = NULL;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json },
                                   { "alone", .arg_data = &is_alone },
                                   { "force", .arg_data = &forces },
                                   { "set-aside", .arg = G_OPTION_ARG_FILENAME_ARRAY,
                                     .arg_data = &set_aside },
                                   { "timeout", .arg = G_OPTION_ARG_FILENAME, .arg_data = &timeout_text },
                                   { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("sync", words, entries);
  gint64 timeout = 0;
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) != 1)
    return stoker_cli_usage_error ("sync", "needs one mountpoint");
  if (timeout_text && !stoker_duration_parse (timeout_text, &timeout))
    return stoker_cli_usage_error ("sync", "--timeout needs a duration, such as 90s, 5m or 1h");

  g_autoptr (GError) error = NULL;
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (operands[0], FALSE, &error);
  g_autoptr (GPtrArray) paths = mount ? paths_inside (mount, set_aside, &error) : NULL;
  if (!paths)
    return stoker_cli_report (error);
  json_t *request = json_pack ("{s:s, s:b, s:b, s:o*}", "command", "sync", "alone", is_alone, "force", forces,
                               "timeout", timeout_text ? json_integer (timeout) : NULL);
  g_autoptr (json_t) report = stoker_cli_ask (mount, request, paths, &error);
  if (!report)
    return stoker_cli_report (error);
  if (as_json)
    stoker_cli_print_json (report);
  gboolean is_as_made = stoker_cli_tell_of_notes (mount, report);
  return stoker_cli_tell_of_unsent (report) && is_as_made ? 0 : STOKER_EXIT_FAILURE;
}
