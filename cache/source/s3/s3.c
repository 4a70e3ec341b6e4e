/* Assembles a bucket source. */
#include "cache/source/s3/s3-private.h"

#include "lib/base/buffer.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define FIRST_TIMEOUT (10 * STOKER_SECOND)

static guint64
fingerprint_of (const StokerBucket *bucket, const StokerS3Client *client)
{
  const char *const facts[] = { bucket->source.places.source, stoker_s3_client_endpoint (client),
                                stoker_s3_client_identity (client) };
  guint64 hash = 0;
  for (gsize i = 0; i < G_N_ELEMENTS (facts); i++)
    hash = stoker_hash (facts[i], strlen (facts[i]), hash);
  return hash;
}

static StokerRequestCounts
count (StokerSource *source)
{
  StokerBucket *bucket = stoker_bucket (source);
  StokerS3Counts counts = bucket->client ? stoker_s3_client_counts (bucket->client) : (StokerS3Counts){ 0 };
  STOKER_LOCK_GUARD (&bucket->lock);
  return (StokerRequestCounts){ .lists = counts.lists,
                                .gets = counts.gets,
                                .heads = counts.heads,
                                .retries = counts.retries,
                                .slow_downs = counts.slow_downs,
                                .skipped_keys = g_hash_table_size (bucket->skipped) };
}

static const StokerSourceOps ops = {
  .stat = stoker_bucket_stat,
  .list = stoker_bucket_list,
  .open = stoker_bucket_open,
  .read = stoker_bucket_read,
  .validate = stoker_bucket_validate,
  .close = g_free,
  .bucket =
      &(const StokerBucketOps){ stoker_bucket_list_run, stoker_bucket_permit, stoker_bucket_permit_ahead,
                                stoker_bucket_save_permits, stoker_bucket_restore_permits, count },
  .best_read_size = STOKER_LARGEST_BUFFER,
};

StokerSource *
stoker_s3_source_adopt (const StokerPlaces *places, guint64 fingerprint, const StokerS3Access *access)
{
  const char *name = places->source + strlen (STOKER_BUCKET_SCHEME), *slash = strchr (name, '/');
  StokerBucket *bucket = g_new0 (StokerBucket, 1);
  stoker_source_init (&bucket->source, &ops, places, fingerprint);
  bucket->access = access;
  bucket->name = g_strndup (name, strcspn (name, "/"));
  bucket->prefix = slash ? g_strconcat (slash + 1, "/", NULL) : g_strdup ("");
  bucket->uid = geteuid ();
  bucket->gid = getegid ();
  bucket->started_at = g_get_real_time () / STOKER_SECOND;
  bucket->skipped = g_hash_table_new (NULL, NULL);
  bucket->permits = stoker_permits_new ();
  return &bucket->source;
}

/* Nothing can be written under a prefix that has no keys, so it is most likely misspelt. */
static gboolean
check_listing (StokerBucket *bucket, StokerS3Client *client, GError **error)
{
  g_autoptr (StokerS3Page) page = NULL;
  StokerS3Query query = { .prefix = bucket->prefix, .delimiter = "/", .max_keys = 2 };
  if (stoker_s3_list (client, &(StokerCall){ NULL, stoker_now () + FIRST_TIMEOUT }, &query, &page, error) < 0)
    return FALSE;
  return !*bucket->prefix || page->items->len || page->prefixes->len || page->token
         || stoker_fail (error, STOKER_ERROR_NOT_FOUND, bucket->source.places.source,
                         "no key in the bucket starts with %s", bucket->prefix);
}

StokerSource *
stoker_s3_source_new (const char *url, const char *mountpoint, const StokerS3Access *access, GError **error)
{
  static StokerBucket *bucket; /* a source is never freed, even one that fails */
  StokerPlaces places = { stoker_path_resolve (url), stoker_path_resolve (url), g_strdup (mountpoint), NULL };
  bucket = stoker_bucket (stoker_s3_source_adopt (&places, 0, access));
  if (!*bucket->name || !g_utf8_validate (url, -1, NULL) || strlen (bucket->prefix) > STOKER_LONGEST_KEY) {
    stoker_fail (error, STOKER_ERROR_USAGE, url, "is not of the form s3://BUCKET or s3://BUCKET/PREFIX");
    return NULL;
  }
  stoker_s3_keep_directory (); /* serving processes work in the root directory */
  g_autoptr (StokerS3Client) client = stoker_bucket_new_client (bucket, error);
  if (!client || !check_listing (bucket, client, error))
    return NULL;
  bucket->source.fingerprint = fingerprint_of (bucket, client);
  return &bucket->source;
}

/* Only what may pass is retried until the deadline. */
gboolean
stoker_s3_is_away (const char *url, const StokerS3Access *access)
{
  const char *start = url + strlen (STOKER_BUCKET_SCHEME);
  g_autofree char *name = g_strndup (start, strcspn (start, "/"));
  StokerS3Options options = { .bucket = name,
                              .endpoint_url = access->endpoint_url,
                              .profile = access->profile,
                              .is_unsigned = access->is_unsigned };
  g_autoptr (StokerS3Client) client = stoker_s3_client_new (&options, NULL);
  g_autoptr (StokerS3Page) page = NULL;
  StokerCall call = { NULL, stoker_now () + FIRST_TIMEOUT / 2 };
  return client && stoker_s3_list (client, &call, &(StokerS3Query){ .max_keys = 1 }, &page, NULL) < 0
         && stoker_now () >= call.deadline;
}
