#include "daemon/vfs/change.h"

#include "daemon/vfs/locks.h"
#include "daemon/vfs/resent.h"

int
stoker_change_offer (StokerChangeRequest *change, const StokerCall *call)
{
  return stoker_change_offer_below (change, call, STOKER_LAYER_COUNT);
}

int
stoker_change_offer_below (StokerChangeRequest *change, const StokerCall *call, StokerLayer above)
{
  StokerVfs *vfs = change->request.vfs;
  int result = STOKER_PASS;
  for (int layer = (int)above - 1; result == STOKER_PASS && layer >= 0; layer--)
    if (vfs->providers[layer] && vfs->providers[layer]->change)
      result = vfs->providers[layer]->change (change, call);
  return result;
}

/* Replies */

void
stoker_change_abandon_handle (StokerVfs *vfs, guint64 node, guint64 handle)
{
  StokerChangeRequest release = { .request = { .vfs = vfs, .node = node, .arrived_at = stoker_now () },
                                  .verb = STOKER_VERB_RELEASE,
                                  .file = stoker_handles_close (vfs->handles, node, handle) };
  stoker_change_run (&release);
}

void
stoker_change_reply_early (StokerChangeRequest *change)
{
  StokerVfs *vfs = change->request.vfs;
  StokerReply *reply = stoker_request_claim (&change->request);
  guint64 handle = 0;
  change->is_replied = TRUE;
  if (change->verb == STOKER_VERB_CREATE)
    change->file->node = change->entry;
  if (change->verb == STOKER_VERB_OPEN || change->verb == STOKER_VERB_CREATE) {
    change->file->request = change->request.number;
    handle = stoker_open_file_publish (vfs->handles, change->file);
  }
  if (reply && vfs->kernel->reply_change (reply, change, handle))
    return;
  if (handle)
    stoker_change_abandon_handle (vfs, change->file->node, handle);
  if (change->entry)
    stoker_nodes_forget (vfs->nodes, change->entry, 1);
}

/* Running */

static int
default_outcome (const StokerChangeRequest *change)
{
  if (change->verb >= STOKER_VERB_FLUSH)
    return 0;
  return change->verb == STOKER_VERB_GET_XATTR ? -ENOSYS : -EROFS;
}

/* A close cannot be called off, and its data has been acknowledged. */
gboolean
stoker_change_is_wanted (StokerChangeRequest *change)
{
  return change->verb >= STOKER_VERB_FLUSH || change->is_replied
         || !stoker_request_is_given_up (&change->request);
}

static int
offer_if_wanted (StokerChangeRequest *change, const StokerCall *call)
{
  if (!stoker_change_is_wanted (change))
    return -ECANCELED;
  /* Or a job with many files open could read nothing, not even from the cache. */
  if (!call && (change->verb == STOKER_VERB_OPEN || change->verb == STOKER_VERB_CREATE)
      && !stoker_has_spare_descriptors ())
    return -EMFILE;
  StokerRequester requester = { change->unmasked_mode & ~change->mode,
                                (gboolean (*) (void *))stoker_change_is_wanted, change };
  stoker_source_act_for (&requester);
  int result = (change->request.is_resent ? stoker_resent_offer : stoker_change_offer) (change, call);
  stoker_source_act_for (NULL);
  return result;
}

/* Returns FALSE to be run again where it may block. */
static gboolean
attempt (StokerChangeRequest *change, const StokerCall *call)
{
  StokerRequest *request = &change->request;
  int result = change->locks && !call ? -EAGAIN : offer_if_wanted (change, call);
  if (result == -EAGAIN && !call)
    return FALSE;
  result = result == STOKER_PASS ? default_outcome (change) : result;

  /* After the data has gone, so that the next holder finds it. */
  stoker_locks_drop (change->locks);
  if (result < 0)
    stoker_request_finish (request, result);
  else if (!change->is_replied)
    stoker_change_reply_early (change);
  g_clear_pointer (&change->file, stoker_open_file_unref);
  g_clear_pointer (&change->bytes, g_bytes_unref);
  g_free (change->borrowed);
  return TRUE;
}

static void
run_parked (void *data)
{
  g_autofree StokerChangeRequest *change = data;
  StokerRequest *request = &change->request;
  attempt (change,
           &(StokerCall){ request->creds, request->arrived_at + request->vfs->options->source_timeout });
}

static const void *
copy_to (char **cursor, const void *bytes, gsize size)
{
  if (!bytes)
    return NULL;
  *cursor += size;
  return memcpy (*cursor - size, bytes, size);
}

static gsize
text_size (const char *text)
{
  return text ? strlen (text) + 1 : 0;
}

/* A write to the source spares a copy and a thread's waking if it keeps its FUSE worker. Only a few
 * may, so that a source that hangs leaves enough for the hits. */
static gboolean
run_on_worker (const StokerChangeRequest *change)
{
  enum { MOST_WORKERS = 4 };
  static atomic_uint workers;
  if (change->verb != STOKER_VERB_WRITE || change->file->layer != STOKER_LAYER_OPEN_INODE)
    return FALSE;
  gboolean may = ++workers <= MOST_WORKERS;
  if (may) {
    StokerChangeRequest *copy = g_memdup2 (change, sizeof *change);
    stoker_request_park (&copy->request);
    run_parked (copy);
  }
  workers--;
  return may;
}

void
stoker_change_run (StokerChangeRequest *change)
{
  StokerRequest *request = &change->request;
  /* What is done through a descriptor is done with the rights of its opener. */
  if (change->verb > STOKER_VERB_OPEN && change->file)
    request->creds = change->file->creds;
  else if (request->reply)
    stoker_request_identify (request);
  if (change->verb == STOKER_VERB_OPEN || change->verb == STOKER_VERB_CREATE)
    change->file->creds = request->creds;
  if (attempt (change, NULL) || run_on_worker (change))
    return;

  StokerChangeRequest *copy = g_memdup2 (change, sizeof *change);
  gsize data_size = change->data ? change->size : 0;
  char *cursor = copy->borrowed =
      g_malloc (data_size + text_size (change->name) + text_size (change->new_name) + 1);
  copy->data = copy_to (&cursor, change->data, data_size);
  copy->name = copy_to (&cursor, change->name, text_size (change->name));
  copy->new_name = copy_to (&cursor, change->new_name, text_size (change->new_name));
  stoker_request_park (&copy->request);
  gboolean moves_data = change->verb > STOKER_VERB_OPEN && change->verb != STOKER_VERB_RELEASE;
  StokerPoolKind pool = moves_data ? STOKER_POOL_TRANSFER : STOKER_POOL_NAMES;
  if (change->verb == STOKER_VERB_GET_XATTR && !request->waits_for_others) /* `ls -l` asks of every file */
    stoker_run_blocking (run_parked, copy);
  else
    stoker_pool_push (stoker_pool (request->waits_for_others ? STOKER_POOL_LOCK : pool), run_parked, copy);
}
