#include "daemon/writes/flush/conflicts.h"

#include "daemon/writes/filesystem.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/direct.h"
#include "lib/base/path.h"

/* Versions */

gboolean
stoker_is_same_time (StokerTime seen, StokerTime known)
{
  static const long ticks[] = { 1, 100, 1000, 1000000, 1000000000 };
  struct timespec a = stoker_time_unpack (seen), b = stoker_time_unpack (known);
  for (gsize i = 0; a.tv_sec == b.tv_sec && i < G_N_ELEMENTS (ticks); i++)
    if (a.tv_nsec == b.tv_nsec - b.tv_nsec % ticks[i])
      return TRUE;
  return FALSE;
}

/* The device is left out, since it may change with each mount. */
gboolean
stoker_may_be_same_file (const StokerAttr *seen, const StokerAttr *known)
{
  return !((seen->mode ^ known->mode) & S_IFMT) && (!stoker_number_counts (seen) || seen->ino == known->ino);
}

/* A FUSE client may show the time that it was given, until it next hears what its server has stored. */
gboolean
stoker_is_unchanged (const StokerAttr *seen, const StokerAttr *known)
{
  if (!stoker_may_be_same_file (seen, known) || S_ISDIR (seen->mode))
    return stoker_may_be_same_file (seen, known);
  return seen->size == known->size
         && (stoker_number_counts (seen) ? seen->mtime == known->mtime
                                         : stoker_is_same_time (seen->mtime, known->mtime));
}

/* Asking the server */

/* A directory cannot be linked, so this changes nothing. But the kernel first looks the name up as for an
 * exclusive create, which no client answers with a file from its cache. */
void
stoker_renew_name (StokerStage *stage, const StokerStep *step, const char *path)
{
  if (*path)
    stoker_source_link (stage->vfs->cache->source, step->creds, ".", path);
}

/* These clients have a cache of their own behind the kernel's. An open renews it, and with rclone a read. */
static int
renew_attributes (StokerSource *source, const StokerStep *step, const char *path, StokerAttr *seen)
{
  enum { MOST_TRIES = 3 };
  const StokerCreds *creds = step->creds;
  static const char *const caching[] = { "fuse.sshfs", "fuse.s3fs", "fuse.rclone", NULL };
  const char *type = stoker_filesystem_type (source);
  if (!S_ISREG (seen->mode) || !g_strv_contains (caching, type))
    return 0;
  stoker_autofd int fd = stoker_source_open_as (source, creds, path, O_RDONLY | O_NONBLOCK, 0, NULL);
  if (fd < 0)
    return fd == -EACCES ? 0 : fd;
  /* It refuses to read a file that is no longer as it remembers. */
  char byte = 0;
  gssize got = stoker_filesystem_is_rclone (source) ? stoker_pread_full (fd, &byte, 1, 0) : 0;
  stoker_close (&fd);
  StokerAttr before = *seen;
  int result = stoker_source_look_at (source, creds, path, TRUE, seen);
  if (result < 0 || got >= 0 || !stoker_is_unchanged (seen, &before))
    return result;
  /* It says no more of one that has gone than of an outage, so in the end that counts as a change. */
  seen->mtime = 0;
  return step->failures < MOST_TRIES ? (int)got : 0;
}

int
stoker_look_on_server (StokerStage *stage, const StokerStep *step, const char *path, StokerAttr *seen)
{
  StokerSource *source = stage->vfs->cache->source;
  stoker_renew_name (stage, step, path);
  int result = stoker_source_look_at (source, step->creds, path, TRUE, seen);
  if (result != -ENOENT || stoker_filesystem_is_fuse (source))
    return result < 0 ? result : renew_attributes (source, step, path, seen);

  /* NFS goes on taking a name for absent until it sees that the directory has changed. */
  g_autofree char *dir = stoker_path_parent (path);
  result = stoker_source_look_at (source, step->creds, dir, TRUE, seen);
  return result < 0 ? result : stoker_source_look_at (source, step->creds, path, TRUE, seen);
}

/* Bytes */

static int
compare (StokerStage *stage, int ours, int theirs, guint64 size)
{
  if (ours < 0 || theirs < 0)
    return MIN (ours, theirs) == -EIO ? -EIO : 0;
  g_autoptr (StokerBuffer) a = stoker_buffer_new (STOKER_CHUNK_SIZE),
                           b = stoker_buffer_new (STOKER_CHUNK_SIZE);
  for (guint64 at = 0; at < size; at += STOKER_CHUNK_SIZE) {
    gssize length = (gssize)MIN (size - at, STOKER_CHUNK_SIZE);
    if (stoker_pread_full (ours, a, length, at) != length
        || stoker_pread_full (theirs, b, length, at) != length || memcmp (a, b, length) != 0)
      return 0;
    stoker_flusher_note_progress (stage);
  }
  return 1;
}

static int
open_to_read (StokerStage *stage, const StokerStep *step, const char *path)
{
  return stoker_source_open_as (stage->vfs->cache->source, step->creds, path, O_RDONLY | O_NONBLOCK, 0, NULL);
}

int
stoker_has_bytes_of_put (StokerStage *stage, const StokerStep *put, const char *path, const StokerAttr *seen)
{
  if (!S_ISREG (seen->mode) || seen->size != put->attrs.to.size || !seen->size)
    return S_ISREG (seen->mode) && seen->size == put->attrs.to.size;
  g_autofree char *temporary = stoker_upload_path (put);
  stoker_autofd int ours = stoker_step_is_direct (put) ? open_to_read (stage, put, temporary)
                                                       : stoker_staging_open (stage, put->id, O_RDONLY);
  stoker_autofd int theirs = open_to_read (stage, put, path);
  return compare (stage, ours, theirs, seen->size);
}

static int
have_same_target (StokerStage *stage, const StokerStep *step, const char *path, const char *ours)
{
  StokerSource *source = stage->vfs->cache->source;
  const StokerCall call = { .creds = step->creds };
  g_autofree char *a = NULL;
  g_autofree char *b = NULL;
  int result = stoker_source_readlink (source, &call, ours, &a);
  if (result == 0)
    result = stoker_source_readlink (source, &call, path, &b);
  return result < 0 ? result : g_strcmp0 (a, b) == 0;
}

int
stoker_has_bytes_of (StokerStage *stage, const StokerStep *step, const char *path, const StokerAttr *seen,
                     const char *ours, const StokerAttr *our_attr)
{
  if (S_ISDIR (seen->mode) || (seen->mode ^ our_attr->mode) & S_IFMT || seen->size != our_attr->size)
    return 0;
  if ((stoker_number_counts (seen) && seen->ino == our_attr->ino) || !seen->size)
    return 1;
  if (!S_ISREG (seen->mode))
    return S_ISLNK (seen->mode) ? have_same_target (stage, step, path, ours) : 1;
  stoker_autofd int our_file = open_to_read (stage, step, ours);
  stoker_autofd int theirs = open_to_read (stage, step, path);
  return compare (stage, our_file, theirs, seen->size);
}
