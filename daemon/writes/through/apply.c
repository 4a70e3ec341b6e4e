#include "daemon/writes/through/apply.h"

#include "cache/model/aliases.h"
#include "cache/source/posix/change.h"
#include "cache/source/posix/posix.h"
#include "daemon/reads/backing.h"
#include "daemon/reads/openers.h"
#include "daemon/state/fdstore.h"
#include "daemon/vfs/moves.h"
#include "daemon/writes/through/open-inode.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

#include <stdio.h>

#define CLOSE_TIMEOUT STOKER_SECOND

guint64
stoker_place_node (StokerVfs *vfs, const StokerCreds *creds, StokerPlace place)
{
  StokerCache *cache = vfs->cache;
  StokerFound found;
  /* Below a renamed directory, and after a restart, the kernel has names that the index has not. */
  gboolean is_there =
      stoker_index_peek (stoker_cache_index (cache), place.path, &found)
      || (!stoker_index_was_absent (stoker_cache_index (cache), place.path)
          && stoker_source_look_at (stoker_cache_source (cache), creds, place.path, FALSE, &found.attr) == 0);
  return is_there && place.parent
             ? stoker_nodes_named (vfs->nodes, place.parent, stoker_path_name (place.path), &found.attr)
             : 0;
}

/* Keeping the bytes. A change of the ctime alone would make a new version of the file. */

typedef struct {
  gboolean is_worth_it;
  StokerNode node;
} Bytes;

/* Is it the source's file, with something in the kernel or the cache? The kernel may have nothing of one that
 * has just been written, and a small one is read again sooner than it is checked twice. */
static Bytes
find_bytes (StokerVfs *vfs, guint64 node)
{
  Bytes bytes = { 0 };
  bytes.is_worth_it =
      stoker_nodes_get (vfs->nodes, node, &bytes.node) && S_ISREG (bytes.node.type)
      && bytes.node.layer == STOKER_LAYER_SOURCE && bytes.node.content.size
      && ((bytes.node.has_pages && bytes.node.content.size > STOKER_CHUNK_SIZE)
          || stoker_chunks_present (stoker_cache_chunks (vfs->cache), &bytes.node.content, 0, 1));
  return bytes;
}

static gboolean
is_cached_version (const Bytes *bytes, const StokerAttr *attr)
{
  return stoker_content_equal (stoker_attr_content (attr), bytes->node.content.id);
}

/* An edit that puts the mtime back shows in the ctime alone, so that is checked before it is lost. */
static Bytes
validate_bytes (StokerVfs *vfs, const StokerCreds *creds, guint64 node, const char *path)
{
  StokerAttr before;
  Bytes bytes = find_bytes (vfs, node);
  bytes.is_worth_it =
      bytes.is_worth_it
      && stoker_source_look_at (stoker_cache_source (vfs->cache), creds, path, TRUE, &before) == 0
      && is_cached_version (&bytes, &before);
  return bytes;
}

/* Where bytes belong to a path, an earlier file there may have had the very version that this one has. */
static void
forget_predecessor (StokerVfs *vfs, const Bytes *bytes, const StokerAttr *attr)
{
  if (!is_cached_version (bytes, attr))
    stoker_cache_forget (vfs->cache, &(StokerContent){ stoker_attr_content (attr), attr->size });
}

/* The node has just got the name @path. */
static void
record_name (StokerVfs *vfs, const StokerCreds *creds, const Bytes *bytes, const char *path)
{
  StokerAttr attr;
  StokerFound found;
  gboolean is_known =
      stoker_source_look_at (stoker_cache_source (vfs->cache), creds, path, bytes->is_worth_it, &attr) == 0;
  if (is_known)
    stoker_nodes_follow_rename (vfs->nodes, bytes->node.id, &attr);
  if (is_known && attr.place && S_ISREG (attr.mode))
    forget_predecessor (vfs, bytes, &attr);
  if (is_known && bytes->is_worth_it && (attr.place || attr.ino == bytes->node.ino)
      && attr.size == bytes->node.content.size && stoker_mtime_hash (&attr) == bytes->node.mtime_hash) {
    stoker_alias_add (&attr, bytes->node.content.id);
    stoker_files_forget (stoker_cache_files (vfs->cache), bytes->node.content.id); /* it has the old path */
  }
  stoker_record_node (vfs, bytes->node.id, &attr, &found);
  if (is_known)
    stoker_index_record (stoker_cache_index (vfs->cache), path, &attr, TRUE, NULL);
  else
    stoker_index_forget (stoker_cache_index (vfs->cache), path, TRUE);
}

int
stoker_apply_to_inode (StokerVfs *vfs, guint64 node, int fd, int (*change) (int fd, void *data), void *data)
{
  StokerSource *source = stoker_cache_source (vfs->cache);
  StokerAttr before, after = { 0 };
  StokerFound found;
  Bytes bytes = find_bytes (vfs, node);
  gboolean stays_cached = bytes.is_worth_it && stoker_source_look (source, fd, TRUE, &before) == 0
                          && is_cached_version (&bytes, &before);

  int result = change (fd, data);
  if (result == 0 && stays_cached && stoker_source_look (source, fd, FALSE, &after) == 0
      && after.size == before.size)
    stoker_alias_add (&after, bytes.node.content.id);
  stoker_record_node (vfs, node, &after, &found);
  return result;
}

