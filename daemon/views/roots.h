/* Stores and blocks, and the editions that each has now. Any thread; functions take @call and @since as the
 * index's do. */
#pragma once

#include "daemon/views/io.h"
#include "daemon/views/state.h"
#include "lib/store/view.h"

#define STOKER_BLOCK_HEADER "header"
#define STOKER_BLOCK_VIEW "data.npy"
#define STOKER_MANIFESTS "manifests"

/* Never changes once made, but for the last two. */
typedef struct {
  atomic_uint refs;
  guint64 id;         /* the same in every process */
  guint64 generation; /* 0 in a block */
  StokerCachedIo *io;
  StokerSnapshot *snapshot; /* NULL in a block, */
  StokerView *block;        /* and this in a store */
  char *key_file;           /* the manifest or the header: who may read that may see the views */
  StokerAttr attr;          /* of that file, with the edition's own mtime */
  GStrv names;
  GHashTable *types; /* each of the names, and each directory that they lie in -> S_IFREG or S_IFDIR */

  atomic_llong used_at;
  /* Guarded by the root's lock: when this was last found to be what the manifest of its number holds. */
  guint64 survey;
} StokerEdition;

StokerEdition *stoker_edition_ref (StokerEdition *edition);
void stoker_edition_unref (StokerEdition *edition);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerEdition, stoker_edition_unref)

StokerView *stoker_edition_open (StokerEdition *edition, const char *path, StokerShard shard, GError **error);
/* The key file's attributes, as last seen. */
StokerAttr stoker_edition_rights (StokerEdition *edition);
/* May the caller read @path in the source? */
int stoker_views_check_file (StokerVfs *vfs, const StokerCall *call, const char *path, gint64 since);

/* A generation, and the id of its edition if that is known. */
typedef struct {
  guint64 generation, id;
} StokerStep;

/* A commit of one of this mount's drafts. */
typedef struct {
  StokerStep from, to;
  guint64 tensor; /* a hash of its name */
  guint64 first_row, end_row;
} StokerOwnCommit;

enum { STOKER_OWN_COMMITS = 32 };

typedef struct {
  atomic_uint refs;
  StokerViews *views;
  guint64 node;
  gboolean is_block;
  atomic_llong used_at;
  pthread_mutex_t commit_lock, load_lock;

  pthread_mutex_t lock; /* guards the rest */
  StokerListing *manifests;
  guint64 survey;      /* counts the listings of manifests/ */
  GArray *generations; /* of guint64, as that listing has them */
  GPtrArray *editions;
  GPtrArray *drafts; /* the StokerViewFile of each that is in use, the oldest first */
  gboolean is_committing;
  StokerOwnCommit commits[STOKER_OWN_COMMITS]; /* a ring of the latest */
  guint64 commit_count;

  /* `rm -r` unlinks what it was shown, and perhaps only after it has unlinked what that was made of. */
  StokerEdition *listed;
  GHashTable *unlinked; /* of its names */
  gint64 dismantled_at;
} StokerRoot;

/* Returns a reference. Unless it @makes one, NULL for a directory that has not been in use as such lately. */
StokerRoot *stoker_root_get (StokerViews *views, guint64 node, gboolean is_block, gboolean makes);
StokerRoot *stoker_root_ref (StokerRoot *root);
void stoker_root_unref (StokerRoot *root);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerRoot, stoker_root_unref)
GHashTable *stoker_roots_new (void);
/* Lets go of what is not in use. */
void stoker_roots_expire (StokerViews *views, gint64 now);
/* Lets go of the editions that have not been used after @since, even the newest. */
void stoker_roots_shed (StokerViews *views, gint64 since);

/* Generation 0 is the newest. -ENOENT if there is no such thing, and -EIO if it cannot be read. */
int stoker_root_edition (StokerRoot *root, const StokerCall *call, guint64 generation, gint64 since,
                         StokerEdition **edition);
/* Sets @generations to an array of guint64, the oldest first, which must not be changed. */
int stoker_root_generations (StokerRoot *root, const StokerCall *call, gint64 since, GArray **generations);

gboolean stoker_is_block_data_file (const char *name);

/* editions.c. These need an errand, and leave the errno of a failure there. */
StokerEdition *stoker_edition_of_store (StokerCachedIo *io, guint64 generation, GError **error);
/* @io has the block's files pinned. */
StokerEdition *stoker_edition_of_block (StokerCachedIo *io, guint64 id, const StokerAttr *attr,
                                        GError **error);
char *stoker_edition_manifest (guint64 generation);
