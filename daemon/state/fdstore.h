/* The serving process's side of the link to its supervisor: what it has inherited, and what it leaves to
 * the next one. Any thread. In a process without a supervisor nothing is inherited and nothing is stored. */
#pragma once

#include "daemon/protocol/link.h"

/* Call on the main thread, before there are others. From then on the process dies with its supervisor. */
gboolean stoker_fdstore_inherit (int handoff_fd, GError **error);
StokerSharedStatus *stoker_shared_status (void);
/* Has another process served this mount before? */
gboolean stoker_is_successor (void);
/* Threads of a killed process can stay in the kernel for a while. Returns when they have gone, or FALSE at
 * @deadline. */
gboolean stoker_await_predecessor (gint64 deadline);

/* The inherited things of this kind, as StokerStoredFd, the first time it is asked. The caller owns their
 * descriptors. They stay with the supervisor until they are dropped. */
GArray *stoker_fdstore_take (const char *kind);
/* The same for a kind that has one thing, with key 0. Its fd is -1 if there is none. */
StokerStoredFd stoker_fdstore_take_one (const char *kind);

/* Never 0, and never the same twice in the life of a mount. */
guint64 stoker_fdstore_new_key (void);
/* The supervisor gets a duplicate of @fd, which may be -1, and @count numbers. */
gboolean stoker_fdstore_put (const char *kind, guint64 key, int fd, const guint64 *facts, guint count);
/* The duplicate is closed a moment later. */
void stoker_fdstore_drop (const char *kind, guint64 key);
/* Returns when as many duplicates are closed as have been dropped so far, or at @deadline. */
void stoker_fdstore_await_drops (gint64 deadline);

void stoker_tell_supervisor (StokerLinkWord word, const char *text);
/* Ends a process that cannot start. */
G_NORETURN void stoker_exit_unfit (const char *why);
