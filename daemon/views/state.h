/* What the parts of the views share. It lasts as long as the process.
 *
 *   root      a directory of the source that is a store or a block (roots.h)
 *   version   one generation of a store, or one state of a block's files (versions.h)
 *   file      one view of one version, behind one node (files.h)
 *   draft     what has been written to a file and not committed (drafts.h)
 *
 * Lock order: the recovery_lock or a draft's write_lock, a root's commit_lock, a root's load_lock, loading,
 * the views' lock, a root's lock, then any other. All before the views' lock are held across calls to the
 * source. */
#pragma once

#include "daemon/vfs/provider.h"

typedef struct StokerInheritedDrafts StokerInheritedDrafts;
typedef struct StokerPlainDirs StokerPlainDirs;
typedef struct StokerRefusals StokerRefusals;

enum { STOKER_RETRY_SLOTS = 256 };

/* An open that was turned away, so that the kernel would look its name up again. */
typedef struct {
  guint64 mark;
  gint64 until;
} StokerRetry;

typedef struct StokerViews StokerViews;
struct StokerViews {
  StokerVfs *vfs;
  gboolean are_listed;
  /* Frees what has not been used after @since. It takes the views' lock and the roots'. */
  void (*evict) (StokerViews *views, gint64 since);
  StokerPlainDirs *plain_dirs;
  StokerRefusals *refusals;
  StokerInheritedDrafts *inherited;
  atomic_llong tombstones_since; /* when any root last got tombstones */
  atomic_llong given_up_at;      /* when a wait for commits last ran out */
  atomic_llong reserved;         /* bytes of the budget (budget.h) */
  pthread_rwlock_t loading;      /* shared by loads, but for one that the others left no room */
  pthread_mutex_t recovery_lock; /* held while a node of the process before is given its file */

  pthread_mutex_t lock; /* guards the rest */
  GHashTable *roots;    /* the directory's node -> StokerRoot, holding a reference */
  GHashTable *files;    /* key -> StokerViewFile, holding a reference */
  StokerRetry retries[STOKER_RETRY_SLOTS];
  char *last_error;
};

static inline StokerViews *
stoker_views_of (const StokerVfs *vfs)
{
  return vfs->layer_state[STOKER_LAYER_VIEW];
}

/* An errno cannot name the tensor or the rows, so the message goes to the log and to status. */
void stoker_views_report_error (StokerViews *views, const char *message);
