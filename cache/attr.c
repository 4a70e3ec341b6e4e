#include "cache/attr.h"

#include "cache/aliases.h"
#include "lib/base/base.h"
#include "lib/base/hash.h"

#define NANOSECOND_BITS 30
#define FIRST_SECOND ((gint64)G_MININT32)
#define LAST_SECOND (FIRST_SECOND + ((gint64)1 << (64 - NANOSECOND_BITS)) - 1)

StokerTime
stoker_time_pack (gint64 seconds, guint32 nanoseconds)
{
  return (guint64)(CLAMP (seconds, FIRST_SECOND, LAST_SECOND) - FIRST_SECOND) << NANOSECOND_BITS
         | nanoseconds;
}

StokerTime
stoker_time_now (void)
{
  struct timespec now;
  clock_gettime (CLOCK_REALTIME, &now);
  return stoker_time_pack (now.tv_sec, now.tv_nsec);
}

struct timespec
stoker_time_unpack (StokerTime time)
{
  return (struct timespec){ (gint64)(time >> NANOSECOND_BITS) + FIRST_SECOND,
                            (long)(time & ((1 << NANOSECOND_BITS) - 1)) };
}

StokerContentId
stoker_attr_own_content (const StokerAttr *attr)
{
  const guint64 version[] = { attr->device, attr->ino, attr->size, attr->mtime, attr->ctime };
  return (StokerContentId){ stoker_hash (version, sizeof version, 1),
                            stoker_hash (version, sizeof version, 2) };
}

StokerContentId
stoker_attr_content (const StokerAttr *attr)
{
  return stoker_alias_resolve (stoker_attr_own_content (attr));
}

gboolean
stoker_attr_same_bytes (const StokerAttr *a, const StokerAttr *b)
{
  return a->device == b->device && a->ino == b->ino && a->size == b->size && a->mtime == b->mtime;
}

gboolean
stoker_attr_same_version (const StokerAttr *a, const StokerAttr *b)
{
  return stoker_attr_same_bytes (a, b) && a->ctime == b->ctime;
}

gboolean
stoker_attr_same_file (const StokerAttr *a, const StokerAttr *b)
{
  if (a->device != b->device || a->ino != b->ino || (a->mode & S_IFMT) != (b->mode & S_IFMT))
    return FALSE;
  /* Some filesystems change a file's handle at will, so an unchanged version outweighs it. */
  return a->incarnation == b->incarnation || stoker_attr_same_version (a, b);
}

gint64
stoker_attr_unsettled_for (const StokerAttr *attr, gint64 wall_clock)
{
  struct timespec changed = stoker_time_unpack (attr->ctime);
  gint64 tick = changed.tv_nsec ? 10 * STOKER_MS : STOKER_SECOND; /* a jiffy, or Lustre's whole seconds */
  gint64 left = changed.tv_sec * STOKER_SECOND + changed.tv_nsec / 1000 + tick - wall_clock;
  /* A time far ahead comes from a wrong clock, and waiting would not help. */
  return left > 0 && left <= 2 * tick ? left : 0;
}

void
stoker_attr_to_stat (const StokerAttr *attr, struct stat *st)
{
  gboolean is_device = S_ISCHR (attr->mode) || S_ISBLK (attr->mode);
  *st = (struct stat){
    .st_ino = attr->ino ^ (guint64)attr->device << 48,
    .st_mode = attr->mode,
    .st_nlink = attr->nlink,
    .st_uid = attr->uid,
    .st_gid = attr->gid,
    .st_rdev = is_device ? attr->size : 0,
    .st_size = is_device ? 0 : (off_t)attr->size,
    .st_blocks = (blkcnt_t)attr->blocks,
    .st_atim = stoker_time_unpack (attr->atime),
    .st_mtim = stoker_time_unpack (attr->mtime),
    .st_ctim = stoker_time_unpack (attr->ctime),
  };
}
