/* A PUT's way to a temporary file beside its place, and into the chunk cache.
 *
 * The kernel makes the files of one directory one at a time, at two round trips each. So a crowd of them is
 * spread over *bays*: temporary directories in that one, which go with the crowd's last file. */
#include "daemon/writes/filesystem.h"
#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/crew.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/flush/stale-uploads.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/writes.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <linux/limits.h>

#define BAYS 8
#define PIECE STOKER_THROTTLE_PIECE
#define GIVING_WAY 5      /* times as long as a piece has taken */
#define SENDERS 3         /* one writes while the others read, check and cache the next pieces */
#define PIPELINED_FILES 4 /* more large ones than these at once keep the link busy with a sender each */

static atomic_uint large_files;          /* that are being sent */
static atomic_bool source_is_sequential; /* it has taken a file only from start to end, with no holes */

static char *
bay_path (const StokerStep *step, guint bay)
{
  g_autofree char *dir = stoker_path_parent (step->path);
  g_autofree char *what = g_strdup_printf ("%" G_GINT64_MODIFIER "x-%u-%u", step->id >> 32,
                                           step->creds ? step->creds->uid : geteuid (), bay);
  g_autofree char *name = stoker_upload_name (what);
  return stoker_path_join (dir, name);
}

char *
stoker_upload_path (const StokerStep *step)
{
  if (stoker_step_is_direct (step))
    return stoker_direct_path (step);
  g_autofree char *dir = step->flags & STOKER_STEP_IN_BAY
                             ? bay_path (step, stoker_hash_pair (step->id, 0) % BAYS)
                             : stoker_path_parent (step->path);
  g_autofree char *what = step->spoilt_names
                              ? g_strdup_printf ("%" G_GINT64_MODIFIER "x_%u", step->id, step->spoilt_names)
                              : g_strdup_printf ("%" G_GINT64_MODIFIER "x", step->id);
  g_autofree char *name = stoker_upload_name (what);
  return stoker_path_join (dir, name);
}

void
stoker_upload_remove_bays (StokerStage *stage, const StokerStep *step)
{
  for (guint bay = 0; bay < BAYS; bay++) {
    g_autofree char *path = bay_path (step, bay);
    stoker_source_remove (stage->vfs->cache->source, step->creds, path, TRUE);
  }
}

void
stoker_upload_discard (StokerStage *stage, const StokerStep *step)
{
  g_autofree char *path = stoker_upload_path (step);
  if (!stoker_step_is_direct (step)) /* whose only copy that is */
    stoker_source_remove (stage->vfs->cache->source, step->creds, path, FALSE);
  if (step->flags & STOKER_STEP_IN_BAY)
    stoker_upload_remove_bays (stage, step);
}

int
stoker_make_parents (StokerStage *stage, const StokerStep *step, const char *path)
{
  StokerCache *cache = stage->vfs->cache;
  for (const char *slash = path; (slash = strchr (slash + 1, '/'));) {
    g_autofree char *dir = g_strndup (path, slash - path);
    gboolean is_bay = g_str_has_prefix (stoker_path_name (dir), STOKER_UPLOAD_PREFIX);
    int result =
        stoker_source_make (cache->source, step->creds, dir, S_IFDIR | (is_bay ? 0700 : 0755), 0, NULL);
    if (result < 0 && result != -EEXIST)
      return result;
    if (result == 0 && !is_bay) {
      stoker_index_forget (cache->index, dir, TRUE);
      STOKER_LOCK_GUARD (&stage->lock);
      stoker_stage_note_locked (stage, dir, "was removed by another node, and has been made again for %s",
                                stoker_path_name (step->path));
    }
  }
  return 0;
}

/* The data */

typedef struct {
  StokerStage *stage;
  StokerStep *step;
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
    result =
        stoker_flusher_send (copy->stage, copy->step, copy->to, buffer + (at - offset), sent_to - at, at);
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
  guint64 digest = copy->step->flags & STOKER_STEP_HAS_DIGEST ? stoker_digest_of (offset, buffer, size) : 0;
  int result = write_piece (copy, number, offset, buffer, size);
  if (result < 0)
    return result;
  for (gsize at = 0; at < size; at += STOKER_CHUNK_SIZE)
    stoker_written_put (copy->step->written, (offset + at) / STOKER_CHUNK_SIZE, buffer + at,
                        MIN (size - at, STOKER_CHUNK_SIZE));
  STOKER_LOCK_GUARD (&copy->lock);
  copy->digest += digest;
  copy->step->sent += size;
  return 0;
}

