/* What the source-*.c files share. All of it runs as the calling thread. */
#pragma once

#include "cache/source/source.h"
#include "lib/base/base.h"

/* What can be relied on in one filesystem of the source. Never freed. */
typedef struct {
  guint64 key;
  gboolean keeps_numbers;     /* a file's inode number lasts, and is no other file's */
  gboolean is_coherent;       /* the client never answers with an old name or attribute */
  atomic_bool opens_validate; /* after an open, the client's attributes are as good as its bytes */
} StokerHabits;

struct StokerSource {
  int root; /* the number never changes, but what it leads to may */
  guint64 fingerprint;
  StokerPlaces places;
  gboolean follow_symlinks;
  const StokerFreshness *freshness; /* may be NULL */
  atomic_bool lacks_openat2;
  atomic_bool refuses_direct_io;

  /* Of the root. They change under the lock. */
  atomic_ullong device, ino;
  atomic_uint epoch;
  atomic_llong followed_at;

  StokerHabits *_Atomic usual_habits;
  atomic_bool has_other_filesystems;
  atomic_uint doubted_opens; /* of the root's filesystem, while it has not been probed */
  atomic_bool is_probed;
  atomic_bool skips_probe; /* of the root as it was first */

  pthread_mutex_t lock; /* innermost; guards the rest */
  GHashTable *habits;   /* key -> StokerHabits */
  char *last_error;
};

typedef struct {
  StokerSource *source;
  const StokerCall *call;
  const char *path;
  gint64 pause, give_up_at;
  guint stale_handles;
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
/* An empty @name stands for @dir itself. @flags are statx's. @path is the file's in the source, or NULL if
 * the caller has only a descriptor. Sets @habits, unless that is NULL. */
int stoker_source_stat_at (StokerSource *source, int dir, const char *name, const char *path, int flags,
                           StokerAttr *attr, const StokerHabits **habits);
/* Makes the share's client ask its server what @name in @dir leads to now. */
void stoker_source_look_up_anew (int dir, const char *name);

/* source-root.c */

/* Takes what is at the source's path now for the root, if it is on the same share. Without @asks_server it
 * costs what the first steps of a path on the share do. Call it with the daemon's own rights. */
void stoker_source_follow_root (StokerSource *source, gboolean asks_server);
/* After ESTALE: has the client look up each step of @path again, as it does for a path of its own. */
void stoker_source_renew_handles (StokerSource *source, const char *path);

/* source-habits.c */

/* Of the filesystem that @st describes, which was found at @name in @dir. */
const StokerHabits *stoker_source_habits (StokerSource *source, const struct statx *st, int dir,
                                          const char *name, int flags);
/* The root's, if no other filesystem has been met in the source; otherwise NULL. */
const StokerHabits *stoker_source_sole_habits (const StokerSource *source);
/* Could the client find @name in @dir without asking its server? -EINVAL if the kernel cannot tell. */
int stoker_source_is_name_cached (int dir, const char *name);
/* @fd has just been opened, with @attr and @habits. Makes @attr as new as the bytes that it would read. */
int stoker_source_validate_open (StokerSource *source, int fd, const char *path, const StokerHabits *habits,
                                 StokerAttr *attr);
/* In place of a pread() at the start of a file, if the source is yet to be probed; otherwise -EAGAIN. */
ssize_t stoker_source_read_and_probe (StokerSource *source, int fd, guint8 *buffer, gsize size);
