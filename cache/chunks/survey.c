#include "cache/chunks/survey.h"

#include "cache/chunks/cache-dir.h"
#include "cache/chunks/catalog.h"
#include "cache/chunks/segment-record.h"
#include "cache/model/eviction-hint.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#define LOCK_TIMEOUT STOKER_SECOND /* its holder may belong to a suspended job */

/* Returns a descriptor that keeps mounts out of the area, -EWOULDBLOCK if one has it, or another errno. */
static int
lock_idle_area (int area)
{
  int result = area < 0 ? area : stoker_result (flock (area, LOCK_SH | LOCK_NB));
  if (result < 0)
    stoker_close (&area);
  return result < 0 ? result : area;
}

/* Makes @account that of an idle area, as it is on the disk. */
static void
close_account (int area, StokerAreaAccount *account, gboolean is_all_fixed)
{
  guint64 bytes = stoker_area_measure (area), pinned = MIN (account->pinned, bytes);
  guint64 fixed = pinned ? MIN (pinned + stoker_area_overhead (area), bytes) : 0;
  *account = (StokerAreaAccount){ .reserved = bytes,
                                  .wanted = bytes,
                                  .fixed = is_all_fixed ? bytes : fixed,
                                  .pinned = pinned,
                                  .used_at = account->used_at };
  stoker_area_save_account (area, account);
}

/* Returns FALSE in a shortage. */
static gboolean
add_area (StokerSurvey *survey, const char *name)
{
  stoker_autofd int fd = stoker_area_open (survey->top, name);
  if (fd < 0)
    return !stoker_is_shortage (fd);
  StokerSurveyedArea area = { g_strdup (name), flock (fd, LOCK_SH | LOCK_NB) != 0, { 0 } };
  gboolean is_intact = stoker_area_load_account (fd, &area.account);
  if (!area.is_running && (!is_intact || area.account.limit))
    close_account (fd, &area.account, FALSE); /* its mount was killed */
  g_array_append_val (survey->areas, area);
  return TRUE;
}

static void
clear_area (void *area)
{
  g_free (((StokerSurveyedArea *)area)->name);
}

static int
least_recent_first (const void *left, const void *right)
{
  const StokerSurveyedArea *a = left, *b = right;
  return a->account.used_at < b->account.used_at ? -1 : a->account.used_at > b->account.used_at;
}

StokerSurvey *
stoker_survey_new (const char *path, GError **error)
{
  g_autoptr (StokerSurvey) survey = g_new (StokerSurvey, 1);
  *survey = (StokerSurvey){ g_strdup (path), stoker_cache_dir_open_top (path, error),
                            g_array_new (FALSE, FALSE, sizeof (StokerSurveyedArea)) };
  g_array_set_clear_func (survey->areas, clear_area);
  if (survey->top < 0)
    return NULL;
  gint64 deadline = stoker_now () + LOCK_TIMEOUT;
  while (flock (survey->top, LOCK_EX | LOCK_NB) != 0) {
    if (stoker_now () > deadline) {
      stoker_fail (error, STOKER_ERROR_BUSY, path, "another process keeps the cache directory locked");
      return NULL;
    }
    g_usleep (STOKER_MS);
  }

  g_autoptr (GPtrArray) names = stoker_area_list (survey->top);
  gboolean is_whole = names != NULL;
  for (guint i = 0; is_whole && i < names->len; i++)
    is_whole = add_area (survey, names->pdata[i]);
  if (!is_whole) {
    stoker_fail (error, STOKER_ERROR_FAILED, path, "out of descriptors or memory");
    return NULL;
  }
  g_array_sort (survey->areas, least_recent_first);
  return g_steal_pointer (&survey);
}

void
stoker_survey_free (StokerSurvey *survey)
{
  stoker_close (&survey->top);
  g_array_unref (survey->areas);
  g_free (survey->path);
  g_free (survey);
}

void
stoker_survey_announce (const StokerSurvey *survey)
{
  /* The kernel's own time has a coarse tick. */
  struct timespec times[2] = { { .tv_nsec = UTIME_OMIT } };
  clock_gettime (CLOCK_REALTIME, &times[1]);
  futimens (survey->top, times);
}

guint64
stoker_survey_total (const char *path)
{
  guint64 bytes = 0;
  stoker_autofd int top = stoker_cache_dir_open_top (path, NULL);
  g_autoptr (GPtrArray) names = stoker_area_list (top);
  for (guint i = 0; names && i < names->len; i++) {
    StokerAreaAccount account;
    stoker_autofd int area = stoker_area_open (top, names->pdata[i]);
    gboolean is_closed = stoker_area_load_account (area, &account) && !account.limit;
    bytes += is_closed ? account.reserved : stoker_area_measure (area);
  }
  return bytes;
}