/* An upload reads this node's disk and writes to it. Readers who keep that busy come first, but cannot stop
 * it. */
static void
give_way (const Copy *copy, gint64 piece_time)
{
  gint64 deadline = stoker_now () + MIN (GIVING_WAY * piece_time, STOKER_SECOND / 4);
  for (int quiet = 0; quiet < 2 && stoker_now () < deadline; g_usleep (STOKER_MS))
    quiet = stoker_chunks_disk_is_busy (copy->stage->vfs->cache->chunks) ? 0 : quiet + 1;
}

static void
send_pieces (guint index, void *data)
{
  Copy *copy = data;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (CLAMP (copy->size, 1, PIECE));
  for (guint64 offset = 0, number = 0; claim_piece (copy, &offset, &number);) {
    gint64 began = stoker_now ();
    int result = send_piece (copy, number, offset, buffer);
    if (offset + PIECE < copy->size && stoker_chunks_disk_is_busy (copy->stage->vfs->cache->chunks))
      give_way (copy, stoker_now () - began);
    STOKER_LOCK_GUARD (&copy->lock);
    copy->error = copy->error ? copy->error : result;
    if (result < 0)
      pthread_cond_broadcast (&copy->turn);
  }
}

/* After a failed sync, pages may be all that there is of it. */
static gboolean
has_left_memory (StokerStage *stage, const StokerStep *step)
{
  STOKER_LOCK_GUARD (&stage->lock);
  return step->writeback.freed_to && !stoker_layer_is_unstored (step);
}

static int
copy_data (StokerStage *stage, StokerStep *step, int fd, gboolean is_sequential)
{
  stoker_autofd int from = stoker_staging_open (stage, step->id, O_RDONLY);
  struct stat st;
  if (from < 0 || fstat (from, &st) != 0)
    return from == -ENOENT ? -EBADMSG : from < 0 ? from : -errno;
  stoker_autofd int from_disk =
      has_left_memory (stage, step) ? stoker_staging_open (stage, step->id, O_RDONLY | O_DIRECT) : -1;
  /* A file with a digest has been written in full, so each of its pieces has to be read. FUSE takes one write
   * to a file at a time anyway, and many of its filesystems only the next. */
  Copy copy = { .stage = stage,
                .step = step,
                .from = from,
                .to = fd,
                .from_disk = from_disk,
                .size = step->attrs.to.size,
                .is_dense = is_sequential || step->flags & STOKER_STEP_HAS_DIGEST,
                .is_in_order = is_sequential || stoker_filesystem_is_fuse (stage->vfs->cache->source) };
  if ((guint64)st.st_size < copy.size)
    return -EBADMSG;
  g_clear_pointer (&step->written, stoker_written_free);
  step->written = stoker_written_new (stage->vfs->cache, step->path);
  step->sent = 0;

  /* The share's client would hold a third copy, and send each piece only when it has made that. But it sends
   * the parts of a direct write side by side. */
  gboolean is_large = copy.size > PIECE;
  if (is_large && !is_sequential)
    fcntl (fd, F_SETFL, O_DIRECT);
  guint senders =
      is_large && large_files++ < PIPELINED_FILES ? MIN (SENDERS, stoker_div_up (copy.size, PIECE)) : 1;
  stoker_crew_run (stage->crew, senders, senders, send_pieces, &copy);
  large_files -= is_large;
  stoker_written_finish (step->written, copy.size);
  if (copy.error == 0 && step->flags & STOKER_STEP_HAS_DIGEST && copy.digest != step->digest)
    return -EBADMSG;
  if (copy.error == 0 && copy.end_of_data < copy.size)
    return stoker_source_set_attrs (step->creds, fd,
                                    &(StokerAttrChange){ STOKER_SET_SIZE, { .size = copy.size } });
  return copy.error;
}

