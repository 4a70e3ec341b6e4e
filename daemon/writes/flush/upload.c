#include "daemon/writes/flush/upload.h"

#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/filesystem.h"
#include "daemon/writes/journal/digest.h"
#include "daemon/writes/journal/versions.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/hash.h"
#include "lib/base/parallel.h"
#include "lib/base/path.h"

#include <linux/limits.h>

#define TEMP_DIRS 8
#define PIECE STOKER_THROTTLE_PIECE
#define GIVING_WAY 5      /* times as long as a piece has taken */
#define SENDERS 3         /* one writes while the others read, check and cache the next pieces */
#define PIPELINED_FILES 4 /* more large ones than these at once keep the link busy with a sender each */

static atomic_uint large_files;          /* that are being sent */
static atomic_bool source_is_sequential; /* it has taken a file only from start to end, with no holes */

static char *
temp_dir_path (const StokerWork *work, guint temp_dir)
{
  g_autofree char *dir = stoker_path_parent (work->step.path);
  g_autofree char *what = g_strdup_printf ("%" G_GINT64_MODIFIER "x-%u-%u", work->step.id >> 32,
                                           work->step.creds ? work->step.creds->uid : geteuid (), temp_dir);
  g_autofree char *name = stoker_upload_name (what);
  return stoker_path_join (dir, name);
}

char *
stoker_upload_path (const StokerWork *work)
{
  if (stoker_work_is_direct (work))
    return stoker_direct_path (work->step.id, work->step.path);
  g_autofree char *dir = work->step.flags & STOKER_STEP_IN_TEMP_DIR
                             ? temp_dir_path (work, stoker_hash_pair (work->step.id, 0) % TEMP_DIRS)
                             : stoker_path_parent (work->step.path);
  g_autofree char *what =
      work->upload->spoilt_names
          ? g_strdup_printf ("%" G_GINT64_MODIFIER "x_%u", work->step.id, work->upload->spoilt_names)
          : g_strdup_printf ("%" G_GINT64_MODIFIER "x", work->step.id);
  g_autofree char *name = stoker_upload_name (what);
  return stoker_path_join (dir, name);
}

void
stoker_upload_remove_temp_dirs (const StokerWork *work)
{
  for (guint temp_dir = 0; temp_dir < TEMP_DIRS; temp_dir++) {
    g_autofree char *path = temp_dir_path (work, temp_dir);
    stoker_source_remove (work->source, work->step.creds, path, TRUE);
  }
}

void
stoker_upload_discard (const StokerWork *work)
{
  g_autofree char *path = stoker_upload_path (work);
  if (!stoker_work_is_direct (work)) /* whose only copy that is */
    stoker_source_remove (work->source, work->step.creds, path, FALSE);
  if (work->step.flags & STOKER_STEP_IN_TEMP_DIR)
    stoker_upload_remove_temp_dirs (work);
}

int
stoker_make_parents (const StokerWork *work, const char *path)
{
  StokerCache *cache = work->vfs->cache;
  for (const char *slash = path; (slash = strchr (slash + 1, '/'));) {
    g_autofree char *dir = g_strndup (path, slash - path);
    gboolean is_temp_dir = g_str_has_prefix (stoker_path_name (dir), STOKER_UPLOAD_PREFIX);
    int result = stoker_source_make (stoker_cache_source (cache), work->step.creds, dir,
                                     S_IFDIR | (is_temp_dir ? 0700 : 0755), 0, NULL);
    if (result < 0 && result != -EEXIST)
      return result;
    if (result == 0 && !is_temp_dir) {
      stoker_index_forget (stoker_cache_index (cache), dir, TRUE);
      stoker_work_note (work, dir, "was removed by another node, and has been made again for %s",
                        stoker_path_name (work->step.path));
    }
  }
  return 0;
}

/* The data */