int
stoker_open_inode (StokerVfs *vfs, const StokerCreds *creds, guint64 node)
{
  g_autoptr (StokerOpenInode) inode = stoker_open_inode_find (vfs, node);
  if (inode)
    return stoker_source_reopen (NULL, inode->descriptor->fd, O_PATH);

  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, node);
  StokerNode state = { 0 };
  stoker_nodes_get (vfs->nodes, node, &state);
  for (guint i = 0; i < names->len; i++) {
    StokerAttr attr;
    const char *path = g_array_index (names, StokerNodeName, i).path;
    int flags = O_PATH | (S_ISLNK (state.type) ? O_NOFOLLOW : 0);
    int fd = stoker_source_open_as (stoker_cache_source (vfs->cache), creds, path, flags, 0, &attr);
    if (fd >= 0 ? stoker_nodes_is (vfs->nodes, node, &attr) : fd != -ENOENT && fd != -ELOOP && fd != -ENOTDIR)
      return fd;
    stoker_close (&fd);
    stoker_index_forget (stoker_cache_index (vfs->cache), path, FALSE);
  }
  g_autoptr (StokerSourceFile) backing = stoker_backing_find (vfs, node);
  return backing ? stoker_source_reopen (NULL, stoker_posix_file_fd (backing), O_PATH) : -ESTALE;
}

/* Names. After a failure the index cannot be trusted either: the cause is often a change by another node. */

int
stoker_apply_make (StokerVfs *vfs, const StokerCreds *creds, StokerPlace place, mode_t mode, dev_t device,
                   const char *target, StokerAttr *attr)
{
  int result = stoker_source_make (stoker_cache_source (vfs->cache), creds, place.path, mode, device, target);
  if (result == 0)
    result = stoker_source_look_at (stoker_cache_source (vfs->cache), creds, place.path, FALSE, attr);
  if (result == 0)
    stoker_index_record (stoker_cache_index (vfs->cache), place.path, attr, TRUE, NULL);
  else
    stoker_index_forget (stoker_cache_index (vfs->cache), place.path, TRUE);
  return result;
}

int
stoker_apply_link (StokerVfs *vfs, const StokerCreds *creds, guint64 node, const char *from, StokerPlace to)
{
  STOKER_LOCK_NODES (vfs, node, 0);
  Bytes bytes = validate_bytes (vfs, creds, node, from);
  int result = stoker_source_link (stoker_cache_source (vfs->cache), creds, from, to.path);
  stoker_index_forget (stoker_cache_index (vfs->cache), from, FALSE);
  if (result < 0) {
    stoker_index_forget (stoker_cache_index (vfs->cache), to.path, TRUE);
    return result;
  }
  stoker_nodes_add_name (vfs->nodes, node, to.parent, stoker_path_name (to.path));
  record_name (vfs, creds, &bytes, to.path);
  return 0;
}

static void
lose_name (StokerVfs *vfs, const StokerCreds *creds, const Bytes *bytes, StokerPlace place,
           gboolean was_only_name)
{
  const StokerNode *node = &bytes->node;
  stoker_nodes_drop_name (vfs->nodes, node->id, place.parent, stoker_path_name (place.path));
  g_autofree char *other = node->id ? stoker_nodes_path (vfs->nodes, node->id) : NULL;
  if (other)
    record_name (vfs, creds, bytes, other);
  else if (was_only_name && S_ISREG (node->type))
    stoker_cache_forget (vfs->cache, &node->content);
}

static Bytes
prepare_victim (StokerVfs *vfs, const StokerCreds *creds, guint64 victim, const char *path,
                gboolean *is_only_name)
{
  StokerFound found;
  *is_only_name = !stoker_index_peek (stoker_cache_index (vfs->cache), path, &found) || found.attr.nlink <= 1;
  Bytes bytes = *is_only_name ? find_bytes (vfs, victim) : validate_bytes (vfs, creds, victim, path);
  bytes.is_worth_it &= !*is_only_name;
  if (S_ISREG (bytes.node.type))
    stoker_backing_close_idle (vfs, victim);
  else if (S_ISDIR (bytes.node.type))
    stoker_openers_await_last_tries (stoker_openers_of (vfs));
  stoker_open_inode_rescue (vfs, creds, victim, path);
  return bytes;
}

