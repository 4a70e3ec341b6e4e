/* stoker cache: what cache directories hold for each source, mounted or not. */
#include "cache/chunks/cache-dir.h"
#include "cache/chunks/survey.h"
#include "daemon/journal-dirs.h"
#include "lib/base/path.h"
#include "tools/cli/cli.h"

#define UNKNOWN_SOURCE "(unknown)"

typedef struct {
  char *source;
  guint mounts;
  guint64 disk_bytes, pinned_bytes, unflushed_bytes;
  gint64 used_at;
} Row;

/* The source to clear, by the two names that it may go by, and what has come of that. */
typedef struct {
  char *as_given, *resolved;
  gboolean is_found, is_mounted, has_writes;
  guint64 freed_bytes;
} Clearing;

static void
clear_row (void *row)
{
  g_free (((Row *)row)->source);
}

static Row *
row_of (GArray *rows, const char *source)
{
  for (guint i = 0; i < rows->len; i++)
    if (!g_strcmp0 (g_array_index (rows, Row, i).source, source))
      return &g_array_index (rows, Row, i);
  g_array_append_vals (rows, &(Row){ .source = g_strdup (source) }, 1);
  return &g_array_index (rows, Row, rows->len - 1);
}

static gboolean
is_to_clear (Clearing *clearing, const char *source)
{
  gboolean is_it =
      source && (!g_strcmp0 (source, clearing->as_given) || !g_strcmp0 (source, clearing->resolved));
  clearing->is_found |= is_it;
  return is_it;
}

static gboolean
add_areas (GArray *rows, const char *path, Clearing *clearing, GError **error)
{
  g_autoptr (StokerSurvey) survey = stoker_survey_new (path, error);
  for (guint i = 0; survey && i < survey->areas->len; i++) {
    StokerSurveyedArea *area = stoker_survey_area (survey, i);
    int result = 0;
    stoker_autofd int fd = stoker_area_open (survey->top, area->name);
    g_autofree char *source = stoker_area_load_source (fd, &result);
    guint64 bytes = stoker_area_measure (fd);
    if (is_to_clear (clearing, source)) {
      result = stoker_survey_remove (survey, area);
      clearing->is_mounted |= result == -EWOULDBLOCK;
      if (result < 0 && result != -EWOULDBLOCK)
        return stoker_fail_errno (error, path, "cannot clear the cache", result);
      if (result == 0) {
        clearing->freed_bytes += bytes;
        stoker_survey_announce (survey);
        continue;
      }
    }
    Row *row = row_of (rows, source);
    row->mounts += area->is_running;
    row->disk_bytes += bytes;
    row->pinned_bytes += area->account.pinned;
    row->used_at = MAX (row->used_at, area->is_running ? g_get_real_time () : area->account.used_at);
  }
  return survey != NULL;
}

static gboolean
add_journals (GArray *rows, const char *path, Clearing *clearing, GError **error)
{
  for (guint number = stoker_journal_dir_count (path); number > 0; number--) {
    g_autofree char *journal_dir = stoker_journal_dir_path (path, number);
    g_auto (StokerJournalDirState) state = { 0 };
    if (!stoker_journal_dir_inspect (journal_dir, &state, error))
      return FALSE;
    if (!state.has_writes)
      continue;
    clearing->has_writes |= is_to_clear (clearing, state.source);
    row_of (rows, state.source)->unflushed_bytes += stoker_journal_dir_bytes (path, number);
  }
  return TRUE;
}

static int
most_recent_first (const void *left, const void *right)
{
  const Row *a = left, *b = right;
  return a->used_at > b->used_at ? -1 : a->used_at < b->used_at;
}

/* Fails with STOKER_ERROR_NOT_FOUND if @path holds neither a cache nor a journal. */
static json_t *
describe_dir (const char *path, Clearing *clearing, GError **error)
{
  g_autoptr (GArray) rows = g_array_new (FALSE, FALSE, sizeof (Row));
  g_array_set_clear_func (rows, clear_row);
  g_autoptr (GError) failure = NULL;
  add_areas (rows, path, clearing, &failure);
  gboolean has_no_areas = g_error_matches (failure, STOKER_ERROR, STOKER_ERROR_NOT_FOUND);
  if ((!failure || has_no_areas) && !add_journals (rows, path, clearing, error))
    return NULL;
  if (failure && !(has_no_areas && rows->len)) {
    g_propagate_error (error, g_steal_pointer (&failure));
    return NULL;
  }

  g_array_sort (rows, most_recent_first);
  json_t *sources = json_array ();
  guint64 total = 0;
  for (guint i = 0; i < rows->len; i++) {
    const Row *row = &g_array_index (rows, Row, i);
    double idle = (double)MAX (g_get_real_time () - row->used_at, 0) / STOKER_SECOND;
    total += row->disk_bytes + row->unflushed_bytes;
    json_array_append_new (
        sources,
        json_pack ("{s:o, s:i, s:I, s:I, s:I, s:o}", "source", stoker_json_text (row->source), //
                   "mounts", (int)row->mounts,                                                 //
                   "disk_bytes", (json_int_t)row->disk_bytes,                                  //
                   "pinned_bytes", (json_int_t)row->pinned_bytes,                              //
                   "unflushed_bytes", (json_int_t)row->unflushed_bytes,                        //
                   "idle_seconds", row->used_at ? json_real (row->mounts ? 0 : idle) : json_null ()));
  }
  return json_pack ("{s:o, s:I, s:o}", "cache_dir", stoker_json_text (path), "disk_bytes", (json_int_t)total,
                    "sources", sources);
}

/* Printing */

