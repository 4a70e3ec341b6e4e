/* Open files. The backing disk is never synced: power.h stands in for that. */
#include <sys/uio.h>

#include "caller.h"
#include "faults.h"
#include "hidden.h"
#include "link.h"
#include "ops.h"
#include "power.h"

ShareHandle *
share_attach_handle (struct fuse_file_info *file, ShareNode *node, int fd)
{
  ShareHandle *handle = share_handle_new (node, fd);

  handle->is_writable = (file->flags & O_ACCMODE) != O_RDONLY;
  file->fh = (uintptr_t)handle;
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 11)
  file->noflush = !handle->is_writable && !share_locks_are_on_server ();
#endif
  return handle;
}

static void
handle_open (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  ShareNode *node = share_node_from_id (id);
  ShareHandle *handle;
  struct stat st;
  int result;
  int fd;

  share_counters[SHARE_OPENS]++;
  if ((fd = share_open_on_server (req, id, file->flags & O_ACCMODE, &st)) < 0)
    return;
  if ((file->flags & O_TRUNC) && (result = share_resize (node, fd, 0)) != 0) {
    close (fd);
    fuse_reply_err (req, -result);
    return;
  }
  handle = share_attach_handle (file, node, fd);
  /* The kernel drops pages only once it has the reply. After a first open, those could only be the pages of a
   * second open that has overtaken it, which would then be read twice. */
  bool may_have_pages = share_node_may_have_pages (node);
  bool has_changed = share_node_update_pages (node, &st);
  file->keep_cache = !(may_have_pages && has_changed) && share_settings[SHARE_CLOSE_TO_OPEN];
  if (fuse_reply_open (req, file) != 0)
    share_handle_free (handle);
}

static bool
is_stale (const ShareHandle *handle, struct stat *st)
{
  return fstat (handle->fd, st) != 0 || share_node_is_stale (handle->node, st);
}

static void
handle_read (fuse_req_t req, fuse_ino_t id, size_t size, off_t offset, struct fuse_file_info *file)
{
  g_autofree char *buffer = g_malloc (size);
  ShareHandle *handle = share_handle_of (file);
  ShareRequest request = { SHARE_CALL_READ, fuse_req_ctx (req)->pid, handle->node, NULL };
  ssize_t length = share_link_read (&request, handle->fd, buffer, size, offset);
  struct stat st;

  if (length >= 0 && is_stale (handle, &st))
    length = -ESTALE;
  if (length < 0) {
    fuse_reply_err (req, (int)-length);
    return;
  }
  share_node_count_read (handle->node, length);
  fuse_reply_buf (req, buffer, length);
}

static int
store (ShareHandle *handle, const char *buffer, size_t size, off_t offset, bool appends)
{
  struct iovec data = { (void *)buffer, size };
  struct stat st;
  int result;

  if (is_stale (handle, &st))
    return -ESTALE;
  if (share_settings[SHARE_SEQUENTIAL_WRITES] && !appends && offset != st.st_size)
    return -ESPIPE;
  handle->is_dirty = true;
  if ((result = share_power_begin_change ()) != 0)
    return result;
  share_power_save_data (handle->node, handle->fd, appends ? st.st_size : offset, (off_t)size);
  result = share_result (pwritev2 (handle->fd, &data, 1, offset, appends ? RWF_APPEND : 0));
  return share_end_change (result, SHARE_CALL_WRITE, handle->node);
}

static pid_t
writer_of (ShareHandle *handle, pid_t caller)
{
  if (handle->writer == 0)
    handle->writer = share_caller_process (caller);
  return handle->writer;
}

static void
handle_write (fuse_req_t req, fuse_ino_t id, const char *buffer, size_t size, off_t offset,
              struct fuse_file_info *file)
{
  ShareHandle *handle = share_handle_of (file);
  pid_t caller = fuse_req_ctx (req)->pid;
  pid_t writer = writer_of (handle, caller);

