/* What the source-*.c files share. All of it runs as the calling thread. */
#pragma once

#include "cache/source.h"
#include "lib/base/base.h"

struct StokerSource {
  int root;
  dev_t device;
  guint64 fingerprint;
  StokerPlaces places;
  gboolean follow_symlinks;
  atomic_bool lacks_openat2;
  atomic_bool refuses_direct_io;
  pthread_mutex_t lock; /* innermost; guards last_error */
  char *last_error;
};

typedef struct {
  StokerSource *source;
  const StokerCall *call;
  const char *path;
  gint64 pause;
  ssize_t result;
} StokerAttempts;

/* An answer such as ENOENT, which asking again would not change. */
gboolean stoker_source_is_plain_answer (int result);
gboolean stoker_source_begin_attempt (StokerAttempts *attempts);
/* Returns TRUE, after a pause, if the call should be made again. */
gboolean stoker_source_end_attempt (StokerAttempts *attempts, ssize_t result);

/* Evaluates @expression as the caller until it gives an answer or the time is up. */
#define STOKER_ATTEMPT(source_, call_, path_, expression)                                                    \
  ({                                                                                                         \
    StokerAttempts attempts = { .source = (source_), .call = (call_), .path = (path_) };                     \
    while (stoker_source_begin_attempt (&attempts) && stoker_source_end_attempt (&attempts, (expression)))   \
      continue;                                                                                              \
    attempts.result;                                                                                         \
  })

int stoker_source_open_path (StokerSource *source, const char *path, int flags);
/* An O_PATH descriptor of the directory that @path is in. */
int stoker_source_open_parent (StokerSource *source, const char *path);
/* An empty @name stands for @dir itself. @flags are statx's. */
int stoker_source_stat_at (const StokerSource *source, int dir, const char *name, int flags,
                           StokerAttr *attr);
