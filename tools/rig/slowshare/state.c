#include "state.h"

#include <stdbool.h>

_Atomic int64_t share_settings[SHARE_N_SETTINGS] = {
  [SHARE_LATENCY_US] = 2000,    [SHARE_BYTES_PER_SECOND] = 200000000,
  [SHARE_CACHE_MS] = 30000,     [SHARE_LISTING_ATTRIBUTES] = true,
  [SHARE_CROWDING_FROM] = 2,    [SHARE_SPACE] = -1,
  [SHARE_CLOSE_TO_OPEN] = true,
};
_Atomic int64_t share_counters[SHARE_N_COUNTERS];
_Atomic int64_t share_call_counts[SHARE_N_CALLS];

const char *const share_call_names[SHARE_N_CALLS] = {
  "query",   "open",  "read", "lock",   "create", "write", "resize",
  "setattr", "mkdir", "link", "rename", "remove", "sync",  "close",
};

void
share_raise_peak (ShareCounter peak, int64_t value)
{
  int64_t known = share_counters[peak];

  while (known < value && !atomic_compare_exchange_weak (&share_counters[peak], &known, value))
    ;
}