/* Removing */

static int
remove_area (const StokerSurvey *survey, StokerSurveyedArea *area, int fd)
{
  if (faccessat (fd, ".", W_OK, AT_EACCESS) != 0)
    return -errno;
  if (!stoker_area_empty (fd))
    return -EMFILE;
  unlinkat (survey->top, area->name, AT_REMOVEDIR);
  area->account = (StokerAreaAccount){ 0 };
  return 0;
}

int
stoker_survey_remove (StokerSurvey *survey, StokerSurveyedArea *area)
{
  stoker_autofd int fd = lock_idle_area (stoker_area_open (survey->top, area->name));
  return fd < 0 ? fd : remove_area (survey, area, fd);
}

/* Leaves the pinned extents of a segment, and returns what they take. */
static guint64
trim_segment (int area, StokerCatalog *catalog, guint32 segment)
{
  g_autofree char *key = stoker_segment_record_key (segment);
  g_autoptr (GBytes) record = catalog ? stoker_catalog_get (catalog, STOKER_RECORD_SEGMENT, key) : NULL;
  if (catalog && stoker_catalog_was_short (catalog))
    return stoker_area_segment_bytes (area, segment);

  g_autoptr (GByteArray) pinned = g_byte_array_new ();
  guint64 pinned_bytes = 0;
  StokerStoredExtent extent;
  for (gsize at = 0; record && stoker_segment_record_next (record, &at, &extent);)
    if (extent.set == STOKER_SET_PINNED) {
      stoker_segment_record_append (pinned, &extent);
      pinned_bytes += stoker_stored_extent_blocks (&extent) * STOKER_BLOCK;
    }
  if (!pinned_bytes) {
    stoker_area_delete_segment (area, segment);
    return 0;
  }

  g_autoptr (GBytes) rest = g_bytes_new (pinned->data, pinned->len);
  if (g_bytes_equal (rest, record) || !stoker_catalog_put (catalog, STOKER_RECORD_SEGMENT, key, rest))
    return pinned_bytes;
  stoker_autofd int fd = stoker_area_open_segment (area, segment, O_WRONLY);
  for (gsize at = 0; fd >= 0 && stoker_segment_record_next (record, &at, &extent);)
    if (extent.set != STOKER_SET_PINNED)
      fallocate (fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(extent.block * STOKER_BLOCK),
                 (off_t)(stoker_stored_extent_blocks (&extent) * STOKER_BLOCK));
  return pinned_bytes;
}

/* The oldest segments go first. The area's next mount drops their records. */
static void
trim_area (const StokerSurvey *survey, StokerSurveyedArea *area, guint64 bytes)
{
  stoker_autofd int fd = lock_idle_area (stoker_area_open (survey->top, area->name));
  area->is_running = fd == -EWOULDBLOCK;
  g_autoptr (GArray) segments = fd < 0 ? NULL : stoker_area_list_segments (fd);
  if (!segments)
    return;
  g_autofree char *area_path = stoker_cache_dir_area_path_of (survey->path, area->name);
  g_autofree char *catalog_path = stoker_area_catalog_path (area_path);
  gboolean is_short = FALSE;
  g_autoptr (StokerCatalog) catalog = segments->len ? stoker_catalog_open (catalog_path, &is_short) : NULL;
  if (is_short)
    return;

  guint64 freed = 0, pinned = 0;
  for (guint i = 0; i < segments->len && freed < bytes; i++) {
    guint32 segment = g_array_index (segments, guint32, i);
    guint64 before = stoker_area_segment_bytes (fd, segment);
    pinned += trim_segment (fd, catalog, segment);
    freed += before - MIN (before, stoker_area_segment_bytes (fd, segment));
  }
  g_clear_pointer (&catalog, stoker_catalog_close);

  gboolean is_exhausted = freed < bytes;
  if (is_exhausted)
    area->account.pinned = pinned;
  if (is_exhausted && !pinned)
    remove_area (survey, area, fd);
  else
    close_account (fd, &area->account, is_exhausted);
}

void
stoker_survey_reclaim (StokerSurvey *survey, guint64 bytes)
{
  for (guint i = 0; bytes && i < survey->areas->len; i++) {
    StokerSurveyedArea *area = stoker_survey_area (survey, i);
    guint64 before = area->account.reserved;
    if (area->is_running || before <= area->account.fixed)
      continue;
    trim_area (survey, area, bytes);
    bytes -= MIN (bytes, before - MIN (before, area->account.reserved));
  }
}
