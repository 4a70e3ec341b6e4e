/* Which of a cache directory's journal directories is a mount's.
 *
 * A journal directory belongs to a source for as long as it holds unflushed writes of that source, or
 * incidents that nobody has been told of. Otherwise any mount may take it. A mount locks the one that it
 * takes. */
#pragma once

#include "cache/chunks/cache-dir.h"
#include "daemon/config/options.h"

typedef struct {
  char *source;        /* that it belongs to; NULL if none, or if damage has left that unknown */
  gboolean exists;     /* some mount has used it */
  gboolean has_writes; /* that are unflushed */
  gint64 oldest;       /* when the first of those was made, on the wall clock; 0 if that is unknown */
  StokerDirUser user;
} StokerJournalDirState;

/* Fails if it cannot be read, or is of a later format. */
gboolean stoker_journal_dir_inspect (const char *path, StokerJournalDirState *state, GError **error);
void stoker_journal_dir_state_clear (StokerJournalDirState *state);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerJournalDirState, stoker_journal_dir_state_clear)

/* How many journals of @source wait for a mount, in the cache directories of @options. */
guint stoker_journal_dirs_count_waiting (const StokerOptions *options, const char *source);

typedef struct {
  guint disk;   /* the index of its cache directory */
  guint number; /* 0 for none */
  int lock;
} StokerJournalDir;

/* Waits for the mounts of @source that are ending. Then takes the one with its oldest writes, or another that
 * belongs to it, on any disk. Failing that, takes a free one on the first disk, which it
 * makes only if the mount stages its writes. */
gboolean stoker_journal_dir_take (const StokerOptions *options, const char *source, StokerJournalDir *taken,
                                  GError **error);
/* Returns the lock of the directory at @path, not yet marked, or a negative errno. */
int stoker_journal_dir_lock (const char *path);
/* The mount that has this @lock was still there at @time, on the wall clock. */
void stoker_journal_dir_confirm (int lock, gint64 time);
