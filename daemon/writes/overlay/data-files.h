/* The staging directory, and the data file of each data step, by its ID.
 *
 * They are kept open, as far as descriptors last. That spares each write a lookup, and lets the data outlive
 * a cleaner of /tmp that removes its name. Any thread; failures are negative errno. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

StokerDataFiles *stoker_data_files_new (void);

/* Makes the directory if need be, durably, and returns its descriptor or -1. Its lock keeps away another
 * daemon that finds the rest of the cache directory gone, and systemd-tmpfiles. With @may_be_locked, that is
 * left for a repair to take. */
int stoker_staging_take_dir (const char *cache_dir, gboolean may_be_locked, GError **error);

int stoker_data_file_create (const StokerOverlay *overlay, guint64 id);
/* A reference, whose fd may be an error. It is shared, so use offsets and leave its flags alone. */
StokerDescriptor *stoker_data_file_get (const StokerOverlay *overlay, guint64 id);
/* From now on the data is behind @file. With @is_direct, that is a file of the source. */
void stoker_data_file_replace (const StokerOverlay *overlay, guint64 id, StokerDescriptor *file,
                               gboolean is_direct);
void stoker_data_file_delete (const StokerOverlay *overlay, guint64 id);

typedef enum { STOKER_DATA_IN_PLACE, STOKER_DATA_UNLINKED, STOKER_DATA_GONE } StokerDataFate;

/* Also opens one that is not kept open yet, if there is a descriptor to spare. */
StokerDataFate stoker_data_file_check (const StokerOverlay *overlay, guint64 id);

/* Copies all of @from into the empty file @to, with its holes, writing as @creds. Then syncs it. */
int stoker_data_file_copy (int from, int to, const StokerCreds *creds);

/* Opens a data file for the caller alone. */
int stoker_staging_open (const StokerOverlay *overlay, guint64 id, int flags);
/* The IDs of all data files. */
GArray *stoker_staging_list (const StokerOverlay *overlay);
/* Gives a file of the staging directory a name for the user, durably. Sets @saved_as to its whole path. */
int stoker_staging_set_aside_locked (StokerOverlay *overlay, const char *name, guint64 id, const char *path,
                                     char **saved_as);
char *stoker_staging_name (guint64 id);
/* What the files that have been set aside take. */
guint64 stoker_staging_set_aside_bytes (const StokerOverlay *overlay);
