/* The claims that this node has heard of. Its lock comes after the overlay's, and before the index's. */
#pragma once

#include "daemon/writes/overlay/claims.h"

typedef struct StokerHeard StokerHeard;

static inline StokerHeard *
stoker_heard_of (const StokerVfs *vfs)
{
  return vfs->layer_state[STOKER_LAYER_CLAIMED];
}

/* Takes over those of the process before. */
StokerHeard *stoker_heard_new (StokerVfs *vfs);
gboolean stoker_heard_any (StokerHeard *heard);
/* Whether this node's own claims are bound is kept for the next process too. */
void stoker_heard_set_bound (StokerHeard *heard, gboolean is_bound);
gboolean stoker_heard_was_bound (StokerHeard *heard);

/* These two wait for the kernel, briefly. */

/* A message that a later one has overtaken is ignored. The holder's claims from messages before @voids_before
 * end. */
void stoker_heard_take (StokerHeard *heard, guint64 holder, gint64 serial, gint64 voids_before,
                        const guint8 *claims, gsize size);
/* Ends those that came before @before from a holder that is among @holders or, unless @among, is not. */
void stoker_heard_end (StokerHeard *heard, const guint64 *holders, gsize count, gboolean among,
                       gint64 before);

/* The latest claim of @path, without that; of the kind OTHER where a directory above is claimed. */
gboolean stoker_heard_find (StokerHeard *heard, const char *path, StokerClaim *claim);
/* Appends a StokerOverlayName for each name that is claimed in @dir. */
void stoker_heard_list (StokerHeard *heard, const char *dir, GArray *names);

/* What is about to be used. */
typedef struct {
  const char *path;    /* and so the directories above it; may be NULL */
  gboolean with_names; /* that are in it */
  guint64 inode;       /* on the source, of a file that has several names; or 0 */
} StokerUse;

/* Waits until the steps that are now claimed for @use have landed, and returns 1 if there were any. With no
 * @call, -EAGAIN then. Gives -EIO once @request has been answered, or an open file has stood in the way for
 * --drain-timeout. With no @request it is the flusher or a recovery that asks, and these must not wait, as a
 * round waits for them. */
int stoker_heard_await (StokerHeard *heard, StokerRequest *request, const StokerCall *call, StokerUse use);
