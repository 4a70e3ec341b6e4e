/* Why a thread looks a name up. FUSE does not say, and only a call that needs a free name has to go past the
 * share's client. Any thread. */
#pragma once

#include "lib/base/base.h"

/* What the share's client may find under a name in its cache, without asking its server. */
typedef enum {
  STOKER_TAKES_NOTHING = 0,
  STOKER_TAKES_DIRECTORY = 1,
  STOKER_TAKES_OTHER = 2,
  STOKER_TAKES_ANY = STOKER_TAKES_DIRECTORY | STOKER_TAKES_OTHER,
} StokerTakes;

/* For the system call in which @thread waits for a lookup; NOTHING if that cannot be seen. */
StokerTakes stoker_takes_from_cache (pid_t thread);
