/* Even a hit is handed to a thread: the library may make it wait for a checksum that another read is
 * fetching. */
#include "daemon/views/read.h"

#include "daemon/vfs/sticky-errors.h"
#include "daemon/views/drafts.h"

typedef struct {
  StokerCachedIo *io;
  StokerRanges *ranges;
} Announcer;

static void
announce (const char *path, guint64 offset, guint64 size, void *data)
{
  const Announcer *announcer = data;
  g_autoptr (StokerFile) file = NULL;
  if (stoker_cached_io_find (announcer->io, path, &file) == 0)
    stoker_ranges_announce (announcer->ranges, file, offset, size);
}

static gboolean
has_left_source (StokerEdition *edition, const StokerCall *call)
{
  g_autofree char *path = stoker_cached_io_path (edition->io, edition->key_file);
  StokerFound found;
  return stoker_index_lookup (edition->io->vfs->cache->index, call, path, stoker_now (), &found) == -ENOENT;
}

int
stoker_view_fetch (StokerViewFile *file, StokerEdition *edition, StokerView *view, const StokerCall *call,
                   guint64 offset, gsize size, guint8 *buffer)
{
  StokerViews *views = file->place.root->views;
  StokerEvictionHint claim = stoker_view_file_claim (file);
  g_autoptr (GError) error = NULL;
  g_auto (StokerErrand) errand = { 0 };
  stoker_errand_begin (&errand, views->vfs, call, &claim, TRUE);
  edition->used_at = stoker_now ();
  if (stoker_view_needs (view, offset, size, announce, &(Announcer){ edition->io, errand.ranges }, NULL)
      && stoker_view_read (view, offset, size, buffer, NULL))
    return 0;
  if (errand.failure == -EIO || errand.failure == -EACCES)
    return errand.failure;

  /* The cache may hold a damaged file that has since been put right. */
  stoker_cached_io_doubt (edition->io);
  errand.failure = 0;
  if (stoker_view_read (view, offset, size, buffer, &error))
    return 0;
  if ((edition->block && errand.failure == -ESTALE) || (errand.failure && has_left_source (edition, call)))
    return -ESTALE;
  stoker_views_complain (views, error->message);
  return -EIO;
}

typedef struct {
  StokerRequest request;
  StokerReaderRange asked;
} Read;

/* Or the kernel's second try, for the one page, would wait as long again. */
static void
on_timeout (StokerRequest *request)
{
  stoker_sticky_errors_set (request->vfs->sticky_errors, &((Read *)request)->asked, EIO);
}

static int
attempt_read (StokerRequest *request, const StokerCall *call)
{
  const StokerReaderRange *asked = &((Read *)request)->asked;
  g_autoptr (StokerViewFile) file = NULL;
  int result = stoker_view_file_of (stoker_views_of (request->vfs), call, request->node, &file);
  if (result < 0)
    return result;
  gsize size = MIN (asked->size, file->size - MIN (asked->offset, file->size));
  if (!call) {
    if (size)
      stoker_view_look_ahead (file, request, asked->offset, size);
    return -EAGAIN;
  }

  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (MAX (size, 1));
  if (size)
    result = file->draft ? stoker_view_draft_read (file, call, asked->offset, size, buffer)
                         : stoker_view_fetch (file, file->place.edition, file->view, call, asked->offset,
                                              size, buffer);
  if (result == -EIO && stoker_now () >= call->deadline)
    on_timeout (request);
  if (result == 0)
    stoker_request_reply_data (request, buffer, size);
  return result;
}

void
stoker_views_read (const StokerRequest *request, guint64 offset, gsize size)
{
  Read read = { *request, { request->node, request->caller, offset, size } };
  read.request.on_timeout = on_timeout;
  int errnum = stoker_sticky_errors_check (request->vfs->sticky_errors, &read.asked);
  if (errnum)
    stoker_request_finish (&read.request, -errnum);
  else
    stoker_request_run (&read.request, sizeof read, attempt_read, stoker_views_of (request->vfs)->readers);
}