typedef struct {
  const StokerWork *work;
  int from, to;
  int from_disk; /* the same as from, past the page cache; negative unless its pages have been freed */
  guint64 size;
  gboolean is_dense;    /* holes are sent as zeros */
  gboolean is_in_order; /* a piece is sent only when the one before has been */
  pthread_mutex_t lock; /* innermost; guards the rest */
  pthread_cond_t turn;
  guint64 claimed_pieces, sent_pieces;
  guint64 next, end_of_data, digest;
  int error;
} Copy;

int
stoker_upload_send (const StokerWork *work, int fd, const guint8 *data, gsize size, guint64 offset)
{
  StokerCache *cache = work->vfs->cache;
  if (!stoker_work_await_rate (work, size))
    return -ECANCELED;
  stoker_throttle_enter_upload (stoker_cache_throttle (cache), size,
                                work->step.flags & STOKER_STEP_LOG ? 0 : work->step.seq);
  gint64 began = stoker_now ();
  gssize wrote = 0;
  for (gsize done = 0; wrote >= 0 && done < size; done += wrote) {
    wrote = stoker_source_write (work->step.creds, fd, data + done, size - done, offset + done, FALSE);
    if (wrote == -EINVAL && fcntl (fd, F_SETFL, 0) == 0) /* drops O_DIRECT, which wants whole blocks */
      wrote = stoker_source_write (work->step.creds, fd, data + done, size - done, offset + done, FALSE);
  }
  /* NFS would take gigabytes into its own cache, and then send them all ahead of any read. */
  if (wrote >= 0 && size >= STOKER_UNIT_SIZE)
    wrote = stoker_source_write_back (fd, offset, size);
  stoker_throttle_leave_upload (stoker_cache_throttle (cache), size, wrote < 0 ? 0 : size,
                                stoker_now () - began);
  if (wrote < 0)
    return (int)wrote;
  stoker_cache_stats (cache)->source_written += size;
  stoker_work_note_progress (work, size);
  return 0;
}

/* The first byte of data at @offset or after. Where the disk cannot tell, there are no holes. */
static guint64
seek (const Copy *copy, guint64 offset, int whence)
{
  off_t found = lseek (copy->from, (off_t)offset, whence);
  if (found >= 0)
    return MIN ((guint64)found, copy->size);
  return errno == ENXIO || whence == SEEK_HOLE ? copy->size : offset;
}

static gboolean
claim_piece (Copy *copy, guint64 *offset, guint64 *number)
{
  STOKER_LOCK_GUARD (&copy->lock);
  guint64 data = copy->is_dense ? copy->next : seek (copy, copy->next, SEEK_DATA);
  *offset = data - data % PIECE;
  *number = copy->claimed_pieces++;
  copy->next = MIN (*offset + PIECE, copy->size);
  if (data >= copy->size)
    copy->next = copy->size;
  return !copy->error && data < copy->size;
}

/* Returns the error of another sender, if there is one. */
static int
await_turn (Copy *copy, guint64 number)
{
  STOKER_LOCK_GUARD (&copy->lock);
  while (copy->is_in_order && !copy->error && copy->sent_pieces < number)
    pthread_cond_wait (&copy->turn, &copy->lock);
  return copy->error;
}

static int
write_piece (Copy *copy, guint64 number, guint64 offset, const guint8 *buffer, gsize size)
{
  guint64 end = offset + size, sent_to = 0;
  int result = await_turn (copy, number);
  for (guint64 at = offset; result == 0 && (at = copy->is_dense ? at : seek (copy, at, SEEK_DATA)) < end;
       at = sent_to) {
    sent_to = copy->is_dense ? end : CLAMP (seek (copy, at, SEEK_HOLE), at + 1, end);
    result = stoker_upload_send (copy->work, copy->to, buffer + (at - offset), sent_to - at, at);
  }
  if (result < 0)
    return result;
  STOKER_LOCK_GUARD (&copy->lock);
  copy->end_of_data = MAX (copy->end_of_data, sent_to);
  copy->sent_pieces++;
  pthread_cond_broadcast (&copy->turn);
  return 0;
}

