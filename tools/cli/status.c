/* stoker status. */
#include "tools/cli/cli.h"

#define WAITING_SHARE 0.1 /* of recent time, above which a job counts as held up */

static double
number (const json_t *object, const char *key)
{
  return json_number_value (json_object_get (object, key));
}

static G_GNUC_PRINTF (2, 3) void print_row (const char *label, const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *text = g_strdup_vprintf (format, arguments);
  va_end (arguments);
  printf ("  %-9s %s\n", label, text);
}

char *
stoker_cli_advise_on_checks (const json_t *status)
{
  if (json_is_true (json_object_get (status, "waits_for_rights")))
    return g_strdup_printf (
        "%.0f opens of cached files waited %.1f s for the bucket to allow them; if its objects "
        "and rights do not change meanwhile, a longer --ttl, such as 24h, makes that rare",
        number (status, "checked_opens"), number (status, "check_seconds"));
  g_autofree char *path = stoker_cli_text (status, "suggested_stable");
  if (!*path)
    return NULL;
  g_autofree char *quoted = g_shell_quote (path);
  gboolean is_plain = g_regex_match_simple ("^[\\w./+-]+$", path, G_REGEX_RAW, 0);
  return g_strdup_printf (
      "%.0f opens of cached files waited %.1f s for the source to check them; if no other "
      "node changes them meanwhile, --stable %s ends that",
      number (status, "checked_opens"), number (status, "check_seconds"), is_plain ? path : quoted);
}

static void
print_waiting (const json_t *status)
{
  const json_t *recent = json_object_get (status, "recent");
  double seconds = MAX (number (recent, "seconds"), 0.001);
  double share = MIN (number (recent, "stall_seconds") / seconds, 1);
  g_autofree char *rate = stoker_size_format ((guint64)(number (recent, "source_read_bytes") / seconds));
  g_autofree char *total = stoker_cli_size (status, "source_read_bytes");
  print_row ("Waiting", "%s: readers waited for the source %.0f%% of the last %.0f s, and %.1f s in all",
             share >= WAITING_SHARE ? "YES" : "no", 100 * share, MAX (seconds, 1),
             number (status, "stall_seconds"));
  const json_t *call = json_object_get (status, "waiting_for");
  g_autofree char *operation = stoker_cli_text (call, "operation");
  g_autofree char *path = stoker_cli_text (call, "path");
  if (*path)
    print_row ("", "the source has not answered %s of %s for %.1f s", operation, path,
               number (call, "seconds"));
  g_autofree char *advice = stoker_cli_advise_on_checks (status);
  if (advice)
    print_row ("Checks", "%s", advice);
  print_row ("Source", "%s/s now, %s in all", rate, total);
  g_autofree char *taken = stoker_cli_size (status, "peer_read_bytes");
  g_autofree char *given = stoker_cli_size (status, "peer_served_bytes");
  if (number (status, "peers") + number (status, "peer_read_bytes") + number (status, "peer_served_bytes")
      > 0)
    print_row ("Peers", "%.0f joined; %s taken, %s given", number (status, "peers"), taken, given);
}

static void
print_cache (const json_t *status)
{
  g_autofree char *hit = stoker_cli_size (status, "hit_bytes");
  g_autofree char *pushed = stoker_cli_size (status, "pushed_bytes");
  g_autofree char *missed = stoker_cli_size (status, "miss_bytes");
  g_autofree char *prefetched = stoker_cli_size (status, "prefetched_bytes");
  g_autofree char *unused = stoker_cli_size (status, "prefetch_unused_bytes");
  g_autofree char *used = stoker_cli_size (status, "cache_bytes");
  g_autofree char *limit = stoker_cli_size (status, "cache_limit_bytes");
  g_autofree char *evicted = stoker_cli_size (status, "evicted_bytes");
  g_autofree char *dir = stoker_cli_text (status, "cache_dir");
  print_row ("Reads", "%s hit, %s pushed ahead, %s missed", hit, pushed, missed);
  print_row ("Prefetch", "%s, of which %s went unused", prefetched, unused);
  gsize disks = json_array_size (json_object_get (status, "cache_dirs"));
  g_autofree char *more = disks > 1 ? g_strdup_printf (" and %zu more", disks - 1) : NULL;
  print_row ("Cache", "%s of %s in %s%s; %s evicted", used, limit, *dir ? dir : "memory", more ? more : "",
             evicted);
}

static void
print_bucket (const json_t *status)
{
  const json_t *requests = json_object_get (status, "bucket_requests");
  if (requests)
    print_row ("Requests", "%.0f GET, %.0f LIST, %.0f HEAD; %.0f were retries", number (requests, "get"),
               number (requests, "list"), number (requests, "head"), number (status, "bucket_retries"));
  if (number (status, "skipped_keys") > 0)
    print_row ("Skipped", "%.0f keys that are no path; the log names the first",
               number (status, "skipped_keys"));
}

