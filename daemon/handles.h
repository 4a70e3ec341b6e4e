/* Open files and directories. A handle is an integer that is never reused, and its table holds no pointers.
 * What is attached to it stands apart, and could be made again from the node. Any thread. */
#pragma once

#include <glib.h>

typedef struct StokerHandles StokerHandles;

StokerHandles *stoker_handles_new (void);
/* Never 0, which is the handle of a file that was opened without a message. */
guint64 stoker_handles_open (StokerHandles *handles, guint64 node, void *attachment);
/* These return the attachment, or NULL if @handle is not one of @node's. */
void *stoker_handles_get (StokerHandles *handles, guint64 node, guint64 handle);
void *stoker_handles_close (StokerHandles *handles, guint64 node, guint64 handle);
/* How many are open on @node. */
guint stoker_handles_count (StokerHandles *handles, guint64 node);
