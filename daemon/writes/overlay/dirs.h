/* What the source has lately said of the directories that are being written to. It spares a run of small
 * files a few round trips each, and is relied on only for as long as the run lasts.
 *
 * Any thread, without the overlay's lock. The functions take @call as a provider does. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

StokerDirs *stoker_dirs_new (void);
void stoker_dirs_expire (StokerDirs *dirs);
/* Rights may have changed, or a store has been made. */
void stoker_dirs_forget_all (StokerDirs *dirs);

/* May the user make and remove names in it? */
int stoker_dirs_may_change (StokerOverlay *overlay, const StokerCall *call, const StokerCreds *creds,
                            StokerItem *dir);
/* What it hands down to new files: sets @acl to its default ACL or NULL, and @nfs4_hash to that of an NFSv4
 * ACL that is inherited, or 0. */
int stoker_dirs_default_acl (StokerOverlay *overlay, const StokerCall *call, StokerItem *dir, GBytes **acl,
                             guint32 *nfs4_hash);
/* Returns 1 if it is a tensor store, or lies in one. */
int stoker_dirs_in_store (StokerOverlay *overlay, const StokerCall *call, guint64 dir);

/* -ENOENT if the name is about to be created, going by the last moments, and the source did not have it a
 * few seconds ago. Otherwise STOKER_PASS. */
int stoker_dirs_guess_absent (StokerOverlay *overlay, const StokerCall *call, guint64 dir, const char *name);
/* This node has given the name to something, or has tried. */
void stoker_dirs_note_name (StokerDirs *dirs, guint64 dir, const char *name, gboolean creates);
/* It has just made this directory. */
void stoker_dirs_note_new (StokerDirs *dirs, guint64 dir);
