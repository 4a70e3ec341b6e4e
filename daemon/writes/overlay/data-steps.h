/* The data steps of a file: beginning one, writing to it, and truncating. Those that take a @call may let go
 * of the lock meanwhile, and may be out of room: see room.h. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* The most bytes that @change can add to the overlay. */
guint64 stoker_change_room (const StokerChangeRequest *change);
/* @change has found no room, and its caller is told so. */
void stoker_back_fail_write_locked (StokerOverlay *overlay, const StokerChangeRequest *change);
/* Its open step is direct, and is being closed. Blocks on the source, without the lock. */
int stoker_item_close_direct_locked (StokerOverlay *overlay, StokerItem *item);
/* Call before a change is made that needs @bytes. */
int stoker_back_prepare_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                                guint64 bytes);
/* Is it a log? @flags are those of its new writer. */
void stoker_item_classify_locked (StokerOverlay *overlay, StokerItem *item, const char *path, int flags);
/* Starts a data step, which becomes the item's open one. A PUT empties the file. Takes @path, which may be
 * NULL. */
int stoker_data_step_begin_locked (StokerOverlay *overlay, StokerItem *item, StokerStepKind kind,
                                   const StokerCreds *creds, char *path);
/* A file with several links may be written while this node knows none of its names. Once it does, those
 * data steps can land after all. */
void stoker_item_name_steps_locked (StokerOverlay *overlay, StokerItem *item);
/* An open PUT looks finished. */
void stoker_data_step_rest_locked (StokerOverlay *overlay, StokerStep *step);
/* Lays a data step's cut and ranges over the item. */
void stoker_item_stack_locked (StokerItem *item, StokerStep *step);
/* Its last data steps are a log's, which nothing holds back. */
void stoker_item_let_pass_locked (StokerOverlay *overlay, StokerItem *item);
int stoker_item_truncate_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                                 StokerItem *item, const StokerCreds *creds, guint64 size);
/* With no @data, zeros. Lets go of the lock for the disk, too. */
int stoker_item_write_locked (StokerOverlay *overlay, StokerChangeRequest *change, const StokerCall *call,
                              StokerItem *item, const guint8 *data, gsize size, guint64 offset);
