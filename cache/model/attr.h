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
  union {
    struct {
      guint64 blocks;
      StokerTime atime;
    };
    guint64 tag[2]; /* in their place where the source names each version, as by an ETag */
  };
  StokerTime mtime, ctime;
  guint32 nlink : 31;
  guint32 is_tagged : 1;
  guint32 uid, gid;
  guint32 incarnation; /* tells apart files that had the same inode number in turn; 0 if unknown */
  guint16 mode;
  guint16 device; /* 0 on the source's own filesystem */
  guint64 place;  /* a hash of its path where the filesystem may renumber inodes; otherwise 0 */
} StokerAttr;

/* Names the bytes of one version of a file. @key finds them in the cache. @seed goes into their checksums
 * and is never stored, so neither a damaged index nor two equal keys can lead to other bytes. */
typedef struct {
  guint64 key;
  guint64 seed;
} StokerContentId;

/* One version of one file. */
typedef struct {
  StokerContentId id;
  guint64 size;
} StokerContent;

StokerTime stoker_time_pack (gint64 seconds, guint32 nanoseconds);
struct timespec stoker_time_unpack (StokerTime time);
StokerTime stoker_time_now (void);

/* A version is a size, an mtime and a ctime, of an inode or else of a place. A tag takes the place of the two
 * times. Its content ID is a hash of all that, unless it has an alias. */
StokerContentId stoker_attr_content (const StokerAttr *attr);
StokerContentId stoker_attr_own_content (const StokerAttr *attr);
/* A hash of the size and the two times alone. */
guint64 stoker_attr_stamp (const StokerAttr *attr);

/* These three compare what was seen of one name or descriptor at two times, or across a rename. Where either
 * has a place, another inode number is no sign of a change. */

/* The same version but for the ctime, which a rename, a link or a chmod changes too. */
gboolean stoker_attr_same_bytes (const StokerAttr *a, const StokerAttr *b);
gboolean stoker_attr_same_version (const StokerAttr *a, const StokerAttr *b);
/* The same file, perhaps in another version. */
gboolean stoker_attr_same_file (const StokerAttr *a, const StokerAttr *b);

void stoker_attr_to_stat (const StokerAttr *attr, struct stat *st);

static inline gboolean
stoker_content_equal (StokerContentId a, StokerContentId b)
{
  return a.key == b.key && a.seed == b.seed;
}
