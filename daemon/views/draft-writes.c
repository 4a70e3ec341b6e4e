#include "daemon/views/draft-writes.h"

#include "daemon/views/bytes.h"
#include "daemon/views/commit.h"
#include "daemon/views/drafts.h"

static int
check_rights (StokerViewFile *file, const StokerCall *call, gint64 since)
{
  StokerCachedIo *io = file->place.version->io;
  g_autofree char *manifests = stoker_cached_io_path (io, STOKER_MANIFESTS);
  int result = stoker_view_file_check_rights (file, call, since);
  return result < 0 ? result
                    : stoker_source_access (stoker_cache_source (io->vfs->cache), call, manifests, W_OK);
}

static int
open_to_write (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  if (!file->is_writable)
    return -EACCES;
  if (change->file->flags & O_TRUNC)
    return -EPERM;
  if (!call)
    return -EAGAIN;

  g_auto (StokerViewPlace) place = { 0 };
  stoker_view_place_parse (&place, file->place.root, file->place.path);
  int result = stoker_view_place_find (&place, call, change->request.arrived_at);
  if (result == 0 && place.is_tombstone) {
    stoker_tombstones_remove (&place);
    result = -ENOENT;
  }
  if (result < 0)
    return result == -ENOENT ? -ESTALE : result;
  /* The node may be of an older generation, whose rights say nothing. */
  g_autoptr (StokerViewFile) newest = NULL;
  result = stoker_view_file_new (&place, 0, &newest);
  if (result == 0)
    result = check_rights (newest, call, change->request.arrived_at);
  if (result < 0)
    return result;

  if (!stoker_view_draft_admit (file, place.version->generation)) {
    result = stoker_view_drafts_expect_writer (&place, call->creds);
    return result < 0 ? result : -ESTALE;
  }
  stoker_view_draft_init_writer (change->file);
  return 0;
}

static int
put (StokerViewDraft *draft, guint64 offset, const void *data, gsize size)
{
  STOKER_LOCK_GUARD (&draft->lock);
  int result = stoker_pages_write (draft->pages, offset, data, size);
  draft->page_count = stoker_pages_count (draft->pages);
  draft->refusal = 0;
  return result;
}

/* Makes a written page of the one in which a write begins or ends at @edge, unless that is a page's own edge.
 */
static int
fill_page (StokerViewFile *file, const StokerCall *call, guint64 edge)
{
  guint64 offset = edge - edge % STOKER_PAGE;
  gsize size = MIN (file->size - offset, STOKER_PAGE);
  guint8 page[STOKER_PAGE];
  if (edge == offset || edge == file->size || stoker_pages_cover (file->draft->pages, offset, size))
    return 0;
  int result = call ? stoker_view_draft_read (file, call, offset, size, page) : -EAGAIN;
  return result < 0 ? result : put (file->draft, offset, page, size);
}

/* The header may be written over, but only with itself. */
static int
check_header (StokerViewFile *file, const StokerCall *call, guint64 offset, const void *data, gsize size)
{
  guint8 header[STOKER_NPY_HEADER];
  int result =
      call ? stoker_view_fetch (file, file->place.version, file->view, call, offset, size, header) : -EAGAIN;
  return result == 0 && memcmp (header, data, size) != 0 ? -EPERM : result;
}

static int
write_locked (StokerViewFile *file, const StokerChangeRequest *change, const StokerCall *call)
{
  guint64 offset = change->offset, end = offset + change->size;
  gsize in_header = MIN (end, STOKER_NPY_HEADER) - MIN (offset, STOKER_NPY_HEADER);
  int result = in_header ? check_header (file, call, offset, change->data, in_header) : 0;
  offset += in_header;
  if (result < 0 || offset == end)
    return result;
  result = fill_page (file, call, offset);
  if (result == 0)
    result = fill_page (file, call, end);
  return result < 0 ? result
                    : put (file->draft, offset, (const guint8 *)change->data + in_header, end - offset);
}

static int
write_range (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  pthread_mutex_t *write_lock = &file->draft->write_lock;
  if (change->offset + change->size > file->size)
    return -EFBIG;
  if (call ? pthread_mutex_lock (write_lock) : pthread_mutex_trylock (write_lock))
    return -EAGAIN;
  int result = write_locked (file, change, call);
  pthread_mutex_unlock (write_lock);
  return result;
}

static int
release (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  if (!change->file || !change->file->state || !stoker_view_draft_note_close (file, change->file->state))
    return 0;
  if (file->draft->page_count && !call)
    return -EAGAIN;
  if (file->draft->page_count) {
    stoker_change_reply_early (change);
    stoker_view_draft_commit (file, TRUE);
  }
  stoker_view_draft_end_if_unused (file);
  return 0;
}

int
stoker_view_draft_change (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  if (change->verb == STOKER_VERB_OPEN)
    return open_to_write (file, change, call);
  if (!file->draft)
    return change->verb == STOKER_VERB_WRITE || change->verb == STOKER_VERB_ALLOCATE ? -EBADF : 0;
  if (!call)
    change->request.extra_time = stoker_view_draft_commit_time (file->draft);

  switch (change->verb) {
  case STOKER_VERB_WRITE:
    return write_range (file, change, call);
  case STOKER_VERB_ALLOCATE:
    if (change->flags)
      return -EOPNOTSUPP;
    return change->offset + change->size > file->size ? -EFBIG : 0;
  case STOKER_VERB_SYNC:
    return call ? stoker_view_draft_commit (file, FALSE) : -EAGAIN;
  case STOKER_VERB_RELEASE:
    return release (file, change, call);
  default:
    return 0;
  }
}
