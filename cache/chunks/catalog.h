/* What the cache knows across restarts: checksummed records in SQLite, by kind and key.
 *
 * Nothing here is needed for correctness, so nothing is synced, and a record that fails its checksum is
 * one that is not there. The caller locks. */
#pragma once

#include <glib.h>

typedef struct StokerCatalog StokerCatalog;

/* These numbers are stored. */
typedef enum { STOKER_RECORD_SEGMENT = 1, STOKER_RECORD_NOTE = 3 } StokerRecordKind;

/* NULL if the file cannot be made, or is damaged; or with @is_short set, for want of descriptors or memory.
 */
StokerCatalog *stoker_catalog_open (const char *path, gboolean *is_short);
void stoker_catalog_close (StokerCatalog *catalog);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerCatalog, stoker_catalog_close)

/* TRUE once any call has met damage: the file should be deleted and written anew. */
gboolean stoker_catalog_is_damaged (const StokerCatalog *catalog);
/* Did the last call fail for want of descriptors or memory? */
gboolean stoker_catalog_was_short (const StokerCatalog *catalog);

GBytes *stoker_catalog_get (StokerCatalog *catalog, StokerRecordKind kind, const char *key);
gboolean stoker_catalog_put (StokerCatalog *catalog, StokerRecordKind kind, const char *key, GBytes *value);
void stoker_catalog_delete (StokerCatalog *catalog, StokerRecordKind kind, const char *key);
/* The size of the record's value; 0 if there is none. */
gsize stoker_catalog_size (StokerCatalog *catalog, StokerRecordKind kind, const char *key);
GStrv stoker_catalog_keys (StokerCatalog *catalog, StokerRecordKind kind);
/* Deletes the records of @kind that were put longest ago, until the rest take at most @most bytes. */
void stoker_catalog_trim (StokerCatalog *catalog, StokerRecordKind kind, guint64 most);
