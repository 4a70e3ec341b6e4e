#include "daemon/serve.h"

#include "cache/plans.h"
#include "daemon/control.h"
#include "daemon/fences.h"
#include "daemon/mounts.h"
#include "daemon/notify.h"
#include "daemon/ops.h"
#include "daemon/provider.h"
#include "daemon/session.h"
#include "daemon/settings.h"
#include "daemon/status.h"
#include "daemon/sweep.h"
#include "daemon/writes/writes.h"
#include "lib/base/path.h"

#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>

#define CHANGE_THREADS 16
#define HOUSEKEEPING_MS 1000

/* Checks */

static gboolean
check_places (const StokerPlaces *places, const char *cache_dir, GError **error)
{
  const char *below = stoker_path_below (places->mountpoint, places->source);
  if (below && *below)
    return stoker_fail (error, STOKER_ERROR_FAILED, places->mountpoint,
                        "the mountpoint lies inside the source %s", places->source);
  if (cache_dir && stoker_path_below (cache_dir, places->source))
    return stoker_fail (error, STOKER_ERROR_FAILED, cache_dir,
                        "the cache directory lies inside the source %s", places->source);
  if (cache_dir && stoker_path_below (cache_dir, places->mountpoint))
    return stoker_fail (error, STOKER_ERROR_FAILED, cache_dir,
                        "the cache directory lies inside the mountpoint %s", places->mountpoint);
  return TRUE;
}

static gboolean
clear_dead_mounts (const char *mountpoint, GError **error)
{
  for (;;) {
    g_autoptr (StokerMount) mount = stoker_mount_find (mountpoint);
    if (!mount || !mount->is_stoker || !g_str_equal (mount->mountpoint, mountpoint))
      return TRUE;
    if (!stoker_mount_is_dead (mount))
      return stoker_fail (error, STOKER_ERROR_BUSY, mountpoint,
                          "the mountpoint is busy: Stoker is mounted there already");
    if (!stoker_mount_clear_dead (mount, error))
      return FALSE;
    g_info ("cleared the mount of a daemon that had died");
  }
}

/* Only the source may be covered where it is a mount itself. */
static gboolean
check_mountpoint (const StokerPlaces *places, GError **error)
{
  g_autoptr (StokerMount) mount = stoker_mount_find (places->mountpoint);
  struct stat st;
  if (mount && g_str_equal (mount->mountpoint, places->mountpoint)
      && !g_str_equal (places->mountpoint, places->source))
    return stoker_fail (error, STOKER_ERROR_BUSY, places->mountpoint,
                        "the mountpoint is busy: something is mounted there already");
  if (stat (places->mountpoint, &st) == 0 && !S_ISDIR (st.st_mode))
    return stoker_fail_errno (error, places->mountpoint, "cannot mount", ENOTDIR);
  return TRUE;
}

static gboolean
make_and_mount (StokerDaemon *daemon, const char *name, GError **error)
{
  const char *mountpoint = daemon->places->mountpoint;
  gboolean existed = access (mountpoint, F_OK) == 0;
  if (!existed && mkdir (mountpoint, 0755) != 0)
    return stoker_fail_errno (error, mountpoint, "cannot make the mountpoint", errno);
  if (stoker_session_mount (daemon, name, error))
    return TRUE;
  if (!existed)
    rmdir (mountpoint);
  return FALSE;
}

static void
unmount_if_ours (const char *mountpoint, const char *name)
{
  g_autoptr (StokerMount) mount = stoker_mount_find (mountpoint);
  g_autoptr (GError) error = NULL;
  if (mount && g_str_equal (mount->name, name) && g_str_equal (mount->mountpoint, mountpoint)
      && !stoker_mount_remove (mount, TRUE, &error))
    g_warning ("%s", error->message);
}

/* Running */

/* Extents come and go by the thousand. They should neither fault in anew each time, nor stay for good in
 * one of many arenas. */
static void
tune_allocator (void)
{
  mallopt (M_ARENA_MAX, 2);
  mallopt (M_MMAP_THRESHOLD, 2 * STOKER_MIB);
  mallopt (M_TRIM_THRESHOLD, 16 * STOKER_MIB);
  mallopt (M_TOP_PAD, STOKER_MIB);
}

static int
take_signals (void)
{
  sigset_t stops;
  sigemptyset (&stops);
  sigaddset (&stops, SIGTERM);
  sigaddset (&stops, SIGINT);
  sigaddset (&stops, SIGHUP);
  sigprocmask (SIG_BLOCK, &stops, NULL);
  /* Schedulers send these to every process of a job, as a warning to save. */
  const int ignored[] = { SIGPIPE, SIGUSR1, SIGUSR2, SIGXFSZ };
  for (gsize i = 0; i < G_N_ELEMENTS (ignored); i++)
    signal (ignored[i], SIG_IGN);
  signal (SIGCHLD, SIG_DFL);
  return signalfd (-1, &stops, SFD_CLOEXEC);
}

