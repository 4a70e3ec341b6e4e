/* Why a thread looks a name up. FUSE does not say, and only a call that needs a free name has to go past the
 * share's client. Any thread. */
#pragma once

#include "lib/base/base.h"

/* Is @thread, which waits for a lookup, in a system call that the share's client would answer from its cache
 * of names? FALSE if that cannot be seen. */
gboolean stoker_cached_name_will_do (pid_t thread);
