/* The open-file cache: what is known of each file that is being read, in a bounded LRU list.
 *
 * Any thread; every operation is O(1). A file stays for as long as somebody holds a reference. */
#pragma once

#include "cache/file-pattern.h"
#include "cache/index.h"
#include "lib/base/pool.h"

/* One version of a file, and a path at which it was seen. */
typedef struct {
  const char *path;
  StokerContent content;
  guint64 ino;
  guint16 device;
  StokerClass klass;
} StokerFileInfo;

StokerFileInfo stoker_file_info (const char *path, const StokerFound *found);

typedef struct {
  atomic_uint refs;
  int fd;
  StokerAttr attr;
  gint64 settles_at; /* if not 0, it was opened before this time, until which a change may keep the version */
} StokerDescriptor;

/* Bytes that were given to the kernel, by which to tell an append or a chmod from an edit. */
typedef struct {
  guint64 offset;
  guint32 size; /* 0 if there are none */
  guint64 hash;
} StokerWitness;

typedef struct {
  atomic_uint refs;
  StokerFileInfo info; /* never changes; the file owns the path */
  GList link;          /* guarded by the cache's lock, like used_at */
  gint64 used_at;

  pthread_mutex_t open_lock; /* held while the source opens it, so never by a FUSE worker */
  StokerDescriptor *descriptor;

  pthread_mutex_t lock; /* guards the rest; taken before the prefetcher's */
  StokerClass klass;    /* as its first bytes have refined it */
  gboolean is_columnar;
  StokerFileDetector detector;
  StokerWitness first_served, last_served;
  guint64 pass_bytes; /* read since its head last was */
  gboolean visited;   /* this pass has been reported to the tree detector */
  guint8 patterns_counted;
  guint64 reads_before_whole; /* that must still come before it is fetched whole again */
  guint wholes;
  guint64 hit_bytes, miss_bytes, prefetched_bytes;
} StokerFile;

/* A file outside the cache, for one job's use. */
StokerFile *stoker_file_new (const StokerFileInfo *info);
StokerFile *stoker_file_ref (StokerFile *file);
/* The last one closes the descriptor, which may block. */
void stoker_file_unref (StokerFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerFile, stoker_file_unref)

/* Returns a reference to its descriptor, or -ESTALE if its path no longer leads to this version. Sets
 * @just_checked if the source has vouched for the version during this call. */
int stoker_file_open (StokerFile *file, StokerSource *source, const StokerCall *call,
                      StokerDescriptor **descriptor, gboolean *just_checked);
/* The next open starts anew. */
void stoker_file_discard_descriptor (StokerFile *file);
void stoker_descriptor_unref (StokerDescriptor *descriptor);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerDescriptor, stoker_descriptor_unref)

typedef struct StokerFiles StokerFiles;

StokerFiles *stoker_files_new (guint limit, gint64 idle_timeout);
/* These return a reference; the first, NULL if the file is not there. */
StokerFile *stoker_files_find (StokerFiles *files, StokerContentId id);
StokerFile *stoker_files_add (StokerFiles *files, const StokerFileInfo *info);
void stoker_files_forget (StokerFiles *files, StokerContentId id);
/* Drops the idle ones. */
void stoker_files_expire (StokerFiles *files, gint64 now);
guint stoker_files_count (StokerFiles *files);
/* How many files of the class have come into it. */
guint64 stoker_files_class_count (StokerFiles *files, StokerClass klass);
void stoker_files_reclassify (StokerFiles *files, StokerClass from, StokerClass to);
