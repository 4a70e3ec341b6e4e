/* The inside of a StokerStore. */
#pragma once

#include "lib/store/history.h"

struct StokerStore {
  StokerIo *io;
  atomic_bool lacks_marker;

  pthread_mutex_t lock; /* guards the rest; never held across I/O */
  pthread_cond_t idle;
  pid_t persisting; /* the process whose persist has the turn, so that a forked child does not wait; or 0 */
  guint64 base;
  StokerManifest *known; /* the last one restored or committed, which spares reading it again; or NULL */
  GHashTable *holdings;  /* see lib/mpi/holdings.h; or NULL */
  StokerProgress progress;
  void *progress_data;
};

/* Persists take turns. The turn may be ended by another thread. */
void stoker_store_take_turn (StokerStore *store);
void stoker_store_end_turn (StokerStore *store);
void stoker_store_wait_idle (StokerStore *store);

/* Makes @manifest the base. */
void stoker_store_adopt (StokerStore *store, StokerManifest *manifest);
/* A new reference to the known manifest if it is of @generation, or NULL. */
StokerManifest *stoker_store_known (StokerStore *store, guint64 generation);
/* The known manifest if it is still the stored one, or else the stored one. */
StokerManifest *stoker_store_manifest (StokerStore *store, guint64 generation, GError **error);
/* Makes whichever of the directories and the marker are missing. The caller syncs them. */
gboolean stoker_store_make (StokerStore *store, GError **error);

/* Counts bytes from many threads, for the store's StokerProgress. */
typedef struct {
  StokerStore *store;
  guint64 total, done;
  pthread_mutex_t lock;
} StokerMeter;

void stoker_meter_add (StokerMeter *meter, guint64 bytes);
