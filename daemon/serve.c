#include "daemon/serve.h"

#include "cache/source/posix/posix.h"
#include "daemon/cache-lock.h"
#include "daemon/control/control.h"
#include "daemon/control/metrics.h"
#include "daemon/control/reload.h"
#include "daemon/control/status.h"
#include "daemon/fuse/session.h"
#include "daemon/fuse/tunnel-server.h"
#include "daemon/health.h"
#include "daemon/peer/peer.h"
#include "daemon/protocol/mounts.h"
#include "daemon/protocol/systemd.h"
#include "daemon/protocol/unsent.h"
#include "daemon/reads/reads.h"
#include "daemon/state/fdstore.h"
#include "daemon/vfs/notify.h"
#include "daemon/vfs/provider.h"
#include "daemon/views/views.h"
#include "daemon/writes/through/through.h"
#include "daemon/writes/writes.h"
#include "lib/base/thread.h"

#include <linux/fuse.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>

#define HOUSEKEEPING_MS 1000
#define HANDOVER_TIMEOUT (1500 * STOKER_MS)
#define PREDECESSOR_TIMEOUT (10 * STOKER_SECOND)

static int stop_event; /* an eventfd: writing to it ends the process */

/* Extents come and go by the thousand. They should neither fault in anew each time, nor stay for good in
 * one of many arenas. */
static void
tune_allocator (void)
{
  mallopt (M_ARENA_MAX, 2);
  mallopt (M_MMAP_THRESHOLD, 2 * STOKER_MIB);
  mallopt (M_TRIM_THRESHOLD, 16 * STOKER_MIB);
  mallopt (M_TOP_PAD, STOKER_MIB);
  /* Under a sanitizer the first trim is what sets glibc's allocator up, and two at once would crash. */
  malloc_trim (0);
}

/* The supervisor has blocked them. */
static int
take_signals (void)
{
  sigset_t stops;
  sigemptyset (&stops);
  sigaddset (&stops, SIGTERM);
  sigaddset (&stops, SIGINT);
  sigaddset (&stops, SIGHUP);
  return signalfd (-1, &stops, SFD_CLOEXEC);
}

/* The source provides names and bytes, and the write path makes the changes there. */
static void
add_source_layer (StokerVfs *vfs, StokerSource *source)
{
  static StokerProvider provider;
  provider = stoker_source_provider;
  provider.change = stoker_through_change;
  stoker_reads_start (vfs, source);
  vfs->providers[STOKER_LAYER_SOURCE] = &provider;
  vfs->await_names = stoker_overlay_await_names;
}

static gboolean
start_parts (StokerVfs *vfs, StokerSource *source, StokerCacheSettings *settings, GError **error)
{
  stoker_pools_configure (settings->fetchers);
  stoker_vfs_start (vfs);
  add_source_layer (vfs, source);
  settings->page_cache = stoker_notifier_page_cache (vfs->notifier);
  vfs->cache = stoker_cache_new (source, settings);
  stoker_views_start (vfs, !vfs->options->no_list_views);
  if (!stoker_writes_start (vfs, error))
    return FALSE;
  stoker_through_inherit (vfs);
  stoker_peer_inherit (vfs->cache);
  stoker_heartbeat_start (vfs);
  return TRUE;
}

/* Ends the pushes and the changes of version that the process before had under way. One of its pushes may
 * be stuck in the kernel, and land as soon as a read is answered. */
static void *
recover_nodes (void *data)
{
  StokerVfs *vfs = data;
  g_autoptr (GArray) interrupted = stoker_nodes_take_interrupted (vfs->nodes);
  stoker_await_predecessor (stoker_now () + PREDECESSOR_TIMEOUT);
  for (guint i = 0; i < interrupted->len; i++)
    if (g_array_index (interrupted, StokerInterruptedNode, i).was_pushed)
      stoker_nodes_end_push (vfs->nodes, g_array_index (interrupted, StokerInterruptedNode, i).id);
  for (guint i = 0; i < interrupted->len; i++)
    if (g_array_index (interrupted, StokerInterruptedNode, i).was_switching)
      stoker_notify_switch (vfs->notifier, g_array_index (interrupted, StokerInterruptedNode, i).id);
  return NULL;
}

