#include "daemon/writes/through/through.h"

#include "cache/model/acl.h"
#include "cache/source/posix/posix.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/notify.h"
#include "daemon/writes/through/apply.h"
#include "daemon/writes/through/open-inode.h"
#include "daemon/writes/through/write-behind.h"
#include "lib/base/path.h"

#include <linux/limits.h>
#include <stdio.h>

/* Names */

static char *
path_in (StokerVfs *vfs, guint64 parent, const char *name)
{
  g_autofree char *dir = stoker_nodes_path (vfs->nodes, parent);
  return dir ? stoker_path_join (dir, name) : NULL;
}

/* Any of several may be the one that is being linked, but for a retry, which has just looked that up. */
static gboolean
has_lost_a_name (const StokerChangeRequest *change, const StokerCall *call)
{
  const StokerRequest *request = &change->request;
  g_autoptr (GArray) names = stoker_nodes_names (request->vfs->nodes, change->other);
  StokerFound found;
  return names->len > 1 && !stoker_openers_is_retrying (stoker_openers_of (request->vfs), request->caller)
         && stoker_describe (request->vfs, call, change->other, request->arrived_at, &found)
                == STOKER_LOST_A_NAME;
}

static int
link_node (StokerChangeRequest *change, const StokerCall *call, StokerPlace to)
{
  StokerVfs *vfs = change->request.vfs;
  g_autofree char *from = stoker_nodes_path (vfs->nodes, change->other);
  stoker_behind_await (change->other, 0);
  /* The kernel may still have a name for a file that another node has replaced, and may have renamed that. */
  StokerAttr attr;
  int result = from
                   ? stoker_source_look_at (stoker_cache_source (vfs->cache), call->creds, from, FALSE, &attr)
                   : -ENOENT;
  if (result == 0 && !stoker_nodes_is (vfs->nodes, change->other, &attr)) {
    stoker_index_forget (stoker_cache_index (vfs->cache), from, TRUE);
    return -ESTALE;
  }
  if (result == -ENOENT && !stoker_openers_is_retrying (stoker_openers_of (vfs), change->request.caller))
    return -ESTALE;
  return from ? stoker_apply_link (vfs, call->creds, change->other, from, to) : -ENOENT;
}

/* The lookup may not have reached the source. This one waits for a share that is being mounted again, and the
 * kernel then starts over. */
static int
await_share (StokerVfs *vfs, const StokerCall *call, const char *path)
{
  StokerFound found;
  int result = stoker_index_check (stoker_cache_index (vfs->cache), call, path, STOKER_ASK_EXISTS, &found);
  return result == 0 || result == -ENOENT ? -ESTALE : result;
}

static int
change_name (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = path_in (vfs, change->request.node, change->name);
  StokerPlace place = { change->request.node, path };
  StokerAttr attr;
  if (!path)
    return -ENOENT;
  if (change->verb == STOKER_VERB_REMOVE)
    return stoker_apply_remove (vfs, call->creds, stoker_place_node (vfs, call->creds, place), place,
                                S_ISDIR (change->mode));

  int result = change->verb == STOKER_VERB_CREATE ? stoker_through_create (change, call, path)
               : change->verb == STOKER_VERB_LINK
                   ? link_node (change, call, place)
                   : stoker_apply_make (vfs, call->creds, place, change->unmasked_mode, change->device,
                                        change->data, &attr);
  if (result == -ENOTCONN)
    return await_share (vfs, call, path);
  return result < 0 || change->verb == STOKER_VERB_CREATE
             ? result
             : stoker_recheck_enter (vfs, call, place.parent, change->name, &change->found, &change->entry);
}

/* Passes if it needs the tree @alone, and has not got it. */
static int
rename_node (StokerChangeRequest *change, const StokerCall *call, gboolean alone)
{
  StokerVfs *vfs = change->request.vfs;
  STOKER_LOCK_TREE (vfs, alone);
  g_autofree char *from_path = path_in (vfs, change->request.node, change->name);
  g_autofree char *to_path = path_in (vfs, change->other, change->new_name);
  if (!from_path || !to_path)
    return -ENOENT;
  StokerPlace from = { change->request.node, from_path }, to = { change->other, to_path };
  StokerNode node = { 0 };
  if (stoker_nodes_get (vfs->nodes, stoker_place_node (vfs, call->creds, from), &node) && S_ISDIR (node.type)
      && !alone)
    return STOKER_PASS;
  stoker_behind_await (node.id, 0);
  guint64 victim = stoker_nodes_child (vfs->nodes, to.parent, change->new_name)
                       ? stoker_place_node (vfs, call->creds, to)
                       : 0;
  return stoker_apply_rename (vfs, call->creds, node.id, from, victim, to, change->flags);
}

/* Attributes */

/* The kernel drops set-ID bits in a writer's name, who may not. The source will at the write. */
static gboolean
only_drops_set_ids (const StokerChangeRequest *change, int fd)
{
  StokerVfs *vfs = change->request.vfs;
  StokerAttr now;
  return vfs->options->allow_other && change->attrs.which & STOKER_SET_MODE
         && stoker_source_look (stoker_cache_source (vfs->cache), fd, FALSE, &now) == 0
         && change->request.creds && now.uid != change->request.creds->uid && now.mode & (S_ISUID | S_ISGID)
         && !((now.mode ^ change->attrs.to.mode) & ALLPERMS & ~(S_ISUID | S_ISGID));
}

