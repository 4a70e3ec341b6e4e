/* Reads of objects, and the right to read what is cached of them. */
#include "cache/source/s3/s3-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/pools.h"

#define MOST_PERMITS (1 << 18)
#define REFUSAL_LIFE (600 * STOKER_SECOND)

/* Permits */

/* A permit says that the server has lately let these credentials read an object. One for a member of a large
 * set holds for all of its kind in its directory, unless one of those has lately been refused. */

static gsize
hash_of_object (const char *path)
{
  return stoker_hash (path, strlen (path), 0);
}

static gsize
hash_of_set (const char *path)
{
  const char *name = stoker_path_name (path), *dot = strrchr (name, '.');
  const char *kind = dot && !g_ascii_isdigit (dot[1]) ? dot : "";
  return stoker_hash (kind, strlen (kind), stoker_hash (path, name - path, 1));
}

static gint64
time_of_locked (const StokerBucket *bucket, gsize hash)
{
  return (gint64)GPOINTER_TO_SIZE (g_hash_table_lookup (bucket->permits, GSIZE_TO_POINTER (hash)));
}

static void
note_verdict (StokerBucket *bucket, const char *path, gssize result, gint64 asked_at)
{
  STOKER_LOCK_GUARD (&bucket->lock);
  if (g_hash_table_size (bucket->permits) >= MOST_PERMITS)
    g_hash_table_remove_all (bucket->permits);
  if (result == -EACCES) {
    g_hash_table_remove (bucket->permits, GSIZE_TO_POINTER (hash_of_object (path)));
    g_hash_table_insert (bucket->permits, GSIZE_TO_POINTER (~hash_of_set (path)),
                         GSIZE_TO_POINTER (asked_at));
  }
  if (result < 0)
    return;
  g_hash_table_insert (bucket->permits, GSIZE_TO_POINTER (hash_of_object (path)),
                       GSIZE_TO_POINTER (asked_at));
  g_hash_table_insert (bucket->permits, GSIZE_TO_POINTER (hash_of_set (path)), GSIZE_TO_POINTER (asked_at));
}

static int
head (StokerBucket *bucket, const StokerCall *call, const char *path, StokerS3Object *object)
{
  g_autofree char *key = stoker_bucket_key (bucket, path);
  StokerS3Client *client = stoker_bucket_client (bucket, call);
  if (!key || !*path || !client)
    return client ? -ENOENT : -EIO;
  GError *error = NULL;
  gint64 asked_at = stoker_now ();
  int result = stoker_s3_head (client, call, key, object, &error);
  note_verdict (bucket, path, result, asked_at);
  return (int)stoker_bucket_conclude (bucket, result, error);
}

typedef struct {
  StokerBucket *bucket;
  char *path;
} Renewal;

static void
renew_permit (void *data)
{
  g_autofree Renewal *renewal = data;
  g_autofree char *path = renewal->path;
  StokerBucket *bucket = renewal->bucket;
  head (bucket, &(StokerCall){ 0 }, path, &(StokerS3Object){ 0 });
  STOKER_LOCK_GUARD (&bucket->lock);
  g_hash_table_remove (bucket->renewals, GSIZE_TO_POINTER (hash_of_set (path)));
}

/* That of a set which is in use is renewed before it runs out, so that no reader waits for it. */
static gboolean
has_permit (StokerBucket *bucket, const char *path, const StokerRecalled *known)
{
  enum { MOST_RENEWALS = 16 };
  gint64 life = stoker_freshness_ages (bucket->source.freshness, TRUE).attr;
  gsize set = hash_of_set (path);
  STOKER_LOCK_GUARD (&bucket->lock);
  gint64 refused_at = time_of_locked (bucket, ~set);
  gboolean by_set = known->is_in_large_set && !bucket->checks_each_object
                    && (!refused_at || stoker_now () - refused_at > REFUSAL_LIFE);
  gint64 asked_at = time_of_locked (bucket, by_set ? set : hash_of_object (path));
  gint64 age = stoker_now () - asked_at;
  if (asked_at <= known->refreshed_at || age >= life)
    return FALSE;
  if (by_set && age > life / 5 * 4 && g_hash_table_size (bucket->renewals) < MOST_RENEWALS
      && g_hash_table_add (bucket->renewals, GSIZE_TO_POINTER (set)))
    stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), renew_permit,
                      g_memdup2 (&(Renewal){ bucket, g_strdup (path) }, sizeof (Renewal)));
  return TRUE;
}

int
stoker_bucket_permit (StokerSource *source, const StokerCall *call, const char *path)
{
  StokerBucket *bucket = stoker_bucket (source);
  StokerRecalled known = stoker_source_recall (source, path);
  if (has_permit (bucket, path, &known))
    return 0;
  StokerS3Object object;
  int result = call ? head (bucket, call, path, &object) : -EAGAIN;
  if (result < 0)
    return result == -ENOENT ? -ESTALE : result;
  StokerAttr attr = stoker_bucket_attr (bucket, path, &object);
  return !known.attr.mode || stoker_attr_same_version (&attr, &known.attr) ? 0 : -ESTALE;
}

/* Reads */

typedef struct {
  char etag[STOKER_S3_ETAG_SIZE];
  atomic_bool is_stale; /* a read has found the object replaced or gone */
} Handle;

/* Each read asks for this very version, so the one that was seen last needs no request here. */
int
stoker_bucket_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr,
                    void **handle)
{
  StokerBucket *bucket = stoker_bucket (source);
  StokerS3Object object = { 0 };
  *attr = stoker_source_recall (source, path).attr;
  if (stoker_freshness_is_strict (source->freshness, path) || !S_ISREG (attr->mode)
      || !stoker_bucket_etag (attr, object.etag)) {
    int result = head (bucket, call, path, &object);
    if (result < 0)
      return result;
    *attr = stoker_bucket_attr (bucket, path, &object);
  }
  Handle *opened = *handle = g_new0 (Handle, 1);
  memcpy (opened->etag, object.etag, sizeof object.etag);
  return 0;
}

gssize
stoker_bucket_read (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size, gsize room,
                    guint64 offset)
{
  StokerBucket *bucket = stoker_bucket (file->source);
  Handle *opened = file->handle;
  const StokerAttr *version = &file->version.attr;
  size = MIN (size, version->size - MIN (offset, version->size));
  StokerS3Client *client = size ? stoker_bucket_client (bucket, call) : NULL;
  if (!client)
    return size ? -EIO : 0;

  g_autofree char *key = stoker_bucket_key (bucket, file->path);
  StokerS3Object object = { 0 };
  GError *error = NULL;
  gint64 asked_at = stoker_now ();
  gssize got = stoker_s3_get (client, call, key, *opened->etag ? opened->etag : NULL, offset, buffer, size,
                              &object, &error);
  note_verdict (bucket, file->path, got, asked_at);
  StokerAttr found = stoker_bucket_attr (bucket, file->path, &object);
  if (got == -ENOENT || got == -ESTALE || (got >= 0 && !stoker_attr_same_version (&found, version))) {
    opened->is_stale = TRUE;
    got = -ESTALE;
  }
  return stoker_bucket_conclude (bucket, got, error);
}

int
stoker_bucket_validate (StokerSourceFile *file, const StokerCall *call, gboolean asks_server,
                        StokerAttr *attr)
{
  *attr = file->version.attr;
  return ((Handle *)file->handle)->is_stale ? -ESTALE : 0;
}
