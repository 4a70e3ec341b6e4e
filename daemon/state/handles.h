/* Open files and directories. A handle is an integer that is never reused, and its table holds no pointers.
 * The table outlives the process. What is attached to a handle does not, and is made again from its facts.
 * Any thread. */
#pragma once

#include "cache/model/creds.h"

typedef struct StokerHandles StokerHandles;

typedef enum {
  STOKER_HANDLE_DIRECTORY,
  STOKER_HANDLE_READER,
  STOKER_HANDLE_WRITER, /* plus the layer that opened it, so it comes last */
} StokerHandleKind;

typedef struct {
  guint64 node;
  guint64 request; /* the kernel's number of the one that opened it */
  const StokerCreds *creds;
  guint32 kind;
  guint32 flags; /* these two mean what the opener wants */
  guint64 mark;
} StokerHandleFacts;

/* Takes over the table of the process before, if there was one. */
StokerHandles *stoker_handles_new (void);
/* Never 0, which is the handle of a file that was opened without a message. */
guint64 stoker_handles_open (StokerHandles *handles, const StokerHandleFacts *facts, void *attachment);
/* These return the attachment, or NULL if @handle is not one of @node's. */
void *stoker_handles_get (StokerHandles *handles, guint64 node, guint64 handle);
void *stoker_handles_close (StokerHandles *handles, guint64 node, guint64 handle);
/* How many are open on @node. */
guint stoker_handles_count (StokerHandles *handles, guint64 node);

/* Walks the table: start with @handle 0. FALSE at the end. */
gboolean stoker_handles_next (StokerHandles *handles, guint64 *handle, StokerHandleFacts *facts);
/* FALSE if it is not open. */
gboolean stoker_handles_recall (StokerHandles *handles, guint64 node, guint64 handle,
                                StokerHandleFacts *facts);
/* Replaces its attachment, flags and mark. */
void stoker_handles_attach (StokerHandles *handles, guint64 handle, const StokerHandleFacts *facts,
                            void *attachment);
