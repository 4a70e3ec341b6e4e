#include "daemon/control/status.h"

#include "cache/prefetch/prefetch.h"
#include "cache/source/bucket.h"
#include "daemon/fuse/session.h"
#include "daemon/reads/reads.h"
#include "daemon/vfs/request.h"
#include "daemon/views/views.h"
#include "daemon/writes/writes.h"
#include "lib/base/path.h"

#define SAMPLES 10
#define FILES_TO_MEASURE 4096 /* of a larger dataset, the cached share is that of an even sample */

typedef struct {
  gint64 at, stalled;
  guint64 source_read;
} Sample;

static pthread_mutex_t samples_lock; /* guards the next two; taken before the waits' */
static Sample samples[SAMPLES];
static guint sample_count;

static Sample
take_sample (StokerVfs *vfs)
{
  return (Sample){ stoker_now (), stoker_waits_stalled (vfs->waits),
                   stoker_cache_stats (vfs->cache)->source_read };
}

void
stoker_status_sample (StokerVfs *vfs)
{
  STOKER_LOCK_GUARD (&samples_lock);
  samples[sample_count++ % SAMPLES] = take_sample (vfs);
}

static void
set_count (json_t *object, const char *key, guint64 count)
{
  json_object_set_new (object, key, json_integer ((json_int_t)count));
}

static void
set_seconds (json_t *object, const char *key, gint64 duration)
{
  json_object_set_new (object, key, json_real ((double)duration / STOKER_SECOND));
}

static void
add_waiting (json_t *report, StokerVfs *vfs)
{
  STOKER_LOCK_GUARD (&samples_lock);
  Sample now = take_sample (vfs);
  Sample then = sample_count < SAMPLES ? (Sample){ .at = vfs->started_at } : samples[sample_count % SAMPLES];
  set_seconds (report, "stall_seconds", now.stalled);
  set_count (report, "waiting_requests", stoker_waits_count (vfs->waits));

  json_t *recent = json_object ();
  set_seconds (recent, "seconds", now.at - then.at);
  set_seconds (recent, "stall_seconds", now.stalled - then.stalled);
  set_count (recent, "source_read_bytes", now.source_read - then.source_read);
  json_object_set_new (report, "recent", recent);
}

/* A call that is only slow would be gone by the time anybody read of it. */
static json_t *
describe_longest_wait (StokerVfs *vfs)
{
  StokerLongestWait wait;
  if (!stoker_waits_longest (vfs->waits, &wait) || wait.duration < STOKER_SECOND / 4)
    return json_null ();
  g_autofree char *own = stoker_nodes_path (vfs->nodes, wait.node);
  g_autofree char *path = g_build_filename (vfs->places->source, own ? own : "", wait.name, NULL);
  return json_pack ("{s:s?, s:o, s:f}", "operation", stoker_operation_name (wait.opcode), "path",
                    stoker_json_text (path), "seconds", (double)wait.duration / STOKER_SECOND);
}

static void
add_causes_of_waiting (json_t *report, StokerVfs *vfs)
{
  guint64 count = 0;
  gint64 duration = 0;
  g_autofree char *stable = stoker_check_costs_report (stoker_check_costs_of (vfs),
                                                       stoker_waits_sum (vfs->waits), &count, &duration);
  set_count (report, "checked_opens", count);
  set_seconds (report, "check_seconds", duration);
  gboolean is_costly = stable && vfs->options->ttl, is_bucket = vfs->options->is_bucket;
  json_object_set_new (report, "suggested_stable",
                       stoker_json_text (is_costly && !is_bucket ? stable : NULL));
  if (is_bucket)
    json_object_set_new (report, "waits_for_rights", json_boolean (is_costly));
  json_object_set_new (report, "waiting_for", describe_longest_wait (vfs));
}

