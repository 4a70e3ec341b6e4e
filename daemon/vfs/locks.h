/* Who holds file locks on a writable mount.
 *
 * Each holder has a descriptor of its own: a handle for flock, and a process for fcntl, whose locks become
 * that descriptor's. The supervisor has each descriptor before it is locked, so the locks outlive this
 * process. Any thread. */
#pragma once

#include "daemon/vfs/vfs.h"

typedef struct {
  guint64 node;
  gboolean is_flock;
  guint64 owner;  /* for fcntl */
  guint64 handle; /* through which it locks */
} StokerLockOwner;

typedef struct StokerLockHolder StokerLockHolder;

/* Takes over those of the process before. */
StokerLocks *stoker_locks_new (void);
void stoker_locks_note_use (StokerLocks *locks);
gboolean stoker_locks_were_used (StokerLocks *locks);

/* A reference, or NULL. */
StokerLockHolder *stoker_locks_find (StokerLocks *locks, const StokerLockOwner *owner);
/* The same, but makes one from @fd if there is none. Takes @fd; with -1 the locks are this node's alone. */
StokerLockHolder *stoker_locks_add (StokerLocks *locks, const StokerLockOwner *owner, int fd);
int stoker_lock_holder_fd (const StokerLockHolder *holder);
/* The last one ends its locks, and blocks on the source. */
void stoker_lock_holder_unref (StokerLockHolder *holder);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerLockHolder, stoker_lock_holder_unref)

/* The node's locks that end with a handle, or else with a close by their owner. They hold until dropped. */
GSList *stoker_locks_take (StokerLocks *locks, guint64 node, gboolean by_handle, guint64 key);
/* Blocks on the source, if there are any. */
void stoker_locks_drop (GSList *taken);
