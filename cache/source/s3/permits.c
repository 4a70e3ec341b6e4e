/* The right to read what is cached. A permit says when the server last let certain credentials read one
 * version of one object.
 *
 * - Cached bytes need a permit of their own, whoever fetched them. It holds for --ttl and no longer.
 * - One from an earlier mount counts only in a large set, and once this mount has been given one of its kind
 *   in its directory.
 * - A refused read voids all permits, since the change behind it may have struck any object. */
#include "cache/source/s3/s3-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/pools.h"

#define MOST_PERMITS 4000000 /* so many fit in a note */
#define MOST_RENEWALS 16
#define NEVER (-STOKER_FOREVER) /* a permit from before the last boot has a negative time */

struct StokerPermits {
  gint64 started_at;

  pthread_mutex_t lock; /* innermost; guards the rest */
  pthread_cond_t changed;
  GHashTable *times;    /* the hash of an object or a set, and of the credentials -> when it was asked for */
  GHashTable *asking;   /* the hashes of the objects whose HEADs are under way */
  GHashTable *renewals; /* the hashes of the objects that are queued for one */
  gint64 refused_at;
  gint64 outlived_at; /* when an open last found that a permit of this mount had run out */
  gboolean is_restored;
};

StokerPermits *
stoker_permits_new (void)
{
  StokerPermits *permits = g_new0 (StokerPermits, 1);
  permits->started_at = stoker_now ();
  permits->times = g_hash_table_new (NULL, NULL);
  permits->asking = g_hash_table_new (NULL, NULL);
  permits->renewals = g_hash_table_new (NULL, NULL);
  return permits;
}

/* The inode number stands for both the path and the version. */
static void *
hash_of_object (const StokerAttr *attr, guint64 holder)
{
  return GSIZE_TO_POINTER (stoker_hash_pair (attr->ino, holder));
}

static void *
hash_of_set (const char *path, guint64 holder)
{
  const char *name = stoker_path_name (path), *dot = strrchr (name, '.');
  const char *kind = dot && !g_ascii_isdigit (dot[1]) ? dot : "";
  return GSIZE_TO_POINTER (stoker_hash (kind, strlen (kind), stoker_hash (path, name - path, holder)));
}

static gint64
time_of_locked (const StokerPermits *permits, void *hash, const StokerRecalled *known)
{
  gint64 asked_at = (gint64)GPOINTER_TO_SIZE (g_hash_table_lookup (permits->times, hash));
  return !asked_at || (known->refreshed_at && asked_at <= known->refreshed_at) ? NEVER : asked_at;
}

static gboolean
is_one_in_eight (void *hash, void *time, void *count)
{
  return ++*(guint *)count % 8 == 0;
}

StokerAsking
stoker_permits_begin (const StokerS3Client *client)
{
  return (StokerAsking){ stoker_s3_client_holder (client), stoker_now () };
}

void
stoker_permits_note (StokerBucket *bucket, StokerAsking asking, const char *path, const StokerAttr *attr,
                     gssize result)
{
  StokerPermits *permits = bucket->permits;
  gboolean has_same_holder = asking.holder == stoker_s3_client_holder (bucket->client);
  STOKER_LOCK_GUARD (&permits->lock);
  if (result == -EACCES) {
    g_hash_table_remove_all (permits->times);
    permits->refused_at = stoker_now ();
  }
  if (result < 0 || !has_same_holder || asking.at <= permits->refused_at)
    return;
  if (g_hash_table_size (permits->times) + 2 > MOST_PERMITS)
    g_hash_table_foreach_remove (permits->times, is_one_in_eight, &(guint){ 0 });
  g_hash_table_insert (permits->times, hash_of_object (attr, asking.holder), GSIZE_TO_POINTER (asking.at));
  g_hash_table_insert (permits->times, hash_of_set (path, asking.holder), GSIZE_TO_POINTER (asking.at));
}

/* Checks */

typedef struct {
  StokerBucket *bucket;
  char *path;
  void *hash;
} Renewal;

static void
renew (void *data)
{
  g_autofree Renewal *renewal = data;
  g_autofree char *path = renewal->path;
  StokerPermits *permits = renewal->bucket->permits;
  stoker_bucket_head (renewal->bucket, &(StokerCall){ 0 }, path, &(StokerS3Object){ 0 });
  STOKER_LOCK_GUARD (&permits->lock);
  g_hash_table_remove (permits->renewals, renewal->hash);
}

/* That of an earlier mount has --ttl, even with --immutable. */
static gint64
life_of (const StokerBucket *bucket, gint64 asked_at)
{
  const StokerFreshness *freshness = bucket->source.freshness;
  gint64 life = stoker_freshness_ages (freshness, TRUE).attr;
  return asked_at > bucket->permits->started_at ? life : MIN (life, freshness->ttl);
}

/* In a large set, one that is used late in its life is renewed, so that the next epoch need not wait. */
static gboolean
holds_locked (StokerBucket *bucket, const char *path, const StokerRecalled *known, guint64 holder)
{
  StokerPermits *permits = bucket->permits;
  void *object = hash_of_object (&known->attr, holder);
  gint64 now = stoker_now (), own = time_of_locked (permits, object, known), life = life_of (bucket, own);
  if (own <= permits->started_at)
    return own > now - life && known->is_in_large_set
           && time_of_locked (permits, hash_of_set (path, holder), known) > permits->started_at;
  if (own <= now - life) {
    permits->outlived_at = now;
    return FALSE;
  }
  if (known->is_in_large_set && now - own > life / 3 * 2
      && g_hash_table_size (permits->renewals) < MOST_RENEWALS
      && g_hash_table_add (permits->renewals, object))
    stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), renew,
                      g_memdup2 (&(Renewal){ bucket, g_strdup (path), object }, sizeof (Renewal)));
  return TRUE;
}