static int
send_piece (Copy *copy, guint64 number, guint64 offset, guint8 *buffer)
{
  gsize size = MIN (PIECE, copy->size - offset);
  gssize got = size == PIECE && copy->from_disk >= 0
                   ? stoker_pread_full (copy->from_disk, buffer, size, offset)
                   : -EINVAL;
  if (got == -EINVAL)
    got = stoker_pread_full (copy->from, buffer, size, offset);
  if (got != (gssize)size)
    return got < 0 ? (int)got : -EBADMSG;
  guint64 digest =
      copy->work->step.flags & STOKER_STEP_HAS_DIGEST ? stoker_digest_of (offset, buffer, size) : 0;
  int result = write_piece (copy, number, offset, buffer, size);
  if (result < 0)
    return result;
  for (gsize at = 0; at < size; at += STOKER_CHUNK_SIZE)
    stoker_written_put (copy->work->upload->written, (offset + at) / STOKER_CHUNK_SIZE, buffer + at,
                        MIN (size - at, STOKER_CHUNK_SIZE));
  STOKER_LOCK_GUARD (&copy->lock);
  copy->digest += digest;
  copy->work->upload->sent += size;
  return 0;
}

/* An upload reads this node's disk and writes to it. Readers who keep that busy come first, but cannot stop
 * it. */
static void
give_way (const Copy *copy, gint64 piece_time)
{
  gint64 deadline = stoker_now () + MIN (GIVING_WAY * piece_time, STOKER_SECOND / 4);
  for (int quiet = 0; quiet < 2 && stoker_now () < deadline; g_usleep (STOKER_MS))
    quiet = stoker_chunks_disk_is_busy (stoker_cache_chunks (copy->work->vfs->cache)) ? 0 : quiet + 1;
}

static gboolean
send_pieces (gsize index, void *data, GError **error)
{
  Copy *copy = data;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (CLAMP (copy->size, 1, PIECE));
  for (guint64 offset = 0, number = 0; claim_piece (copy, &offset, &number);) {
    gint64 began = stoker_now ();
    int result = send_piece (copy, number, offset, buffer);
    if (offset + PIECE < copy->size
        && stoker_chunks_disk_is_busy (stoker_cache_chunks (copy->work->vfs->cache)))
      give_way (copy, stoker_now () - began);
    STOKER_LOCK_GUARD (&copy->lock);
    copy->error = copy->error ? copy->error : result;
    if (result < 0)
      pthread_cond_broadcast (&copy->turn);
  }
  return TRUE;
}

static int
copy_data (StokerWork *work, int fd, gboolean is_sequential)
{
  stoker_autofd int from = stoker_work_open_data (work, O_RDONLY);
  struct stat st;
  if (from < 0 || fstat (from, &st) != 0)
    return from < 0 ? from : -errno;
  stoker_autofd int from_disk =
      work->has_left_memory ? stoker_work_open_data (work, O_RDONLY | O_DIRECT) : -1;
  /* A file with a digest has been written in full, so each of its pieces has to be read. FUSE takes one write
   * to a file at a time anyway, and many of its filesystems only the next. */
  Copy copy = { .work = work,
                .from = from,
                .to = fd,
                .from_disk = from_disk,
                .size = work->attrs.to.size,
                .is_dense = is_sequential || work->step.flags & STOKER_STEP_HAS_DIGEST,
                .is_in_order = is_sequential || stoker_filesystem_is_fuse (work->source) };
  if ((guint64)st.st_size < copy.size)
    return -EBADMSG;
  g_clear_pointer (&work->upload->written, stoker_written_free);
  work->upload->written = stoker_written_new (work->vfs->cache, work->step.path);
  work->upload->sent = 0;

  /* The share's client would hold a third copy, and send each piece only when it has made that. But it sends
   * the parts of a direct write side by side. */
  gboolean is_large = copy.size > PIECE;
  if (is_large && !is_sequential)
    fcntl (fd, F_SETFL, O_DIRECT);
  guint senders =
      is_large && large_files++ < PIPELINED_FILES ? MIN (SENDERS, stoker_div_up (copy.size, PIECE)) : 1;
  stoker_parallel (senders, senders, send_pieces, &copy, NULL);
  large_files -= is_large;
  stoker_written_finish (work->upload->written, copy.size);
  if (copy.error == 0 && work->step.flags & STOKER_STEP_HAS_DIGEST && copy.digest != work->step.digest)
    return -EBADMSG;
  if (copy.error == 0 && copy.end_of_data < copy.size)
    return stoker_source_set_attrs (work->step.creds, fd,
                                    &(StokerAttrChange){ STOKER_SET_SIZE, { .size = copy.size } });
  return copy.error;
}

