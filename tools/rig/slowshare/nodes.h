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

/* A name in the directory @parent, which is open as @fd. */
typedef struct {
  ShareNode *parent;
  int fd;
  const char *name;
} SharePlace;

typedef struct {
  ShareNode *node;
  int fd;
  bool is_writable;
  _Atomic pid_t writer;          /* the process that first wrote through it */
  _Atomic bool is_dirty;         /* written through since its last close */
  _Atomic int64_t busy_until_ns; /* its stream has sent what it was given */
} ShareHandle;

/* Takes the descriptor of the backing directory. Returns 0 or a negative errno. */
int share_nodes_init (int backing_fd);

ShareNode *share_node_from_id (fuse_ino_t id);

/* Fills the ID and attributes of @entry for the file at @place, which is open as @fd unless that is -1.
 * This and the next two return 0 or a negative errno. */
int share_node_find (const SharePlace *place, int fd, struct fuse_entry_param *entry);
int share_node_remove (const SharePlace *place, int flags);
int share_node_rename (const SharePlace *from, const SharePlace *to, unsigned flags);

/* The node of the file at @place, or NULL. The kernel is not told of it. */
ShareNode *share_node_at (const SharePlace *place);

/* The path of @node in the share, with @name added unless it is NULL. The caller frees it. */
char *share_node_path (const ShareNode *node, const char *name);

/* These return a new descriptor and fill @st, or return a negative errno. The first is only good for asking
 * about the node. */
int share_node_locate (ShareNode *node, struct stat *st);
int share_node_open (ShareNode *node, int flags, struct stat *st);

/* An NFSv3 server knows of no open files: only the client that removes one keeps it for its users. */
bool share_node_is_stale (const ShareNode *node, const struct stat *st);

/* Takes @fd. */
ShareHandle *share_handle_new (ShareNode *node, int fd);
void share_handle_free (ShareHandle *handle);
bool share_node_is_open (const ShareNode *node);

/* Whether this client changed @node after the kernel last asked for its attributes. Returns the old value. */
bool share_node_set_changed (ShareNode *node, bool changed);

/* The number of @node on a share that counts its own: given at first sight, and again after the kernel has
 * forgotten all of the times that share_node_find() told it of the node. */
ino_t share_node_number (ShareNode *node);
void share_node_forget (ShareNode *node, guint64 n_lookups);

/* Each records @st and returns whether it differs from what was recorded before: as the attributes that
 * the kernel holds, and as the version of the pages that it holds. */
bool share_node_update_attributes (ShareNode *node, const struct stat *st);
bool share_node_update_pages (ShareNode *node, const struct stat *st);
/* FALSE until the file has been opened or created. */
bool share_node_may_have_pages (ShareNode *node);
/* The kernel may get pages that are of no known version. */
void share_node_doubt_pages (ShareNode *node);

void share_node_count_read (ShareNode *node, size_t size);
void share_nodes_reset_reads (void);

typedef void (*ShareReadVisitor) (const char *path, guint64 bytes_read, void *data);
void share_nodes_visit_reads (ShareReadVisitor visit, void *data);
