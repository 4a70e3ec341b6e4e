/* Asking the server */
#include "daemon/writes/flush/conflicts.h"

#include "daemon/writes/flush/filesystem.h"
#include "daemon/writes/flush/upload.h"
#include "daemon/writes/journal/versions.h"
#include "lib/base/path.h"

/* A directory cannot be linked, so this changes nothing. But the kernel first looks the name up as for an
 * exclusive create, which no client answers with a file from its cache. */
void
stoker_renew_name (const StokerWork *work, const char *path)
{
  if (*path)
    stoker_source_link (work->source, work->step.creds, ".", path);
}

/* These clients have a cache of their own behind the kernel's. An open renews it, and with rclone a read. */
static int
renew_attributes (StokerSource *source, const StokerWork *work, const char *path, StokerAttr *seen)
{
  enum { MOST_TRIES = 3 };
  const StokerCreds *creds = work->step.creds;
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
  return work->failures < MOST_TRIES ? (int)got : 0;
}

int
stoker_look_on_server (const StokerWork *work, const char *path, StokerAttr *seen)
{
  StokerSource *source = work->source;
  stoker_renew_name (work, path);
  int result = stoker_source_look_at (source, work->step.creds, path, TRUE, seen);
  if (result != -ENOENT || stoker_filesystem_is_fuse (source))
    return result < 0 ? result : renew_attributes (source, work, path, seen);

  /* NFS goes on taking a name for absent until it sees that the directory has changed. */
  g_autofree char *dir = stoker_path_parent (path);
  result = stoker_source_look_at (source, work->step.creds, dir, TRUE, seen);
  return result < 0 ? result : stoker_source_look_at (source, work->step.creds, path, TRUE, seen);
}

/* Bytes */

static int
compare (const StokerWork *work, int ours, int theirs, guint64 size)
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
    stoker_work_note_progress (work, 1);
  }
  return 1;
}

static int
open_to_read (const StokerWork *work, const char *path)
{
  return stoker_source_open_as (work->source, work->step.creds, path, O_RDONLY | O_NONBLOCK, 0, NULL);
}

int
stoker_has_bytes_of_put (const StokerWork *work, const char *path, const StokerAttr *seen)
{
  if (!S_ISREG (seen->mode) || seen->size != work->attrs.to.size || !seen->size)
    return S_ISREG (seen->mode) && seen->size == work->attrs.to.size;
  g_autofree char *temporary = stoker_upload_path (work);
  stoker_autofd int ours =
      stoker_work_is_direct (work) ? open_to_read (work, temporary) : stoker_work_open_data (work, O_RDONLY);
  stoker_autofd int theirs = open_to_read (work, path);
  return compare (work, ours, theirs, seen->size);
}

static int
have_same_target (const StokerWork *work, const char *path, const char *ours)
{
  StokerSource *source = work->source;
  const StokerCall call = { .creds = work->step.creds };
  g_autofree char *a = NULL;
  g_autofree char *b = NULL;
  int result = stoker_source_readlink (source, &call, ours, &a);
  if (result == 0)
    result = stoker_source_readlink (source, &call, path, &b);
  return result < 0 ? result : g_strcmp0 (a, b) == 0;
}

int
stoker_has_bytes_of (const StokerWork *work, const char *path, const StokerAttr *seen, const char *ours,
                     const StokerAttr *our_attr)
{
  if (S_ISDIR (seen->mode) || (seen->mode ^ our_attr->mode) & S_IFMT || seen->size != our_attr->size)
    return 0;
  if ((stoker_number_counts (seen) && seen->ino == our_attr->ino) || !seen->size)
    return 1;
  if (!S_ISREG (seen->mode))
    return S_ISLNK (seen->mode) ? have_same_target (work, path, ours) : 1;
  stoker_autofd int our_file = open_to_read (work, ours);
  stoker_autofd int theirs = open_to_read (work, path);
  return compare (work, our_file, theirs, seen->size);
}
