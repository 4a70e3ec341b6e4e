/* What to do about a read that finds the source's file in another version than the kernel has.
 *
 * The reader may have had pages of the old version, and must not get pages of the new one to go with them.
 * But an error would end a job, so it is kept for when that is really the case, and for stable paths: on any
 * other the reader goes on with the new bytes, as it would on the share. */
#pragma once

#include "daemon/vfs/sticky-errors.h"

typedef enum {
  STOKER_ACTION_RETRY,        /* read whatever version the node has now */
  STOKER_ACTION_READ_THROUGH, /* it may be growing still, so read it as it is, from @path */
  STOKER_ACTION_REFUSE,       /* fail this request; the kernel's next may succeed */
  STOKER_ACTION_TORN,         /* the reader must see an error */
} StokerReadAction;

typedef struct {
  StokerReadAction action;
  int error; /* for the last two */
  StokerFound found;
  char *path;                /* the caller frees it, */
  StokerSourceFile *backing; /* and drops this, which may be NULL */
} StokerResolution;

/* Blocks on the source. One thread at a time may resolve a change of a node, and read through if that is the
 * action. */
StokerResolution stoker_changed_resolve (StokerVfs *vfs, const StokerReaderRange *asked,
                                         const StokerRead *read);
