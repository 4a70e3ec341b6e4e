/* Which version of its file each node has, and the passing from one to the next. Any thread. */
#pragma once

#include "daemon/state/nodes.h"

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
