#include "daemon/writes/flush/flusher.h"

#include "daemon/protocol/wire.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/flush/filesystem.h"
#include "daemon/writes/flush/land.h"
#include "daemon/writes/flush/upload.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"
#include "lib/base/thread.h"
#include "lib/base/trace.h"

#define MOST_SWEPT_DIRS 4096
#define NAMES_LIFE (30 * STOKER_SECOND) /* in the record of a filesystem, while changes land */

typedef struct {
  StokerOverlay *overlay;
  StokerSource *source;
  gint64 describes_at; /* when the record of the filesystem is renewed next; for the landing thread */

  pthread_mutex_t lock;   /* innermost; guards swept_dirs */
  GHashTable *swept_dirs; /* paths that have been searched for stale uploads */
} Flusher;

static void
finish (const Flusher *flusher, const StokerWork *works, guint count, StokerResult result, gint64 began)
{
  static const char *const tasks[] = { [STOKER_TASK_UPLOAD] = "upload",
                                       [STOKER_TASK_LAND] = "land",
                                       [STOKER_TASK_TAKE_BACK] = "take back",
                                       [STOKER_TASK_GIVE_UP] = "give up",
                                       [STOKER_TASK_CLEAN_UP] = "clean up" };
  for (guint i = 0; i < MIN (count, result.done + 1); i++)
    STOKER_TRACE ("flush: %s %s of /%s, step %" G_GINT64_MODIFIER "x: %s in %.1f ms", tasks[works[i].task],
                  stoker_step_noun (works[i].step.kind), works[i].to.path, works[i].step.id,
                  i == result.done        ? g_strerror (-result.error)
                  : works[i].has_conflict ? "conflict"
                                          : "done",
                  (double)(stoker_now () - began) / STOKER_MS);
  stoker_overlay_finish (flusher->overlay, works, count, result);
}

static void
discard (const Flusher *flusher, const StokerWork *works, guint count)
{
  gint64 began = stoker_now ();
  for (guint i = 0; i < count; i++)
    if (works[i].step.state >= STOKER_STEP_UPLOADING)
      stoker_upload_discard (&works[i]);
  finish (flusher, works, count, (StokerResult){ .done = count }, began);
}

static gboolean
is_first_in_its_dir (Flusher *flusher, const char *dir)
{
  STOKER_LOCK_GUARD (&flusher->lock);
  if (g_hash_table_size (flusher->swept_dirs) >= MOST_SWEPT_DIRS)
    g_hash_table_remove_all (flusher->swept_dirs);
  return g_hash_table_add (flusher->swept_dirs, g_strdup (dir));
}

static void
upload (Flusher *flusher, StokerWork *work)
{
  gint64 began = stoker_now ();
  g_autofree char *dir = stoker_path_parent (work->step.path);
  if (is_first_in_its_dir (flusher, dir))
    stoker_uploads_remove_stale (flusher->source, work->step.creds, dir);
  int error = stoker_upload (work);
  finish (flusher, work, 1, (StokerResult){ error == 0, error }, began);
}

static void
do_work (Flusher *flusher, const GArray *taken)
{
  StokerWork *works = (StokerWork *)taken->data;
  gint64 began = stoker_now ();
  if (works->task == STOKER_TASK_LAND) {
    finish (flusher, works, taken->len, stoker_land_batch (works, taken->len), began);
  } else if (works->task == STOKER_TASK_UPLOAD) {
    if (taken->len > 1)
      discard (flusher, works + 1, taken->len - 1);
    upload (flusher, works);
  } else {
    discard (flusher, works, taken->len);
  }
}

/* One of these is always waiting: for work, or for a thread of the pool. */
static void
run_uploader (void *data)
{
  Flusher *flusher = data;
  g_autoptr (GArray) works = stoker_overlay_take (flusher->overlay, STOKER_PHASE_UPLOAD);
  if (!works)
    return;
  stoker_pool_push (stoker_pool (STOKER_POOL_UPLOAD), run_uploader, flusher);
  do_work (flusher, works);
}

static void *
run_log_lander (void *data)
{
  Flusher *flusher = data;
  for (GArray *works; (works = stoker_overlay_take (flusher->overlay, STOKER_PHASE_LOG));
       g_array_unref (works))
    do_work (flusher, works);
  return NULL;
}

/* A filesystem that is known only by some of its names is described anew as those change. */
static void
renew_filesystem (Flusher *flusher)
{
  if (stoker_now () < flusher->describes_at)
    return;
  json_t *description = stoker_filesystem_describe (flusher->source);
  flusher->describes_at =
      stoker_filesystem_is_anonymous (description) ? stoker_now () + NAMES_LIFE : STOKER_FOREVER;
  stoker_overlay_record_filesystem (flusher->overlay, description);
}

static void *
run_lander (void *data)
{
  Flusher *flusher = data;
  stoker_overlay_replay (flusher->overlay);
  pthread_detach (stoker_thread_start ("land-logs", run_log_lander, flusher));
  stoker_pool_push (stoker_pool (STOKER_POOL_UPLOAD), run_uploader, flusher);
  for (GArray *works; (works = stoker_overlay_take (flusher->overlay, STOKER_PHASE_LAND));
       g_array_unref (works)) {
    do_work (flusher, works);
    renew_filesystem (flusher);
  }
  return NULL;
}

void
stoker_flusher_start (StokerOverlay *overlay, StokerSource *source)
{
  /* A record that identifies the filesystem stays, since a share that has been detached describes itself as
   * none. */
  g_autoptr (json_t) recorded = stoker_overlay_filesystem (overlay);
  gint64 describes_at = stoker_is_successor () ? 0 : stoker_now () + NAMES_LIFE;
  static Flusher flusher; /* a process has one, for as long as it lasts */
  flusher =
      (Flusher){ .overlay = overlay,
                 .source = source,
                 .describes_at = stoker_filesystem_is_anonymous (recorded) ? describes_at : STOKER_FOREVER,
                 .swept_dirs = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL) };
  pthread_detach (stoker_thread_start ("land", run_lander, &flusher));
}
