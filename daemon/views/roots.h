/* Stores and blocks, and the versions that each has now. Any thread; functions take @call and @since as the
 * index's do. */
#pragma once

#include "daemon/views/state.h"
#include "daemon/views/versions.h"

/* A commit of one of this mount's drafts. */
typedef struct {
  StokerGenerationRef from, to;
  guint64 tensor; /* a hash of its name */
  guint64 first_row, end_row;
} StokerOwnCommit;

enum { STOKER_OWN_COMMITS = 32 };

/* A stoker_box. */
typedef struct {
  StokerViews *views;
  guint64 node;
  gboolean is_block;
  atomic_llong used_at;
  pthread_mutex_t commit_lock, load_lock;

  pthread_mutex_t lock; /* guards the rest */
  StokerListing *manifests;
  guint64 listing_number; /* counts the listings of manifests/ */
  GArray *generations;    /* of guint64, as @manifests has them */
  GPtrArray *versions;
  GPtrArray *drafts; /* the StokerViewFile of each draft that is in use, the oldest first */
  gboolean is_committing;
  StokerOwnCommit commits[STOKER_OWN_COMMITS]; /* a ring of the latest */
  guint64 commit_count;

  /* `rm -r` unlinks what it was shown, and perhaps only after it has unlinked what that was made of. */
  StokerViewVersion *listed;
  GHashTable *unlinked; /* of the names of @listed */
  gint64 tombstones_since;
} StokerRoot;

/* Returns a reference. Unless it @makes one, NULL for a directory that has not been in use as such lately. */
StokerRoot *stoker_root_get (StokerViews *views, guint64 node, gboolean is_block, gboolean makes);
StokerRoot *stoker_root_ref (StokerRoot *root);
void stoker_root_unref (StokerRoot *root);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerRoot, stoker_root_unref)
GHashTable *stoker_roots_new (void);
/* Frees the roots and versions that have long been unused. */
void stoker_roots_expire (StokerViews *views, gint64 now);
/* Frees the versions that have not been used after @since, even the newest. */
void stoker_roots_evict (StokerViews *views, gint64 since);

/* Generation 0 is the newest. -ENOENT if there is no such thing, and -EIO if it cannot be read. */
int stoker_root_version (StokerRoot *root, const StokerCall *call, guint64 generation, gint64 since,
                         StokerViewVersion **version);
/* Sets @generations to an array of guint64, the oldest first, which must not be changed. */
int stoker_root_generations (StokerRoot *root, const StokerCall *call, gint64 since, GArray **generations);

gboolean stoker_is_block_data_file (const char *name);