static void
log_if_new (char *message, char **last)
{
  if (message && g_strcmp0 (message, *last) != 0)
    g_warning ("%s", message);
  g_free (*last);
  *last = message;
}

static void
store_new_root (StokerSource *source)
{
  static guint stored_epoch;
  guint epoch = stoker_source_epoch (source);
  if (epoch != stored_epoch
      && stoker_fdstore_put (STOKER_STORED_SOURCE, 0, stoker_source_root (source), NULL, 0))
    stored_epoch = epoch;
}

/* A shared mount ends with its last user alone. */
static void
keep_house (StokerVfs *vfs, int signals, gboolean is_shared)
{
  struct pollfd stops[] = { { .fd = stop_event, .events = POLLIN },
                            { .fd = is_shared ? -1 : signals, .events = POLLIN } };
  g_autofree char *source_error = NULL;
  g_autofree char *disk_error = NULL;
  guint64 activity = 0;
  gboolean trimmed = TRUE;

  /* No worker hears of an unmount while all are stuck on the source. */
  while (poll (stops, G_N_ELEMENTS (stops), HOUSEKEEPING_MS) <= 0 && !stoker_session_has_ended ()) {
    StokerCache *cache = vfs->cache;
    stoker_status_sample (vfs);
    stoker_health_report (vfs);
    stoker_tunnels_expire ();
    stoker_cache_lock_renew ();
    stoker_files_expire (stoker_cache_files (cache), stoker_now ());
    stoker_reads_keep_house (vfs);
    stoker_nodes_trim (vfs->nodes);
    store_new_root (stoker_cache_source (cache));
    stoker_writes_tick (vfs);
    stoker_prefetcher_expire (stoker_cache_prefetcher (cache), stoker_now ());
    log_if_new (stoker_source_last_error (stoker_cache_source (cache)), &source_error);
    log_if_new (stoker_chunks_last_error (stoker_cache_chunks (cache)), &disk_error);

    guint64 now = stoker_cache_stats (cache)->source_read + stoker_cache_stats (cache)->hit
                  + stoker_cache_stats (cache)->peer_read + stoker_cache_stats (cache)->peer_served
                  + stoker_cache_stats (cache)->pushed + vfs->requests[FUSE_READDIRPLUS];
    if (now == activity && !trimmed) {
      malloc_trim (0);
      stoker_buffers_trim ();
      stoker_session_trim ();
    }
    trimmed = now == activity;
    activity = now;
  }
}

static gboolean
take_over (StokerVfs *vfs, StokerSetup *setup, GError **error)
{
  static StokerCacheSettings settings;
  if (!stoker_reload_inherit (setup, error))
    return FALSE;
  const StokerOptions *options = vfs->options = setup->options;
  stoker_log_start (options->log_level, setup->logs_to_stderr);
  stoker_shared_status ()->last_life = options->no_restart;

  StokerSource *source =
      options->is_bucket
          ? stoker_s3_source_adopt (&setup->places, setup->source_fingerprint, &options->bucket)
          : stoker_posix_source_adopt ((int)stoker_fdstore_take_one (STOKER_STORED_SOURCE).fd, &setup->places,
                                       setup->source_fingerprint, options->follow_symlinks);
  vfs->places = stoker_source_places (source);
  stop_event = eventfd (0, EFD_CLOEXEC);
  if (!stoker_metrics_listen (options->metrics, error)
      || !stoker_session_adopt (vfs, (int)stoker_fdstore_take_one (STOKER_STORED_DEVICE).fd, error)
      || !stoker_cache_lock_inherit (setup, source, &settings, error)
      || !start_parts (vfs, source, &settings, error))
    return FALSE;

  stoker_session_start (options, stop_event);
  pthread_detach (stoker_thread_start ("recover", recover_nodes, vfs));
  return TRUE;
}

