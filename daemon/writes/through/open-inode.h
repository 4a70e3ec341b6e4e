/* Open inodes: the files that the daemon has open on the source for the mount's sake. They are those that are
 * open for writing, and those that have been unlinked while they are open.
 *
 * From its first change until its last writer has gone, such a node is covered: reads and attributes come
 * straight from the descriptor. Then it goes back to the source's layer, in its new version.
 *
 * Lock order: the tree, a node's lock, an open inode's own. The first two are held across calls to the
 * source, so no FUSE worker and no reader takes them. */
#pragma once

#include "daemon/vfs/vfs.h"
#include "lib/base/descriptor.h"

typedef struct {
  StokerVfs *vfs;
  guint64 node;
  StokerDescriptor *descriptor; /* never changes */
  atomic_bool was_changed;      /* its bytes, by this node */
  atomic_bool was_emptied;      /* or made, by this node */
  guint writers;                /* guarded by the node's lock */
  atomic_llong closed_at; /* by a writer, which may have been the last; 0 if there has been a change since */
  atomic_llong doubted_at, checked_at; /* the share is asked at the next use, unless the second is later */

  pthread_mutex_t lock; /* guards the rest; never held across I/O */
  StokerDescriptor *reader;
  gboolean is_covered;
} StokerOpenInode;

typedef struct StokerThrough StokerThrough;

static inline StokerThrough *
stoker_through_of (const StokerVfs *vfs)
{
  return vfs->layer_state[STOKER_LAYER_OPEN_INODE];
}

extern const StokerProvider stoker_open_inode_provider;

StokerThrough *stoker_through_new (void);

/* A directory's rename takes the tree alone, so that the paths of all other changes stay right. */
pthread_rwlock_t *stoker_tree_lock (StokerVfs *vfs, gboolean alone);
void stoker_tree_unlock (pthread_rwlock_t **tree);
#define STOKER_LOCK_TREE(vfs, alone)                                                                         \
  __attribute__ ((cleanup (stoker_tree_unlock), unused)) pthread_rwlock_t *tree_guard =                      \
      stoker_tree_lock (vfs, alone)

/* Orders the changes of a node's names, attributes and writers. Either ID may be 0. */
typedef struct {
  StokerThrough *through;
  guint64 ids[2];
} StokerNodeLocks;

StokerNodeLocks stoker_nodes_lock (StokerVfs *vfs, guint64 node, guint64 other);
void stoker_nodes_unlock (StokerNodeLocks *locks);
#define STOKER_LOCK_NODES(vfs, node, other)                                                                  \
  __attribute__ ((cleanup (stoker_nodes_unlock), unused)) StokerNodeLocks nodes_guard =                      \
      stoker_nodes_lock (vfs, node, other)

/* A reference, or NULL. */
StokerOpenInode *stoker_open_inode_find (StokerVfs *vfs, guint64 node);
/* Never blocks: descriptors are closed on another thread. */
void stoker_open_inode_unref (StokerOpenInode *inode);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerOpenInode, stoker_open_inode_unref)

/* A lock has been taken. A database takes several in a row, so the file is checked only at its next use.
 * Returns FALSE unless the node is covered. Waits for the kernel. */
gboolean stoker_open_inode_doubt (StokerVfs *vfs, guint64 node);
/* Makes that check, if it is due. A failure shows in the use that follows. */
void stoker_open_inode_settle_doubt (StokerOpenInode *inode);

/* Call before the file's bytes change. */
void stoker_open_inode_begin_change (StokerOpenInode *inode);

/* Takes over the open inodes of the process before, with no writers. Returns those nodes, as guint64. */
GArray *stoker_open_inode_inherit (StokerVfs *vfs);

/* Returns when the files below @dir that their writers have closed are closed on the source, or at
 * @deadline. */
void stoker_open_inodes_await_closes (StokerVfs *vfs, const char *dir, gint64 deadline);

/* The next three need the node's lock. */

/* Makes @descriptor the node's open inode, unless it has one, and returns a reference. Waits for the
 * kernel. */
StokerOpenInode *stoker_open_inode_take (StokerVfs *vfs, guint64 node, StokerDescriptor *descriptor);
/* @path, a name of @node, is about to go. If the file is open, it stays readable. */
void stoker_open_inode_rescue (StokerVfs *vfs, const StokerCreds *creds, guint64 node, const char *path);
/* Gives the node back to the source's layer, if nobody needs it open any longer. Waits for the kernel. */
void stoker_open_inode_release (StokerVfs *vfs, guint64 node);

/* The node has just come to have @attr. Makes the index check its names again, and describes it in @found. */
void stoker_record_node (StokerVfs *vfs, guint64 node, const StokerAttr *attr, StokerFound *found);
