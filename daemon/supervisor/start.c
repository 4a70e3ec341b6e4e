#include "daemon/supervisor/start.h"

#include "cache/source/posix/posix.h"
#include "daemon/cache-lock.h"
#include "daemon/config/setup.h"
#include "daemon/config/source-wait.h"
#include "daemon/config/stable.h"
#include "daemon/fuse/session.h"
#include "daemon/protocol/mounts.h"
#include "daemon/protocol/wire.h"
#include "daemon/supervisor/guardian.h"
#include "daemon/supervisor/supervisor.h"
#include "daemon/writes/unflushed.h"
#include "lib/base/path.h"

#include <signal.h>
#include <sys/auxv.h>
#include <sys/signalfd.h>

/* Checks */

static gboolean
check_places (const StokerPlaces *places, const GPtrArray *cache_dirs, GError **error)
{
  const char *below = stoker_path_below (places->mountpoint, places->source);
  if (below && *below)
    return stoker_fail (error, STOKER_ERROR_FAILED, places->mountpoint,
                        "the mountpoint lies inside the source %s", places->source);
  for (guint i = 0; i < cache_dirs->len; i++) {
    const char *cache_dir = cache_dirs->pdata[i];
    if (stoker_path_below (cache_dir, places->source))
      return stoker_fail (error, STOKER_ERROR_FAILED, cache_dir,
                          "the cache directory lies inside the source %s", places->source);
    if (stoker_path_below (cache_dir, places->mountpoint))
      return stoker_fail (error, STOKER_ERROR_FAILED, cache_dir,
                          "the cache directory lies inside the mountpoint %s", places->mountpoint);
  }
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

/* The source opens for a squashed root, who would then be refused all that is in it. */
static gboolean
check_source (const StokerPlaces *places, const StokerOptions *options, GError **error)
{
  if (options->is_bucket)
    return TRUE;
  stoker_autofd int fd = open (places->source, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return options->allow_other || fd >= 0 || errno != EACCES
         || stoker_fail (
             error, STOKER_ERROR_FAILED, places->source,
             "cannot open the source: root is squashed; with --allow-other it serves those who may read it");
}

/* A shared dataset is seldom the user's to write, which fusermount3 asks of a mountpoint. */
static void
suggest_in_place (const StokerPlaces *places, GError **error)
{
  if (geteuid () == 0 || !g_str_equal (places->mountpoint, places->source)
      || access (places->source, W_OK) == 0)
    return;
  g_autofree char *cause = (*error)->message;
  (*error)->message =
      g_strconcat (cause, "; a mountpoint must be writable, but not for `stoker run --in-place`", NULL);
}

/* Starting */

/* Serving processes inherit the mask, and what is ignored. */
static int
take_signals (void)
{
  const int taken[] = { SIGTERM, SIGINT, SIGHUP, SIGCHLD };
  /* Schedulers send these to every process of a job, as a warning to save. */
  const int ignored[] = { SIGPIPE, SIGUSR1, SIGUSR2, SIGXFSZ };
  sigset_t set;
  sigemptyset (&set);
  for (gsize i = 0; i < G_N_ELEMENTS (taken); i++)
    sigaddset (&set, taken[i]);
  sigprocmask (SIG_SETMASK, &set, NULL);
  for (gsize i = 0; i < G_N_ELEMENTS (ignored); i++)
    signal (ignored[i], SIG_IGN);
  signal (SIGCHLD, SIG_DFL);
  return signalfd (-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
}

/* Links are left as they are, since an upgrade may repoint one. */
static char *
own_path (void)
{
  g_autofree char *cwd = g_get_current_dir ();
  const char *path = (const char *)getauxval (AT_EXECFN); /* NOLINT(performance-no-int-to-ptr) */
  return g_path_is_absolute (path) ? g_strdup (path) : g_build_filename (cwd, path, NULL);
}

/* Takes the source, the cache directory and the control socket, and fills in @setup. */
static gboolean
prepare (const StokerStart *start, StokerSupervisor *supervisor, StokerSetup *setup, GError **error)
{
  static StokerSource *source;
  const StokerOptions *options = start->options;
  source = options->is_bucket
               ? stoker_s3_source_new (start->source, start->mountpoint, &options->bucket, error)
               : stoker_posix_source_new (start->source, start->mountpoint, options->follow_symlinks, error);
  if (!source)
    return FALSE;
  const StokerPlaces *places = stoker_source_places (source);
  if (!check_source (places, options, error) || !check_places (places, options->cache_dirs, error)
      || !check_mountpoint (places, error) || !stoker_stable_resolve ((StokerOptions *)options, source, error)
      || !stoker_session_check_device (error))
    return FALSE;
  g_autofree char *cache_dir = NULL;
  g_autoptr (GArray) locks = stoker_cache_lock_take (options, source, &cache_dir, error);
  if (!locks)
    return FALSE;

  *setup = (StokerSetup){
    .options = (StokerOptions *)options,
    .places = *places,
    .source_fingerprint = stoker_source_fingerprint (source),
    .name = g_strdup_printf ("stoker:%08x%08x", g_random_int (), g_random_int ()),
    .cache_dir = g_steal_pointer (&cache_dir),
    .program = own_path (),
    .logs_to_stderr = options->foreground,
    .is_shared = start->holder >= 0,
    .share_key = start->share_key,
  };
  int listener = stoker_wire_listen (setup->name), saved = stoker_setup_save (setup);
  if (listener < 0 || saved < 0 || chdir ("/") != 0)
    return stoker_fail_errno (error, start->mountpoint, "cannot start the daemon",
                              listener < 0 ? listener : errno);
  stoker_supervisor_store (supervisor, STOKER_STORED_SETUP, 0, saved);
  stoker_supervisor_store (supervisor, STOKER_STORED_CONTROL, 0, listener);
  if (!options->is_bucket)
    stoker_supervisor_store (supervisor, STOKER_STORED_SOURCE, 0, stoker_source_root (source));
  for (guint i = 0; i < locks->len; i++) {
    const StokerStoredFd *lock = &g_array_index (locks, StokerStoredFd, i);
    stoker_supervisor_store (supervisor, STOKER_STORED_CACHE_LOCK, lock->key, (int)lock->fd);
  }
  if (setup->is_shared)
    stoker_supervisor_store (supervisor, STOKER_STORED_HOLDER, 0, start->holder);
  return TRUE;
}

gboolean
stoker_start (const StokerStart *start, GError **error)
{
  static StokerSupervisor *supervisor;
  static StokerSetup setup;
  const char *mountpoint = start->mountpoint;
  if (!clear_dead_mounts (mountpoint, error)
      || !stoker_source_await (start->source, start->options, start->caller, error))
    return FALSE;
  stoker_autofd int signals = take_signals ();
  if (signals < 0)
    return stoker_fail_errno (error, mountpoint, "cannot start the daemon", errno);
  supervisor = stoker_supervisor_new (error);
  if (!supervisor || !prepare (start, supervisor, &setup, error))
    return FALSE;

  gboolean existed = access (mountpoint, F_OK) == 0;
  if (!existed && mkdir (mountpoint, 0755) != 0)
    return stoker_fail_errno (error, mountpoint, "cannot make the mountpoint", errno);
  StokerGuardian guardian;
  StokerFate fate = STOKER_NEVER_SERVED;
  const char *journal_dir = stoker_cache_lock_journal_dir ();
  gboolean has_journal =
      journal_dir
      && (start->options->writes != STOKER_WRITES_THROUGH || !stoker_check_flushed (journal_dir, NULL));
  g_autofree char *label = stoker_mount_label (setup.name, has_journal ? journal_dir : NULL);
  int device = stoker_session_mount (start->options, mountpoint, label, error);
  if (device < 0)
    suggest_in_place (&setup.places, error);
  if (device >= 0
      && stoker_guardian_start (&guardian, device,
                                &stoker_supervisor_shared_status (supervisor)->latest_request, error)) {
    /* A shared mount ends with its last user alone: a scheduler that signals every process of a job at once
     * must not take the data away from a command that is saving its state. */
    StokerSupervision supervision = { mountpoint, signals, setup.is_shared, start->on_ready, start->data };
    stoker_supervisor_store (supervisor, STOKER_STORED_DEVICE, 0, device);
    fate = stoker_supervisor_run (supervisor, &supervision, error);
    if (fate == STOKER_ENDED)
      stoker_guardian_dismiss (&guardian);
  }

  if (fate == STOKER_NEVER_SERVED) {
    stoker_mount_remove_own (mountpoint, setup.name);
    if (!existed)
      rmdir (mountpoint);
  }
  return !*error;
}
