/* Checks and loads files ahead of a process: those that its user's history foresees
 * (cache/predict/history.h), and where there is none, the modules of each Python package that it enters.
 *
 * Everything is done in that user's name, and shown to nobody. Any thread; only saving blocks. */
#pragma once

#include "cache/predict/history.h"
#include "cache/prefetch/prefetch.h"

typedef struct StokerReplay StokerReplay;

/* Stores the histories that have changed, as notes in the chunk store. */
void stoker_replay_save_histories (StokerPrefetcher *prefetcher);

/* For the process of the thread @reader, which needs checks from @since on. NULL if prefetch is off. */
StokerReplay *stoker_replay_new (StokerPrefetcher *prefetcher, guint32 reader, const StokerCreds *creds,
                                 gint64 since);
/* The process has gone. */
void stoker_replay_end (StokerReplay *replay);
/* An event is routine if it is in an environment. */
void stoker_replay_note (StokerReplay *replay, const StokerHistoryEvent *event);