static void
start_parts (StokerDaemon *daemon, StokerSource *source, StokerCacheSettings *settings)
{
  daemon->providers[STOKER_LAYER_SOURCE] = &stoker_source_provider;
  daemon->started_at = stoker_now ();
  daemon->nodes = stoker_nodes_new ();
  daemon->handles = stoker_handles_new ();
  daemon->waits = stoker_waits_new ();
  daemon->notifier = stoker_notifier_new (daemon);
  daemon->fences = stoker_fences_new ();
  daemon->locks = stoker_locks_new ();
  daemon->names = stoker_pool_new ("names", MAX (settings->fetchers, CHANGE_THREADS));
  daemon->changes = stoker_pool_new ("changes", CHANGE_THREADS);
  settings->page_cache = stoker_notifier_page_cache (daemon->notifier);
  daemon->cache = stoker_cache_new (source, settings);
  stoker_writes_start (daemon);
  stoker_sweep_start (daemon);
}

static void
log_if_new (char *message, char **last)
{
  if (message && g_strcmp0 (message, *last) != 0)
    g_warning ("%s", message);
  g_free (*last);
  *last = message;
}

/* A shared mount ends with its last user alone: a scheduler that signals every process of a job at once
 * must not take the data away from a command that is saving its state. */
static void
keep_house (StokerDaemon *daemon, int signals, gboolean is_shared)
{
  struct pollfd stops[] = { { .fd = daemon->stop_event, .events = POLLIN },
                            { .fd = is_shared ? -1 : signals, .events = POLLIN } };
  g_autofree char *source_error = NULL;
  g_autofree char *disk_error = NULL;
  guint64 activity = 0;
  gboolean trimmed = TRUE;

  while (poll (stops, G_N_ELEMENTS (stops), HOUSEKEEPING_MS) <= 0) {
    StokerCache *cache = daemon->cache;
    stoker_status_sample (daemon);
    stoker_files_expire (cache->files, stoker_now ());
    stoker_writes_keep_house (daemon);
    stoker_plans_expire (cache->plans, stoker_now ());
    log_if_new (stoker_source_last_error (cache->source), &source_error);
    log_if_new (stoker_chunks_last_error (cache->chunks), &disk_error);

    guint64 now = cache->stats.source_read + cache->stats.hit + cache->stats.pushed
                  + daemon->requests[FUSE_READDIRPLUS];
    if (now == activity && !trimmed) {
      malloc_trim (0);
      stoker_buffers_trim ();
    }
    trimmed = now == activity;
    activity = now;
  }
}

gboolean
stoker_serve (const StokerServing *serving, GError **error)
{
  static StokerDaemon daemon;
  static StokerSource *source;
  static StokerCacheSettings settings;
  static StokerControl *control;
  StokerGuardian guardian;

  tune_allocator ();
  stoker_autofd int signals = take_signals ();
  if (!clear_dead_mounts (serving->mountpoint, error))
    return FALSE;
  source = stoker_source_new (serving->source, serving->mountpoint, serving->options->follow_symlinks, error);
  if (!source)
    return FALSE;
  daemon.options = serving->options;
  daemon.places = stoker_source_places (source);
  if (!check_places (daemon.places, daemon.options->cache_dir, error)
      || !check_mountpoint (daemon.places, error) || !stoker_session_check_device (error)
      || !stoker_settings_resolve (daemon.options, source, &settings, error))
    return FALSE;

  g_autofree char *name = g_strdup_printf ("stoker:%08x%08x", g_random_int (), g_random_int ());
  int listener = stoker_wire_listen (name);
  daemon.stop_event = eventfd (0, EFD_CLOEXEC);
  if (listener < 0 || daemon.stop_event < 0 || signals < 0 || chdir ("/") != 0)
    return stoker_fail_errno (error, serving->mountpoint, "cannot start the daemon",
                              listener < 0 ? listener : errno);
  if (!make_and_mount (&daemon, name, error))
    return FALSE;
  if (!stoker_guardian_start (&guardian, fuse_session_fd (daemon.session), error)) {
    unmount_if_ours (serving->mountpoint, name);
    return FALSE;
  }

  start_parts (&daemon, source, &settings);
  control = stoker_control_start (&daemon, listener, serving->holder, serving->share_key);
  stoker_session_start (&daemon, &guardian);
  while (!daemon.initialized
         && poll (&(struct pollfd){ .fd = daemon.stop_event, .events = POLLIN }, 1, 1) == 0)
    continue;
  if (daemon.initialized) {
    serving->on_ready (serving->data);
    g_info ("serving %s at %s", daemon.places->source, daemon.places->mountpoint);
    keep_house (&daemon, signals, serving->holder >= 0);
  }

  gboolean is_quiet = stoker_notifier_stop (daemon.notifier, stoker_now () + STOKER_SECOND);
  unmount_if_ours (serving->mountpoint, name);
  stoker_chunks_close (daemon.cache->chunks);
  if (is_quiet)
    stoker_guardian_dismiss (&guardian);
  stoker_control_finish (control);
  return daemon.initialized
         || stoker_fail (error, STOKER_ERROR_FAILED, serving->mountpoint,
                         "the kernel closed the FUSE connection");
}
