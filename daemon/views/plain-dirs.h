/* Tells, without asking the source, that a directory is no store. A dataset of a million .npy files must not
 * pay for views. Any thread. */
#pragma once

#include "daemon/views/state.h"

typedef enum {
  STOKER_DIR_PLAIN,
  STOKER_DIR_BARE, /* it was no store when last seen, but may have become one: ask, if a name is missing */
  STOKER_DIR_UNKNOWN,
  STOKER_DIR_MARKED,
} StokerDirGuess;

StokerPlainDirs *stoker_plain_dirs_new (StokerVfs *vfs);

/* Was @dir found plain a moment ago? This is all that most lookups cost. */
gboolean stoker_plain_dirs_has (StokerPlainDirs *dirs, guint64 dir);
StokerDirGuess stoker_plain_dirs_guess (StokerPlainDirs *dirs, guint64 dir, const char *path);

/* @dir has no marker, and has a file of its own. The library makes no store in such a directory. */
void stoker_plain_dirs_add (StokerPlainDirs *dirs, guint64 dir);
/* This node has just made @dir. */
void stoker_plain_dirs_note_made (StokerPlainDirs *dirs, guint64 dir);
/* Was @dir added, however long ago? */
gboolean stoker_plain_dirs_had (StokerPlainDirs *dirs, guint64 dir);
void stoker_plain_dirs_remove (StokerPlainDirs *dirs, guint64 dir);
/* Adds or removes @dir. Returns TRUE if it has a marker. */
gboolean stoker_plain_dirs_note_listing (StokerPlainDirs *dirs, guint64 dir, const StokerListing *listing);
