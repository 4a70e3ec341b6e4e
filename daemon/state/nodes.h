/* The inodes that the kernel remembers: their names, and the version of each that it has been told.
 *
 * IDs are never reused. The table holds no pointers and owes nothing to the index. Any thread. */
#pragma once

#include "cache/index/index.h"
#include "lib/base/base.h"

#define STOKER_ROOT_NODE 1

typedef struct StokerNodes StokerNodes;

/* Whose a node is. Only the source's own follow the versions that checks find. */
typedef enum {
  STOKER_LAYER_SOURCE,
  STOKER_LAYER_HELD,   /* open for writing on the source, or unlinked there while open */
  STOKER_LAYER_STAGED, /* has changes that the source has yet to get */
  STOKER_LAYER_VIEW,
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

/* Takes over the table of the process before, if there was one. */
StokerNodes *stoker_nodes_new (void);

/* A node that the process before left in a push or a switch. It counts one of each, for the caller to end. */
typedef struct {
  guint64 id;
  gboolean was_pushed, was_switching;
} StokerUnsettled;

GArray *stoker_nodes_take_unsettled (StokerNodes *nodes);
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
/* Of StokerNodeName, that one first. */
GArray *stoker_nodes_names (StokerNodes *nodes, guint64 id);
void stoker_nodes_drop_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name);
/* A directory gives up its other name. */
void stoker_nodes_add_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name);
/* The node with this name that stands for @attr's file, or 0. */
guint64 stoker_nodes_named (StokerNodes *nodes, guint64 parent, const char *name, const StokerAttr *attr);
/* The directory of its first name, or 0. Sets @name, which the caller frees, unless that is NULL. */
guint64 stoker_nodes_parent (StokerNodes *nodes, guint64 id, char **name);

/* Finds or makes the node for @found. Counts a lookup of it if it is STOKER_NODE_CURRENT or _COVERED. */
StokerNodeMatch stoker_nodes_enter (StokerNodes *nodes, guint64 parent, const char *name,
                                    const StokerFound *found, guint64 *id);
void stoker_nodes_forget (StokerNodes *nodes, guint64 id, guint64 lookups);

/* Counts a lookup. FALSE if there is no such node. */
gboolean stoker_nodes_keep (StokerNodes *nodes, guint64 id);

/* Layers */

/* Finds or makes the node of something that the source does not have, and counts a lookup of it. @key tells
 * it from the layer's others. It has no name, and keeps the inode number that it shows for life. */
guint64 stoker_nodes_add (StokerNodes *nodes, StokerLayer layer, guint64 key, mode_t type);
void stoker_nodes_cover (StokerNodes *nodes, guint64 id, StokerLayer layer);
/* From now on it is the inode and the version of @found, and of @layer. The kernel keeps its pages. */
void stoker_nodes_rebind (StokerNodes *nodes, guint64 id, const StokerFound *found, StokerLayer layer);
/* The inode number that it shows, or 0 if that is the source's. */
guint64 stoker_nodes_number (StokerNodes *nodes, guint64 id);

/* Versions */

/* Is @attr, which was found under a name or a descriptor of the node, that of its file? */
gboolean stoker_nodes_is (StokerNodes *nodes, guint64 id, const StokerAttr *attr);
/* This daemon has just renamed the node's file, which some filesystems give another number for that. */
void stoker_nodes_follow_rename (StokerNodes *nodes, guint64 id, const StokerAttr *attr);
StokerNodeMatch stoker_nodes_match (StokerNodes *nodes, guint64 id, const StokerFound *found);

typedef enum {
  STOKER_SWITCH_INVALIDATE, /* the caller invalidates the pages, then calls stoker_nodes_end_switch() */
  STOKER_SWITCH_TORN,       /* the same, and reads under way must fail */
  STOKER_SWITCH_APPEND,     /* the kernel's pages will do until the next check */
  STOKER_SWITCH_IF_UNREAD,  /* only if the kernel has none */
} StokerSwitch;

/* Moves an outdated node to @found's version, and tells what it was. FALSE if that was not done. */
gboolean stoker_nodes_begin_switch (StokerNodes *nodes, guint64 id, const StokerFound *found,
                                    StokerSwitch how, StokerContent *old);
void stoker_nodes_await_pushes (StokerNodes *nodes, guint64 id);
void stoker_nodes_end_switch (StokerNodes *nodes, guint64 id);
gboolean stoker_nodes_await_switch (StokerNodes *nodes, guint64 id, gint64 deadline);

/* Call before giving the kernel pages in a reply. FALSE if the node has moved on from @content. Pages that
 * @are_racy last until its next check. */
gboolean stoker_nodes_serve (StokerNodes *nodes, guint64 id, StokerContentId content, gboolean are_racy,
                             StokerNode *node);
/* The node that has this version and may be pushed to, or 0. */
guint64 stoker_nodes_find (StokerNodes *nodes, const StokerFileInfo *file);
/* The same, and no invalidation of it begins until stoker_nodes_end_push(). */
guint64 stoker_nodes_begin_push (StokerNodes *nodes, const StokerFileInfo *file);
void stoker_nodes_end_push (StokerNodes *nodes, guint64 id);
/* A push would overwrite what a writer has put in the kernel's pages. stoker_nodes_await_pushes() waits for
 * those that have begun. */
void stoker_nodes_bar_pushes (StokerNodes *nodes, guint64 id, gboolean barred);

guint32 stoker_mtime_hash (const StokerAttr *attr);