static void
print_writes (const json_t *status)
{
  g_autofree char *mode = stoker_cli_text (status, "writes");
  g_autofree char *sent = stoker_cli_size (status, "source_written_bytes");
  g_autofree char *dirty = stoker_cli_size (status, "dirty_bytes");
  g_autofree char *kept = stoker_cli_size (status, "set_aside_bytes");
  if (number (status, "dirty_changes") > 0)
    print_row ("Writes", "%s sent; %s in %.0f changes NOT YET on the share, the oldest for %.0f s", sent,
               dirty, number (status, "dirty_changes"), number (status, "oldest_dirty_seconds"));
  else if (*mode)
    print_row ("Writes", "%s: %s sent, and nothing is waiting", mode, sent);
  if (number (status, "conflicts") > 0)
    print_row ("Conflict", "%.0f changes met another node's; see the log, or `stoker sync`",
               number (status, "conflicts"));
  if (number (status, "set_aside_bytes") > 0)
    print_row ("Kept", "%s that was never sent is in stoker-kept/ in the cache directory", kept);
}

static void
print_dataset (const json_t *dataset)
{
  g_autofree char *path = stoker_cli_text (dataset, "path");
  g_autofree char *order = stoker_cli_text (dataset, "order");
  g_autoptr (GString) facts = g_string_new (NULL);
  if (!g_str_equal (order, "none"))
    g_string_append_printf (facts, "%s, ", order);
  g_string_append_printf (facts, "epoch %.0f", number (dataset, "epochs"));
  if (number (dataset, "batch_size") > 0)
    g_string_append_printf (facts, ", batches of %.0f", number (dataset, "batch_size"));
  if (json_is_number (json_object_get (dataset, "cached_fraction")))
    g_string_append_printf (facts, ", %.0f%% cached", 100 * number (dataset, "cached_fraction"));
  print_row ("Dataset", "%s: %s", path, facts->str);
}

static void
print_table (const json_t *status)
{
  enum { MOST_DATASETS = 8 };
  g_autofree char *mountpoint = stoker_cli_text (status, "mountpoint");
  g_autofree char *source = stoker_cli_text (status, "source");
  g_autofree char *mode = stoker_cli_text (status, "mode");
  g_autofree char *last_error = stoker_cli_text (status, "last_error");
  printf ("%s serves %s (%s mode, pid %.0f)\n", mountpoint, source, mode, number (status, "pid"));
  print_waiting (status);
  print_cache (status);
  print_bucket (status);
  print_writes (status);

  const json_t *datasets = json_object_get (status, "datasets");
  for (gsize i = 0; i < MIN (json_array_size (datasets), MOST_DATASETS); i++)
    print_dataset (json_array_get (datasets, i));
  if (json_array_size (datasets) > MOST_DATASETS)
    print_row ("", "and %zu more; --json has them all", json_array_size (datasets) - MOST_DATASETS);
  if (number (status, "outward_links") > 0)
    print_row ("Note",
               "symlinks that leave the source bypass the cache (%.0f followed); see --follow-symlinks",
               number (status, "outward_links"));
  if (number (status, "restarts") > 0) {
    g_autofree char *last_crash = stoker_cli_text (status, "last_crash");
    print_row ("Restarts", "%.0f; the last time, %s", number (status, "restarts"), last_crash);
  }
  if (*last_error)
    print_row ("Error", "%s", last_error);
}

static int
show (const StokerMount *mount, gboolean as_json)
{
  g_autoptr (GError) error = NULL;
  g_autoptr (json_t) status = stoker_cli_ask (mount, json_pack ("{s:s}", "command", "status"), NULL, &error);
  if (!status)
    return stoker_cli_report (error);
  if (as_json)
    stoker_cli_print_json (status);
  else
    print_table (status);
  return 0;
}

static int
show_all (gboolean as_json)
{
  g_autoptr (GPtrArray) mounts = stoker_mounts_list ();
  int shown = 0, status = 0;
  for (guint i = 0; i < mounts->len; i++) {
    const StokerMount *mount = mounts->pdata[i];
    if (!mount->is_stoker || !stoker_mount_is_open_to_caller (mount))
      continue;
    if (shown++ && !as_json)
      putchar ('\n');
    status |= show (mount, as_json);
  }
  if (!shown)
    fputs ("stoker: you have no mounts\n", stderr);
  return shown ? status : STOKER_EXIT_FAILURE;
}

int
stoker_cli_print_status (const char *path, gboolean as_json)
{
  if (!path)
    return show_all (as_json);
  g_autoptr (GError) error = NULL;
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (path, FALSE, &error);
  return mount ? show (mount, as_json) : stoker_cli_report (error);
}

int
stoker_cli_status (char **words)
{
  gboolean as_json = FALSE, as_metrics = FALSE;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json },
                                   { "prometheus", .arg_data = &as_metrics },
                                   { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("status", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) > 1)
    return stoker_cli_usage_error ("status", "takes one mountpoint at most");
  if (as_json && as_metrics)
    return stoker_cli_usage_error ("status", "takes --json or --prometheus, not both");

  const char *path = operands[0] ? operands[0] : stoker_cli_job_mount ();
  return as_metrics ? stoker_cli_print_metrics (path) : stoker_cli_print_status (path, as_json);
}
