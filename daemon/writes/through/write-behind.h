/* Lets the writer of a long stream go on while its last few MiB are on the way to the source, which would
 * otherwise stand idle while each write comes through FUSE.
 *
 * All else that is done with the file waits for those bytes. They lie in a region until the source has taken
 * them, so a successor sends them again. If the source refuses them they stay there, and every later write,
 * sync and close of that writer gives the error. There is one table for the process. Any thread. */
#pragma once

#include "cache/model/creds.h"

/* Who writes. The descriptor stays open until stoker_behind_forget(). */
typedef struct {
  guint64 node, key;
  const StokerCreds *creds;
  int fd;
} StokerStreamWriter;

/* Sends what the process before has left of these @writers. Call it before requests are served. */
void stoker_behind_inherit (const StokerStreamWriter *writers, gsize count);

/* Waits for room, and takes a copy. Returns TRUE if the write may be answered; FALSE if the caller has to
 * make it, after stoker_behind_await(). @may_go_on is asked last. */
gboolean stoker_behind_add (const StokerStreamWriter *writer, guint64 offset, const void *data, gsize size,
                            gboolean (*may_go_on) (void *context), void *context);
/* Waits until the source has answered all that has been written to @node. Returns the error of the writer
 * with
 * @key, which may be 0 for none. */
int stoker_behind_await (guint64 node, guint64 key);
/* Waits likewise for a writer that has gone. */
void stoker_behind_forget (guint64 node, guint64 key);
