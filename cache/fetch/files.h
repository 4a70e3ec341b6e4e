/* The open-file cache: what is known of each file that is being read, in a bounded LRU list.
 *
 * Any thread; every operation is O(1). A file stays for as long as somebody holds a reference. */
#pragma once

#include "cache/model/file-info.h"
#include "cache/source/source.h"
#include "lib/base/base.h"

/* Bytes that were given to the kernel, by which to tell an append or a chmod from an edit. */
typedef struct {
  guint64 offset;
  guint32 size; /* 0 if there are none */
  guint64 hash;
} StokerSample;

/* A check of an open file's version (validate.h). */
typedef struct {
  const StokerSourceFile *opened; /* only compared; NULL for no check */
  gint64 began_at;
} StokerCheck;

typedef struct {
  StokerFileInfo info; /* never changes; the file owns the path */
  GList link;          /* guarded by the cache's lock, like used_at */
  gint64 used_at;

  /* As its first bytes have refined them. They change under the lock. */
  _Atomic StokerClass klass;
  atomic_bool is_columnar, is_library;
  atomic_ullong hit_bytes, miss_bytes, prefetched_bytes;
  void *_Atomic readahead; /* the prefetcher's, which is freed with the file */

  pthread_mutex_t open_lock; /* held while the source opens it, so never by a FUSE worker */
  atomic_bool has_backing;
  atomic_llong quiet_until; /* nothing is to be fetched ahead before then */

  pthread_mutex_t lock; /* guards the rest */
  StokerSourceFile *opened;
  StokerSourceFile *backing; /* of a reader that has it open, and used in place of its path */
  gint64 fetched_at;
  guint fetches; /* under way, each with a source file of its own */
  pthread_cond_t fetches_ended;
  StokerCheck running_check, passed_check; /* the latest of each */
  pthread_cond_t checked;
  GQueue check_waiters;
  StokerSample first_served, last_served;
} StokerFile;

/* A file outside the cache, for one job's use. */
StokerFile *stoker_file_new (const StokerFileInfo *info);
StokerFile *stoker_file_ref (StokerFile *file);
/* The last one closes the source file, which may block. */
void stoker_file_unref (StokerFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerFile, stoker_file_unref)

/* Returns a reference to its open source file, or -ESTALE if its path no longer leads to this version. Sets
 * @just_checked if the source has shown the version to this call, or to the open of a moment before. */
int stoker_file_open (StokerFile *file, StokerSource *source, const StokerCall *call,
                      StokerSourceFile **opened, gboolean *just_checked);
/* Takes a reference to @backing, unless it has one. */
void stoker_file_set_backing (StokerFile *file, StokerSourceFile *backing);
/* A reference to whichever source file it has, or NULL. */
StokerSourceFile *stoker_file_peek_source (StokerFile *file);
/* The next open starts anew. These may block. */
void stoker_file_discard_source (StokerFile *file);
void stoker_file_close (StokerFile *file); /* the backing too */

/* A fetch is counted from before it opens the file until it has let go of that. Borrows @file. */
typedef StokerFile StokerFileUse;
StokerFileUse *stoker_file_use (StokerFile *file);
void stoker_file_end_use (StokerFileUse *use);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerFileUse, stoker_file_end_use)
/* Stops prefetch until @deadline, waits for the fetches under way as long, and then closes it. */
void stoker_file_quiesce (StokerFile *file, gint64 deadline);

typedef struct StokerFiles StokerFiles;

StokerFiles *stoker_files_new (guint limit, gint64 idle_timeout);
/* These return a reference; the first, NULL if the file is not there. */
StokerFile *stoker_files_find (StokerFiles *files, StokerContentId id);
StokerFile *stoker_files_add (StokerFiles *files, const StokerFileInfo *info);
void stoker_files_forget (StokerFiles *files, StokerContentId id);
/* Drops the idle ones, and closes the source files that have not been used for a second: on NFS a file that
 * is removed while it is open keeps its directory from being removed. */
void stoker_files_expire (StokerFiles *files, gint64 now);
/* Closes the source files below @dir that no reader has lent. Blocks. */
void stoker_files_close_below (StokerFiles *files, const char *dir);
guint stoker_files_count (StokerFiles *files);
/* How many files of the class have come into it. */
guint64 stoker_files_class_count (StokerFiles *files, StokerClass klass);
void stoker_files_reclassify (StokerFiles *files, StokerClass from, StokerClass to);
