/* How stores and blocks reach their files: plain files in the library, the cache in the daemon. */
#pragma once

#include "lib/base/base.h"

#include <stoker.h>

typedef struct StokerIo StokerIo;

typedef enum {
  STOKER_IO_READ,
  STOKER_IO_CREATE, /* to write; -EEXIST if the name is taken */
  STOKER_IO_UPDATE, /* to read and write; made if it is missing. Only stoker_block_write() asks for it */
} StokerIoMode;

/* Paths are relative to the store or the block, whose own directory is "". Every call returns a negative
 * errno on failure, and may come from any thread. A StokerIo that only reads may leave the second half NULL.
 */
typedef struct {
  int (*open) (StokerIo *io, const char *path, StokerIoMode mode, void **file);
  gint64 (*size) (StokerIo *io, void *file);
  /* Short only at the end of the file. */
  ssize_t (*read) (StokerIo *io, void *file, void *buffer, gsize size, guint64 offset);
  int (*close) (StokerIo *io, void *file);
  /* Adds the names in a directory, from g_malloc(), as they are now. */
  int (*list) (StokerIo *io, const char *path, GPtrArray *names);
  /* Optional. Frees what the implementation owns, with the last reference. */
  void (*clear) (StokerIo *io);

  ssize_t (*write) (StokerIo *io, void *file, const void *buffer, gsize size, guint64 offset);
  int (*sync) (StokerIo *io, void *file);
  int (*sync_dir) (StokerIo *io, const char *path);
  int (*mkdir) (StokerIo *io, const char *path);
  int (*link) (StokerIo *io, const char *from, const char *to);
  int (*unlink) (StokerIo *io, const char *path);
  int (*rmdir) (StokerIo *io, const char *path);
  /* Only blocks that are changed in place need these. */
  int (*rename) (StokerIo *io, const char *from, const char *to);
  int (*truncate) (StokerIo *io, void *file, guint64 size);

  /* Optional. Is asked before memory is taken by what a file says, and may refuse with -ENOMEM; a negative
   * count gives some back. The rest counts until the StokerIo is freed. */
  int (*reserve) (StokerIo *io, gint64 bytes);
} StokerIoOps;

/* The first member of an implementation. */
struct StokerIo {
  const StokerIoOps *ops;
  char *name;    /* the directory, for messages */
  guint threads; /* how many calls bulk work keeps in flight; with 1, every call is on the caller's thread */
};

/* Returns an implementation of @size bytes, zeroed but for its StokerIo. */
void *stoker_io_new (gsize size, const StokerIoOps *ops, const char *name, guint threads);
StokerIo *stoker_io_ref (StokerIo *io);
void stoker_io_unref (StokerIo *io);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerIo, stoker_io_unref)

/* Plain files below @path, which need not exist yet. */
StokerIo *stoker_io_new_plain (const char *path);
/* As far as it can. Follows no link. */
void stoker_remove_tree (const char *path);

/* Sets "DIRECTORY/@path: message", and returns FALSE. */
gboolean stoker_io_fail (StokerIo *io, GError **error, int code, const char *path, const char *format, ...)
    G_GNUC_PRINTF (5, 6);
/* Returns whether @result is no negative errno; if it is one, sets "DIRECTORY/@path: @action: cause". */
static inline gboolean
stoker_io_check (StokerIo *io, gint64 result, const char *path, const char *action, GError **error)
{
  if (result < 0)
    stoker_io_fail (io, error, STOKER_ERROR_FAILED, path, "%s: %s", action, g_strerror ((int)-result));
  return result >= 0;
}

gboolean stoker_io_fail_for_memory (StokerIo *io, const char *path, GError **error);
/* Reserves memory for what @path holds. @io may be NULL in these two. */
gboolean stoker_io_reserve (StokerIo *io, guint64 bytes, const char *path, GError **error);
void stoker_io_unreserve (StokerIo *io, guint64 bytes);

/* All of a file of at most @limit bytes, with a NUL after it. A missing file is STOKER_ERROR_NOT_FOUND.
 * Reserves @size bytes. */
char *stoker_io_load (StokerIo *io, const char *path, gsize limit, gsize *size, GError **error);
/* Makes a new file, and syncs it. */
gboolean stoker_io_save (StokerIo *io, const char *path, const void *data, gsize size, GError **error);
/* Syncs and closes a written file, and clears *file. */
gboolean stoker_io_finish (StokerIo *io, void **file, const char *path, GError **error);

/* Sorts a GPtrArray of names by their bytes. */
static inline int
stoker_compare_names (const void *a, const void *b)
{
  return strcmp (*(char *const *)a, *(char *const *)b);
}
