/* The hangs and errors that the settings ask for. */
#pragma once

#include <sys/types.h>

#include "state.h"

/* Counts a call and waits out any hang. Returns 0, the injected negative errno, or -EINTR if the thread
 * @caller was killed during a hang. */
int share_faults_admit (ShareCall call, pid_t caller);

/* Takes up to @size bytes of the space that is left. Returns how many, or -ENOSPC. */
ssize_t share_faults_take_space (size_t size);
