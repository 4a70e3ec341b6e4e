/* What a node asks the owner of a range.
 *
 * A question names a path and a version, because content IDs are one node's. The asker has that version, and
 * its reader's right to it, from the source. The owner answers with bytes of that very version, or refuses.
 */
#pragma once

#include "cache/model/attr.h"
#include "lib/base/hash.h"

/* What the owner's handler returns, short of an errno. */
enum { CONFIRMED, UNCONFIRMED };

/* The reader's groups follow, and then the path with its NUL. */
typedef struct {
  guint64 version, offset, size;
  guint64 reach; /* the end of what a prefetch will go on to ask for, so that the source gets large calls */
  double coverage;
  guint32 set, epoch;
  guint32 uid, gid, group_count;
  guint8 has_creds, extent, is_demand, wants_bytes;
  guint8 shuffled, plain_lru, forced, compress, transient;
} Question;

static inline guint64
portable_version (const StokerAttr *attr)
{
  return stoker_hash_pair (stoker_attr_stamp (attr), attr->place ? 0 : attr->ino);
}
