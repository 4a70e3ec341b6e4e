/* A request that changes something, or belongs with those that do, as the providers see it.
 *
 * It is offered to each from the top, until one returns something other than STOKER_PASS. That one fills in
 * the outcome and returns 0 or a negative errno; the reply is made for it. */
#pragma once

#include "cache/source/posix/change.h"
#include "daemon/state/open-file.h"
#include "daemon/vfs/provider.h"

/* The request's node is the directory where there is a name.
 *
 * Code compares these, so their order matters. Those up to RENAME change names, and those before REMOVE add
 * one. Those after OPEN act through an open file, and those from FLUSH on cannot be called off. */
typedef enum {
  STOKER_VERB_MAKE,      /* name, mode, device; data is a link's target -> entry, found */
  STOKER_VERB_CREATE,    /* name, mode, file -> entry, found */
  STOKER_VERB_LINK,      /* name, other: the node -> entry, found */
  STOKER_VERB_REMOVE,    /* name; mode is S_IFDIR for a directory */
  STOKER_VERB_RENAME,    /* name, other: the new directory, new_name, flags */
  STOKER_VERB_SET_ATTRS, /* attrs, and perhaps file */
  STOKER_VERB_GET_XATTR, /* name, or NULL for the list -> bytes */
  STOKER_VERB_SET_XATTR, /* name, flags, data and size; no data to remove it */
  STOKER_VERB_READLINK,  /* -> bytes, with a NUL. Only overlays answer this, and the next */
  STOKER_VERB_ACCESS,    /* flags */
  STOKER_VERB_OPEN,      /* file */
  STOKER_VERB_WRITE,     /* file, offset, size, data, flags as they are now -> size */
  STOKER_VERB_ALLOCATE,  /* file, offset, size, flags */
  STOKER_VERB_FLUSH,     /* file */
  STOKER_VERB_SYNC,      /* file, unless it is a directory; flags is 1 for the data alone */
  STOKER_VERB_RELEASE,   /* file, whose handle has been closed */
} StokerVerb;

struct StokerChangeRequest {
  StokerRequest request;
  StokerVerb verb;
  const char *name, *new_name;
  guint64 other;
  mode_t mode;          /* of something new, less the umask */
  mode_t unmasked_mode; /* which is what counts under a default ACL */
  dev_t device;
  unsigned flags;
  guint64 offset;
  gsize size;
  const void *data;
  StokerAttrChange attrs;
  StokerOpenFile *file; /* whoever opens or creates it sets its layer and state */

  guint64 entry; /* a lookup of which has been counted */
  StokerFound found;
  GBytes *bytes;
  gboolean drops_pages; /* after an open */

  gsize room;     /* for the bytes in the reply */
  GSList *locks;  /* that end with it */
  void *borrowed; /* copies of what the FUSE worker's buffer held */
  gboolean is_replied;
};

/* Takes @change's references, and replies to it sooner or later. */
void stoker_change_run (StokerChangeRequest *change);
/* Offers it to the providers without replying. */
int stoker_change_offer (StokerChangeRequest *change, const StokerCall *call);
/* The same, for a provider that has more to do after those below it. */
int stoker_change_offer_below (StokerChangeRequest *change, const StokerCall *call, StokerLayer above);
/* FALSE once its caller has been killed, or told that it failed: it must then not be made. The calls of
 * source-change.h see to that themselves. A provider that waits, and then records it elsewhere, asks. */
gboolean stoker_change_is_wanted (StokerChangeRequest *change);
/* For a provider with more to do after a success, which the caller need not wait for. */
void stoker_change_reply_early (StokerChangeRequest *change);

/* Ends a handle whose opener has not been told of it. */
void stoker_change_abandon_handle (StokerVfs *vfs, guint64 node, guint64 handle);
