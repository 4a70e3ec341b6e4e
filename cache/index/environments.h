/* The index's answers in an installed Python environment, as of a process's start.
 *
 * Only the server's word counts there, for the name itself and for each directory on the way to it. Each is
 * asked once, however many threads want it. These take @call as the index does. Any thread. */
#pragma once

#include "cache/index/index.h"

/* Is the directory @path an environment's, as far as is known? */
gboolean stoker_index_is_environment (StokerIndex *index, const char *path);
/* Must stoker_index_probe_environment() be called before that can be said of @path? */
gboolean stoker_index_may_be_environment (StokerIndex *index, const char *path);
/* Looks for the markers beside @path. */
void stoker_index_probe_environment (StokerIndex *index, const StokerCall *call, const char *path);

/* These answer by checks that began at @since or later, and within --ttl. Outside an environment, or on a
 * stable path, they are the index's own lookup and listing. */

int stoker_index_lookup_as_of (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                               StokerFound *found);
int stoker_index_list_as_of (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                             StokerListing **listing);