/* Attributes */

/* What the user has asked for is reported if it is refused, and what is only taken over from an old file is
 * not. */
static int
set_attrs (const StokerWork *work, int fd, const StokerAttr *made, gboolean replaces)
{
  const StokerAttr *wanted = &work->attrs.to;
  guint32 asked = work->attrs.which, exact = replaces ? G_MAXUINT32 : asked;
  guint32 owner =
      (wanted->uid != made->uid ? STOKER_SET_UID : 0) | (wanted->gid != made->gid ? STOKER_SET_GID : 0);
  gboolean sets_mode =
      wanted->mode & (S_ISUID | S_ISGID) || (wanted->mode != made->mode && exact & STOKER_SET_MODE);
  const guint32 parts[] = { owner & exact, sets_mode ? STOKER_SET_MODE : 0,
                            STOKER_SET_ATIME | STOKER_SET_MTIME };

  for (gsize i = 0; i < G_N_ELEMENTS (parts); i++) {
    int result =
        parts[i] ? stoker_source_set_attrs (work->step.creds, fd, &(StokerAttrChange){ parts[i], *wanted })
                 : 0;
    if (result < 0 && !stoker_is_unsupported (result))
      return result;
    if (result < 0 && parts[i] & asked)
      stoker_work_incident (work, work->step.path, STOKER_ATTRS_REFUSED, g_strerror (-result));
  }
  return 0;
}

/* To truncate a file keeps its xattrs and its ACL. */
static int
take_over_xattrs (const StokerWork *work, int fd)
{
  stoker_autofd int old =
      stoker_source_open_as (work->source, work->step.creds, work->step.path, O_PATH | O_NOFOLLOW, 0, NULL);
  g_autofree char *names = g_malloc0 (XATTR_LIST_MAX + 1);
  g_autofree char *value = g_malloc (XATTR_SIZE_MAX);
  gssize size = old < 0 ? old : stoker_source_get_xattr (work->step.creds, old, NULL, names, XATTR_LIST_MAX);
  gboolean has_acl = FALSE;
  for (const char *name = names; name < names + MAX (size, 0); name += strlen (name) + 1) {
    has_acl |= g_str_equal (name, STOKER_ACCESS_ACL);
    if (!g_str_has_prefix (name, "user.") && !g_str_has_prefix (name, "system."))
      continue;
    gssize length = stoker_source_get_xattr (work->step.creds, old, name, value, XATTR_SIZE_MAX);
    int result =
        length < 0 ? (int)length : stoker_source_set_xattr (work->step.creds, fd, name, value, length, 0);
    if (result < 0 && result != -ENODATA && result != -EACCES && !stoker_is_unsupported (result))
      return result;
  }
  /* The new file has inherited the directory's, which would open it to others. */
  if (size >= 0 && !has_acl && stoker_source_get_xattr (work->step.creds, fd, STOKER_ACCESS_ACL, NULL, 0) > 0)
    size = stoker_source_set_xattr (work->step.creds, fd, STOKER_ACCESS_ACL, NULL, 0, 0);
  return size == -EIO ? -EIO : 0;
}

/* The file */

