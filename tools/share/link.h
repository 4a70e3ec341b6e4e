/* The simulated network between client and server: its delays, its faults and its counters.
 * There is one link in the process, and any thread may use it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

typedef enum {
  SHARE_LATENCY_US,
  SHARE_BYTES_PER_SECOND, /* 0: no limit */
  SHARE_CACHE_MS,         /* how long the kernel keeps names and attributes */
  SHARE_LISTING_ATTRIBUTES,
  SHARE_READ_ERRNO,
  SHARE_CALL_ERRNO,
  SHARE_HANG_READS,
  SHARE_HANG_CALLS,
  SHARE_N_SETTINGS,
} ShareSetting;

typedef enum {
  SHARE_ROUND_TRIPS,
  SHARE_LOOKUPS,
  SHARE_GETATTRS,
  SHARE_LISTINGS,
  SHARE_OPENS,
  SHARE_READS,
  SHARE_BYTES_READ,
  SHARE_PEAK_READS,
  SHARE_HELD_CALLS, /* those that a hang holds now; a reset leaves it alone */
  SHARE_N_COUNTERS,
} ShareCounter;

extern _Atomic int64_t share_settings[SHARE_N_SETTINGS];
extern _Atomic int64_t share_counters[SHARE_N_COUNTERS];

/* Waits out one round trip without data. Returns 0, the injected negative errno, or -EINTR if the
 * thread @caller was killed during a hang. */
int share_link_round_trip (pid_t caller);

/* Reads from the backing file @fd and waits until the bytes would have crossed the link.
 * Returns their number, or a negative errno as above. */
ssize_t share_link_read (pid_t caller, int fd, void *buffer, size_t size, off_t offset);
