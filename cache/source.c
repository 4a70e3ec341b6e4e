/* The source itself: its root, the way to a path in it, and retries. */
#include "cache/source-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/text.h"

#include <linux/openat2.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

/* Retries */

gboolean
stoker_source_is_plain_answer (int result)
{
  static const int answers[] = { ENOENT, ENOTDIR, EACCES, EPERM, ELOOP, ENAMETOOLONG,
                                 EISDIR, ESTALE,  EINVAL, EROFS, ENXIO, EOVERFLOW };
  for (gsize i = 0; i < G_N_ELEMENTS (answers); i++)
    if (result == -answers[i])
      return TRUE;
  return FALSE;
}

gboolean
stoker_source_begin_attempt (StokerAttempts *attempts)
{
  attempts->result = stoker_creds_assume (attempts->call->creds);
  return attempts->result == 0;
}

gboolean
stoker_source_end_attempt (StokerAttempts *attempts, ssize_t result)
{
  stoker_creds_drop (attempts->call->creds);
  attempts->result = result;
  if (result >= 0 || stoker_source_is_plain_answer ((int)result))
    return FALSE;

  {
    StokerSource *source = attempts->source;
    g_autofree char *path = stoker_path_join (source->places.source, attempts->path);
    g_autofree char *message = g_strdup_printf ("%s: %s", path, g_strerror ((int)-result));
    STOKER_HOLD (&source->lock);
    g_free (source->last_error);
    source->last_error = stoker_text_printable (message);
  }
  gint64 left = attempts->call->deadline - stoker_now ();
  attempts->result = -EIO;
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

/* The source itself */

StokerSource *
stoker_source_new (const char *path, const char *mountpoint, gboolean follow_symlinks, GError **error)
{
  struct stat st;
  int root = open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (root < 0 || fstat (root, &st) != 0) {
    stoker_fail_errno (error, path, "cannot open the source", errno);
    stoker_close (&root);
    return NULL;
  }

  StokerPlaces places = { stoker_path_resolve (path), g_canonicalize_filename (path, NULL),
                          g_strdup (mountpoint) };
  return stoker_source_adopt (root, &places, stoker_hash (places.source, strlen (places.source), st.st_ino),
                              follow_symlinks);
}

StokerSource *
stoker_source_adopt (int root, const StokerPlaces *places, guint64 fingerprint, gboolean follow_symlinks)
{
  struct statx st = { 0 };
  statx (root, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &st);
  StokerSource *source = g_new0 (StokerSource, 1);
  source->root = root;
  source->device = makedev (st.stx_dev_major, st.stx_dev_minor);
  source->places = *places;
  source->follow_symlinks = follow_symlinks;
  source->fingerprint = fingerprint;
  return source;
}

int
stoker_source_root (const StokerSource *source)
{
  return source->root;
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
  STOKER_HOLD (&source->lock);
  return g_strdup (source->last_error);
}

int
stoker_source_statfs (StokerSource *source, const StokerCall *call, struct statvfs *result)
{
  return (int)STOKER_ATTEMPT (source, call, "", stoker_result (fstatvfs (source->root, result)));
}
