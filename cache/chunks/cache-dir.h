/* The directory of the disk tier, held by one daemon at a time.
 *
 * Everything lives in DIR/stoker-cache, which is private:
 *   owner            "stoker cache VERSION", and the fingerprint of the source
 *   catalog.sqlite   see catalog.h
 *   aliases          see aliases.h
 *   XXXXXXXX.segment cached data
 * Only files with these names are ever deleted. */
#pragma once

#include <glib.h>

#define STOKER_CACHE_FORMAT 2

typedef struct StokerCacheDir StokerCacheDir;

/* Takes @path, making it if need be, and empties a cache that was made for another source or format.
 * Fails with STOKER_ERROR_BUSY if another daemon holds it. */
StokerCacheDir *stoker_cache_dir_open (const char *path, guint64 source_fingerprint, GError **error);

/* Takes this user's first free default directory for the source, on a local disk and outside @avoid, a
 * list of directories that ends with NULL. Returns NULL if there is no such disk. */
StokerCacheDir *stoker_cache_dir_open_default (guint64 source_fingerprint, const char *const *avoid);

/* Lets the next daemon in. No other call may follow, but for those that read segments. */
void stoker_cache_dir_release (StokerCacheDir *dir);

/* The descriptor that holds its lock. */
int stoker_cache_dir_lock (const StokerCacheDir *dir);

/* As the user knows it. */
const char *stoker_cache_dir_path (const StokerCacheDir *dir);
char *stoker_cache_dir_catalog_path (const StokerCacheDir *dir);

/* The size of its filesystem, and what the cache could take of it. */
void stoker_cache_dir_space (const StokerCacheDir *dir, guint64 *total, guint64 *usable);

/* Returns 0, -ENOENT once somebody has deleted it, or a shortage that leaves that unknown. */
int stoker_cache_dir_check (const StokerCacheDir *dir);
/* Makes it anew, and empty. */
gboolean stoker_cache_dir_rebuild (StokerCacheDir *dir, GError **error);

/* Any thread. Returns a descriptor, with O_DIRECT where the filesystem has it, or a negative errno. */
int stoker_cache_dir_open_segment (StokerCacheDir *dir, guint32 segment, int flags);
void stoker_cache_dir_delete_segment (StokerCacheDir *dir, guint32 segment);
/* Their numbers, as guint32. */
/* NULL in a shortage of descriptors or memory. */
GArray *stoker_cache_dir_list_segments (const StokerCacheDir *dir);

void stoker_cache_dir_delete_catalog (StokerCacheDir *dir);
/* What the catalog and the directory itself take on the disk. */
guint64 stoker_cache_dir_overhead (const StokerCacheDir *dir);

/* NULL if there are none. */
GBytes *stoker_cache_dir_load_aliases (const StokerCacheDir *dir);
void stoker_cache_dir_save_aliases (StokerCacheDir *dir, GBytes *aliases);

/* Is @path on a disk of this machine? */
gboolean stoker_is_local_disk (const char *path);
