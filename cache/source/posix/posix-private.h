/* What the files of this folder share. All of it runs as the calling thread. */
#pragma once

#include "cache/source/posix/posix.h"
#include "cache/source/source-ops.h"

/* What can be relied on in one filesystem of the source. Never freed. */
typedef struct {
  guint64 key;
  gboolean keeps_numbers;     /* a file's inode number lasts, and is no other file's */
  gboolean is_coherent;       /* the client never answers with an old name or attribute */
  atomic_bool opens_validate; /* after an open, the client's attributes are as good as its bytes */
  guint64 device;
  guint16 label;        /* stands for it in a StokerAttr */
  gboolean is_mount;    /* it was in the mount table, where a subvolume is not */
  atomic_bool has_left; /* it was unmounted, and another has its label */
} StokerHabits;

typedef struct {
  StokerSource base;
  int root; /* the number never changes, but what it leads to may */
  gboolean follow_symlinks;
  atomic_bool lacks_openat2;
  atomic_bool refuses_direct_io;

  /* Of the root. They change under the lock, and so does the epoch. */
  atomic_ullong device, ino;
  atomic_llong followed_at;

  StokerHabits *_Atomic usual_habits;
  atomic_bool has_other_filesystems;
  atomic_uint doubted_opens; /* of the root's filesystem, while it has not been probed */
  atomic_bool is_probed;
  atomic_uint attribute_misses;
  atomic_bool skips_probe; /* of the root as it was first */

  pthread_mutex_t lock;  /* innermost; guards the rest */
  GHashTable *habits;    /* key -> StokerHabits */
  GSList *former_habits; /* that callers may still point to */
} StokerPosix;

static inline StokerPosix *
stoker_posix (const StokerSource *source)
{
  return (StokerPosix *)source;
}

/* root.c */

void stoker_posix_note_root (StokerSource *source);
/* Makes the share's client ask its server what @name in @dir leads to now. */
void stoker_posix_look_up_anew (int dir, const char *name);
/* Takes what is at the source's path now for the root, if it is on the same share. Without @asks_server it
 * costs what the first steps of a path on the share do. Call it with the daemon's own rights. */
void stoker_posix_follow_root (StokerSource *source, gboolean asks_server);
/* After ESTALE: has the client look up each step of @path again, as it does for a path of its own. */
void stoker_posix_renew_handles (StokerSource *source, const char *path);
/* An NFS client opens whatever file it has under a name, and learns that another node has replaced that only
 * from ESTALE. There is none while this daemon has the old file open for ends of its own. So if the open of
 * @path has given a file with no links, this has the client look again, and returns TRUE. */
gboolean stoker_posix_has_opened_orphan (StokerSource *source, const char *path, const StokerHabits *habits,
                                         const StokerAttr *attr);

/* paths.c */

typedef struct {
  StokerRetry retry;
  guint stale_handles;
  ssize_t result;
} StokerAttempts;

gboolean stoker_posix_begin_attempt (StokerAttempts *attempts);
/* Returns TRUE, after a pause, if the call should be made again. */
gboolean stoker_posix_end_attempt (StokerAttempts *attempts, ssize_t result);

/* Evaluates @expression as the caller until it gives an answer or the time is up. */
#define STOKER_ATTEMPT(source_, call_, path_, expression)                                                    \
  ({                                                                                                         \
    StokerAttempts attempts = { .retry = { (source_), (call_), (path_) } };                                  \
    while (stoker_posix_begin_attempt (&attempts) && stoker_posix_end_attempt (&attempts, (expression)))     \
      continue;                                                                                              \
    attempts.result;                                                                                         \
  })

int stoker_posix_open_path (StokerSource *source, const char *path, int flags);
/* An O_PATH descriptor of the directory that @path is in. */
int stoker_posix_open_parent (StokerSource *source, const char *path);

/* habits.c */

/* Of the filesystem that @st describes, which was found at @name in @dir. */
const StokerHabits *stoker_posix_habits (StokerSource *source, const struct statx *st, int dir,
                                         const char *name, int flags);
/* The root's, if no other filesystem has been met in the source; otherwise NULL. */
const StokerHabits *stoker_posix_sole_habits (const StokerSource *source);
gboolean stoker_posix_keeps_name (StokerSource *source, const char *path);
gboolean stoker_posix_lacks_ctime (StokerSource *source);

/* What the client would answer for a name without asking its server. */
typedef enum {
  STOKER_NAME_UNCACHED,
  STOKER_NAME_PRESENT,
  STOKER_NAME_ABSENT,
  STOKER_NAME_UNTOLD, /* the kernel is too old to say */
} StokerCachedName;

StokerCachedName stoker_posix_cached_name (int dir, const char *name);
/* Finds out, once, whether a client that keeps @name can also answer a stat() of it by itself. */
void stoker_posix_probe_attributes (StokerSource *source, const StokerHabits *habits, int dir,
                                    const char *name);
/* In place of a pread() at the start of a file, if the source is yet to be probed; otherwise -EAGAIN. */
ssize_t stoker_posix_read_and_probe (StokerSource *source, int fd, guint8 *buffer, gsize size);
/* Must the server be asked for the attributes of a file that has just been opened as @fd? */
gboolean stoker_posix_doubts_open (StokerSource *source, int fd, const StokerHabits *habits);
char *stoker_posix_probed_mount (StokerSource *source);
void stoker_posix_skip_probe (StokerSource *source, const char *mount);

/* stat.c */

/* An empty @name stands for @dir itself. @flags are statx's. @path is the file's in the source, or NULL if
 * the caller has only a descriptor. Sets @habits, unless that is NULL. */
int stoker_posix_stat_at (StokerSource *source, int dir, const char *name, const char *path, int flags,
                          StokerAttr *attr, const StokerHabits **habits);
/* @fd has just been opened, with @attr and @habits. Makes @attr as new as the bytes that it would read. */
int stoker_posix_validate_open (StokerSource *source, int fd, const char *path, const StokerHabits *habits,
                                StokerAttr *attr);

/* The operations, in names.c, data.c and rights.c */

int stoker_posix_stat (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask,
                       StokerEntry *entry);
int stoker_posix_list (StokerSource *source, const StokerCall *call, const char *path, gboolean asks_server,
                       StokerListing **listing);
int stoker_posix_readlink (StokerSource *source, const StokerCall *call, const char *path, char **target);
int stoker_posix_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr,
                       void **handle);
gssize stoker_posix_read (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size,
                          gsize room, guint64 offset);
int stoker_posix_validate (StokerSourceFile *file, const StokerCall *call, gboolean asks_server,
                           StokerAttr *attr);
int stoker_posix_may_read (StokerSource *source, const StokerCall *call, const char *path,
                           StokerContentId content);
int stoker_posix_read_acl (StokerSource *source, const StokerCall *call, const char *path,
                           const StokerAttr *attr, GBytes **acl);
int stoker_posix_access (StokerSource *source, const StokerCall *call, const char *path, int mode);
gboolean stoker_posix_is_public (StokerSource *source, const char *path);
