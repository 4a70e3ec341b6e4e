/* The kernel holds the directory's lock until a change of names is answered, so on this node nobody has used
 * the name in between, and a change that finds its work done has done it itself. With `--writes through` that
 * work may be another node's, so it fails instead. */
#include "daemon/vfs/resent.h"

typedef struct {
  guint64 request, node, handle;
} Opening;

static pthread_mutex_t lock; /* innermost; guards openings */
static GArray *openings;     /* of the inherited files */

void
stoker_resent_start (StokerHandles *handles)
{
  StokerHandleFacts facts;
  openings = g_array_new (FALSE, FALSE, sizeof (Opening));
  for (guint64 handle = 0; stoker_handles_next (handles, &handle, &facts);) {
    Opening opening = { facts.request, facts.node, handle };
    if (facts.kind != STOKER_HANDLE_DIRECTORY)
      g_array_append_val (openings, opening);
  }
}

static gboolean
take_opening (guint64 request, Opening *opening)
{
  STOKER_LOCK_GUARD (&lock);
  for (guint i = 0; i < openings->len; i++) {
    *opening = g_array_index (openings, Opening, i);
    if (opening->request == request) {
      g_array_remove_index_fast (openings, i);
      return TRUE;
    }
  }
  return FALSE;
}

void
stoker_resent_abandon_handles (const StokerRequest *request)
{
  for (Opening opening; take_opening (request->number, &opening);)
    stoker_change_abandon_handle (request->vfs, opening.node, opening.handle);
}

/* The first handle ends only after the second has been opened, so that the file always has a writer. */
static int
open_again (StokerChangeRequest *change, const StokerCall *call, gboolean is_shared)
{
  Opening first;
  gboolean was_opened = take_opening (change->request.number, &first);
  if (was_opened || !is_shared)
    change->file->flags &= ~O_EXCL;
  int result = stoker_change_offer (change, call);
  if (was_opened)
    stoker_change_abandon_handle (change->request.vfs, first.node, first.handle);
  stoker_resent_abandon_handles (&change->request);
  return result == -EEXIST ? -EIO : result;
}

static int
find_made (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  int result = stoker_lookup (vfs, call, change->request.node, change->name, &change->found, &change->entry);
  if (result < 0)
    return result;
  if (change->verb == STOKER_VERB_LINK ? change->entry == change->other
                                       : (change->found.attr.mode & S_IFMT) == (change->mode & S_IFMT))
    return 0;
  stoker_nodes_forget (vfs->nodes, change->entry, 1);
  change->entry = 0;
  return -EEXIST;
}

/* If the source has made the rename, the lookup gives the node its new name. If that is only staged, the old
 * one is still the way to the node. */
static int
find_renamed (const StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  StokerFound found;
  guint64 node = 0;
  int result = stoker_lookup (vfs, call, change->other, change->new_name, &found, &node);
  if (result < 0)
    return result;
  g_autofree char *name = NULL;
  if (stoker_nodes_parent (vfs->nodes, node, &name) == change->other && g_str_equal (name, change->new_name))
    stoker_nodes_drop_name (vfs->nodes, node, change->request.node, change->name);
  stoker_nodes_forget (vfs->nodes, node, 1);
  return 0;
}

int
stoker_resent_offer (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVerb verb = change->verb;
  gboolean is_shared = change->request.vfs->options->writes == STOKER_WRITES_THROUGH;
  if (verb == STOKER_VERB_WRITE && change->flags & O_APPEND && change->file->layer == STOKER_LAYER_OPEN_INODE)
    return -EIO; /* it would go to the file's new end */
  if (verb == STOKER_VERB_RENAME && change->flags & RENAME_EXCHANGE)
    return -EIO; /* both names exist before and after, and a second would undo the first */
  if (verb > STOKER_VERB_RENAME && verb != STOKER_VERB_OPEN)
    return stoker_change_offer (change, call);
  if (!call)
    return -EAGAIN;
  if (verb == STOKER_VERB_OPEN || verb == STOKER_VERB_CREATE)
    return open_again (change, call, is_shared);
  if (is_shared && (verb == STOKER_VERB_REMOVE || verb == STOKER_VERB_RENAME))
    return -EIO;

  int result = stoker_change_offer (change, call);
  if (verb == STOKER_VERB_REMOVE)
    return result == -ENOENT ? 0 : result;
  if (verb == STOKER_VERB_RENAME)
    return result == -ENOENT ? find_renamed (change, call) : result;
  if (result != -EEXIST)
    return result;
  return is_shared && verb != STOKER_VERB_LINK ? -EIO : find_made (change, call);
}
