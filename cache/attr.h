/* A file's attributes on the source, and the version that they stand for. */
#pragma once

#include <glib.h>
#include <sys/stat.h>

/* Seconds from 1901 to 2446 in the high 34 bits, nanoseconds in the low 30. */
typedef guint64 StokerTime;

/* Packed, because the index holds one for each file. */
typedef struct __attribute__ ((packed, aligned (4))) {
  guint64 ino;
  guint64 size; /* of a device, its number */
  guint64 blocks;
  StokerTime atime, mtime, ctime;
  guint32 nlink, uid, gid;
  guint32 incarnation; /* tells apart files that had the same inode number in turn; 0 if unknown */
  guint16 mode;
  guint16 device; /* 0 on the source's own filesystem */
} StokerAttr;

/* Names the bytes of one version of a file. @key finds them in the cache. @seed goes into their checksums
 * and is never stored, so neither a damaged index nor two equal keys can lead to other bytes. An edit by this
 * node changes the key alone. */
typedef struct {
  guint64 key;
  guint64 seed;
} StokerContentId;

StokerTime stoker_time_pack (gint64 seconds, guint32 nanoseconds);
struct timespec stoker_time_unpack (StokerTime time);
StokerTime stoker_time_now (void);

/* A version is (inode, size, mtime, ctime). Its content ID is a hash of that, unless it has an alias. */
StokerContentId stoker_attr_content (const StokerAttr *attr);
StokerContentId stoker_attr_own_content (const StokerAttr *attr);
/* The same version but for the ctime, which a rename, a link or a chmod changes too. */
gboolean stoker_attr_same_bytes (const StokerAttr *a, const StokerAttr *b);
gboolean stoker_attr_same_version (const StokerAttr *a, const StokerAttr *b);
/* The same file, perhaps in another version. */
gboolean stoker_attr_same_file (const StokerAttr *a, const StokerAttr *b);

/* Timestamps tick, so a second change in the same tick would leave the version as it is. Returns how long
 * after @wall_clock that can still happen. */
gint64 stoker_attr_unsettled_for (const StokerAttr *attr, gint64 wall_clock);

void stoker_attr_to_stat (const StokerAttr *attr, struct stat *st);

static inline gboolean
stoker_content_equal (StokerContentId a, StokerContentId b)
{
  return a.key == b.key && a.seed == b.seed;
}
