/* A whole file that the stage has no room for is written straight to the source, under the name of its
 * upload. It is then an upload that has been made early: it still lands whole or not at all, and in its turn.
 *
 * Its descriptor takes the data file's place, and the supervisor keeps it. The journal has its size. Whatever
 * touches the data may block on the source. */
#pragma once

#include "daemon/writes/overlay/stage.h"

/* Where its data is, until it lands. */
char *stoker_direct_path (const StokerStep *layer);
/* Moves the file that @change writes to. STOKER_PASS if it is not one that can be moved, or not yet. Lets go
 * of the lock meanwhile. */
int stoker_direct_begin_locked (StokerStage *stage, const StokerChangeRequest *change);
/* Does @change write to one that has been moved? */
gboolean stoker_direct_is_begun_locked (StokerStage *stage, const StokerChangeRequest *change);
gssize stoker_direct_read (StokerStage *stage, StokerStep *layer, guint8 *data, gsize size, guint64 offset);
/* In place of an upload's making and filling of its file. Returns a descriptor, and fills @made. */
int stoker_direct_finish (StokerStage *stage, StokerStep *layer, StokerAttr *made);

/* It will not land, so its file goes. */
void stoker_direct_discard_locked (StokerStage *stage, StokerStep *layer);
/* Or is given a name that the user can see. Returns its whole path. */
char *stoker_direct_keep_locked (StokerStage *stage, StokerStep *layer);
/* Call once the journal has been taken up. */
void stoker_direct_inherit (StokerStage *stage);
