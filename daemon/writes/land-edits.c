/* Writes a file's edits in place, or after a conflict to a copy beside it. */
#include "daemon/writes/land.h"
#include "lib/base/path.h"

#define LONGEST_EDIT (600 * STOKER_SECOND) /* and a second for each MiB */

/* Gathers neighbouring ranges, because each append to a log may be a layer of its own. */
typedef struct {
  const StokerLanding *landing;
  int fd;
  StokerBuffer *buffer;
  guint64 offset;
  gsize size;
} Pen;

static int
lift (Pen *pen)
{
  gsize size = pen->size;
  pen->size = 0;
  return size ? stoker_flusher_send (pen->landing->stage, pen->landing->step, pen->fd, pen->buffer, size,
                                     pen->offset)
              : 0;
}

/* @digest may be NULL. */
static int
copy_range (Pen *pen, int from, guint64 offset, guint64 end, StokerDigest *digest)
{
  while (offset < end) {
    int result = pen->size == STOKER_CHUNK_SIZE || pen->offset + pen->size != offset ? lift (pen) : 0;
    gsize size = MIN (end - offset, STOKER_CHUNK_SIZE - pen->size);
    gssize got = result < 0 ? result : stoker_pread_full (from, pen->buffer + pen->size, size, offset);
    if (got != (gssize)size)
      return got < 0 ? (int)got : -EBADMSG;
    if (digest)
      stoker_digest_append (digest, pen->buffer + pen->size, size);
    pen->offset = offset - pen->size;
    pen->size += size;
    offset += size;
  }
  return 0;
}

static int
resize (Pen *pen, guint64 size)
{
  int result = lift (pen);
  return result < 0 ? result
                    : stoker_source_set_attrs (pen->landing->step->creds, pen->fd,
                                               &(StokerAttrChange){ STOKER_SET_SIZE, { .size = size } });
}

static int
write_layer (Pen *pen, const StokerStep *layer)
{
  int result = layer->cut == STOKER_NO_CUT ? 0 : resize (pen, layer->cut);
  stoker_autofd int from =
      layer->spans->len ? stoker_staging_open (pen->landing->stage, layer->id, O_RDONLY) : -1;
  if (layer->spans->len && from < 0)
    return from == -ENOENT ? -EBADMSG : from;
  g_autofree StokerDigest *digest = layer->flags & STOKER_STEP_HAS_DIGEST ? g_new0 (StokerDigest, 1) : NULL;
  for (guint i = 0; result == 0 && i < layer->spans->len; i++) {
    const StokerSpan *span = stoker_span_at (layer->spans, i);
    result = copy_range (pen, from, span->from, span->to, digest);
  }
  return result == 0 && digest && stoker_digest_value (digest) != layer->digest ? -EBADMSG : result;
}

/* The copy starts from what the source has now, for want of the version that was edited. */
static int
copy_base (Pen *pen, const char *path)
{
  const StokerLanding *landing = pen->landing;
  StokerAttr attr = { 0 };
  stoker_autofd int from =
      stoker_source_open_as (landing->source, landing->step->creds, path, O_RDONLY | O_NONBLOCK, 0, &attr);
  if (from < 0 && from != -ENOENT && from != -ELOOP && from != -ENOTDIR && from != -EACCES && from != -ENXIO)
    return from;
  guint64 size = MIN (landing->item.on_share.size, landing->step->cut);
  int result = from >= 0 && S_ISREG (attr.mode) ? copy_range (pen, from, 0, MIN (size, attr.size), NULL) : 0;
  return result < 0 ? (result == -EBADMSG ? -ESTALE : result) : resize (pen, size);
}

static int
write_all (const StokerLanding *landings, guint count, int fd, const char *base)
{
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  Pen pen = { .landing = landings, .fd = fd, .buffer = buffer };
  int result = base ? copy_base (&pen, base) : 0;
  for (guint i = 0; result == 0 && i < count; i++)
    result = write_layer (&pen, landings[i].step);
  if (result == 0)
    result = lift (&pen);
  if (result < 0)
    return result;
  /* Only the owner may set a time, and then the source's own will do. */
  result = stoker_source_set_attrs (
      landings->step->creds, fd, &(StokerAttrChange){ STOKER_SET_MTIME, landings[count - 1].step->attrs.to });
  if (result == 0 || result == -EPERM || result == -EOPNOTSUPP)
    result = stoker_source_sync (fd, FALSE);
  return result < 0 ? result : stoker_source_flush (fd);
}

/* A file may have been opened for writing before it lost the right to be. */
static int
open_to_write (const StokerLanding *landing, const char *path, StokerAttr *attr)
{
  const StokerCreds *creds = landing->step->creds;
  int fd = stoker_source_open_as (landing->source, creds, path, O_WRONLY | O_NONBLOCK, 0, NULL);
  stoker_autofd int inode =
      fd == -EACCES ? stoker_source_open_as (landing->source, creds, path, O_PATH, 0, attr) : -1;
  if (inode >= 0 && !(attr->mode & S_IWUSR) && stoker_is_unchanged (attr, &landing->item)
      && stoker_source_set_attrs (creds, inode,
                                  &(StokerAttrChange){ STOKER_SET_MODE, { .mode = attr->mode | S_IWUSR } })
             == 0) {
    fd = stoker_source_reopen (creds, inode, O_WRONLY);
    stoker_source_set_attrs (creds, inode, &(StokerAttrChange){ STOKER_SET_MODE, *attr });
  }
  int result = fd < 0 ? 0 : stoker_source_look (landing->source, fd, TRUE, attr);
  if (result < 0)
    stoker_close (&fd);
  return result < 0 ? result : fd;
}

