/* The share's settings and counters, which any thread may use. tools/rig/share.py explains each. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

/* The kinds of call. Settings that choose among them have a bit for each, in this order. */
typedef enum {
  SHARE_CALL_QUERY,
  SHARE_CALL_OPEN,
  SHARE_CALL_READ,
  SHARE_CALL_LOCK,
  SHARE_CALL_CREATE, /* this one and those that follow are changes */
  SHARE_CALL_WRITE,
  SHARE_CALL_RESIZE,
  SHARE_CALL_SETATTR,
  SHARE_CALL_MKDIR,
  SHARE_CALL_LINK,
  SHARE_CALL_RENAME,
  SHARE_CALL_REMOVE,
  SHARE_CALL_SYNC,
  SHARE_CALL_CLOSE,
  SHARE_N_CALLS,
} ShareCall;

typedef enum {
  SHARE_LATENCY_US,
  SHARE_BYTES_PER_SECOND,        /* 0: no limit */
  SHARE_STREAM_BYTES_PER_SECOND, /* of the writes through one descriptor; 0: no limit */
  SHARE_CACHE_MS,                /* how long the kernel keeps names and attributes */
  SHARE_LISTING_ATTRIBUTES,
  SHARE_NFS3,
  SHARE_WHOLE_SECONDS,
  SHARE_NO_CTIME,
  SHARE_SKEW_S,
  SHARE_OWN_INODES,
  SHARE_FROZEN_DIRECTORIES,
  SHARE_DIRECTORY_SUMS,
  SHARE_CLOSE_TO_OPEN,
  SHARE_KEEPS_OPEN_FILES,
  SHARE_ROOT_SQUASH,
  SHARE_SILLY_RENAME,
  SHARE_SEQUENTIAL_WRITES,
  SHARE_CROWDING_FROM,
  SHARE_CROWDING_PERCENT,
  SHARE_SPACE, /* -1: no limit */
  SHARE_READ_ERRNO,
  SHARE_WRITE_ERRNO,
  SHARE_CALL_ERRNO,
  SHARE_CLOSE_ERRNO,
  SHARE_HANG_CALLS,
  SHARE_FAULT_CALLS,
  SHARE_FAULT_ERRNO,
  SHARE_FAULT_LASTS,
  SHARE_FAULT_VICTIM,
  SHARE_FAULT_COUNTDOWN,
  SHARE_TRACK_SYNCS,
  SHARE_TRACE,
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
  SHARE_WRITES,
  SHARE_BYTES_WRITTEN,
  SHARE_PEAK_WRITES,
  SHARE_PEAK_WRITERS,
  SHARE_SYNCS,
  SHARE_CHANGES,
  SHARE_FAULTS,
  SHARE_HELD_CALLS, /* those that a hang holds now; a reset leaves it alone */
  SHARE_N_COUNTERS,
} ShareCounter;

extern _Atomic int64_t share_settings[SHARE_N_SETTINGS];
extern _Atomic int64_t share_counters[SHARE_N_COUNTERS];
extern _Atomic int64_t share_call_counts[SHARE_N_CALLS];
extern const char *const share_call_names[SHARE_N_CALLS];

void share_raise_peak (ShareCounter peak, int64_t value);
