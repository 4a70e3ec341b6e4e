/* The source's descriptor behind each file that is open for reading on the mount. Through it the file keeps
 * its bytes and attributes when another node replaces or removes it, wherever it would on the share.
 *
 * A node has one, from an open until its last handle is released. So does a directory that is opened without
 * being listed. Any thread. */
#pragma once

#include "daemon/vfs/provider.h"

typedef struct StokerBackings StokerBackings;

/* Takes over those of the process before. */
StokerBackings *stoker_backings_new (StokerSource *source);

/* The caller has a handle of @node. Takes a reference, unless it has a backing or descriptors are short. */
void stoker_backing_offer (StokerVfs *vfs, guint64 node, StokerSourceFile *descriptor);
/* The node is not to be read through its present backing any more. May block. */
void stoker_backing_retire (StokerVfs *vfs, guint64 node);
/* A reference, or NULL. Where opens are not seen, one that is being read from will do. */
StokerSourceFile *stoker_backing_find (StokerVfs *vfs, guint64 node);
/* Makes @file, which is the node's, read through its backing. Does not block. */
void stoker_backing_lend (StokerVfs *vfs, guint64 node, StokerFile *file);

/* The caller has a handle of @node, whose bytes are all cached, so that @attr can stand in for a backing. */
void stoker_backing_offer_attr (StokerVfs *vfs, guint64 node, const StokerAttr *attr);
/* FALSE if nothing stands in, or the node has moved on to another version. */
gboolean stoker_backing_recall (StokerVfs *vfs, guint64 node, StokerFound *found);

/* A handle of @node has been closed. May keep a FUSE worker for as long as a close on the source takes. */
void stoker_backing_release (StokerVfs *vfs, guint64 node);
/* A name of @node is about to go. Closes whatever the source would keep its file for, unless that is really
 * open: NFS would leave it in its directory, under another name. Blocks. */
void stoker_backing_close_idle (StokerVfs *vfs, guint64 node);
/* The same for each file below @dir. */
void stoker_backings_close_below (StokerVfs *vfs, const char *dir);

/* Call once a second. A file that stays open gets a backing if its open needed none, and that goes to the
 * supervisor too. */
void stoker_backings_keep_house (StokerVfs *vfs);