/* After a crash in the middle, the file has a version that nobody has recorded. */
static gboolean
may_be_half_done (const StokerLanding *landings, const StokerAttr *seen)
{
  const StokerStep *first = landings->step;
  guint64 least = landings->item.on_share.size, most = least, bytes = 0;
  STOKER_HOLD (&landings->stage->lock);
  for (const GList *link = &first->in_item; link && ((StokerStep *)link->data)->kind == STOKER_STEP_EDIT;
       link = link->next) {
    const StokerStep *edit = link->data;
    least = MIN (least, edit->cut);
    most = MAX (most, edit->attrs.to.size);
    bytes += stoker_step_bytes (edit);
    /* Its own mtime, to the nanosecond: it has landed while the journal could not be written. */
    if (seen->ino == landings->item.on_share.ino && seen->mtime == edit->attrs.to.mtime
        && seen->size == edit->attrs.to.size)
      return TRUE;
  }
  gint64 later = (stoker_time_unpack (seen->mtime).tv_sec - stoker_time_unpack (first->uploaded.mtime).tv_sec)
                 * STOKER_SECOND;
  return first->flags & STOKER_STEP_BEGUN && seen->ino == landings->item.on_share.ino && seen->size >= least
         && seen->size <= most && later <= LONGEST_EDIT + (gint64)(bytes / STOKER_MIB) * STOKER_SECOND;
}

static void
mark_begun (const StokerLanding *landing, gboolean has_begun)
{
  StokerStep *step = landing->step;
  STOKER_HOLD (&landing->stage->lock);
  step->flags = has_begun ? step->flags | STOKER_STEP_BEGUN : step->flags & ~STOKER_STEP_BEGUN;
  step->uploaded.mtime = stoker_time_now ();
  stoker_touch_step_locked (landing->stage, step);
  stoker_stage_sync_journal_locked (landing->stage);
}

static int
land_aside (const StokerLanding *landings, guint count, const char *path)
{
  const StokerStep *step = landings->step;
  g_autofree char *aside = stoker_conflict_path (step, step->path);
  g_autofree char *dir = stoker_path_parent (aside);
  StokerAttr attr;
  int result = stoker_make_parents (landings->stage, step, aside);
  stoker_autofd int fd =
      result < 0 ? result
                 : stoker_source_open_as (landings->source, step->creds, aside, O_WRONLY | O_CREAT | O_TRUNC,
                                          (step->attrs.to.mode & ACCESSPERMS) | S_IWUSR, NULL);
  result = fd < 0 ? fd : write_all (landings, count, fd, path);
  if (result == 0)
    result = stoker_source_sync_dir (landings->source, step->creds, dir);
  if (result == 0)
    result = stoker_source_look (landings->source, fd, FALSE, &attr);
  stoker_index_forget (landings->daemon->cache->index, aside, TRUE);
  if (result < 0)
    return result;
  stoker_landing_record (landings, aside, &attr);
  stoker_landing_clash (landings, step->path, aside);
  return 0;
}

/* What lands in place cannot be taken back, so it is checked before it is sent, as well as on its way. */
static int
check_all (const StokerLanding *landings, guint count)
{
  int result = 0;
  for (guint i = 0; result == 0 && i < count; i++) {
    StokerStep *layer = landings[i].step;
    result = layer->flags & STOKER_STEP_HAS_DIGEST && layer->spans->len
                 ? stoker_layer_check_digest (landings->stage, layer)
                 : stoker_layer_vouch (landings->stage, layer);
  }
  return result;
}

static gboolean
cuts_short (const StokerLanding *landings, guint count)
{
  for (guint i = 0; i < count; i++)
    if (landings[i].step->cut < landings->item.on_share.size)
      return TRUE;
  return FALSE;
}

int
stoker_land_edits (const StokerLanding *landings, guint count)
{
  int result = check_all (landings, count);
  if (result < 0)
    return result;
  g_autofree char *aside = stoker_landing_aside (landings);
  const char *path = aside ? aside : landings->step->path;
  StokerAttr seen = { 0 };
  stoker_autofd int fd = open_to_write (landings, path, &seen);
  if (fd < 0 && fd != -ENOENT && fd != -ELOOP && fd != -ENOTDIR && fd != -EISDIR && fd != -ENXIO)
    return fd;
  gboolean would_destroy = landings->is_cautious && !aside && !(landings->step->flags & STOKER_STEP_BEGUN)
                           && cuts_short (landings, count);
  if (fd < 0 || would_destroy
      || !(stoker_is_unchanged (&seen, &landings->item) || may_be_half_done (landings, &seen)))
    return land_aside (landings, count, path);

  mark_begun (landings, TRUE);
  StokerContent base = { stoker_attr_content (&seen), seen.size };
  result = write_all (landings, count, fd, NULL);
  stoker_index_forget (landings->daemon->cache->index, path, FALSE);
  /* Also after a failure, so that the next try can tell another node's change from this one's. */
  int looked = stoker_source_look (landings->source, fd, result < 0, &seen);
  /* No cached byte outlasts an edit: another node's, made meanwhile, would hide behind the new version. */
  stoker_cache_forget (landings->daemon->cache, &base);
  if (looked == 0)
    stoker_landing_record (landings, path, &seen);
  if (looked == 0 && result < 0)
    mark_begun (landings, FALSE);
  return MIN (result, looked) < 0 ? (result < 0 ? result : looked) : 0;
}
