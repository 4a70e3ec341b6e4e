/* What the daemon tells the kernel unasked: pages to keep, and pages, attributes and names to drop.
 *
 * All but the attributes can block on requests that are under way; lib/base/pools.h says who may wait for
 * that. */
#pragma once

#include "daemon/vfs/vfs.h"

/* A notice can wait for the very request that sends it, so a request does not wait for one long. */
#define STOKER_NOTICE_TIMEOUT (100 * STOKER_MS)

StokerNotifier *stoker_notifier_new (StokerVfs *vfs);
StokerPageCache stoker_notifier_page_cache (StokerNotifier *notifier);
/* Sends no more. Returns FALSE if some are still in the kernel at @deadline. */
gboolean stoker_notifier_stop (StokerNotifier *notifier, gint64 deadline);

/* Puts pages into the kernel, for a node whose bytes never change. Blocks. TRUE if it now has them all. */
gboolean stoker_notify_store (StokerNotifier *notifier, guint64 node, guint64 offset, const guint8 *bytes,
                              gsize size);
void stoker_notify_attributes (StokerNotifier *notifier, guint64 node);
/* Blocks. */
void stoker_notify_pages (StokerNotifier *notifier, guint64 node);
/* Ends a switch of versions, by invalidating the old pages. Blocks. */
void stoker_notify_switch (StokerNotifier *notifier, guint64 node);

/* These two run on another thread, and are waited for until @deadline at most. */

/* The same, for a caller that holds up a read: it waits only for the pages from @offset on. */
void stoker_notify_switch_soon (StokerNotifier *notifier, guint64 node, guint64 offset, gint64 deadline);
void stoker_notify_name (StokerNotifier *notifier, guint64 parent, const char *name, gint64 deadline);
gboolean stoker_notifier_has_names_under_way (const StokerNotifier *notifier);
/* A directory has gone from @old_name in @parent to @path. The kernel moves it, for the sake of getcwd().
 * Without @old_name, a lookup that is under way in @parent leaves it there. Does not wait. */
void stoker_notify_moved (StokerNotifier *notifier, guint64 parent, const char *old_name, const char *path);
