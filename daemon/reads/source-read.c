/* Reads of source files. A hit is answered by the FUSE worker, and a miss by whichever thread brings its last
 * bytes. */
#include "cache/model/racy.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/changed.h"
#include "daemon/reads/reads-private.h"
#include "daemon/vfs/moves.h"
#include "daemon/vfs/sticky-errors.h"

#define MAX_TRIES 16

/* Reads of one growing file take turns, or each would move its version on under the others. Held across
 * calls to the source, and only by the threads that resolve changes. */
static pthread_mutex_t stripe_locks[64];

typedef struct {
  StokerRequest request;
  StokerReaderRange asked;
  StokerRead read;
  StokerNode node;    /* as it was at the latest try */
  guint64 first_size; /* the file's, when the request came */
  guint tries;
} Read;

static Read *
owner_of (StokerRead *read)
{
  return (Read *)((char *)read - offsetof (Read, read));
}

static void
free_read (Read *self)
{
  g_clear_pointer (&self->read.file, stoker_file_unref);
  g_free (self);
}

static void
fail (Read *self, int result, gboolean must_be_seen)
{
  if (must_be_seen && stoker_request_unpark (&self->request))
    stoker_sticky_errors_set (self->request.vfs->sticky_errors, &self->asked, -result);
  stoker_request_finish (&self->request, result);
  free_read (self);
}

static void
on_timeout (StokerRequest *request)
{
  stoker_sticky_errors_set (request->vfs->sticky_errors, &((Read *)request)->asked, EIO);
}

static void resolve_change (void *data);

static void
resolve_later (Read *self)
{
  stoker_request_park (&self->request);
  stoker_pool_push (stoker_pool (STOKER_POOL_READ), resolve_change, self);
}

static void
on_done (StokerRead *read, const guint8 *bytes, int result)
{
  Read *self = owner_of (read);
  StokerVfs *vfs = self->request.vfs;
  const StokerContent *content = &read->file->info.content;
  StokerNode node;
  if (result == -ESTALE
      || (result == 0
          && !stoker_nodes_serve (vfs->nodes, self->request.node, content->id, read->is_racy, &node))) {
    resolve_later (self);
    return;
  }
  if (result < 0) {
    fail (self, result, TRUE);
    return;
  }
  /* A short reply tells the kernel where the file ends, but not if its attributes were invalidated after it
   * asked. It would then show zeros up to the old size. */
  if (read->size < self->asked.size && (node.shrunk || content->size < self->first_size)) {
    fail (self, -ESTALE, FALSE);
    return;
  }

  if (read->size)
    stoker_cache_note_served (vfs->cache, read, bytes);
  stoker_request_reply_data (&self->request, bytes, read->size);
  free_read (self);
}

static void
will_wait (StokerRead *read)
{
  stoker_request_park (&owner_of (read)->request);
}

static gboolean
take_current_version (Read *self)
{
  StokerVfs *vfs = self->request.vfs;
  const StokerNode *node = &self->node;
  guint earlier = self->tries++;
  if (earlier == MAX_TRIES || !node->id || (earlier && !stoker_nodes_get (vfs->nodes, node->id, &self->node)))
    return FALSE;
  g_clear_pointer (&self->read.file, stoker_file_unref);
  self->read.file = stoker_file_of (vfs, node);
  stoker_backing_lend (vfs, node->id, self->read.file);
  self->read.size = MIN (self->asked.size, node->content.size - MIN (self->asked.offset, node->content.size));
  self->first_size = earlier ? self->first_size : node->content.size;
  return TRUE;
}

/* Datasets have predictors of their own, and would crowd all else out of the history. */
static void
note_in_history (Read *self)
{
  const StokerFileInfo *file = &self->read.file->info;
  if (file->klass == STOKER_CLASS_DATASET || file->klass == STOKER_CLASS_TENSOR
      || file->klass == STOKER_CLASS_LOG || !*file->path)
    return;
  StokerHistoryEvent event = {
    STOKER_HISTORY_NAME, file->path,        file->klass == STOKER_CLASS_ENVIRONMENT,
    file->content.size,  self->read.offset, self->read.size
  };
  stoker_processes_note (stoker_reads_of (self->request.vfs)->processes, &self->request, &event);
}

static void
start (Read *self)
{
  if (!take_current_version (self)) {
    fail (self, -ESTALE, FALSE);
  } else if (self->read.size == 0) {
    on_done (&self->read, NULL, 0);
  } else {
    note_in_history (self);
    stoker_cache_read (self->request.vfs->cache, &self->read, self->request.caller);
  }
}

static void
read_through (Read *self, const StokerResolution *change)
{
  StokerCache *cache = self->request.vfs->cache;
  g_autoptr (StokerBuffer) buffer = NULL;
  self->read.is_racy = stoker_racy_for (&change->found.attr) > 0;
  gssize got = -ESTALE;
  if (take_current_version (self))
    got = stoker_cache_read_through (cache, &self->read.call, change->path, change->backing,
                                     &change->found.attr, self->asked.offset, self->asked.size, &buffer);
  if (got < (gssize)self->read.size) {
    on_done (&self->read, NULL, got < 0 ? (int)got : -ESTALE);
    return;
  }
  stoker_cache_stats (cache)->miss += got;
  self->read.size = got;
  self->read.waited = TRUE;
  on_done (&self->read, buffer + self->asked.offset % STOKER_BLOCK, 0);
}

/* The change may be this daemon's own, and then another layer has the file. */
static gboolean
hand_over (Read *self)
{
  StokerVfs *vfs = self->request.vfs;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, self->request.node);
  if (path)
    stoker_moves_await (vfs->moves, &self->read.call, path);
  if (stoker_layer_of (vfs, self->request.node) == STOKER_LAYER_SOURCE)
    return FALSE;
  stoker_read_elsewhere (&self->request, STOKER_LAYER_SOURCE, self->asked.offset, self->asked.size);
  free_read (self);
  return TRUE;
}

static void
resolve_change (void *data)
{
  Read *self = data;
  if (hand_over (self))
    return;
  if (self->tries > MAX_TRIES) {
    fail (self, -ESTALE, FALSE);
    return;
  }
  StokerResolution change;
  {
    STOKER_LOCK_GUARD (&stripe_locks[self->request.node % G_N_ELEMENTS (stripe_locks)]);
    change = stoker_changed_resolve (self->request.vfs, &self->asked, &self->read);
    if (change.action == STOKER_ACTION_READ_THROUGH)
      read_through (self, &change);
  }
  if (change.action == STOKER_ACTION_RETRY)
    start (self);
  else if (change.action != STOKER_ACTION_READ_THROUGH && !hand_over (self))
    fail (self, change.error, change.action == STOKER_ACTION_TORN || change.error == -EIO);
  g_clear_pointer (&change.backing, stoker_source_file_unref);
  g_free (change.path);
}

void
stoker_reads_read (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size)
{
  StokerVfs *vfs = request->vfs;
  Read *self = g_new (Read, 1);
  *self = (Read){
    .request = *request,
    .node = *node,
    .asked = { request->node, request->caller, offset, size },
    .read = { .call = stoker_source_call (stoker_cache_source (vfs->cache), request->creds),
              .offset = offset,
              .will_wait = will_wait,
              .done = on_done },
  };
  self->request.on_timeout = on_timeout;

  int errnum = stoker_sticky_errors_check (vfs->sticky_errors, &self->asked);
  if (errnum)
    fail (self, -errnum, FALSE);
  else
    start (self);
}
