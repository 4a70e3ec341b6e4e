/* The simulated network between client and server, which reads and writes share.
 * There is one link in the process, and any thread may use it. */
#pragma once

#include <sys/types.h>

#include "faults.h"

/* Waits out one round trip without data. Returns what share_faults_admit() does. */
int share_link_round_trip (const ShareRequest *request);

/* Reads from the backing file @fd and waits until the bytes would have crossed the link.
 * Returns their number, or a negative errno as above. */
ssize_t share_link_read (const ShareRequest *request, int fd, void *buffer, size_t size, off_t offset);

/* A write of @process is in flight between these two. The first returns when @size bytes will have crossed
 * the link, and the second waits for that. Writes are pipelined: the sync or close pays the round trip. */
int64_t share_link_begin_write (pid_t process, _Atomic int64_t *stream_busy_until_ns, size_t size);
void share_link_end_write (pid_t process, int64_t done_ns);
/* Returns how many processes have a write in flight, after @change to the number of those of @process. */
int64_t share_link_count_writer (pid_t process, int change);
