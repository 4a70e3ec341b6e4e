/* Why a thread looks a name up. FUSE does not say, so this reads the system call in which the thread waits.
 * Only a call that needs a free name has to go past the share's client, and one that makes a new name need
 * not ask at all, since the share will. Any thread. */
#pragma once

#include "lib/base/base.h"

/* What the share's client may find under a name in its cache, without asking its server. */
typedef enum {
  STOKER_TAKES_NOTHING = 0,
  STOKER_TAKES_DIRECTORY = 1,
  STOKER_TAKES_OTHER = 2,
  STOKER_TAKES_ANY = STOKER_TAKES_DIRECTORY | STOKER_TAKES_OTHER,
} StokerTakes;

typedef struct {
  pid_t thread;
  guint64 call; /* a hash of its number and arguments, or 0 if it cannot be seen */
  gboolean opens_nothing;
  StokerTakes takes;
  guint64 new_path;  /* where in the thread's memory the path is that the call makes, or 0 */
  guint64 old_path;  /* likewise that of what it links or renames */
  gboolean replaces; /* it is a rename that takes the new name from whatever has it */
  int start;         /* the descriptor that this is relative to, or AT_FDCWD */
} StokerPurpose;

/* A call that cannot be seen takes nothing and makes nothing. */
StokerPurpose stoker_purpose_of (pid_t thread);
/* Is it a call other than an open, whose paths have @name at the end of the new one, and nowhere else? */
gboolean stoker_purpose_makes_name (const StokerPurpose *purpose, const char *name);
/* Does the call spell out the absolute @path as what it makes, or renames a sibling to? If @path has no
 * links, a lookup of it is then the last of the call's walk. */
gboolean stoker_purpose_makes (const StokerPurpose *purpose, const char *path);
/* The last name of the path that it links or renames, or NULL. */
char *stoker_purpose_old_name (const StokerPurpose *purpose);
