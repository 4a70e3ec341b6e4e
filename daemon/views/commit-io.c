#include "daemon/views/commit-io.h"

#include "cache/source/posix/change.h"

#define THREADS 4

/* Records the errno for the user's fsync, since the library keeps only a message. */
static int
note (StokerCachedIo *self, int result)
{
  if (result < 0 && result != -EEXIST && result != -ENOENT)
    self->failure = result;
  return result;
}

static int
note_new_name (StokerCachedIo *self, const char *on_source, int result)
{
  stoker_index_forget (stoker_cache_index (self->vfs->cache), on_source, TRUE);
  return note (self, result);
}

static int
open_file (StokerIo *io, const char *path, StokerIoMode mode, void **file)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  if (mode != STOKER_IO_CREATE)
    return stoker_cached_io_reading.open (io, path, mode, file);
  g_autofree char *on_source = stoker_cached_io_path (self, path);
  int fd = stoker_source_open_as (stoker_cache_source (self->vfs->cache), self->creds, on_source,
                                  O_WRONLY | O_CREAT | O_EXCL, self->file_mode, NULL);
  if (fd >= 0)
    *file = stoker_cached_file_new (path, fd);
  return note_new_name (self, on_source, MIN (fd, 0));
}

static int
close_file (StokerIo *io, void *file)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  const StokerCachedFile *own = file;
  g_autofree char *written = own->fd >= 0 ? stoker_cached_io_path (self, own->path) : NULL;
  int result = stoker_cached_io_reading.close (io, file);
  if (written)
    stoker_index_forget (stoker_cache_index (self->vfs->cache), written, FALSE);
  return note (self, result);
}

static ssize_t
write_file (StokerIo *io, void *file, const void *buffer, gsize size, guint64 offset)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  for (gsize done = 0; done < size;) {
    gssize put = stoker_source_write (self->creds, ((StokerCachedFile *)file)->fd,
                                      (const char *)buffer + done, size - done, offset + done, FALSE);
    if (put <= 0)
      return note (self, put < 0 ? (int)put : -EIO);
    stoker_cache_stats (self->vfs->cache)->source_written += put;
    done += put;
  }
  return (ssize_t)size;
}

static int
sync_file (StokerIo *io, void *file)
{
  return note ((StokerCachedIo *)io, stoker_source_sync (((StokerCachedFile *)file)->fd, FALSE));
}

static int
sync_dir (StokerIo *io, const char *path)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  g_autofree char *on_source = stoker_cached_io_path (self, path);
  return note (self, stoker_source_sync_dir (stoker_cache_source (self->vfs->cache), self->creds, on_source));
}

static int
make_dir (StokerIo *io, const char *path)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  g_autofree char *on_source = stoker_cached_io_path (self, path);
  return note_new_name (self, on_source,
                        stoker_source_make (stoker_cache_source (self->vfs->cache), self->creds, on_source,
                                            S_IFDIR | self->dir_mode, 0, NULL));
}

static int
link_file (StokerIo *io, const char *from, const char *to)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  g_autofree char *old = stoker_cached_io_path (self, from), *new = stoker_cached_io_path (self, to);
  return note_new_name (self, new,
                        stoker_source_link (stoker_cache_source (self->vfs->cache), self->creds, old, new));
}

static int
remove_name (StokerIo *io, const char *path, gboolean is_dir)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  g_autofree char *on_source = stoker_cached_io_path (self, path);
  int result = stoker_source_remove (stoker_cache_source (self->vfs->cache), self->creds, on_source, is_dir);
  stoker_index_forget (stoker_cache_index (self->vfs->cache), on_source, TRUE);
  return result;
}

static int
unlink_file (StokerIo *io, const char *path)
{
  return remove_name (io, path, FALSE);
}

static int
remove_dir (StokerIo *io, const char *path)
{
  return remove_name (io, path, TRUE);
}

static StokerIoOps committing;

static void
fill_in_ops (void)
{
  committing = stoker_cached_io_reading;
  committing.open = open_file;
  committing.close = close_file;
  committing.write = write_file;
  committing.sync = sync_file;
  committing.sync_dir = sync_dir;
  committing.mkdir = make_dir;
  committing.link = link_file;
  committing.unlink = unlink_file;
  committing.rmdir = remove_dir;
}

StokerCachedIo *
stoker_commit_io_new (StokerCachedIo *store, const char *below, const StokerCreds *creds, mode_t like_file,
                      mode_t like_dir)
{
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once (&once, fill_in_ops);
  g_autofree char *dir_path = stoker_cached_io_path (store, "");
  StokerCachedIo *self = stoker_cached_io_new (store->vfs, store->dir, dir_path, below, &committing);
  self->io.threads = THREADS;
  self->commits = TRUE;
  self->creds = creds;
  self->file_mode = like_file & DEFFILEMODE;
  self->dir_mode = like_dir & ACCESSPERMS;
  return self;
}
