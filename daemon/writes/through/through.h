/* Changes that are made on the source before they are answered, with the source's own errors.
 *
 * Invariants:
 * 1. The index and the nodes hear of a change before its caller does. After a failure the index forgets the
 *    path, since the cause is often a change by another node.
 * 2. Each writer has a descriptor of its own on the source, opened in its name, which the supervisor has too.
 * 3. A write is answered before the source has it only as write-behind.h says; a sync or a close never is.
 * 4. No written byte is cached, since another node's write to the same range would leave no trace. A new file
 * is read back through the share's own client, which may still have it.
 *
 * apply.h, open-inode.h and upload-names.h also serve the overlay and the flusher. */
#pragma once

#include "daemon/vfs/change.h"

/* Is the request's node a directory, in which it changes a name? */
static inline gboolean
stoker_verb_changes_name (StokerVerb verb)
{
  return verb == STOKER_VERB_MAKE || verb == STOKER_VERB_CREATE || verb == STOKER_VERB_LINK
         || verb == STOKER_VERB_REMOVE || verb == STOKER_VERB_RENAME;
}

/* Does it come through a descriptor that is open already? */
static inline gboolean
stoker_verb_is_transfer (StokerVerb verb)
{
  return verb == STOKER_VERB_WRITE || verb == STOKER_VERB_ALLOCATE || verb == STOKER_VERB_FLUSH
         || verb == STOKER_VERB_SYNC || verb == STOKER_VERB_RELEASE;
}

int stoker_through_change (StokerChangeRequest *change, const StokerCall *call);

/* through-files.c: the verbs that have a file */

int stoker_through_create (StokerChangeRequest *change, const StokerCall *call, const char *path);
int stoker_through_open (StokerChangeRequest *change, const StokerCall *call);
/* With or without a file. The caller holds the node's lock. */
int stoker_through_truncate (StokerChangeRequest *change, int path_fd);
int stoker_through_transfer (StokerChangeRequest *change, const StokerCall *call);
int stoker_through_release (StokerChangeRequest *change, const StokerCall *call);

/* Takes over the writers and open inodes of the process before. Call it before requests are served. */
void stoker_through_inherit (StokerVfs *vfs);
