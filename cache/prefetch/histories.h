/* Each user's history, in memory and as a note in the chunk store. Any thread. */
#pragma once

#include "cache/predict/history.h"
#include "cache/prefetch/prefetch.h"

typedef struct StokerHistories StokerHistories;

typedef struct {
  StokerHistories *histories;
  uid_t uid;
  atomic_uint holders; /* replays, and the job that loads it */
  atomic_llong used_at, saved_at;

  pthread_mutex_t lock; /* guards the history, and the members of its replays; taken before the engine's */
  StokerUseHistory *history;
  gboolean is_loaded;
} StokerUserRecord;

/* Borrows @parts, and lasts as long as the process. */
StokerHistories *stoker_histories_new (const StokerPrefetchParts *parts);
/* Counts the caller among its holders. It fills up in the background with what was stored. */
StokerUserRecord *stoker_histories_acquire (StokerHistories *histories, uid_t uid);
/* Call once a second. Saves, in the background, those that have changed and are quiet now. */
void stoker_histories_keep_house (StokerHistories *histories);
/* Saves all that have changed. Blocks on the cache disk. */
void stoker_histories_save (StokerHistories *histories);