/* Attributes */

/* What the user has asked for is reported if it is refused, and what is only taken over from an old file is
 * not. */
static int
set_attrs (StokerStage *stage, const StokerStep *step, int fd, const StokerAttr *made, gboolean replaces)
{
  const StokerAttr *wanted = &step->attrs.to;
  guint32 asked = step->attrs.which, exact = replaces ? G_MAXUINT32 : asked;
  guint32 owner =
      (wanted->uid != made->uid ? STOKER_SET_UID : 0) | (wanted->gid != made->gid ? STOKER_SET_GID : 0);
  gboolean sets_mode =
      wanted->mode & (S_ISUID | S_ISGID) || (wanted->mode != made->mode && exact & STOKER_SET_MODE);
  const guint32 parts[] = { owner & exact, sets_mode ? STOKER_SET_MODE : 0,
                            STOKER_SET_ATIME | STOKER_SET_MTIME };

  for (gsize i = 0; i < G_N_ELEMENTS (parts); i++) {
    int result =
        parts[i] ? stoker_source_set_attrs (step->creds, fd, &(StokerAttrChange){ parts[i], *wanted }) : 0;
    if (result < 0 && !stoker_is_unsupported (result))
      return result;
    if (result < 0 && parts[i] & asked) {
      STOKER_LOCK_GUARD (&stage->lock);
      stoker_stage_incident_locked (stage, step->creds, step->path, STOKER_ATTRS_REFUSED,
                                    g_strerror (-result));
    }
  }
  return 0;
}

/* To truncate a file keeps its xattrs and its ACL. */
static int
take_over_xattrs (StokerStage *stage, const StokerStep *step, int fd)
{
  stoker_autofd int old = stoker_source_open_as (stage->vfs->cache->source, step->creds, step->path,
                                                 O_PATH | O_NOFOLLOW, 0, NULL);
  g_autofree char *names = g_malloc0 (XATTR_LIST_MAX + 1);
  g_autofree char *value = g_malloc (XATTR_SIZE_MAX);
  gssize size = old < 0 ? old : stoker_source_get_xattr (step->creds, old, NULL, names, XATTR_LIST_MAX);
  gboolean has_acl = FALSE;
  for (const char *name = names; name < names + MAX (size, 0); name += strlen (name) + 1) {
    has_acl |= g_str_equal (name, STOKER_ACCESS_ACL);
    if (!g_str_has_prefix (name, "user.") && !g_str_has_prefix (name, "system."))
      continue;
    gssize length = stoker_source_get_xattr (step->creds, old, name, value, XATTR_SIZE_MAX);
    int result = length < 0 ? (int)length : stoker_source_set_xattr (step->creds, fd, name, value, length, 0);
    if (result < 0 && result != -ENODATA && result != -EACCES && !stoker_is_unsupported (result))
      return result;
  }
  /* The new file has inherited the directory's, which would open it to others. */
  if (size >= 0 && !has_acl && stoker_source_get_xattr (step->creds, fd, STOKER_ACCESS_ACL, NULL, 0) > 0)
    size = stoker_source_set_xattr (step->creds, fd, STOKER_ACCESS_ACL, NULL, 0, 0);
  return size == -EIO ? -EIO : 0;
}

/* The file */

static int
create (StokerStage *stage, StokerStep *step, const char *path, StokerAttr *made)
{
  StokerSource *source = stage->vfs->cache->source;
  g_autofree char *bay = stoker_path_parent (path);
  int fd = -ENOENT;
  for (int tries = 0; tries < 4; tries++) {
    fd = stoker_source_open_as (source, step->creds, path, O_WRONLY | O_CREAT | O_EXCL,
                                step->attrs.to.mode & ACCESSPERMS, made);
    int result = fd;
    if (fd == -EEXIST)
      result = stoker_source_remove (source, step->creds, path, FALSE);
    /* rclone may remember a file that has gone, and then neither removes it nor can be trusted to write it.
     */
    if (fd == -EEXIST && result < 0 && stoker_filesystem_is_rclone (source))
      step->spoilt_names++;
    if (fd == -ENOENT && step->flags & STOKER_STEP_IN_BAY)
      result = stoker_source_make (source, step->creds, bay, S_IFDIR | 0700, 0, NULL);
    if (fd == -ENOENT && result == -ENOENT)
      result = stoker_make_parents (stage, step, path);
    if (fd >= 0 || (result < 0 && result != -EEXIST))
      return result;
  }
  return fd;
}

