/* Where the things in the mount come from. A provider has names, and behind each something with a size, a
 * version and readable ranges. The FUSE handlers do not know which one they hold.
 *
 * There is one for each layer. Questions about a name go to each in turn, from the top, so that any above the
 * source is an overlay on it. Questions about a node go to the node's own. The functions take @call as a
 * StokerAttempt does; those marked optional may be NULL. */
#pragma once

#include "daemon/vfs/request.h"

/* Not this provider's business: ask the one below. */
#define STOKER_PASS (-ENOSYS)

enum { STOKER_OPEN_DROPS_PAGES = 1, STOKER_LIST_IS_WHOLE = 1 };

/* A name that an overlay adds to a directory, or with no @type, hides. */
typedef struct {
  char *name; /* the array owns it */
  guint64 ino;
  mode_t type;
} StokerOverlayName;

struct StokerProvider {
  /* Optional. Counts a lookup of the name's node. */
  int (*lookup) (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name, StokerFound *found,
                 guint64 *node);
  /* Optional. Appends to @names, where the first of equal names counts. May return STOKER_LIST_IS_WHOLE, if
   * the source does not have the directory. */
  int (*list) (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray *names);
  /* Optional. Is asked about any layer's node, before the kernel gets its attributes or @opens it to read. */
  int (*admit) (StokerRequest *request, const StokerCall *call, gboolean opens);
  /* The node's attributes, from a check that began at @since or later. Negative on failure. */
  int (*describe) (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found);
  /* May the request's caller open it for reading now? May return STOKER_OPEN_DROPS_PAGES. */
  int (*open) (StokerRequest *request, const StokerCall *call, StokerNode *node);
  /* Replies to the read, sooner or later, without blocking on anything but the cache disk. @node is the
   * request's, as it was a moment ago; its ID is 0 if it has gone. */
  void (*read) (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size);
  /* Optional. Is offered every change, whatever the layer of its node; see change.h. */
  int (*change) (StokerChangeRequest *change, const StokerCall *call);
};

/* The source's also stands for a node that has gone. */
StokerLayer stoker_layer_of (StokerVfs *vfs, guint64 node);

/* These ask whichever provider they have to. */

int stoker_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                   StokerFound *found, guint64 *node);
/* The same, but STOKER_PASS where the name is the source's. */
int stoker_lookup_in_overlays (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                               StokerFound *found, guint64 *node);
/* Sets @names to an array of StokerOverlayName, and returns as a provider does. */
int stoker_list_overlays (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray **names);
int stoker_admit (StokerRequest *request, const StokerCall *call, gboolean opens);
int stoker_describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found);
/* Replies, sooner or later. */
void stoker_read (StokerRequest *request, guint64 offset, gsize size);

/* For a provider that finds that the node is no longer its own. @request may be parked, and is spent. */
void stoker_read_elsewhere (StokerRequest *request, StokerLayer not_here, guint64 offset, gsize size);

typedef struct {
  StokerRequest request;
  guint64 offset;
  gsize size;
} StokerReadRequest;

/* For a provider that reads past the chunk cache. @attempt is given a StokerReadRequest. */
void stoker_read_run (const StokerRequest *request, guint64 offset, gsize size, StokerAttempt attempt);
