/* A view version: one generation of a store, or one state of a block's files, with the names that it shows.
 * Any thread. */
#pragma once

#include "daemon/views/io.h"
#include "lib/store/view.h"

#define STOKER_BLOCK_HEADER "header"
#define STOKER_BLOCK_VIEW "data.npy"
#define STOKER_MANIFESTS "manifests"

/* A stoker_box. Only used_at and listing_number change once it is made. */
typedef struct {
  guint64 id;         /* the same in every process */
  guint64 generation; /* 0 in a block */
  StokerCachedIo *io;
  StokerSnapshot *snapshot; /* NULL in a block */
  StokerView *block;        /* NULL in a store */
  char *key_file;           /* the manifest or the header: who may read that may see the views */
  StokerAttr attr;          /* of that file, with the version's own mtime */
  GStrv names;
  GHashTable *types; /* each of the names, and each directory that they lie in -> S_IFREG or S_IFDIR */

  atomic_llong used_at;
  /* Guarded by the root's lock: the root's last listing in which this was its generation's manifest. */
  guint64 listing_number;
} StokerViewVersion;

StokerViewVersion *stoker_view_version_ref (StokerViewVersion *version);
void stoker_view_version_unref (StokerViewVersion *version);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerViewVersion, stoker_view_version_unref)

StokerView *stoker_view_version_open (StokerViewVersion *version, const char *path, StokerShard shard,
                                      GError **error);
/* The key file's attributes, as last seen. */
StokerAttr stoker_view_version_rights (StokerViewVersion *version);
/* May the caller read @path in the source? */
int stoker_views_check_file (StokerVfs *vfs, const StokerCall *call, const char *path, gint64 since);

/* A generation, and the id of its version if that is known. */
typedef struct {
  guint64 generation, id;
} StokerGenerationRef;

/* The two constructors need an I/O context, and leave the errno of a failure there. */
StokerViewVersion *stoker_view_version_of_store (StokerCachedIo *io, guint64 generation, GError **error);
/* @io has fixed the versions of the block's files. */
StokerViewVersion *stoker_view_version_of_block (StokerCachedIo *io, guint64 id, const StokerAttr *attr,
                                                 GError **error);

/* Returns its path in the store. */
char *stoker_view_version_manifest (guint64 generation);