/* The caller has put @object among those that are being asked for. */
static int
ask (StokerBucket *bucket, const StokerCall *call, const char *path, void *object, StokerS3Object *found)
{
  StokerPermits *permits = bucket->permits;
  int result = stoker_bucket_head (bucket, call, path, found);
  STOKER_LOCK_GUARD (&permits->lock);
  g_hash_table_remove (permits->asking, object);
  pthread_cond_broadcast (&permits->changed);
  return result;
}

int
stoker_bucket_permit (StokerSource *source, const StokerCall *call, const char *path)
{
  StokerBucket *bucket = stoker_bucket (source);
  StokerPermits *permits = bucket->permits;
  StokerS3Client *client = call ? stoker_bucket_client (bucket, call) : bucket->client;
  if (!client)
    return call ? -EIO : -EAGAIN;
  StokerRecalled known = stoker_source_recall (source, path);
  guint64 holder = stoker_s3_client_holder (client);
  void *object = hash_of_object (&known.attr, holder);
  {
    STOKER_LOCK_GUARD (&permits->lock);
    do {
      if (known.attr.mode && holds_locked (bucket, path, &known, holder))
        return 0;
      if (!call)
        return -EAGAIN;
    } while (
        (!permits->is_restored || (known.is_in_large_set && g_hash_table_contains (permits->asking, object)))
        && stoker_wait_until (&permits->changed, &permits->lock, call->deadline));
    g_hash_table_add (permits->asking, object);
  }
  StokerS3Object found;
  int result = ask (bucket, call, path, object, &found);
  if (result < 0)
    return result == -ENOENT ? -ESTALE : result;
  StokerAttr attr = stoker_bucket_attr (bucket, path, &found);
  return !known.attr.mode || stoker_attr_same_version (&attr, &known.attr) ? 0 : -ESTALE;
}

void
stoker_bucket_permit_ahead (StokerSource *source, const char *path)
{
  StokerBucket *bucket = stoker_bucket (source);
  StokerPermits *permits = bucket->permits;
  StokerRecalled known = stoker_source_recall (source, path);
  if (!known.is_in_large_set || !bucket->client || !source->freshness->ttl)
    return;
  void *object = hash_of_object (&known.attr, stoker_s3_client_holder (bucket->client));
  {
    STOKER_LOCK_GUARD (&permits->lock);
    gint64 now = stoker_now (), own = time_of_locked (permits, object, &known);
    /* Where permits run out before their files are opened, each file would be asked for twice. */
    gboolean is_too_early = permits->outlived_at && permits->outlived_at > now - life_of (bucket, now);
    if (!permits->is_restored || is_too_early || own > now - life_of (bucket, own)
        || !g_hash_table_add (permits->asking, object))
      return;
  }
  ask (bucket, &(StokerCall){ 0 }, path, object, &(StokerS3Object){ 0 });
}

/* From one mount to the next */

typedef struct {
  guint64 hash;
  gint64 asked_at; /* on the wall clock */
} Saved;

GBytes *
stoker_bucket_save_permits (StokerSource *source)
{
  StokerPermits *permits = stoker_bucket (source)->permits;
  gint64 now = stoker_now (), wall = g_get_real_time ();
  STOKER_LOCK_GUARD (&permits->lock);
  Saved *saved = g_new (Saved, g_hash_table_size (permits->times));
  gsize count = 0;
  GHashTableIter iter;
  g_hash_table_iter_init (&iter, permits->times);
  for (void *hash, *time; g_hash_table_iter_next (&iter, &hash, &time);) {
    gint64 age = now - (gint64)GPOINTER_TO_SIZE (time);
    if (age < source->freshness->ttl)
      saved[count++] = (Saved){ GPOINTER_TO_SIZE (hash), wall - age };
  }
  return g_bytes_new_take (saved, count * sizeof *saved);
}

void
stoker_bucket_restore_permits (StokerSource *source, GBytes *note)
{
  StokerPermits *permits = stoker_bucket (source)->permits;
  gint64 now = stoker_now (), wall = g_get_real_time ();
  gsize size = 0;
  const guint8 *bytes = note ? g_bytes_get_data (note, &size) : NULL;
  STOKER_LOCK_GUARD (&permits->lock);
  for (gsize at = 0; !permits->refused_at && at + sizeof (Saved) <= size; at += sizeof (Saved)) {
    Saved saved;
    memcpy (&saved, bytes + at, sizeof saved);
    if (saved.asked_at <= wall && saved.asked_at > wall - source->freshness->ttl
        && !g_hash_table_contains (permits->times, GSIZE_TO_POINTER (saved.hash)))
      g_hash_table_insert (permits->times, GSIZE_TO_POINTER (saved.hash),
                           GSIZE_TO_POINTER (MIN (now - (wall - saved.asked_at), permits->started_at)));
  }
  permits->is_restored = TRUE;
  pthread_cond_broadcast (&permits->changed);
}