static int
is_at (StokerStage *stage, const StokerStep *step, const char *path, StokerAttr *seen)
{
  int result = stoker_look_on_server (stage, step, path, seen);
  return result == -ENOENT ? 0 : result < 0 ? result : stoker_is_unchanged (seen, &step->uploaded);
}

/* Returns 1 if an earlier try has left the file whole, under one name or another. */
static int
find_earlier (StokerStage *stage, StokerStep *step, const char *temporary)
{
  g_autofree char *aside = stoker_conflict_path (step, step->path);
  StokerAttr seen;
  step->outcome = STOKER_NOT_LANDED;
  int result = is_at (stage, step, aside, &seen);
  if (result > 0)
    step->outcome = STOKER_LANDED_ASIDE;
  if (result)
    return result;
  int is_unlanded = is_at (stage, step, temporary, &seen);
  result = is_unlanded < 0 ? is_unlanded : is_at (stage, step, step->path, &seen);
  if (result > 0 && !stoker_number_counts (&seen)) /* it may be the save before */
    result = is_unlanded                    ? 0
             : stoker_step_is_direct (step) ? 1
                                            : stoker_has_bytes_of_put (stage, step, step->path, &seen);
  if (result > 0)
    step->outcome = STOKER_LANDED_IN_PLACE;
  return result ? result : is_unlanded;
}

/* Many sources send a file, or find that they cannot store it, only when it is closed. */
static int
write_temporary (StokerStage *stage, StokerStep *step, const char *path, gboolean replaces,
                 gboolean is_sequential, StokerAttr *attr)
{
  gboolean is_direct = stoker_step_is_direct (step);
  stoker_autofd int fd =
      is_direct ? stoker_direct_finish (stage, step, attr) : create (stage, step, path, attr);
  int result = fd < 0 || is_direct ? MIN (fd, 0) : copy_data (stage, step, fd, is_sequential);
  if (result == 0 && replaces)
    result = take_over_xattrs (stage, step, fd);
  if (result == 0)
    result = set_attrs (stage, step, fd, attr, replaces);
  if (result == 0)
    result = stoker_source_sync (fd, FALSE);
  if (result == 0)
    result = stoker_close_written (&fd);
  if (result == 0)
    result = stoker_source_look_at (stage->vfs->cache->source, step->creds, path, FALSE, attr);
  return result == 0 && attr->size != step->attrs.to.size ? -EIO : result;
}

int
stoker_upload (StokerStage *stage, StokerStep *step)
{
  g_autofree char *path = stoker_upload_path (step);
  int result = step->state == STOKER_STEP_UPLOADED ? find_earlier (stage, step, path) : 0;
  if (result == 0)
    result = stoker_layer_vouch (stage, step);
  if (result)
    return MIN (result, 0);
  gboolean replaces = FALSE;
  {
    STOKER_LOCK_GUARD (&stage->lock);
    replaces = stoker_item_is_on_share (step->item);
    stoker_step_set_state_locked (stage, step, STOKER_STEP_UPLOADING);
  }

  StokerAttr attr = { 0 };
  gboolean is_sequential = source_is_sequential;
  result = write_temporary (stage, step, path, replaces, is_sequential, &attr);
  if (stoker_is_unsupported (result) && !is_sequential && !stoker_step_is_direct (step)) {
    result = write_temporary (stage, step, path, replaces, TRUE, &attr);
    if (result == 0)
      source_is_sequential = TRUE;
  }
  if (result < 0) {
    g_clear_pointer (&step->written, stoker_written_free);
    stoker_upload_discard (stage, step);
    return result;
  }

  STOKER_LOCK_GUARD (&stage->lock);
  step->uploaded = attr;
  stoker_step_set_state_locked (stage, step, STOKER_STEP_UPLOADED);
  stoker_stage_commit_locked (stage);
  return 0;
}