static int
set_attrs (int fd, void *data)
{
  const StokerChangeRequest *change = data;
  if (change->verb == STOKER_VERB_SET_ATTRS)
    return stoker_source_set_attrs (change->request.creds, fd, &change->attrs);
  return stoker_source_set_xattr (change->request.creds, fd, change->name, change->data, change->size,
                                  (int)change->flags);
}

static int
change_inode (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  guint64 node = change->request.node;
  stoker_behind_await (node, 0);
  STOKER_LOCK_TREE (vfs, FALSE);
  STOKER_LOCK_NODES (vfs, node, 0);
  stoker_autofd int fd = stoker_open_inode (vfs, call->creds, node);
  if (fd < 0)
    return fd;
  if (only_drops_set_ids (change, fd))
    change->attrs.which &= ~STOKER_SET_MODE;
  if (change->attrs.which & STOKER_SET_SIZE)
    return stoker_through_truncate (change, fd);
  return stoker_apply_to_inode (vfs, node, fd, set_attrs, change);
}

/* Only the user's own are shown, and ACLs where they can be set. */
static gsize
filter_shown_names (char *names, gsize size, gboolean shows_acls)
{
  gsize kept = 0;
  for (gsize at = 0, length; at < size; at += length) {
    length = strnlen (names + at, size - at - 1) + 1;
    if (g_str_has_prefix (names + at, "user.") || (shows_acls && stoker_is_acl_xattr (names + at))) {
      memmove (names + kept, names + at, length);
      kept += length;
    }
  }
  return kept;
}

static int
get_xattr (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  STOKER_LOCK_TREE (vfs, FALSE);
  STOKER_LOCK_NODES (vfs, change->request.node, 0);
  stoker_autofd int fd = stoker_open_inode (vfs, call->creds, change->request.node);
  g_autofree char *bytes = g_malloc (XATTR_SIZE_MAX);
  gssize size = fd < 0 ? fd : stoker_source_get_xattr (call->creds, fd, change->name, bytes, XATTR_SIZE_MAX);
  if (size >= 0)
    change->bytes = g_bytes_new (
        bytes, change->name
                   ? (gsize)size
                   : filter_shown_names (bytes, size, vfs->options->writes == STOKER_WRITES_THROUGH));
  return (int)MIN (size, 0);
}

static int
sync_unwritten (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  stoker_autofd int inode = -1;
  stoker_behind_await (change->request.node, 0);
  g_autoptr (StokerSourceFile) backing =
      S_ISDIR (change->mode) ? stoker_backing_find (vfs, change->request.node) : NULL;
  if (backing)
    return stoker_source_sync (stoker_posix_file_fd (backing), change->flags != 0);
  {
    STOKER_LOCK_TREE (vfs, FALSE);
    inode = stoker_open_inode (vfs, call->creds, change->request.node);
  }
  stoker_autofd int fd = inode < 0 ? inode : stoker_source_reopen (call->creds, inode, O_RDONLY | O_NONBLOCK);
  if (inode == -ESTALE) /* it has been removed, and nothing of it is left to sync */
    return 0;
  return fd < 0 ? fd : stoker_source_sync (fd, change->flags != 0);
}

int
stoker_through_change (StokerChangeRequest *change, const StokerCall *call)
{
  StokerVfs *vfs = change->request.vfs;
  int result = 0;
  if (vfs->options->read_only || change->verb == STOKER_VERB_READLINK || change->verb == STOKER_VERB_ACCESS)
    return STOKER_PASS;
  if (change->verb == STOKER_VERB_RELEASE)
    return stoker_through_release (change, call);
  if (stoker_verb_is_transfer (change->verb) && change->file && change->file->is_writer)
    return stoker_through_transfer (change, call);
  if (!call)
    return change->verb == STOKER_VERB_FLUSH ? 0 : -EAGAIN;

  switch (change->verb) {
  case STOKER_VERB_RENAME:
    result = rename_node (change, call, (change->flags & RENAME_EXCHANGE) != 0);
    return result == STOKER_PASS ? rename_node (change, call, TRUE) : result;
  case STOKER_VERB_LINK:
    result = has_lost_a_name (change, call) ? -ESTALE : change_name (change, call);
    if (result == -ESTALE)
      stoker_openers_note_stale (stoker_openers_of (vfs), change->request.caller, 0);
    return result;
  case STOKER_VERB_SET_ATTRS:
    result = change_inode (change, call);
    if (result >= 0)
      result = stoker_describe (vfs, call, change->request.node, 0, &change->found);
    return MIN (result, 0);
  case STOKER_VERB_SET_XATTR:
    result = change_inode (change, call);
    if (stoker_is_acl_xattr (change->name)) /* the mode has changed with it */
      stoker_notify_attributes (vfs->notifier, change->request.node);
    return result;
  case STOKER_VERB_GET_XATTR:
    return get_xattr (change, call);
  case STOKER_VERB_OPEN:
    return stoker_through_open (change, call);
  case STOKER_VERB_FLUSH:
    return 0;
  case STOKER_VERB_SYNC:
    return sync_unwritten (change, call);
  default:
    return change->name ? change_name (change, call) : -EBADF;
  }
}
