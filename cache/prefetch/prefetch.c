/* The prefetcher's parts, and what it reports. */
#include "cache/prefetch/prefetch-private.h"
#include "lib/base/path.h"
#include "lib/base/ram.h"

StokerPrefetcher *
stoker_prefetcher_new (const StokerPrefetchParts *parts)
{
  StokerPrefetcher *prefetcher = g_new0 (StokerPrefetcher, 1);
  prefetcher->parts = *parts;
  prefetcher->engine = stoker_engine_new (parts->throttle, parts->threads);
  prefetcher->jobs =
      stoker_jobs_new (prefetcher->engine, parts->idle_timeout, parts->sees_opens,
                       stoker_is_enabled (prefetcher, STOKER_PATTERN_EPOCH), prefetcher->pattern_counts);
  prefetcher->plans = stoker_plans_new (prefetcher);
  prefetcher->listed = stoker_listed_new ();
  prefetcher->histories = stoker_histories_new (&prefetcher->parts);
  prefetcher->push_budget = stoker_ram_measure ().available / 2;
  prefetcher->ram_measured_at = prefetcher->started_at = stoker_now ();
  return prefetcher;
}

void
stoker_prefetcher_note_link (StokerPrefetcher *prefetcher, const char *path, const char *target,
                             guint32 reader)
{
  const StokerPlaces *places = stoker_source_places (prefetcher->parts.source);
  gboolean leaves = FALSE;
  g_autofree char *translated = stoker_link_translate (places, path, target, &leaves);
  g_autofree char *parent = stoker_path_parent (path);
  g_autofree char *dir = stoker_path_join (places->mountpoint, parent);
  g_autofree char *absolute = g_canonicalize_filename (translated, dir);
  const char *inside = leaves ? NULL : stoker_path_below (absolute, places->mountpoint);
  if (inside)
    stoker_listed_add_link (prefetcher->listed, path, inside, reader);
}

void
stoker_prefetcher_plan (StokerPrefetcher *prefetcher, const StokerCreds *creds, StokerGathered *order)
{
  stoker_listed_add_files (prefetcher->listed, order);
  stoker_plans_add (prefetcher->plans, creds, order);
}

void
stoker_prefetcher_expire (StokerPrefetcher *prefetcher, gint64 now)
{
  stoker_plans_expire (prefetcher->plans, now);
  stoker_histories_keep_house (prefetcher->histories);
  stoker_jobs_expire (prefetcher->jobs, now);
  stoker_update_backoff (prefetcher, now);
}

/* Reports */

static void
clear_report (void *report)
{
  g_free (((StokerDatasetReport *)report)->path);
}

static int
compare_reports (const void *a, const void *b)
{
  return strcmp (((const StokerDatasetReport *)a)->path, ((const StokerDatasetReport *)b)->path);
}

static void
add_datasets (GArray *reports, GHashTable *reported, StokerPrefetchJob *job)
{
  STOKER_LOCK_GUARD (&job->lock);
  g_autoptr (GPtrArray) datasets = stoker_tree_detector_datasets (stoker_predictor_tree (job->predictor));
  for (guint i = 0; i < datasets->len; i++) {
    const StokerDataset *dataset = datasets->pdata[i];
    if (!stoker_dataset_pattern (dataset) || g_hash_table_contains (reported, dataset->path))
      continue;
    StokerDatasetReport report = { .path = g_strdup (dataset->path),
                                   .deep = dataset->deep,
                                   .pattern = stoker_dataset_pattern (dataset),
                                   .order = stoker_dataset_order (dataset),
                                   .epochs = dataset->epochs.finished + 1 };
    report.batch_size = report.order == STOKER_PATTERN_BATCH ? dataset->batch_size : 0;
    g_array_append_val (reports, report);
    g_hash_table_add (reported, report.path);
  }
}

GArray *
stoker_prefetcher_datasets (StokerPrefetcher *prefetcher)
{
  GArray *reports = g_array_new (FALSE, FALSE, sizeof (StokerDatasetReport));
  g_array_set_clear_func (reports, clear_report);
  g_autoptr (GHashTable) reported = g_hash_table_new (g_str_hash, g_str_equal);
  g_autoptr (GPtrArray) jobs = stoker_jobs_list (prefetcher->jobs);
  for (guint i = 0; i < jobs->len; i++)
    add_datasets (reports, reported, jobs->pdata[i]);
  g_array_sort (reports, compare_reports);
  return reports;
}

StokerPattern
stoker_prefetcher_pattern_at (StokerPrefetcher *prefetcher, const char *path)
{
  g_autoptr (GPtrArray) jobs = stoker_jobs_list (prefetcher->jobs);
  for (guint i = 0; i < jobs->len; i++) {
    StokerPrefetchJob *job = jobs->pdata[i];
    STOKER_LOCK_GUARD (&job->lock);
    const StokerDataset *dataset =
        stoker_tree_detector_find (stoker_predictor_tree (job->predictor), path, FALSE);
    if (dataset)
      return stoker_dataset_pattern (dataset);
  }
  return STOKER_PATTERN_NONE;
}

StokerPrefetchCounts
stoker_prefetcher_counts (StokerPrefetcher *prefetcher)
{
  g_autoptr (GPtrArray) jobs = stoker_jobs_list (prefetcher->jobs);
  StokerPrefetchCounts counts = { .jobs = jobs->len,
                                  .plans = stoker_plans_count (prefetcher->plans),
                                  .backoff = prefetcher->backoff };
  for (StokerPattern pattern = 0; pattern < STOKER_PATTERN_COUNT; pattern++)
    counts.patterns[pattern] = prefetcher->pattern_counts[pattern];
  for (guint i = 0; i < jobs->len; i++) {
    StokerPrefetchJob *job = jobs->pdata[i];
    STOKER_LOCK_GUARD (&job->lock);
    for (StokerGuess guess = 0; guess < STOKER_GUESS_COUNT; guess++)
      counts.backoff = MAX (counts.backoff, stoker_predictor_usage (job->predictor)->scores[guess].backoff);
  }
  return counts;
}
