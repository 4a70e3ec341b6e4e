/* A mount's place in a cache directory, which any number of one user's mounts and sources may share.
 *
 * Cached data lives in DIR/stoker-cache, which is private. There each mount locks an area of its source; see
 * area.h. Unflushed writes live outside it, in numbered journal directories, and nothing here deletes them.
 *
 * A lock is a flock(), so it lasts until the last thread of a killed daemon has left the kernel, or until an
 * unmounted one has drained. Marks tell such a lock, which is worth a wait, from that of a running mount. */
#pragma once

#include <glib.h>

#define STOKER_CACHE_FORMAT 3

/* The folders of a journal directory. */
#define STOKER_STAGING_DIR "stoker-writes"
#define STOKER_SET_ASIDE_DIR "stoker-kept"

typedef struct StokerCacheDir StokerCacheDir;

typedef struct {
  const char *path;
  guint64 fingerprint;
} StokerCacheSource;

/* Makes @path if need be, and takes the first free area of @source. Empties a cache of an earlier format, and
 * refuses one of a later format. @held is -1, or the lock of an earlier process of this mount, whose area it
 * takes if that is still there. */
StokerCacheDir *stoker_cache_dir_open (const char *path, const StokerCacheSource *source, int held,
                                       GError **error);

/* Takes this user's first default directory for @source that no mount uses, on a local disk and outside
 * @avoid, a list of directories that ends with NULL. Returns NULL if there is no such disk. */
StokerCacheDir *stoker_cache_dir_open_default (const StokerCacheSource *source, const char *const *avoid);
/* The default directories that this user has. */
GStrv stoker_cache_dir_list_defaults (void);

/* Lets the next mount have the area. Only reads of its segments may follow. */
void stoker_cache_dir_release (StokerCacheDir *dir);
/* The descriptor of the area, which holds its lock. The number never changes. */
int stoker_cache_dir_area (const StokerCacheDir *dir);

/* As the user knows it. */
const char *stoker_cache_dir_path (const StokerCacheDir *dir);
const char *stoker_cache_dir_area_path (const StokerCacheDir *dir);
char *stoker_cache_dir_area_path_of (const char *path, const char *area_name);

/* Returns 0, -ENOENT once somebody has deleted the area, or a shortage that leaves that unknown. */
int stoker_cache_dir_check (const StokerCacheDir *dir);
/* Makes the area anew, and empty. */
gboolean stoker_cache_dir_rebuild (StokerCacheDir *dir, GError **error);

/* Opens DIR/stoker-cache without making it. Fails with STOKER_ERROR_NOT_FOUND if there is none. */
int stoker_cache_dir_open_top (const char *path, GError **error);

/* The path of a journal directory. The first is @path itself, and numbers count from 1. */
char *stoker_journal_dir_path (const char *path, guint number);
/* The highest number of those that exist. */
guint stoker_journal_dir_count (const char *path);
/* What unflushed and set-aside writes take there. This looks at every file. */
guint64 stoker_journal_dir_bytes (const char *path, guint number);

/* The journal directory that this mount uses: 0 and NULL unless set, which is done before the store starts.
 */
void stoker_cache_dir_set_journal (StokerCacheDir *dir, guint number);
guint stoker_cache_dir_journal (const StokerCacheDir *dir);
const char *stoker_cache_dir_journal_path (const StokerCacheDir *dir);

typedef enum { STOKER_DIR_NO_MOUNT, STOKER_DIR_ENDING_MOUNT, STOKER_DIR_RUNNING_MOUNT } StokerDirUser;

/* Locks the directory @fd, and waits a second for that unless a running mount has it. Returns 0, -EWOULDBLOCK
 * if another has it, or another negative errno. */
int stoker_dir_lock (int fd);
void stoker_dir_unlock (int fd);
/* These two say that a mount runs for as long as this process does, and that it has begun to end. */
void stoker_dir_mark (int fd);
void stoker_dir_mark_ending (int fd);
StokerDirUser stoker_dir_user (int fd);

/* Is @path on a disk of this machine? */
gboolean stoker_is_local_disk (const char *path);
