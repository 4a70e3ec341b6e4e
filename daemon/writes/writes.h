/* The write path, as the rest of the daemon sees it.
 *
 * journal/  the format of the journal
 * through/  changes that are made on the source at once
 * overlay/  changes that have been answered and are not on the source yet, and their order
 * flush/    the threads that bring those to the source
 * joined/   other nodes' changes that are not on the source yet
 *
 * Each uses only those above it. A mount that writes through has no overlay, unless an earlier one has left a
 * journal. The functions that overlay.h explains do nothing without one. */
#pragma once

#include "daemon/writes/overlay/overlay.h"

/* May writes be staged in @cache_dir? */
gboolean stoker_writes_check_disk (const char *cache_dir, GError **error);
/* Refuses a journal of @source's path, in the journal directory @cache_dir, that is of a later format or was
 * written for another filesystem. */
gboolean stoker_writes_check_journal (const char *cache_dir, StokerSource *source, GError **error);
/* Call once the cache and the nodes are there, and before the first request. */
gboolean stoker_writes_start (StokerVfs *vfs, GError **error);
/* Call about once a second. */
void stoker_writes_tick (StokerVfs *vfs);
/* Adds its keys to the status. */
void stoker_writes_report (StokerVfs *vfs, json_t *report);

/* For how long a wait for the flush bears with a source that takes nothing, unless it is told otherwise. */
gint64 stoker_writes_timeout (const StokerOptions *options);
json_t *stoker_writes_sync (StokerVfs *vfs, const StokerSync *sync);
json_t *stoker_writes_drain (StokerVfs *vfs, StokerDrainProgress progress, StokerDrainHeard is_heard,
                             void *data);
void stoker_writes_add_notes (StokerVfs *vfs, json_t *report);
void stoker_writes_confirm (StokerVfs *vfs, const StokerCreds *guest, const json_t *report);

void stoker_writes_show (StokerVfs *vfs, guint64 node, const StokerAttr *found, struct stat *st);
void stoker_writes_show_name (StokerVfs *vfs, guint64 dir, const char *name, const StokerAttr *found,
                              struct stat *st);
void stoker_writes_note_listing (StokerVfs *vfs, guint64 dir, const StokerListing *listing,
                                 const GArray *staged);