static char *
describe_use (const json_t *source)
{
  const json_t *idle = json_object_get (source, "idle_seconds");
  double minutes = json_number_value (idle) / 60;
  if (json_integer_value (json_object_get (source, "mounts")))
    return g_strdup ("mounted");
  if (json_is_null (idle))
    return g_strdup ("-");
  return minutes < 120       ? g_strdup_printf ("%.0f min ago", minutes)
         : minutes < 48 * 60 ? g_strdup_printf ("%.0f h ago", minutes / 60)
                             : g_strdup_printf ("%.0f days ago", minutes / (24 * 60));
}

static void
print_dir (const json_t *dir)
{
  g_autofree char *path = stoker_cli_text (dir, "cache_dir");
  g_autofree char *total = stoker_cli_size (dir, "disk_bytes");
  const json_t *sources = json_object_get (dir, "sources");
  printf ("%s: %s\n", path, total);
  if (json_array_size (sources))
    printf ("  %10s  %10s  %10s  %-12s  %s\n", "Cached", "Pinned", "Unflushed", "Used", "Source");
  for (gsize i = 0; i < json_array_size (sources); i++) {
    const json_t *source = json_array_get (sources, i);
    g_autofree char *cached = stoker_cli_size (source, "disk_bytes");
    g_autofree char *pinned = stoker_cli_size (source, "pinned_bytes");
    g_autofree char *unflushed = stoker_cli_size (source, "unflushed_bytes");
    g_autofree char *use = describe_use (source);
    g_autofree char *name = json_is_string (json_object_get (source, "source"))
                                ? stoker_cli_text (source, "source")
                                : g_strdup (UNKNOWN_SOURCE);
    printf ("  %10s  %10s  %10s  %-12s  %s\n", cached, pinned, unflushed, use, name);
  }
}

/* This user's default directories, and those of the mounts that answer. */
static GPtrArray *
find_dirs (void)
{
  GPtrArray *paths = g_ptr_array_new_with_free_func (g_free);
  g_auto (GStrv) defaults = stoker_cache_dir_list_defaults ();
  for (char **path = defaults; *path; path++)
    g_ptr_array_add (paths, g_strdup (*path));
  g_autoptr (json_t) reports = stoker_cli_gather_reports (NULL, NULL);
  for (gsize i = 0; i < json_array_size (reports); i++) {
    const json_t *dirs = json_object_get (json_array_get (reports, i), "cache_dirs");
    for (gsize k = 0; k < json_array_size (dirs); k++) {
      const char *path = json_string_value (json_array_get (dirs, k));
      if (path && !g_ptr_array_find_with_equal_func (paths, path, g_str_equal, NULL))
        g_ptr_array_add (paths, g_strdup (path));
    }
  }
  return paths;
}

static gboolean
conclude (const char *source, const Clearing *clearing, GError **error)
{
  if (!clearing->is_found)
    return stoker_fail (error, STOKER_ERROR_NOT_FOUND, source,
                        "nothing of that source is cached there; `stoker cache` lists the sources");
  if (clearing->is_mounted)
    return stoker_fail (error, STOKER_ERROR_BUSY, source,
                        "is mounted, and that mount's data stays; `stoker evict MOUNTPOINT` drops it");
  if (clearing->has_writes)
    fprintf (stderr, "stoker: its unflushed writes stay; a mount with the same --cache-dir sends them\n");
  return TRUE;
}

int
stoker_cli_cache (char **words)
{
  gboolean as_json = FALSE;
  g_autofree char *source = NULL;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json },
                                   { "clear", .arg = G_OPTION_ARG_FILENAME, .arg_data = &source },
                                   { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("cache", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if ((source && !*source) || g_strv_contains ((const char *const *)operands, ""))
    return stoker_cli_usage_error ("cache", "a path is empty");

  g_autofree char *resolved = source ? stoker_path_resolve (source) : NULL;
  Clearing clearing = { .as_given = source, .resolved = resolved };
  g_autoptr (GPtrArray) paths = *operands ? g_ptr_array_new_with_free_func (g_free) : find_dirs ();
  for (char **operand = operands; *operand; operand++)
    g_ptr_array_add (paths, stoker_path_resolve (*operand));

  int status = 0;
  g_autoptr (json_t) dirs = json_array ();
  for (guint i = 0; i < paths->len; i++) {
    g_autoptr (GError) error = NULL;
    json_t *dir = describe_dir (paths->pdata[i], &clearing, &error);
    if (dir && (*operands || json_array_size (json_object_get (dir, "sources"))))
      json_array_append (dirs, dir);
    else if (!dir && (*operands || !g_error_matches (error, STOKER_ERROR, STOKER_ERROR_NOT_FOUND)))
      status = stoker_cli_report (error);
    json_decref (dir);
  }

  g_autoptr (GError) error = NULL;
  if (source && !status && !conclude (source, &clearing, &error))
    return stoker_cli_report (error);
  g_autoptr (json_t) report = json_pack ("{s:O, s:o*}", "directories", dirs, "freed_bytes",
                                         source ? json_integer ((json_int_t)clearing.freed_bytes) : NULL);
  g_autofree char *freed = stoker_size_format (clearing.freed_bytes);
  if (as_json)
    stoker_cli_print_json (report);
  else if (source && !status)
    printf ("Freed %s.\n", freed);
  else if (!json_array_size (dirs) && !status)
    printf ("No default cache directory holds anything, and no mount has another.\n");
  for (gsize i = 0; !as_json && !source && i < json_array_size (dirs); i++)
    print_dir (json_array_get (dirs, i));
  return status;
}