static void
add_cache (json_t *report, StokerCache *cache)
{
  StokerChunksUsage usage = stoker_chunks_usage (stoker_cache_chunks (cache));
  json_object_set_new (report, "cache_dir",
                       stoker_json_text (stoker_cache_settings (cache)->dir
                                             ? stoker_cache_dir_path (stoker_cache_settings (cache)->dir)
                                             : NULL));
  json_t *dirs = json_array ();
  for (guint i = 0; i < stoker_cache_settings (cache)->disk_count; i++)
    json_array_append_new (
        dirs, stoker_json_text (stoker_cache_dir_path (stoker_cache_settings (cache)->disks[i].dir)));
  json_object_set_new (report, "cache_dirs", dirs);
  set_count (report, "cache_bytes", usage.cached_bytes);
  set_count (report, "cache_limit_bytes", usage.disk_limit ? usage.disk_limit : usage.memory_limit);
  set_count (report, "failed_disks", usage.failed_disks);
  set_count (report, "disk_bytes", usage.disk_bytes);
  set_count (report, "memory_bytes", usage.memory_bytes);
  set_count (report, "memory_limit_bytes", usage.memory_limit);
  set_count (report, "pinned_bytes", usage.pinned_bytes);

  set_count (report, "hit_bytes", stoker_cache_stats (cache)->hit);
  set_count (report, "miss_bytes", stoker_cache_stats (cache)->miss);
  set_count (report, "disk_read_bytes", stoker_cache_stats (cache)->disk_read);
  set_count (report, "pushed_bytes", stoker_cache_stats (cache)->pushed);
  set_count (report, "source_read_bytes", stoker_cache_stats (cache)->source_read);
  set_count (report, "source_written_bytes", stoker_cache_stats (cache)->source_written);
  set_count (report, "peers", stoker_peers_count (stoker_cache_peers (cache)));
  set_count (report, "peer_read_bytes", stoker_cache_stats (cache)->peer_read);
  set_count (report, "peer_served_bytes", stoker_cache_stats (cache)->peer_served);
  set_count (report, "prefetched_bytes", stoker_cache_stats (cache)->prefetched);
  set_count (report, "prefetch_unused_bytes", stoker_cache_stats (cache)->prefetch_unused);
  StokerPrefetchCounts prefetch = stoker_prefetcher_counts (stoker_cache_prefetcher (cache));
  set_count (report, "prefetch_backoff", prefetch.backoff);
  set_count (report, "evicted_bytes", stoker_cache_stats (cache)->evicted);
  set_count (report, "damaged_bytes", stoker_cache_stats (cache)->damaged);
  set_count (report, "open_files", stoker_files_count (stoker_cache_files (cache)));
  set_count (report, "plans", prefetch.plans);
  set_count (report, "jobs", prefetch.jobs);

  g_autofree char *source_error = stoker_source_last_error (stoker_cache_source (cache));
  g_autofree char *disk_error = stoker_chunks_last_error (stoker_cache_chunks (cache));
  json_object_set_new (report, "last_error", stoker_json_text (source_error ? source_error : disk_error));
}

static void
add_tallies (json_t *report, StokerVfs *vfs)
{
  json_t *requests = json_object (), *classes = json_object (), *patterns = json_object ();
  for (guint opcode = 0; opcode < STOKER_MAX_OPCODE; opcode++)
    if (stoker_operation_name (opcode))
      set_count (requests, stoker_operation_name (opcode), vfs->requests[opcode]);
  for (StokerClass klass = 0; klass < STOKER_CLASS_COUNT; klass++)
    set_count (classes, stoker_class_traits (klass)->name,
               stoker_files_class_count (stoker_cache_files (vfs->cache), klass));
  StokerPrefetchCounts prefetch = stoker_prefetcher_counts (stoker_cache_prefetcher (vfs->cache));
  for (StokerPattern pattern = STOKER_PATTERN_NONE + 1; pattern < STOKER_PATTERN_COUNT; pattern++)
    set_count (patterns, stoker_pattern_name (pattern), prefetch.patterns[pattern]);
  json_object_set_new (report, "requests", requests);
  json_object_set_new (report, "classes", classes);
  json_object_set_new (report, "patterns", patterns);
}

static void
add_bucket (json_t *report, StokerSource *source)
{
  StokerRequestCounts counts = stoker_source_request_counts (source);
  json_t *requests = json_object ();
  set_count (requests, "list", counts.lists);
  set_count (requests, "get", counts.gets);
  set_count (requests, "head", counts.heads);
  json_object_set_new (report, "bucket_requests", requests);
  set_count (report, "bucket_retries", counts.retries);
  set_count (report, "bucket_slow_downs", counts.slow_downs);
  set_count (report, "skipped_keys", counts.skipped_keys);
}

typedef struct {
  guint64 bytes, cached;
} Share;

