/* The way to a path in the source, and retries. */
#include "cache/source/source-private.h"

#include "lib/base/path.h"
#include "lib/base/text.h"

#include <linux/openat2.h>
#include <sys/syscall.h>

#define ERROR_RETRY_TIME (30 * STOKER_SECOND) /* for a call that has no deadline */
#define STALE_HANDLE_RETRIES 3
#define FOLLOW_INTERVAL (100 * STOKER_MS)

/* Retries */

gboolean
stoker_source_is_plain_answer (int result)
{
  static const int answers[] = { ENOENT, ENOTDIR, EACCES, EPERM,     ELOOP, ENAMETOOLONG, EISDIR,
                                 ESTALE, EINVAL,  EROFS,  EOVERFLOW, ENXIO, ENOKEY,       EKEYEXPIRED };
  for (gsize i = 0; i < G_N_ELEMENTS (answers); i++)
    if (result == -answers[i])
      return TRUE;
  return FALSE;
}

gboolean
stoker_source_begin_attempt (StokerAttempts *attempts)
{
  StokerSource *source = attempts->source;
  if (attempts->result < 0 || stoker_now () - source->followed_at > FOLLOW_INTERVAL)
    stoker_source_follow_root (source, attempts->result == -ESTALE);
  attempts->result = stoker_creds_assume (attempts->call->creds);
  return attempts->result == 0;
}

/* The kernel would take some errors for the daemon's own, or for a request to try again. */
static int
error_to_pass_on (ssize_t result)
{
  gboolean misleads = result == -EAGAIN || result == -EINTR || result == -ENOSYS || result == -ENOTCONN
                      || result == -ECONNABORTED;
  return misleads ? -EIO : (int)result;
}

gboolean
stoker_source_end_attempt (StokerAttempts *attempts, ssize_t result)
{
  gboolean is_stale = result == -ESTALE && attempts->stale_handles++ < STALE_HANDLE_RETRIES;
  if (is_stale)
    stoker_source_renew_handles (attempts->source, attempts->path);
  stoker_creds_drop (attempts->call->creds);
  attempts->result = result;
  if (result >= 0 || stoker_source_is_plain_answer ((int)result))
    return is_stale;

  {
    StokerSource *source = attempts->source;
    g_autofree char *path = stoker_path_join (source->places.source, attempts->path);
    g_autofree char *message = g_strdup_printf ("%s: %s", path, g_strerror ((int)-result));
    STOKER_LOCK_GUARD (&source->lock);
    g_free (source->last_error);
    source->last_error = stoker_text_printable (message);
  }
  gboolean has_deadline = attempts->call->deadline < STOKER_FOREVER / 2;
  if (!attempts->pause)
    attempts->give_up_at = has_deadline ? attempts->call->deadline : stoker_now () + ERROR_RETRY_TIME;
  gint64 left = attempts->give_up_at - stoker_now ();
  attempts->result = has_deadline ? -EIO : error_to_pass_on (result);
  if (left <= 0)
    return FALSE;
  attempts->pause = CLAMP (attempts->pause * 2, 10 * STOKER_MS, STOKER_SECOND / 2);
  g_usleep (MIN (attempts->pause, left));
  return TRUE;
}

/* Paths */

/* For kernels before 5.6, and for paths longer than PATH_MAX. */
static int
open_stepwise (StokerSource *source, const char *path, int flags)
{
  g_auto (GStrv) parts = g_strsplit (path, "/", -1);
  int no_links = source->follow_symlinks ? 0 : O_NOFOLLOW;
  stoker_autofd int dir = -1;
  char **part = parts;

  for (; part[1]; part++) {
    int next = stoker_result (
        openat (dir < 0 ? source->root : dir, *part, O_PATH | O_DIRECTORY | O_CLOEXEC | no_links));
    if (next < 0)
      return next;
    stoker_close (&dir);
    dir = next;
  }
  return stoker_result (openat (dir < 0 ? source->root : dir, *part, flags | no_links));
}

int
stoker_source_open_path (StokerSource *source, const char *path, int flags)
{
  path = *path ? path : ".";
  flags |= O_CLOEXEC;
  if (source->lacks_openat2 || strlen (path) >= PATH_MAX)
    return open_stepwise (source, path, flags);

  struct open_how how = { .flags = flags, .resolve = source->follow_symlinks ? 0 : RESOLVE_NO_SYMLINKS };
  int fd = stoker_result (syscall (SYS_openat2, source->root, path, &how, sizeof how));
  if (fd != -ENOSYS && fd != -EPERM) /* old seccomp filters say EPERM */
    return fd;
  fd = open_stepwise (source, path, flags);
  if (fd >= 0)
    source->lacks_openat2 = TRUE;
  return fd;
}

int
stoker_source_open_parent (StokerSource *source, const char *path)
{
  g_autofree char *parent = stoker_path_parent (path);
  int fd = stoker_source_open_path (source, parent, O_PATH | O_DIRECTORY);
  return fd == -ELOOP || fd == -ENOTDIR ? -ENOENT : fd;
}

/* A directory cannot be linked, so this changes nothing. But first the kernel has the client look the new
 * name up as for an exclusive create, which is the one lookup that no client answers from its cache. */
void
stoker_source_look_up_anew (int dir, const char *name)
{
  G_GNUC_UNUSED int refused = linkat (AT_FDCWD, "/", dir, name, 0);
}

/* The source itself */

void
stoker_source_set_freshness (StokerSource *source, const StokerFreshness *freshness)
{
  source->freshness = freshness;
}

const StokerPlaces *
stoker_source_places (const StokerSource *source)
{
  return &source->places;
}

guint64
stoker_source_fingerprint (const StokerSource *source)
{
  return source->fingerprint;
}

char *
stoker_source_last_error (StokerSource *source)
{
  STOKER_LOCK_GUARD (&source->lock);
  return g_strdup (source->last_error);
}

int
stoker_source_statfs (StokerSource *source, const StokerCall *call, struct statvfs *result)
{
  return (int)STOKER_ATTEMPT (source, call, "", stoker_result (fstatvfs (source->root, result)));
}
