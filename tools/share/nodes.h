/* The files that the kernel has been told about. Any thread may call these.
 *
 * A node stands for one backing inode in one incarnation, as an NFS file handle does. It is reached through
 * the name under which it was last seen, or through a descriptor while it is open. When neither leads to it
 * any more, calls give -ESTALE, and the kernel looks the name up again.
 *
 * Nodes are never freed: their addresses serve as node IDs, and they keep the count of bytes read. */
#pragma once

#include <fuse_lowlevel.h>
#include <glib.h>
#include <stdbool.h>

typedef struct ShareNode ShareNode;

/* Takes the descriptor of the backing directory. Returns 0 or a negative errno. */
int share_nodes_init (int backing_fd);

ShareNode *share_node_from_id (fuse_ino_t id);

/* Fills the ID and attributes of @entry for @name in @parent, which is open as @parent_fd.
 * Returns 0 or a negative errno. */
int share_node_find_child (ShareNode *parent, int parent_fd, const char *name,
                           struct fuse_entry_param *entry);

/* These return a new descriptor and fill @st, or return a negative errno. The first is only good for asking
 * about the node; the second can be read, and is opened as @req's caller. */
int share_node_locate (ShareNode *node, struct stat *st);
int share_node_open (ShareNode *node, fuse_req_t req, struct stat *st);

/* Takes @fd from share_node_open(), and returns the descriptor that all of the node's readers share, which
 * is valid until the matching release. */
int share_node_hold (ShareNode *node, int fd);
void share_node_release (ShareNode *node);

/* Each records @st and returns whether it differs from what was recorded before: as the attributes that
 * the kernel holds, and as the version of the pages that it holds. */
bool share_node_update_attributes (ShareNode *node, const struct stat *st);
bool share_node_update_pages (ShareNode *node, const struct stat *st);

void share_node_count_read (ShareNode *node, size_t size);
void share_nodes_reset_reads (void);

typedef void (*ShareReadVisitor) (const char *path, guint64 bytes_read, void *data);
void share_nodes_visit_reads (ShareReadVisitor visit, void *data);
