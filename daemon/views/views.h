/* Views: files that were never written, shown in stores and bigfile blocks. docs/store.md says what they
 * promise. This is the folder's only public header. Any thread.
 *
 * Invariants:
 * 1. A node shows one generation for as long as it lives, and its bytes change only by writes to that node.
 *    So the kernel's pages are never invalidated.
 * 2. A name moves to another node instead. The kernel may not remember the names of views, so each path that
 *    it walks comes here as a lookup.
 * 3. A node's key tells a later process what the node shows, and written pages lie with the supervisor. So
 *    open views and uncommitted rows survive a restart.
 * 4. Written rows are committed, or else saved as a refusal and reported. They are never dropped.
 * 5. The memory that files on the share can make the views take is bounded. */
#pragma once

#include "cache/index/gather.h"
#include "daemon/vfs/provider.h"

#include <jansson.h>

/* Makes the views the provider of STOKER_LAYER_VIEW. Unless @are_listed, they are found by name alone. */
void stoker_views_start (StokerVfs *vfs, gboolean are_listed);

/* Appends the views of a directory of the source to @names, as a provider's list does. It is the source's
 * @listing that tells a store or a block, so other directories cost nothing. */
int stoker_views_add_names (StokerVfs *vfs, const StokerCall *call, guint64 dir, const StokerListing *listing,
                            GArray *names);

/* Returns once the rows of writable views that have been closed are on the share, or saved as a refusal. With
 * @is_ending, that goes for open ones too. A share that hangs is not waited for without end; what a mount
 * that @is_ending has not committed by then is saved on this node. FALSE if some is left. */
gboolean stoker_views_drain (StokerVfs *vfs, gboolean is_ending);
/* Waits at most @timeout for the commits of views that have been closed. FALSE if some are left. */
gboolean stoker_views_await_commits (StokerVfs *vfs, gint64 timeout);

/* Returns @paths again, with the source's files in place of each view among the @failures of gathering them;
 * or NULL if none can be one. Blocks. */
GPtrArray *stoker_views_expand (StokerVfs *vfs, const StokerCreds *creds, const GPtrArray *paths,
                                const GArray *failures);

/* Returns the member "views" of the status. */
json_t *stoker_views_report (StokerVfs *vfs);