static int
create (StokerWork *work, const char *path, StokerAttr *made)
{
  StokerSource *source = work->source;
  g_autofree char *temp_dir = stoker_path_parent (path);
  int fd = -ENOENT;
  for (int tries = 0; tries < 4; tries++) {
    fd = stoker_source_open_as (source, work->step.creds, path, O_WRONLY | O_CREAT | O_EXCL,
                                work->attrs.to.mode & ACCESSPERMS, made);
    int result = fd;
    if (fd == -EEXIST)
      result = stoker_source_remove (source, work->step.creds, path, FALSE);
    /* rclone may remember a file that has gone, and then neither removes it nor can be trusted to write
     * it. */
    if (fd == -EEXIST && result < 0 && stoker_filesystem_is_rclone (source))
      work->upload->spoilt_names++;
    if (fd == -ENOENT && work->step.flags & STOKER_STEP_IN_TEMP_DIR)
      result = stoker_source_make (source, work->step.creds, temp_dir, S_IFDIR | 0700, 0, NULL);
    if (fd == -ENOENT && result == -ENOENT)
      result = stoker_make_parents (work, path);
    if (fd >= 0 || (result < 0 && result != -EEXIST))
      return result;
  }
  return fd;
}

static int
is_at (const StokerWork *work, const char *path, StokerAttr *seen)
{
  int result = stoker_look_on_server (work, path, seen);
  return result == -ENOENT ? 0 : result < 0 ? result : stoker_is_unchanged (seen, &work->step.uploaded);
}

/* Returns 1 if an earlier try has left the file whole, under one name or another. */
static int
find_earlier (StokerWork *work, const char *temporary)
{
  g_autofree char *aside = stoker_conflict_path (work->step.id, work->step.path);
  StokerAttr seen;
  work->upload->outcome = STOKER_NOT_LANDED;
  int result = is_at (work, aside, &seen);
  if (result > 0)
    work->upload->outcome = STOKER_LANDED_ASIDE;
  if (result)
    return result;
  int is_unlanded = is_at (work, temporary, &seen);
  result = is_unlanded < 0 ? is_unlanded : is_at (work, work->step.path, &seen);
  if (result > 0 && !stoker_number_counts (&seen)) /* it may be the save before */
    result = is_unlanded                    ? 0
             : stoker_work_is_direct (work) ? 1
                                            : stoker_has_bytes_of_put (work, work->step.path, &seen);
  if (result > 0)
    work->upload->outcome = STOKER_LANDED_IN_PLACE;
  return result ? result : is_unlanded;
}

/* Many sources send a file, or find that they cannot store it, only when it is closed. */
static int
write_temporary (StokerWork *work, const char *path, gboolean replaces, gboolean is_sequential,
                 StokerAttr *attr)
{
  gboolean is_direct = stoker_work_is_direct (work);
  stoker_autofd int fd = is_direct ? stoker_work_finish_direct (work, attr) : create (work, path, attr);
  int result = fd < 0 || is_direct ? MIN (fd, 0) : copy_data (work, fd, is_sequential);
  if (result == 0 && replaces)
    result = take_over_xattrs (work, fd);
  if (result == 0)
    result = set_attrs (work, fd, attr, replaces);
  if (result == 0)
    result = stoker_source_sync (fd, FALSE);
  if (result == 0)
    result = stoker_close_written (&fd);
  if (result == 0)
    result = stoker_source_look_at (work->source, work->step.creds, path, FALSE, attr);
  return result == 0 && attr->size != work->attrs.to.size ? -EIO : result;
}

int
stoker_upload (StokerWork *work)
{
  g_autofree char *path = stoker_upload_path (work);
  int result = work->step.state == STOKER_STEP_UPLOADED ? find_earlier (work, path) : 0;
  if (result == 0)
    result = stoker_work_validate (work);
  if (result)
    return MIN (result, 0);
  gboolean replaces = work->item.on_share.mode != 0;
  stoker_work_begin_upload (work);

  StokerAttr attr = { 0 };
  gboolean is_sequential = source_is_sequential;
  result = write_temporary (work, path, replaces, is_sequential, &attr);
  if (stoker_is_unsupported (result) && !is_sequential && !stoker_work_is_direct (work)) {
    result = write_temporary (work, path, replaces, TRUE, &attr);
    if (result == 0)
      source_is_sequential = TRUE;
  }
  if (result < 0) {
    g_clear_pointer (&work->upload->written, stoker_written_free);
    stoker_upload_discard (work);
    return result;
  }

  stoker_work_end_upload (work, &attr);
  return 0;
}
