/* An object as a file's attributes.
 *
 * Nearly every ETag is 32 hexadecimal digits, with a count of parts after them if the upload had any. The tag
 * holds those digits and the incarnation that count plus one, so that a read can send the ETag that the index
 * has. Of any other ETag the tag is a hash, and the incarnation 0. */
#include "cache/source/s3/s3-private.h"

#include "lib/base/hash.h"

#define DIGITS 32
#define TAG_FORMAT "%016" G_GINT64_MODIFIER "x%016" G_GINT64_MODIFIER "x"

gboolean
stoker_bucket_etag (const StokerAttr *attr, char etag[STOKER_S3_ETAG_SIZE])
{
  g_snprintf (etag, STOKER_S3_ETAG_SIZE, TAG_FORMAT, attr->tag[0], attr->tag[1]);
  if (attr->incarnation > 1)
    g_snprintf (etag + DIGITS, STOKER_S3_ETAG_SIZE - DIGITS, "-%u", attr->incarnation - 1);
  return attr->incarnation != 0;
}

/* It is of the usual form if it comes out again as it went in. */
static gboolean
pack_etag (const char *etag, StokerAttr *attr)
{
  char again[STOKER_S3_ETAG_SIZE];
  if (strlen (etag) < DIGITS)
    return FALSE;
  for (int i = 0; i < DIGITS; i++)
    attr->tag[i / 16] = attr->tag[i / 16] << 4 | (guint)(g_ascii_xdigit_value (etag[i]) & 15);
  attr->incarnation = 1 + (etag[DIGITS] ? (guint32)g_ascii_strtoull (etag + DIGITS + 1, NULL, 10) : 0);
  return stoker_bucket_etag (attr, again) && g_str_equal (again, etag);
}

StokerAttr
stoker_bucket_attr (const StokerBucket *bucket, const char *path, const StokerS3Object *object)
{
  StokerTime time = stoker_time_pack (object ? object->mtime : bucket->started_at, 0);
  StokerAttr attr = { .ino = stoker_hash (path, strlen (path), 0),
                      .size = object ? object->size : 0,
                      .mtime = time,
                      .ctime = time,
                      .nlink = 1,
                      .is_tagged = TRUE,
                      .uid = bucket->uid,
                      .gid = bucket->gid,
                      .mode = object ? S_IFREG | 0644 : S_IFDIR | 0755 };
  if (!object)
    return attr;

  /* Where a server gives no ETag, the time has to do. */
  gsize length = strlen (object->etag);
  guint64 seed = length ? 0 : (guint64)object->mtime;
  attr.ino = stoker_hash (object->etag, length, stoker_hash_pair (attr.ino + seed, object->size));
  if (!pack_etag (object->etag, &attr)) {
    attr.tag[0] = stoker_hash (object->etag, length, seed);
    attr.tag[1] = stoker_hash (object->etag, length, ~seed);
    attr.incarnation = 0;
  }
  return attr;
}
