/* What each calling thread is about to open.
 *
 * The kernel splits an open() into a LOOKUP and an OPEN. So the LOOKUP may open the file early, and leave the
 * descriptor here for the OPEN. That makes one round trip of two. It also settles an open whose name keeps
 * being given to other files, which the kernel retries only once.
 *
 * The kernel keeps no name of a node that has an early open, so the next system call makes a new one. Any
 * thread. Functions that drop a descriptor may block on the source. */
#pragma once

#include "daemon/vfs/request.h"

typedef struct StokerOpeners StokerOpeners;

StokerOpeners *stoker_openers_new (void);
StokerOpeners *stoker_openers_of (const StokerVfs *vfs);

typedef enum {
  STOKER_OPENER_UNLIKELY,
  STOKER_OPENER_LIKELY,   /* its last lookups were for opens */
  STOKER_OPENER_RETRYING, /* it has just been told ESTALE */
} StokerOpenerGuess;

/* @thread looks up a regular file. Drops its early open. */
StokerOpenerGuess stoker_openers_note_lookup (StokerOpeners *openers, pid_t thread);
/* Takes a reference. */
void stoker_openers_leave_early (StokerOpeners *openers, pid_t thread, guint64 node,
                                 StokerSourceFile *descriptor);
/* @thread opens @node. Returns its early open of that, or NULL. Sets @is_pathless, which may be NULL, if this
 * is a retry that came without a lookup, as one through /proc/self/fd does. */
StokerSourceFile *stoker_openers_note_open (StokerOpeners *openers, pid_t thread, guint64 node,
                                            gboolean *is_pathless);
void stoker_openers_note_stale (StokerOpeners *openers, pid_t thread, guint64 node);
/* Has @thread's present system call been told ESTALE? Never waits for the source. */
gboolean stoker_openers_is_retrying (StokerOpeners *openers, pid_t thread);
/* Its system call is over, so the next has a retry of its own. Never blocks. */
void stoker_openers_end_retry (StokerOpeners *openers, pid_t thread);
/* The kernel does not say by which name it came to @node, and hears late of one that a check has found gone.
 * TRUE if it may have been such a name: the request is then to get ESTALE. Never waits for the source. */
gboolean stoker_opener_must_walk_again (const StokerRequest *request, guint64 node);
/* A lookup has found @node. A retry is spared that ESTALE if the kernel has dropped the old names by now. */
void stoker_opener_note_found (const StokerRequest *request, guint64 node);
/* As stoker_opener_must_walk_again(), for a link or a rename, whose second path may have shown that the
 * first, to @old_dir, has gone. */
gboolean stoker_mover_must_walk_again (const StokerRequest *request, guint64 old_dir);
/* The kernel ignores the attributes in an answer that an invalidation has overtaken, so it may count too few
 * links of @node. If the loss of one took that count to 0, it would refuse to link the file. May block. */
void stoker_openers_note_miscount (StokerOpeners *openers, pid_t thread, guint64 node);
/* TRUE if @name is about to go from such a node: the request is then to get ESTALE. */
gboolean stoker_remover_must_walk_again (const StokerRequest *request, guint64 dir, const char *name);
/* @thread looks up, removes or renames anything at all, so it is past its last early open. Never blocks. */
void stoker_openers_note_path (StokerOpeners *openers, pid_t thread);

/* May @node have an early open? Takes no lock. */
gboolean stoker_openers_may_have_early (StokerOpeners *openers, guint64 node);
/* A name of @node is about to go. Spares the early open of a last try. */
void stoker_openers_close_early (StokerOpeners *openers, guint64 node);
/* Waits until those are used or closed: NFS keeps their files in a directory that is to go. */
void stoker_openers_await_last_tries (StokerOpeners *openers);
/* Closes those that no OPEN has come for, on @pool. */
void stoker_openers_expire (StokerOpeners *openers, StokerPool *pool);
