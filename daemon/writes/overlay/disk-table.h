/* A hash table of small records in a file without a name, which the supervisor keeps. It lasts as long as the
 * mount, takes no memory but the kernel's own cache of the file, and is right wherever a process is killed.
 *
 * It is a cache with a limit: a record may be pushed out, and a failing disk loses some. The caller locks. */
#pragma once

#include "lib/base/base.h"

typedef struct {
  guint64 key;       /* evenly spread, and not 0 */
  guint64 is_pinned; /* it is never pushed out */
  guint64 values[9];
} StokerDiskRecord;

typedef struct {
  int fd; /* negative until there is a record */
  guint64 buckets, most_buckets;
  guint64 count; /* an estimate, after a restart */
} StokerDiskTable;

/* Takes @fd, which is an earlier process's table, an empty file, or negative. */
StokerDiskTable stoker_disk_table_open (int fd, guint64 most_bytes);
guint64 stoker_disk_table_bytes (const StokerDiskTable *table);
gboolean stoker_disk_table_get (const StokerDiskTable *table, guint64 key, StokerDiskRecord *record);
gboolean stoker_disk_table_put (StokerDiskTable *table, const StokerDiskRecord *record);
