/* Makes sure that an error reaches the reader.
 *
 * The kernel ignores a failed read-ahead, and asks again for the one page that is wanted. A sticky error
 * fails that second request too. Without it a reader would pass unawares from one version of a file to the
 * next, or wait out --source-timeout twice. Any thread. */
#pragma once

#include "daemon/vfs/vfs.h"

typedef struct {
  guint64 node;
  pid_t reader;
  guint64 offset;
  gsize size;
} StokerReaderRange;

StokerStickyErrors *stoker_sticky_errors_new (void);
/* The read is about to fail with @errnum. ESTALE stops all of the reader's reads until it has seen that. */
void stoker_sticky_errors_set (StokerStickyErrors *sticky_errors, const StokerReaderRange *read, int errnum);
/* The errno to fail the read with, or 0. */
int stoker_sticky_errors_check (StokerStickyErrors *sticky_errors, const StokerReaderRange *read);
/* The reader has opened the file anew. */
void stoker_sticky_errors_clear (StokerStickyErrors *sticky_errors, guint64 node, pid_t reader);
