/* What every request of a bucket source needs: its client, its key, and a place for its error. */
#include "cache/source/s3/s3-private.h"

static void
note_trouble (const char *line, void *source)
{
  stoker_source_note_error (source, line);
}

StokerS3Client *
stoker_bucket_new_client (StokerBucket *bucket, GError **error)
{
  const StokerS3Access *access = bucket->access;
  return stoker_s3_client_new (&(StokerS3Options){ bucket->name, access->endpoint_url, access->profile,
                                                   access->is_unsigned, note_trouble, &bucket->source },
                               error);
}

/* One caller tries at a time, and those who waited for it share its failure. */
static gboolean
make_client (StokerBucket *bucket, gint64 deadline)
{
  STOKER_LOCK_GUARD (&bucket->client_lock);
  if (bucket->is_making_client || bucket->client) {
    while (bucket->is_making_client
           && stoker_wait_until (&bucket->client_made, &bucket->client_lock, deadline))
      ;
    return bucket->client != NULL;
  }
  bucket->is_making_client = TRUE;
  pthread_mutex_unlock (&bucket->client_lock);
  GError *error = NULL;
  StokerS3Client *client = stoker_bucket_new_client (bucket, &error);
  if (!client)
    stoker_bucket_conclude (bucket, -EIO, error);
  pthread_mutex_lock (&bucket->client_lock);
  bucket->client = client;
  bucket->is_making_client = FALSE;
  pthread_cond_broadcast (&bucket->client_made);
  return client != NULL;
}

/* It is made at the first request, so that credentials which cannot be had for a moment do not keep a serving
 * process from starting. */
StokerS3Client *
stoker_bucket_client (StokerBucket *bucket, const StokerCall *call)
{
  StokerRetry retry = { .source = &bucket->source, .call = call };
  gssize result = -EIO;
  gint64 deadline = call->deadline ? call->deadline : STOKER_FOREVER;
  while (!bucket->client && !make_client (bucket, deadline) && stoker_source_should_retry (&retry, &result))
    ;
  return bucket->client;
}

gssize
stoker_bucket_conclude (StokerBucket *bucket, gssize result, GError *error)
{
  if (error && result != -ENOENT && result != -ESTALE)
    stoker_source_note_error (&bucket->source, error->message);
  g_clear_error (&error);
  return result;
}

char *
stoker_bucket_key (const StokerBucket *bucket, const char *path)
{
  if (strlen (bucket->prefix) + strlen (path) > STOKER_LONGEST_KEY || !g_utf8_validate (path, -1, NULL))
    return NULL;
  return g_strconcat (bucket->prefix, path, NULL);
}
