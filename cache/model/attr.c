#include "cache/model/attr.h"

#include "cache/model/aliases.h"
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

/* What changes with a file's bytes, and what changes with anything about it. */

static guint64
write_mark (const StokerAttr *attr)
{
  return attr->is_tagged ? attr->tag[0] : attr->mtime;
}

static guint64
change_mark (const StokerAttr *attr)
{
  return attr->is_tagged ? attr->tag[1] : attr->ctime;
}

StokerContentId
stoker_attr_own_content (const StokerAttr *attr)
{
  const guint64 version[] = { attr->place ? G_MAXUINT64 : attr->device, attr->place ? attr->place : attr->ino,
                              attr->size, write_mark (attr), change_mark (attr) };
  return (StokerContentId){ stoker_hash (version, sizeof version, 1),
                            stoker_hash (version, sizeof version, 2) };
}

guint64
stoker_attr_stamp (const StokerAttr *attr)
{
  const guint64 facts[] = { attr->size, write_mark (attr), change_mark (attr) };
  return stoker_hash (facts, sizeof facts, 0);
}

StokerContentId
stoker_attr_content (const StokerAttr *attr)
{
  return stoker_alias_resolve (stoker_attr_own_content (attr));
}

static gboolean
same_number (const StokerAttr *a, const StokerAttr *b)
{
  return a->device == b->device && a->ino == b->ino;
}

gboolean
stoker_attr_same_bytes (const StokerAttr *a, const StokerAttr *b)
{
  return (a->place || b->place || same_number (a, b)) && a->size == b->size
         && write_mark (a) == write_mark (b);
}

gboolean
stoker_attr_same_version (const StokerAttr *a, const StokerAttr *b)
{
  return stoker_attr_same_bytes (a, b) && change_mark (a) == change_mark (b);
}

gboolean
stoker_attr_same_file (const StokerAttr *a, const StokerAttr *b)
{
  if ((a->mode & S_IFMT) != (b->mode & S_IFMT))
    return FALSE;
  /* Some filesystems change a file's handle at will, so an unchanged version outweighs it. */
  return (S_ISDIR (a->mode) && (a->place || b->place))
         || (same_number (a, b) && (a->incarnation == b->incarnation || !a->incarnation || !b->incarnation))
         || stoker_attr_same_version (a, b);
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
    .st_blocks = (blkcnt_t)(attr->is_tagged ? stoker_div_up (attr->size, 512) : attr->blocks),
    .st_atim = stoker_time_unpack (attr->is_tagged ? attr->mtime : attr->atime),
    .st_mtim = stoker_time_unpack (attr->mtime),
    .st_ctim = stoker_time_unpack (attr->ctime),
  };
}