  share_link_count_writer (writer, +1); /* so that one who is held by a hang counts too */
  ssize_t result = share_faults_admit (&(ShareRequest){ SHARE_CALL_WRITE, caller, handle->node, NULL });
  share_link_count_writer (writer, -1);
  share_counters[SHARE_WRITES]++;
  if (result == 0 && (result = share_faults_take_space (size)) > 0) {
    int64_t done_ns = share_link_begin_write (writer, &handle->busy_until_ns, result);

    result = store (handle, buffer, result, offset, (file->flags & O_APPEND) && !file->writepage);
    share_link_end_write (writer, done_ns);
  }
  if (result < 0) {
    fuse_reply_err (req, (int)-result);
    return;
  }
  share_counters[SHARE_BYTES_WRITTEN] += result;
  fuse_reply_write (req, result);
}

static void
handle_fallocate (fuse_req_t req, fuse_ino_t id, int mode, off_t offset, off_t length,
                  struct fuse_file_info *file)
{
  ShareHandle *handle = share_handle_of (file);
  bool erases = mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE);
  int64_t space = share_settings[SHARE_SPACE];
  int result = share_settings[SHARE_NFS3] || share_settings[SHARE_SEQUENTIAL_WRITES]
                   ? -EOPNOTSUPP
                   : share_round_trip (req, SHARE_CALL_RESIZE, id);

  if (result == 0 && !erases && space >= 0 && space < length)
    result = -ENOSPC;
  if (result == 0 && (result = share_power_begin_change ()) == 0) {
    share_power_save_data (handle->node, handle->fd, offset, erases ? length : 0);
    result = share_result (fallocate (handle->fd, mode, offset, length));
    share_end_change (result, SHARE_CALL_RESIZE, handle->node);
  }
  fuse_reply_err (req, -result);
}

static void
handle_lseek (fuse_req_t req, fuse_ino_t id, off_t offset, int whence, struct fuse_file_info *file)
{
  int fd = share_handle_of (file)->fd;
  int result = share_settings[SHARE_NFS3] ? 0 : share_round_trip (req, SHARE_CALL_QUERY, id);
  off_t found = offset;

  if (result == 0 && share_settings[SHARE_NFS3]) {
    off_t size = lseek (fd, 0, SEEK_END);

    result = offset < size ? 0 : -ENXIO;
    found = whence == SEEK_HOLE ? size : offset;
  } else if (result == 0 && (found = lseek (fd, offset, whence)) < 0)
    result = -errno;

  if (result == 0)
    fuse_reply_lseek (req, found);
  else
    fuse_reply_err (req, -result);
}

static void
handle_fsync (fuse_req_t req, fuse_ino_t id, int data_only, struct fuse_file_info *file)
{
  ShareNode *node = share_node_from_id (id);
  int result = share_round_trip (req, SHARE_CALL_SYNC, id);

  share_counters[SHARE_SYNCS]++;
  if (result == 0 && (result = share_power_begin_change ()) == 0) {
    share_power_sync_data (node);
    share_end_change (0, SHARE_CALL_SYNC, node);
  }
  fuse_reply_err (req, -result);
}

/* As where the server refuses what the client had buffered. */
static int
lose_writes_at_close (ShareHandle *handle)
{
  int error = (int)share_settings[SHARE_CLOSE_ERRNO];
  struct stat st;

  if (!atomic_exchange (&handle->is_dirty, false) || error == 0
      || share_faults_spare (&(ShareRequest){ .node = handle->node }) || fstat (handle->fd, &st) != 0)
    return 0;
  share_counters[SHARE_FAULTS]++;
  share_resize (handle->node, handle->fd, st.st_size / 2);
  return -error;
}

static void
handle_flush (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  ShareHandle *handle = share_handle_of (file);
  int result = handle->is_writable ? share_round_trip (req, SHARE_CALL_CLOSE, id) : 0;

  if (result == 0)
    result = lose_writes_at_close (handle);
  share_locks_drop_owner (handle, file->lock_owner);
  fuse_reply_err (req, -result);
}

static void
handle_release (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  share_locks_drop_handle (share_handle_of (file));
  share_handle_free (share_handle_of (file));
  share_hidden_collect ();
  fuse_reply_err (req, 0);
}

void
share_add_file_handlers (struct fuse_lowlevel_ops *handlers)
{
  handlers->open = handle_open;
  handlers->read = handle_read;
  handlers->write = handle_write;
  handlers->fallocate = handle_fallocate;
  handlers->lseek = handle_lseek;
  handlers->fsync = handle_fsync;
  handlers->flush = handle_flush;
  handlers->release = handle_release;
}
