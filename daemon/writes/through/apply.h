/* Changes of names and attributes, made on the source and then told to the index and the nodes. They serve a
 * caller who writes through, and the flusher.
 *
 * They block on the source, and return its errors. The caller holds the tree. */
#pragma once

#include "daemon/vfs/vfs.h"

/* A name on the source. */
typedef struct {
  guint64 parent; /* 0 if the kernel does not know it */
  const char *path;
} StokerPlace;

/* The node that the kernel has there, or 0. */
guint64 stoker_place_node (StokerVfs *vfs, const StokerCreds *creds, StokerPlace place);

int stoker_apply_make (StokerVfs *vfs, const StokerCreds *creds, StokerPlace place, mode_t mode, dev_t device,
                       const char *target, StokerAttr *attr);
/* @node, which may be 0, has the name @from. */
int stoker_apply_link (StokerVfs *vfs, const StokerCreds *creds, guint64 node, const char *from,
                       StokerPlace to);
/* @victim is the node that loses its name, and @node the one that moves. Either may be 0. */
int stoker_apply_remove (StokerVfs *vfs, const StokerCreds *creds, guint64 victim, StokerPlace place,
                         gboolean is_dir);
int stoker_apply_rename (StokerVfs *vfs, const StokerCreds *creds, guint64 node, StokerPlace from,
                         guint64 victim, StokerPlace to, unsigned flags);

/* A descriptor of the node's own inode, for its attributes; -ESTALE if that has gone. */
int stoker_open_inode (StokerVfs *vfs, const StokerCreds *creds, guint64 node);
/* Runs @change, which leaves the bytes of the inode behind @fd as they are, so that they stay cached. The
 * caller holds the node's lock. */
int stoker_apply_to_inode (StokerVfs *vfs, guint64 node, int fd, int (*change) (int fd, void *data),
                           void *data);