static void
measure_file (StokerCache *cache, const StokerFound *found, Share *share)
{
  if (found->bare || !S_ISREG (found->attr.mode) || !stoker_class_is_sample (found->klass))
    return;
  StokerFileInfo info = stoker_file_info ("", found);
  share->bytes += info.content.size;
  share->cached += stoker_chunks_estimate_cached_bytes (stoker_cache_chunks (cache), &info.content);
}

static void
unref_listing (void *listing)
{
  if (listing)
    stoker_listing_unref (listing);
}

/* Of the files that are listed so far. */
static json_t *
cached_fraction (StokerCache *cache, const StokerDatasetReport *dataset)
{
  g_auto (GStrv) dirs = stoker_index_listed_below (stoker_cache_index (cache), dataset->path);
  g_autoptr (GPtrArray) listings = g_ptr_array_new_with_free_func (unref_listing);
  guint64 names = 0;
  for (char **dir = dirs; *dir; dir++) {
    StokerListing *listing = stoker_index_peek_listing (stoker_cache_index (cache), *dir);
    g_ptr_array_add (listings, listing); /* NULL if it has been dropped meanwhile */
    names += listing && (dataset->deep || g_str_equal (*dir, dataset->path)) ? listing->count : 0;
  }

  Share share = { 0 };
  StokerFound found;
  guint64 step = names / FILES_TO_MEASURE + 1, position = 0;
  for (guint i = 0; dirs[i]; i++) {
    const StokerListing *listing = listings->pdata[i];
    if (!listing || (!dataset->deep && !g_str_equal (dirs[i], dataset->path)))
      continue;
    for (; position < listing->count; position += step)
      if (stoker_index_entry (stoker_cache_index (cache), dirs[i], listing, position, &found))
        measure_file (cache, &found, &share);
    position -= listing->count;
  }
  if (!dirs[0] && stoker_index_peek (stoker_cache_index (cache), dataset->path, &found))
    measure_file (cache, &found, &share);
  return share.bytes ? json_real ((double)share.cached / (double)share.bytes) : json_null ();
}

static json_t *
describe_datasets (StokerVfs *vfs)
{
  json_t *list = json_array ();
  g_autoptr (GArray) datasets = stoker_prefetcher_datasets (stoker_cache_prefetcher (vfs->cache));
  for (guint i = 0; i < datasets->len; i++) {
    const StokerDatasetReport *dataset = &g_array_index (datasets, StokerDatasetReport, i);
    g_autofree char *path = stoker_path_join (vfs->places->mountpoint, dataset->path);
    json_array_append_new (
        list,
        json_pack ("{s:o, s:s, s:s, s:i, s:o, s:o}", "path", stoker_json_text (path),                     //
                   "pattern", stoker_pattern_name (dataset->pattern),                                     //
                   "order", stoker_pattern_name (dataset->order),                                         //
                   "epochs", (int)dataset->epochs,                                                        //
                   "batch_size", dataset->batch_size ? json_integer (dataset->batch_size) : json_null (), //
                   "cached_fraction", cached_fraction (vfs->cache, dataset)));
  }
  return list;
}

static void
add_views (json_t *report, StokerVfs *vfs)
{
  json_t *views = stoker_views_report (vfs);
  if (json_is_null (json_object_get (report, "last_error")))
    json_object_set (report, "last_error", json_object_get (views, "last_error"));
  json_object_set_new (report, "views", views);
}

json_t *
stoker_status_report (StokerVfs *vfs)
{
  const StokerOptions *options = vfs->options;
  json_t *report = json_pack ("{s:s, s:i, s:o, s:o, s:s}", "version", STOKER_VERSION,   //
                              "pid", (int)getpid (),                                    //
                              "source", stoker_json_text (vfs->places->source),         //
                              "mountpoint", stoker_json_text (vfs->places->mountpoint), //
                              "mode",
                              options->immutable   ? "immutable"
                              : options->read_only ? "read-only"
                                                   : "default");
  set_seconds (report, "uptime_seconds", stoker_now () - vfs->started_at);
  add_waiting (report, vfs);
  add_causes_of_waiting (report, vfs);
  add_cache (report, vfs->cache);
  stoker_writes_report (vfs, report);
  set_count (report, "inodes", stoker_nodes_count (vfs->nodes));
  set_count (report, "outward_links", vfs->outward_links);
  add_views (report, vfs);
  add_tallies (report, vfs);
  if (options->is_bucket)
    add_bucket (report, stoker_cache_source (vfs->cache));
  json_object_set_new (report, "datasets", describe_datasets (vfs));
  return report;
}
