/* This node's claims. While it is joined, each path of a step that has its place in the order is *claimed*:
 * the other nodes are told that the source does not have the last word on it, and are told again once it has.
 *
 * A change is answered only when all nodes have heard of it, or else when it has landed and they all ask the
 * source about everything. So no node that is silent or cut off can miss one. Any thread. */
#pragma once

#include "daemon/vfs/change.h"
#include "daemon/writes/overlay/overlay.h"

/* Any file that has several names, as the source's numbers do not tell which. */
#define STOKER_ANY_INODE G_MAXUINT64

/* These numbers travel between nodes, as does the struct. */
typedef enum {
  STOKER_CLAIM_ENDED,  /* the source is right, and may have changed */
  STOKER_CLAIM_ABSENT, /* the name has been taken away */
  STOKER_CLAIM_FILE,   /* a whole new file, which has the attributes */
  STOKER_CLAIM_OTHER,  /* something of which only the type counts */
} StokerClaimKind;

enum {
  STOKER_CLAIM_HELD = 1 << 0,   /* its writer has closed the file, but it cannot land, as it is still open */
  STOKER_CLAIM_PINNED = 1 << 1, /* it is open and has its place in the order, so no round can finish */
  STOKER_CLAIM_MOVED = 1 << 2,  /* on the source, the name may have gone or be another's */
};

typedef struct {
  guint32 size; /* with the path and its padding */
  guint16 kind, flags;
  guint64 last;   /* the sequence number of the last step on the path, */
  guint64 landed; /* and of the last that has landed */
  guint64 inode;  /* on the source, of a file whose other names the steps change too; or 0 */
  StokerAttr attr;
  guint64 holder; /* The node that hears of it sets these two. */
  gint64 serial;
  char path[];
} StokerClaim;

/* Appends a copy of @claim, with @path. */
void stoker_claim_append (GByteArray *claims, const StokerClaim *claim, const char *path);
/* Walks claims that lie end to end: start with @at 0. NULL at the end, or at one that is malformed. */
const StokerClaim *stoker_claim_next (const guint8 *claims, gsize size, gsize *at);

typedef struct {
  /* Blocks until all nodes have heard @claims, or returns FALSE. With @are_all, any other claims are void.
   * The calls come one at a time. */
  gboolean (*tell) (void *data, const GByteArray *claims, gboolean are_all);
  /* These two are called under the overlay's lock. Is another node known to have a claim? */
  gboolean (*has_others) (void *data);
  /* Until when may a node that has not heard of a change go on answering from memory? */
  gint64 (*trusts_until) (void *data);
  gint64 interval; /* unless it is 0, there is a call of tell at least so often */
  void *data;
} StokerAudience;

void stoker_claims_start (StokerOverlay *overlay, StokerAudience audience);
/* From now on the other nodes rely on this one's claims, and are told them all anew. */
void stoker_claims_bind (StokerOverlay *overlay);
void stoker_claims_unbind (StokerOverlay *overlay);
gboolean stoker_claims_are_bound (StokerOverlay *overlay);
/* Has the last try to tell them failed? */
gboolean stoker_claims_are_unheard (StokerOverlay *overlay);
/* Would one of this node's claims be pinned? */
gboolean stoker_claims_are_pinned (StokerOverlay *overlay);
/* Waits until all nodes have heard the news so far, or returns FALSE because they have not. */
gboolean stoker_claims_await_heard (StokerOverlay *overlay);
/* Call before @change, which has been made, is answered. Blocks. */
int stoker_claims_announce (StokerOverlay *overlay, StokerChangeRequest *change);

/* For those who heed other nodes' claims */

/* Where the mount has the node, with this node's renames; NULL if nowhere. */
char *stoker_overlay_path (StokerOverlay *overlay, guint64 node);
/* Are this node's steps about the name? */
gboolean stoker_overlay_has_name (StokerOverlay *overlay, guint64 dir, const char *name);
/* Another node may have given the name to something. */
void stoker_overlay_note_name (StokerOverlay *overlay, guint64 dir, const char *name);
