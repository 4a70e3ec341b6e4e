/* stoker reload. */
#include "tools/cli/node/node.h"

int
stoker_cli_reload (char **words)
{
  g_autofree char *config = NULL;
  const GOptionEntry entries[] = { { "config", .arg = G_OPTION_ARG_FILENAME, .arg_data = &config }, { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("reload", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;

  g_autoptr (StokerOptions) options = stoker_options_new ();
  g_autoptr (GPtrArray) places = g_ptr_array_new ();
  g_autoptr (GError) error = NULL;
  if (config && !stoker_options_parse (options, (char *[]){ "--config", config, NULL }, places, &error))
    return stoker_cli_report (error);
  const char *mountpoint = operands[0] ? operands[0] : options->mountpoint;
  if (!mountpoint || g_strv_length (operands) > 1)
    return stoker_cli_usage_error ("reload", "needs one mountpoint");

  g_autoptr (StokerMount) mount = stoker_cli_find_mount (mountpoint, TRUE, &error);
  g_autoptr (json_t) answer =
      mount ? stoker_cli_ask (mount, json_pack ("{s:s}", "command", "reload"), NULL, &error) : NULL;
  return answer ? 0 : stoker_cli_report (error);
}
