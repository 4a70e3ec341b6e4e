/* The changes, as the provider gets them: which are staged, and which go straight to the source. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

int stoker_back_change (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_make (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_link (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_remove (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_rename (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_set_attrs (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_get_xattr (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_set_xattr (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_open (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_transfer (StokerChangeRequest *change, const StokerCall *call);
/* Holds a reply back while a round cuts. */
int stoker_back_await_cut (StokerOverlay *overlay, const StokerCall *call);
/* @flags are open(2)'s. Also finds out if the file can be replaced. */
int stoker_back_may_write (StokerOverlay *overlay, const StokerCall *call, const StokerCreds *creds,
                           StokerItem *item, int flags);
void stoker_back_become_writer_locked (StokerOverlay *overlay, StokerItem *item,
                                       const StokerChangeRequest *change);
