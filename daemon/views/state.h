/* What the parts of the views share. It lasts as long as the process.
 *
 *   root      a directory of the source that is a store or a block (roots.h)
 *   edition   one generation of a store, or one version of a block's files (roots.h)
 *   file      one view of one edition, behind one node (files.h)
 *   draft     what has been written to a file and not committed (drafts.h)
 *
 * A file's bytes change only by its draft, so the kernel's pages are never invalidated. A name moves to
 * another node instead, and the kernel may not remember names: each path that it walks comes here as a
 * lookup.
 *
 * Lock order: the recovery_lock or a draft's turn, a root's commit_lock, a root's load_lock, loading, the
 * views' lock, a root's lock, then any other. All before the views' lock are held across calls to the source.
 */
#pragma once

#include "daemon/vfs/provider.h"

typedef struct StokerLegacies StokerLegacies;
typedef struct StokerPlainDirs StokerPlainDirs;
typedef struct StokerRefusals StokerRefusals;

enum { STOKER_RETRY_SLOTS = 256 };

/* An open that was turned away, so that the kernel would look its name up again. */
typedef struct {
  guint64 mark;
  gint64 until;
} StokerRetry;

typedef struct {
  StokerProvider provider;
  StokerVfs *vfs;
  gboolean are_listed;
  StokerPool *readers;
  StokerPlainDirs *plain_dirs;
  StokerRefusals *refusals;
  StokerLegacies *legacies;
  atomic_llong dismantled_at;    /* the latest of any root's */
  atomic_llong given_up_at;      /* when a wait for commits last ran out */
  atomic_llong reserved;         /* see budget.h */
  pthread_rwlock_t loading;      /* held alone by a load that the others have left no room */
  pthread_mutex_t recovery_lock; /* held while a node of the process before is given its file */

  pthread_mutex_t lock; /* guards the rest */
  GHashTable *roots;    /* the directory's node -> StokerRoot, holding a reference */
  GHashTable *files;    /* key -> StokerViewFile, holding a reference */
  StokerRetry retries[STOKER_RETRY_SLOTS];
  char *last_error;
} StokerViews;

static inline StokerViews *
stoker_views_of (const StokerVfs *vfs)
{
  return (StokerViews *)vfs->providers[STOKER_LAYER_VIEW];
}

/* An errno cannot name the tensor or the rows, so the message goes to the log and to status. */
void stoker_views_complain (StokerViews *views, const char *message);
