/* The status of several mounts at once, and stoker status --prometheus. */
#include "daemon/protocol/prometheus.h"
#include "tools/cli/cli.h"

static json_t *
ask_status (const StokerMount *mount, GError **error)
{
  return stoker_cli_ask (mount, json_pack ("{s:s}", "command", "status"), NULL, error);
}

json_t *
stoker_cli_gather_reports (const char *path, GError **error)
{
  if (path) {
    g_autoptr (StokerMount) mount = stoker_cli_find_mount (path, FALSE, error);
    json_t *report = mount ? ask_status (mount, error) : NULL;
    return report ? json_pack ("[o]", report) : NULL;
  }

  json_t *reports = json_array ();
  g_autoptr (GPtrArray) mounts = stoker_mounts_list ();
  g_autoptr (GHashTable) seen = g_hash_table_new (g_str_hash, g_str_equal); /* a bind has its mount's name */
  for (guint i = 0; i < mounts->len; i++) {
    const StokerMount *mount = mounts->pdata[i];
    if (mount->is_stoker && stoker_mount_is_open_to_caller (mount) && g_hash_table_add (seen, mount->name))
      json_array_append_new (reports, ask_status (mount, NULL));
  }
  return reports;
}

int
stoker_cli_print_metrics (const char *path)
{
  g_autoptr (GError) error = NULL;
  g_autoptr (json_t) reports = stoker_cli_gather_reports (path, &error);
  if (!reports)
    return stoker_cli_report (error);
  g_autofree char *text = stoker_prometheus_format (reports);
  fputs (text, stdout);
  return 0;
}
