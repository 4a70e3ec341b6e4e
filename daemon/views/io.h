/* The store library's way to a directory of the source: reads go through the cache, and writes straight to
 * the source. It follows the directory when that is renamed through the mount. Any thread. */
#pragma once

#include "cache/ranges.h"
#include "daemon/vfs/vfs.h"
#include "lib/store/io.h"

/* The library's calls do not say for whom they are made, so a thread says it for those that it makes, from
 * stoker_io_context_begin() to the end of the block. Contexts do not nest. */
typedef struct {
  StokerCall call;
  StokerRanges *ranges;
  gint64 since; /* as the index takes it */
  int failure;  /* the last negative errno that the library was given */
} StokerIoContext;

void stoker_io_context_begin (StokerIoContext *context, StokerVfs *vfs, const StokerCall *call,
                              const StokerEvictionHint *hint, gboolean is_waiting);
void stoker_io_context_end (StokerIoContext *context);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerIoContext, stoker_io_context_end)

typedef struct {
  StokerIo io;
  StokerVfs *vfs;
  guint64 dir;
  char *below; /* where in @dir the store is; "" for @dir itself */
  /* A block's files have no checksums, so each is read in the one version that was set. */
  gboolean has_fixed_versions;
  /* The next four are for an I/O that commits, whose calls come from the library's threads and belong to no
   * I/O context. */
  gboolean commits;
  const StokerCreds *creds;
  mode_t file_mode, dir_mode;
  atomic_int failure;
  atomic_llong recheck_since;
  atomic_llong reserved;   /* of the views' budget */
  atomic_bool was_refused; /* the budget had no room */

  pthread_mutex_t lock; /* innermost but for the nodes'; guards the rest */
  char *dir_path;       /* the last path that @dir had */
  GHashTable *versions; /* path -> StokerFound: a file stays readable from the cache after its removal */
} StokerCachedIo;

/* An open file. Only one that is being written has a descriptor. */
typedef struct {
  int fd;
  char path[];
} StokerCachedFile;

/* @dir_path is that of the node @dir. With no @ops, it only reads. */
StokerCachedIo *stoker_cached_io_new (StokerVfs *vfs, guint64 dir, const char *dir_path, const char *below,
                                      const StokerIoOps *ops);
void stoker_cached_io_unref (StokerCachedIo *io);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerCachedIo, stoker_cached_io_unref)
extern const StokerIoOps stoker_cached_io_reading;

/* Where @path is in the source. */
char *stoker_cached_io_path (StokerCachedIo *io, const char *path);
void stoker_cached_io_set_version (StokerCachedIo *io, const char *path, const StokerFound *found);
/* Gives the version in which @path is read, if that is known yet. */
gboolean stoker_cached_io_version (StokerCachedIo *io, const char *path, StokerFound *found);
/* Has the source asked again about each file, as a damaged one may have been repaired. */
void stoker_cached_io_recheck (StokerCachedIo *io);
/* Sets @file to a reference. Needs an I/O context. */
int stoker_cached_io_find (StokerCachedIo *io, const char *path, StokerFile **file);

StokerCachedFile *stoker_cached_file_new (const char *path, int fd);
