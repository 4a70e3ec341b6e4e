/* The inodes that the kernel remembers: their names, and the version of each that it has been told.
 *
 * IDs are never reused. The table holds no pointers and owes nothing to the index. Any thread. */
#pragma once

#include "cache/files.h"

#define STOKER_ROOT_NODE 1

typedef struct StokerNodes StokerNodes;

/* A copy of a node's state. */
typedef struct {
  guint64 id;
  guint64 ino;
  guint16 device;
  mode_t type;
  StokerClass klass;
  guint8 layer; /* how many providers above the source its own is */
  StokerContent content;
  guint32 mtime_hash;
  gboolean has_pages; /* the kernel may hold pages of this version */
  gboolean switching; /* or of the one before, until they have been invalidated */
  gboolean torn;      /* a reader was in the middle of the one before */
  gboolean shrunk;
} StokerNode;

typedef enum {
  STOKER_NODE_CURRENT,
  STOKER_NODE_OUTDATED,  /* what was found is a later version, */
  STOKER_NODE_AHEAD,     /* or perhaps an earlier one */
  STOKER_NODE_SWITCHING, /* it is this version, but the kernel may not be told so yet */
  STOKER_NODE_OTHER,     /* another file, or there is no such node */
} StokerNodeMatch;

StokerNodes *stoker_nodes_new (void);
guint stoker_nodes_count (StokerNodes *nodes);

gboolean stoker_nodes_get (StokerNodes *nodes, guint64 id, StokerNode *node);
/* Walks the table: start with @cursor 0. FALSE at the end. */
gboolean stoker_nodes_next (StokerNodes *nodes, guint32 *cursor, StokerNode *node);

/* Names. A node has several if it is a hard link, and none once all have gone from the source. */

typedef struct {
  guint64 parent;
  char *path;
} StokerNodeName;

/* The path that last led to it, or NULL. */
char *stoker_nodes_path (StokerNodes *nodes, guint64 id);
/* Of StokerNodeName, that one first. */
GArray *stoker_nodes_names (StokerNodes *nodes, guint64 id);
void stoker_nodes_drop_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name);

/* Finds or makes the node for @found, and counts a lookup of it if the result is STOKER_NODE_CURRENT. */
StokerNodeMatch stoker_nodes_enter (StokerNodes *nodes, guint64 parent, const char *name,
                                    const StokerFound *found, guint64 *id);
void stoker_nodes_forget (StokerNodes *nodes, guint64 id, guint64 lookups);

/* Versions */

StokerNodeMatch stoker_nodes_match (StokerNodes *nodes, guint64 id, const StokerFound *found);

typedef enum {
  STOKER_SWITCH_INVALIDATE, /* the caller invalidates the pages, then calls stoker_nodes_end_switch() */
  STOKER_SWITCH_TORN,       /* the same, and reads under way must fail */
  STOKER_SWITCH_APPEND,     /* the kernel's pages are still right */
  STOKER_SWITCH_IF_UNREAD,  /* only if the kernel has none */
} StokerSwitch;

/* Moves an outdated node to @found's version, and tells what it was. FALSE if that was not done. */
gboolean stoker_nodes_begin_switch (StokerNodes *nodes, guint64 id, const StokerFound *found,
                                    StokerSwitch how, StokerContent *old);
/* Has it been switched as an append since this was last asked? */
gboolean stoker_nodes_take_appended (StokerNodes *nodes, guint64 id);
void stoker_nodes_await_pushes (StokerNodes *nodes, guint64 id);
void stoker_nodes_end_switch (StokerNodes *nodes, guint64 id);
gboolean stoker_nodes_await_switch (StokerNodes *nodes, guint64 id, gint64 deadline);

/* Call before giving the kernel pages in a reply. FALSE if the node has moved on from @content. */
gboolean stoker_nodes_serve (StokerNodes *nodes, guint64 id, StokerContentId content, StokerNode *node);
/* The node that has this version and may be pushed to, or 0. */
guint64 stoker_nodes_find (StokerNodes *nodes, const StokerFileInfo *file);
/* The same, and no invalidation of it begins until stoker_nodes_end_push(). */
guint64 stoker_nodes_begin_push (StokerNodes *nodes, const StokerFileInfo *file);
void stoker_nodes_end_push (StokerNodes *nodes, guint64 id);

guint32 stoker_mtime_hash (const StokerAttr *attr);
