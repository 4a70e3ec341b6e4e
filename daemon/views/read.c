/* Even a hit is handed to a thread: the library may make it wait for a checksum that another read is
 * fetching. */
#include "daemon/views/read.h"

#include "daemon/vfs/sticky-errors.h"
#include "daemon/views/bytes.h"
#include "daemon/views/recovery.h"

typedef struct {
  StokerRequest request;
  StokerReaderRange asked;
} Read;

/* Without a sticky error, the kernel's second try for the one page would wait as long again. */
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
                         : stoker_view_fetch (file, file->place.version, file->view, call, asked->offset,
                                              size, buffer);
  if (result == -EIO && stoker_now () >= call->deadline)
    on_timeout (request);
  if (result == 0)
    stoker_request_reply_data (request, buffer, size);
  return result;
}

void
stoker_views_read (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size)
{
  Read read = { *request, { request->node, request->caller, offset, size } };
  read.request.on_timeout = on_timeout;
  int errnum = stoker_sticky_errors_check (request->vfs->sticky_errors, &read.asked);
  if (errnum)
    stoker_request_finish (&read.request, -errnum);
  else
    stoker_request_run (&read.request, sizeof read, attempt_read, stoker_pool (STOKER_POOL_READ));
}
