/* Views: files that were never written, shown in stores and bigfile blocks. docs/store.md says what they
 * promise. Any thread. */
#pragma once

#include "cache/index/gather.h"
#include "daemon/vfs/provider.h"

#include <jansson.h>

/* Makes them the provider of STOKER_LAYER_VIEW. Unless @are_listed, they are found by name alone. */
void stoker_views_start (StokerVfs *vfs, gboolean are_listed);

/* Appends the views of a directory of the source to @names, as a provider's list does. It is the source's
 * @listing that tells a store or a block, so other directories cost nothing. */
int stoker_views_add_names (StokerVfs *vfs, const StokerCall *call, guint64 dir, const StokerListing *listing,
                            GArray *names);

/* Returns once the rows of writable views that have been closed are on the share, or have been kept. With
 * @is_ending, that goes for open ones too. A share that hangs is not waited for without end; what a mount
 * that @is_ending has not committed by then is kept on this node. FALSE if some is left. */
gboolean stoker_views_settle (StokerVfs *vfs, gboolean is_ending);
/* The same for a mount that goes on, and a caller who says how long to wait. */
gboolean stoker_views_await_commits (StokerVfs *vfs, gint64 patience);

/* @paths again, with the source's files in place of each view among the @failures of gathering them; or NULL
 * if none can be one. Blocks. */
GPtrArray *stoker_views_expand (StokerVfs *vfs, const StokerCreds *creds, const GPtrArray *paths,
                                const GArray *failures);

/* For status. */
json_t *stoker_views_report (StokerVfs *vfs);