/* To the next process this is a crash like any other, but at a quiet moment. */
static G_NORETURN void
hand_over (StokerVfs *vfs)
{
  stoker_tell_supervisor (STOKER_LINK_NOTICE, "RELOADING=1");
  stoker_views_drain (vfs, FALSE); /* the long wait, while requests are still served */
  stoker_cache_close (vfs->cache);
  stoker_session_pause (stoker_now () + HANDOVER_TIMEOUT);
  stoker_views_drain (vfs, FALSE);
  stoker_tell_supervisor (STOKER_LINK_HANDOVER, NULL);
  _exit (0);
}

typedef struct {
  StokerVfs *vfs;
  StokerControl *control;
  gboolean is_in_foreground;
  gboolean fails_foreground; /* with the incidents, for want of another command that waits */
} Ending;

static gboolean
is_end_heard (void *data)
{
  Ending *ending = data;
  gboolean is_awaited = stoker_control_is_end_awaited (ending->control);
  ending->fails_foreground = ending->is_in_foreground && !is_awaited;
  return is_awaited || ending->is_in_foreground;
}

static gboolean
note_drain (guint64 done, guint64 total, void *ending)
{
  static gint64 noted_at;
  if (stoker_now () - noted_at < STOKER_SECOND)
    return TRUE;
  noted_at = stoker_now ();
  stoker_writes_tick (((Ending *)ending)->vfs);
  stoker_tell_supervisor (STOKER_LINK_NOTICE, "EXTEND_TIMEOUT_USEC=90000000");
  return TRUE;
}

static G_NORETURN void
end_mount (StokerVfs *vfs, const StokerSetup *setup, StokerControl *control)
{
  stoker_shared_status ()->stopping = TRUE;
  stoker_cache_lock_note_ending ();
  stoker_tell_supervisor (STOKER_LINK_NOTICE, "STOPPING=1");
  stoker_views_drain (vfs, TRUE);
  stoker_notifier_stop (vfs->notifier, stoker_now () + STOKER_SECOND);
  stoker_mount_remove_own (setup->places.mountpoint, setup->name);
  Ending ending = { vfs, control, setup->logs_to_stderr, FALSE };
  g_autoptr (json_t) report = stoker_writes_drain (vfs, note_drain, is_end_heard, &ending);
  g_autofree char *complaint = stoker_drain_complaint (report);
  /* The log has the incidents themselves. */
  if (!complaint && ending.fails_foreground
      && json_integer_value (json_object_get (report, "incident_count")))
    complaint =
        g_strdup ("some changes are not on the share as they were made; the warnings above say which");
  stoker_cache_close (vfs->cache);
  stoker_cache_lock_release ();
  stoker_tell_supervisor (STOKER_LINK_ENDED, complaint);
  stoker_control_finish (control, report);
  exit (0);
}

static void
accept_tunnel (void *control, int fd, uid_t uid, const StokerCreds *creds)
{
  stoker_control_admit (control, fd, &(StokerCaller){ uid, creds, TRUE });
}

void
stoker_serve (int handoff_fd, GError **error)
{
  static StokerVfs vfs;
  static StokerSetup setup;

  tune_allocator ();
  prctl (PR_SET_NAME, "stoker");
  stoker_autofd int signals = take_signals ();
  if (!stoker_fdstore_inherit (handoff_fd, error))
    return;
  if (!take_over (&vfs, &setup, error))
    stoker_exit_unfit ((*error)->message);

  stoker_reload_conclude (&setup);
  stoker_tell_supervisor (STOKER_LINK_READY, NULL);
  StokerControl *control = stoker_control_start (&vfs, &setup, stop_event);
  stoker_tunnels_start (accept_tunnel, control);
  stoker_metrics_start (&vfs);
  stoker_health_report (&vfs);
  g_info ("serving %s at %s", vfs.places->source, vfs.places->mountpoint);
  if (!stoker_shared_status ()->stopping)
    keep_house (&vfs, signals, setup.is_shared);
  if (stoker_control_hands_over (control) && !stoker_shared_status ()->stopping)
    hand_over (&vfs);
  end_mount (&vfs, &setup, control);
}