int
stoker_apply_remove (StokerVfs *vfs, const StokerCreds *creds, guint64 victim, StokerPlace place,
                     gboolean is_dir)
{
  STOKER_LOCK_NODES (vfs, victim, 0);
  int result = 0;
  {
    STOKER_MOVE (vfs->moves, place.path, NULL);
    gboolean is_only_name = FALSE;
    Bytes bytes = prepare_victim (vfs, creds, victim, place.path, &is_only_name);
    result = stoker_source_remove (stoker_cache_source (vfs->cache), creds, place.path, is_dir);
    if (result == -ENOTEMPTY
        && stoker_uploads_remove_stale (stoker_cache_source (vfs->cache), creds, place.path))
      result = stoker_source_remove (stoker_cache_source (vfs->cache), creds, place.path, is_dir);
    if (result == 0 || result == -ENOENT) {
      stoker_index_record (stoker_cache_index (vfs->cache), place.path, NULL, TRUE, NULL);
      lose_name (vfs, creds, &bytes, place, is_only_name);
    } else {
      stoker_index_forget (stoker_cache_index (vfs->cache), place.path, TRUE);
    }
  }
  stoker_open_inode_release (vfs, victim);
  return result;
}

static int
rename_and_record (StokerVfs *vfs, const StokerCreds *creds, guint64 node, StokerPlace from, guint64 victim,
                   StokerPlace to, unsigned flags)
{
  STOKER_MOVE (vfs->moves, from.path, to.path);
  gboolean was_only_name = FALSE;
  Bytes moved = validate_bytes (vfs, creds, node, from.path);
  Bytes replaced = prepare_victim (vfs, creds, victim, to.path, &was_only_name);
  int result = stoker_source_rename (stoker_cache_source (vfs->cache), creds, from.path, to.path, flags);
  if (result < 0 || (node && node == victim)) {
    stoker_index_forget (stoker_cache_index (vfs->cache), from.path, TRUE);
    stoker_index_forget (stoker_cache_index (vfs->cache), to.path, TRUE);
    return result;
  }

  stoker_index_record (stoker_cache_index (vfs->cache), from.path, NULL, TRUE, NULL);
  lose_name (vfs, creds, &replaced, to, was_only_name);
  stoker_nodes_add_name (vfs->nodes, node, to.parent, stoker_path_name (to.path));
  stoker_nodes_drop_name (vfs->nodes, node, from.parent, stoker_path_name (from.path));
  record_name (vfs, creds, &moved, to.path);
  /* Bytes that stay under the old path could be taken for those of the next file there. The flusher moves
   * those of a staged file on by itself, unless times are whole seconds. */
  StokerFound now;
  if (S_ISREG (moved.node.type) && stoker_index_peek (stoker_cache_index (vfs->cache), to.path, &now)
      && now.attr.place && !is_cached_version (&moved, &now.attr)
      && !(moved.node.layer == STOKER_LAYER_STAGED && stoker_time_unpack (now.attr.ctime).tv_nsec))
    stoker_cache_forget (vfs->cache, &moved.node.content);
  return 0;
}

static int
exchange (StokerVfs *vfs, const StokerCreds *creds, guint64 node, StokerPlace from, guint64 other,
          StokerPlace to)
{
  STOKER_MOVE (vfs->moves, from.path, to.path);
  Bytes first = validate_bytes (vfs, creds, node, from.path),
        second = validate_bytes (vfs, creds, other, to.path);
  int result =
      stoker_source_rename (stoker_cache_source (vfs->cache), creds, from.path, to.path, RENAME_EXCHANGE);
  if (result < 0)
    return result;
  stoker_nodes_add_name (vfs->nodes, node, to.parent, stoker_path_name (to.path));
  stoker_nodes_add_name (vfs->nodes, other, from.parent, stoker_path_name (from.path));
  stoker_nodes_drop_name (vfs->nodes, node, from.parent, stoker_path_name (from.path));
  stoker_nodes_drop_name (vfs->nodes, other, to.parent, stoker_path_name (to.path));
  record_name (vfs, creds, &first, to.path);
  record_name (vfs, creds, &second, from.path);
  return 0;
}

/* What the job has closed must not be open on the source when its directory is renamed. An SMB server may
 * refuse the rename, and rclone goes on using the file's old path. */
static void
close_below (StokerVfs *vfs, guint64 node, const char *path)
{
  StokerNode state;
  if (!stoker_nodes_get (vfs->nodes, node, &state) || !S_ISDIR (state.type))
    return;
  gint64 deadline = stoker_now () + CLOSE_TIMEOUT;
  stoker_open_inodes_await_closes (vfs, path, deadline);
  stoker_backings_close_below (vfs, path);
  stoker_fdstore_await_drops (deadline);
}

int
stoker_apply_rename (StokerVfs *vfs, const StokerCreds *creds, guint64 node, StokerPlace from, guint64 victim,
                     StokerPlace to, unsigned flags)
{
  close_below (vfs, node, from.path);
  if (flags & RENAME_EXCHANGE)
    close_below (vfs, victim, to.path);
  STOKER_LOCK_NODES (vfs, node, victim);
  if (flags & RENAME_EXCHANGE)
    return exchange (vfs, creds, node, from, victim, to);
  int result = rename_and_record (vfs, creds, node, from, victim, to, flags);
  stoker_open_inode_release (vfs, victim);
  return result;
}
