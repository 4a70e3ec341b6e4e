/* What mount(8) runs for a filesystem of type stoker: SOURCE MOUNTPOINT [-sfnv] [-o OPTIONS] [-t TYPE]. */
#include "tools/cli/node/node.h"

enum { EXIT_INCORRECT_INVOCATION = 1, EXIT_MOUNT_FAILURE = 32 }; /* mount(8)'s */

/* These are for mount(8) or systemd, or are what a Stoker mount does in any case. */
static gboolean
is_not_ours (const char *option)
{
  return !*option
         || g_regex_match_simple ("^(defaults|rw|nofail|_netdev|exec|async|silent|loud|nomand"
                                  "|(no)?(auto|users?|owner|group|dev|suid|iversion|lazytime)"
                                  "|(no)?(|dir|rel|strict)atime|([xX]-|comment=|user=|u?helper=).*)$",
                                  option, G_REGEX_RAW, 0);
}

/* A comma between double quotes belongs to the value, as in mount(8). */
static void
add_options (GPtrArray *flags, const char *list)
{
  g_autoptr (GString) option = g_string_new (NULL);
  for (gboolean quoted = FALSE;; list++) {
    if (*list == '"') {
      quoted = !quoted;
    } else if (*list && (*list != ',' || quoted)) {
      g_string_append_c (option, *list);
    } else {
      if (!is_not_ours (option->str))
        g_ptr_array_add (
            flags, g_strconcat ("--", g_str_equal (option->str, "ro") ? "read-only" : option->str, NULL));
      g_string_truncate (option, 0);
    }
    if (!*list)
      return;
  }
}

/* `mount -a` knows a mounted line by its source, which the mount table does not show. */
static gboolean
is_mounted_already (const char *source, const char *mountpoint)
{
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (mountpoint, TRUE, NULL);
  g_autoptr (json_t) status =
      mount ? stoker_cli_ask (mount, json_pack ("{s:s}", "command", "status"), NULL, NULL) : NULL;
  g_autofree char *resolved = stoker_mount_resolve_path (source);
  g_autoptr (json_t) wanted = stoker_json_text (resolved);
  return json_equal (wanted, json_object_get (status, "source"));
}

int
stoker_cli_mount_helper (char **words)
{
  gboolean only_pretends = FALSE, ignored = FALSE;
  g_auto (GStrv) lists = NULL;
  g_autofree char *type = NULL;
  const GOptionEntry entries[] = {
    { "options", 'o', .arg = G_OPTION_ARG_FILENAME_ARRAY, .arg_data = &lists },
    { "type", 't', .arg = G_OPTION_ARG_FILENAME, .arg_data = &type },
    { "fake", 'f', .arg_data = &only_pretends },
    { "sloppy", 's', .arg_data = &ignored },
    { "no-mtab", 'n', .arg_data = &ignored },
    { "verbose", 'v', .arg_data = &ignored },
    { 0 },
  };
  g_auto (GStrv) operands = stoker_cli_parse ("mount", words, entries);
  if (!operands)
    return EXIT_INCORRECT_INVOCATION;
  if (only_pretends)
    return 0;

  g_autoptr (GPtrArray) flags = g_ptr_array_new_with_free_func (g_free);
  for (char **list = lists; list && *list; list++)
    add_options (flags, *list);
  g_ptr_array_add (flags, g_strdup ("--"));
  for (char **operand = operands; *operand; operand++)
    g_ptr_array_add (flags, g_strdup (*operand));
  g_ptr_array_add (flags, NULL);

  g_autoptr (StokerOptions) options = stoker_options_new ();
  g_autoptr (GPtrArray) places = g_ptr_array_new ();
  if (stoker_options_parse (options, (char **)flags->pdata, places, NULL) && places->len == 2
      && is_mounted_already (places->pdata[0], places->pdata[1]))
    return 0;
  int status = stoker_cli_mount ((char **)flags->pdata);
  return status == STOKER_EXIT_USAGE ? EXIT_INCORRECT_INVOCATION : status ? EXIT_MOUNT_FAILURE : 0;
}
