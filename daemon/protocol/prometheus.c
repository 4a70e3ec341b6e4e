#include "daemon/protocol/prometheus.h"

#include "lib/base/text.h"

#define MOST_DATASETS 16 /* of a mount: theirs are the only labels that users choose */

typedef struct {
  const char *name; /* a counter's ends in _total */
  const char *key;  /* in the report */
  const char *help;
  const char *label; /* for each member, where the key holds an object */
} Family;

static const Family of_mounts[] = {
  { "uptime_seconds", "uptime_seconds", "Age of the serving process.", NULL },
  { "restarts_total", "restarts", "Serving processes that died and were replaced.", NULL },
  { "stall_seconds_total", "stall_seconds", "Time during which a request waited for the source.", NULL },
  { "waiting_requests", "waiting_requests", "Requests that wait for the source now.", NULL },
  { "hit_bytes_total", "hit_bytes", "Reads answered from the cache.", NULL },
  { "miss_bytes_total", "miss_bytes", "Reads that waited for the source.", NULL },
  { "disk_read_bytes_total", "disk_read_bytes", "Data read from the cache's disks.", NULL },
  { "pushed_bytes_total", "pushed_bytes", "Data put into the page cache ahead of its reader.", NULL },
  { "source_read_bytes_total", "source_read_bytes", "Data read from the source.", NULL },
  { "peers", "peers", "Joined nodes that answer.", NULL },
  { "peer_read_bytes_total", "peer_read_bytes", "Data taken from joined nodes.", NULL },
  { "peer_served_bytes_total", "peer_served_bytes", "Data given to joined nodes.", NULL },
  { "prefetched_bytes_total", "prefetched_bytes", "Data read from the source in the background.", NULL },
  { "prefetch_unused_bytes_total", "prefetch_unused_bytes", "Prefetched data evicted unread.", NULL },
  { "evicted_bytes_total", "evicted_bytes", "Data evicted from the cache.", NULL },
  { "damaged_bytes_total", "damaged_bytes", "Cached data that failed its checksum.", NULL },
  { "failed_disks", "failed_disks", "Cache disks that have failed.", NULL },
  { "cache_bytes", "cache_bytes", "Data in the cache, as stored.", NULL },
  { "cache_limit_bytes", "cache_limit_bytes", "The limit on the cache.", NULL },
  { "pinned_bytes", "pinned_bytes", "Cached data that is pinned.", NULL },
  { "memory_bytes", "memory_bytes", "Data in the daemon's own memory.", NULL },
  { "memory_limit_bytes", "memory_limit_bytes", "The limit on data in the daemon's own memory.", NULL },
  { "dirty_bytes", "dirty_bytes", "Written data that is not on the source yet.", NULL },
  { "oldest_dirty_seconds", "oldest_dirty_seconds", "Age of the oldest unflushed change.", NULL },
  { "dirty_changes", "dirty_changes", "Changes that are not on the source yet.", NULL },
  { "conflicts_total", "conflicts", "Flushed changes that met another node's.", NULL },
  { "set_aside_bytes", "set_aside_bytes", "Written data that was kept here in place of being sent.", NULL },
  { "open_files", "open_files", "Files whose state is kept.", NULL },
  { "inodes", "inodes", "Inodes that the kernel remembers.", NULL },
  { "checked_opens_total", "checked_opens", "Opens of cached files that were checked on the source.", NULL },
  { "check_seconds_total", "check_seconds", "Time that those checks took, added up.", NULL },
  { "requests_total", "requests", "FUSE requests.", "operation" },
  { "bucket_requests_total", "bucket_requests", "Requests to a bucket, retries included.", "kind" },
  { "bucket_retries_total", "bucket_retries", "Requests to a bucket that were made again.", NULL },
  { "bucket_slow_downs_total", "bucket_slow_downs", "Times that a bucket asked for fewer requests.", NULL },
  { "skipped_keys", "skipped_keys", "Keys of a bucket that are no path.", NULL },
  { "files", "classes", "Files read, by class.", "class" },
  { "patterns_total", "patterns", "Files or datasets seen in a pattern.", "pattern" },
};

static const Family of_datasets[] = {
  { "dataset_epochs", "epochs", "Epochs seen of a dataset.", NULL },
  { "dataset_cached_ratio", "cached_fraction", "Share of a dataset that is cached.", NULL },
};

static void
add_heading (GString *text, const Family *family)
{
  g_string_append_printf (text, "# HELP stoker_%s %s\n# TYPE stoker_%s %s\n", family->name, family->help,
                          family->name, g_str_has_suffix (family->name, "_total") ? "counter" : "gauge");
}

static void
add_label (GString *text, const char *name, const char *value)
{
  g_autofree char *printable = stoker_text_printable (value ? value : "");
  g_string_append_printf (text, "%s=\"", name);
  for (const char *at = printable; *at; at++) {
    if (*at == '\\' || *at == '"')
      g_string_append_c (text, '\\');
    g_string_append_c (text, *at);
  }
  g_string_append_c (text, '"');
}

static void
add_sample (GString *text, const Family *family, const json_t *report, const char *label,
            const char *label_value, const json_t *value)
{
  char number[G_ASCII_DTOSTR_BUF_SIZE];
  if (!json_is_number (value))
    return;
  g_string_append_printf (text, "stoker_%s{", family->name);
  add_label (text, "mountpoint", json_string_value (json_object_get (report, "mountpoint")));
  if (label)
    add_label (g_string_append_c (text, ','), label, label_value);
  g_string_append_printf (text, "} %s\n",
                          g_ascii_formatd (number, sizeof number, "%.15g", json_number_value (value)));
}

static void
add_of_mount (GString *text, const Family *family, const json_t *report)
{
  json_t *value = json_object_get (report, family->key), *member = NULL;
  const char *name = NULL;
  add_sample (text, family, report, NULL, NULL, value);
  json_object_foreach (value, name, member)
    add_sample (text, family, report, family->label, name, member);
}

static void
add_of_datasets (GString *text, const Family *family, const json_t *report)
{
  const json_t *datasets = json_object_get (report, "datasets");
  g_autoptr (GHashTable) seen = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  for (gsize i = 0; i < MIN (json_array_size (datasets), MOST_DATASETS); i++) {
    const json_t *dataset = json_array_get (datasets, i);
    const char *path = json_string_value (json_object_get (dataset, "path"));
    if (path && g_hash_table_add (seen, stoker_text_printable (path))) /* two names may print alike */
      add_sample (text, family, report, "dataset", path, json_object_get (dataset, family->key));
  }
}

char *
stoker_prometheus_format (const json_t *reports)
{
  GString *text = g_string_new (NULL);
  for (const Family *family = of_mounts; family < of_mounts + G_N_ELEMENTS (of_mounts); family++) {
    add_heading (text, family);
    for (gsize i = 0; i < json_array_size (reports); i++)
      add_of_mount (text, family, json_array_get (reports, i));
  }
  for (const Family *family = of_datasets; family < of_datasets + G_N_ELEMENTS (of_datasets); family++) {
    add_heading (text, family);
    for (gsize i = 0; i < json_array_size (reports); i++)
      add_of_datasets (text, family, json_array_get (reports, i));
  }
  return g_string_free (text, FALSE);
}
