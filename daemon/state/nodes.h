/* state/: what outlives a serving process. Here, the inodes that the kernel remembers, with their names.
 *
 * Invariants, of handles.h too:
 * 1. An ID is never reused in the life of a mount, whichever process gives it.
 * 2. A node lives while the kernel has lookups of it, or another node has a name in it.
 * 3. The tables hold no pointers, owe nothing to the index, and are valid between any two stores (region.h).
 * 4. A descriptor that a successor needs is with the supervisor before it is relied on (fdstore.h).
 * 5. No lock of this folder is held across I/O, so any thread may call. */
#pragma once

#include "cache/index/index.h"
#include "lib/base/base.h"

#define STOKER_ROOT_NODE 1

typedef struct StokerNodes StokerNodes;

/* Whose a node is. Only the source's own follow the versions that checks find. The order matters: the source
 * is 0, and each later layer lies above those before it. */
typedef enum {
  STOKER_LAYER_SOURCE,
  STOKER_LAYER_OPEN_INODE, /* open for writing on the source, or unlinked there while open */
  STOKER_LAYER_STAGED,     /* has changes that the source has yet to get */
  STOKER_LAYER_VIEW,
  STOKER_LAYER_CLAIMED, /* stands in for another node's unflushed file */
  STOKER_LAYER_COUNT
} StokerLayer;

/* A copy of a node's state. */
typedef struct {
  guint64 id;
  guint64 ino;
  guint16 device;
  mode_t type;
  StokerClass klass;
  StokerLayer layer;
  StokerContent content;
  guint32 mtime_hash;
  gint64 checked_at;
  gboolean has_children; /* that the kernel knows */
  gboolean has_pages;    /* the kernel may hold pages of this version */
  gboolean switching;    /* or of the one before, until they have been invalidated */
  gboolean torn;         /* a reader was in the middle of the one before */
  gboolean shrunk;
} StokerNode;

typedef enum {
  STOKER_NODE_CURRENT,
  STOKER_NODE_OUTDATED,  /* what was found is a later version, */
  STOKER_NODE_AHEAD,     /* or perhaps an earlier one */
  STOKER_NODE_SWITCHING, /* it is this version, but the kernel may not be told so yet */
  STOKER_NODE_COVERED,   /* it is this file, but another layer describes it */
  STOKER_NODE_OTHER,     /* another file, or there is no such node */
} StokerNodeMatch;

/* Takes over the table of the process before, if there was one. To find nodes by name takes memory, so unless
 * the mount @is_writable, that begins at the first need. */
StokerNodes *stoker_nodes_new (gboolean is_writable);
/* Gives back the memory of forgotten nodes, if they are many. */
void stoker_nodes_trim (StokerNodes *nodes);

/* A node that the process before left in a push or a switch. It counts one of each, for the caller to end. */
typedef struct {
  guint64 id;
  gboolean was_pushed, was_switching;
} StokerInterruptedNode;

GArray *stoker_nodes_take_interrupted (StokerNodes *nodes);
guint stoker_nodes_count (StokerNodes *nodes);

gboolean stoker_nodes_get (StokerNodes *nodes, guint64 id, StokerNode *node);
/* Walks the table: start with @cursor 0. FALSE at the end. */
gboolean stoker_nodes_next (StokerNodes *nodes, guint32 *cursor, StokerNode *node);

/* Names, as the source has them. A node has several if it is a hard link, and none once all have gone from
 * the source, or before it has come there. */

typedef struct {
  guint64 parent;
  char *path;
} StokerNodeName;

/* The path that last led to it, or NULL. */
char *stoker_nodes_path (StokerNodes *nodes, guint64 id);
/* Is that path @top, or below it? */
gboolean stoker_nodes_is_below (StokerNodes *nodes, guint64 id, const char *top);
/* Of StokerNodeName, that one first. */
GArray *stoker_nodes_names (StokerNodes *nodes, guint64 id);
void stoker_nodes_drop_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name);
/* The same where another node has taken the name away, so that the kernel may still reach the node by it. */
void stoker_nodes_lose_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name);
/* Has that happened since this was last asked with @forgets? */
gboolean stoker_nodes_has_lost_name (StokerNodes *nodes, guint64 id, gboolean forgets);
/* Has a lookup found this directory, or one above it, under a new name since this was last asked? */
gboolean stoker_nodes_take_move (StokerNodes *nodes, guint64 dir);
/* A directory gives up its other name. */
void stoker_nodes_add_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name);
/* The node with this name that stands for @attr's file, or 0. */
guint64 stoker_nodes_named (StokerNodes *nodes, guint64 parent, const char *name, const StokerAttr *attr);
/* The node that was last given this name and still has it, or 0. */
guint64 stoker_nodes_child (StokerNodes *nodes, guint64 parent, const char *name);
/* The directory of its first name, or 0. Sets @name, which the caller frees, unless that is NULL. */
guint64 stoker_nodes_parent (StokerNodes *nodes, guint64 id, char **name);

/* Finds or makes the node for @found. Counts a lookup of it if it is STOKER_NODE_CURRENT or _COVERED. */
StokerNodeMatch stoker_nodes_enter (StokerNodes *nodes, guint64 parent, const char *name,
                                    const StokerFound *found, guint64 *id);
void stoker_nodes_forget (StokerNodes *nodes, guint64 id, guint64 lookups);

/* Counts a lookup. FALSE if there is no such node. */
gboolean stoker_nodes_add_lookup (StokerNodes *nodes, guint64 id);

/* Layers */

/* Finds or makes the node of something that the source does not have, and counts a lookup of it. @key tells
 * it from the layer's others. It has no name, and keeps the inode number that it shows for life. */
guint64 stoker_nodes_add (StokerNodes *nodes, StokerLayer layer, guint64 key, mode_t type);
void stoker_nodes_cover (StokerNodes *nodes, guint64 id, StokerLayer layer);
/* From now on it is the inode and the version of @found, and of @layer. The kernel keeps its pages. */
void stoker_nodes_rebind (StokerNodes *nodes, guint64 id, const StokerFound *found, StokerLayer layer);
/* The inode number that it shows, or 0 if that is the source's. */
guint64 stoker_nodes_number (StokerNodes *nodes, guint64 id);
