#include "cache/source/s3/client/client.h"

#include "cache/source/s3/client/credentials.h"
#include "cache/source/s3/client/depth.h"
#include "cache/source/s3/client/refusal.h"
#include "cache/source/s3/client/xml.h"
#include "lib/base/test-hook.h"
#include "lib/base/text.h"
#include "lib/base/trace.h"

#define RETRY_TIME (30 * STOKER_SECOND) /* for a call that has no deadline */
#define BACKGROUND_TIME (15 * STOKER_SECOND)
#define FIRST_PAUSE (50 * STOKER_MS)
#define NOTABLE_PAUSE (8 * FIRST_PAUSE) /* a single fault is routine */
#define LONGEST_PAUSE (4 * STOKER_SECOND)
#define FIRST_PATIENCE (5 * STOKER_SECOND) /* doubled after each stall, in case the server is only slow */
#define LONGEST_PATIENCE (80 * STOKER_SECOND)
#define GOOD_PROGRESS                                                                                        \
  (64 * STOKER_KIB) /* after so much, the rest is asked for at once, even past the deadline */

struct StokerS3Client {
  StokerEndpoint *endpoint;
  StokerHttp *http;
  StokerS3Credentials *credentials; /* NULL if requests are not signed */
  void (*note_trouble) (const char *line, void *data);
  void *data;
  gint64 patience;
  StokerDepth depth;
  _Atomic guint64 lists, gets, heads, retries, slow_downs;

  pthread_mutex_t lock; /* innermost; guards region */
  char region[STOKER_REGION_SIZE];
};

void
stoker_s3_keep_directory (void)
{
  g_autofree char *directory = g_get_current_dir ();
  g_setenv (STOKER_PROFILE_DIRECTORY, directory, TRUE);
}

StokerS3Client *
stoker_s3_client_new (const StokerS3Options *options, GError **error)
{
  g_autoptr (StokerS3Client) client = g_new0 (StokerS3Client, 1);
  g_autoptr (StokerProfile) profile = stoker_profile_load (options->profile, error);
  if (!profile)
    return NULL;
  g_autofree char *ca_bundle = stoker_profile_get_path (profile, "AWS_CA_BUNDLE", "ca_bundle");
  if (!(client->http = stoker_http_new (ca_bundle, error))
      || !(client->endpoint = stoker_endpoint_new (options, profile, error)))
    return NULL;
  if (!options->is_unsigned) {
    StokerProvider *provider = stoker_provider_choose (g_steal_pointer (&profile), options->profile != NULL,
                                                       client->endpoint, client->http, error);
    if (!provider || !(client->credentials = stoker_s3_credentials_new (provider, error)))
      return NULL;
  }
  client->note_trouble = options->note_trouble;
  client->data = options->data;
  const char *patience = STOKER_TEST_HOOK ("STOKER_TEST_S3_PATIENCE");
  if (!patience || !stoker_duration_parse (patience, &client->patience))
    client->patience = FIRST_PATIENCE;
  g_strlcpy (client->region, client->endpoint->region, sizeof client->region);
  return g_steal_pointer (&client);
}

void
stoker_s3_client_free (StokerS3Client *client)
{
  g_clear_pointer (&client->credentials, stoker_s3_credentials_free);
  g_clear_pointer (&client->endpoint, stoker_endpoint_free);
  g_clear_pointer (&client->http, stoker_http_free);
  g_free (client);
}

const char *
stoker_s3_client_endpoint (const StokerS3Client *client)
{
  return client->endpoint->url;
}

const char *
stoker_s3_client_identity (const StokerS3Client *client)
{
  return client->credentials ? stoker_s3_credentials_identity (client->credentials) : "anonymous";
}

const char *
stoker_s3_client_origin (const StokerS3Client *client)
{
  return client->credentials ? stoker_s3_credentials_origin (client->credentials) : "--no-sign-request";
}

guint64
stoker_s3_client_holder (const StokerS3Client *client)
{
  return client->credentials ? stoker_s3_credentials_holder (client->credentials) : 0;
}

StokerS3Counts
stoker_s3_client_counts (StokerS3Client *client)
{
  return (StokerS3Counts){ client->lists,   client->gets,       client->heads,
                           client->retries, client->slow_downs, stoker_depth_limit (&client->depth) };
}

/* Attempts */

/* One call, through all its attempts. */
typedef struct {
  StokerS3Client *client;
  const char *key;   /* or the prefix of a listing */
  const char *query; /* only of a listing */
  _Atomic guint64 *count;
  gboolean is_urgent;
  StokerHttpRequest request;
  char region[STOKER_REGION_SIZE];
  StokerS3Keys *keys;

  StokerHttpReply reply;
  StokerRefusal refusal;
  gint64 pause, give_up_at;
  gboolean has_other_keys, has_other_region; /* each remedy is tried once */
} Job;

static void
job_clear (Job *job)
{
  stoker_s3_keys_unref (job->keys);
  stoker_http_reply_clear (&job->reply);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Job, job_clear)

static Job
job_for (StokerS3Client *client, const StokerCall *call, const char *method, const char *key,
         _Atomic guint64 *count)
{
  Job job = { .client = client,
              .key = key,
              .count = count,
              .is_urgent = call->deadline != 0,
              .request = { .method = method,
                           .patience = client->patience,
                           .deadline = call->deadline ? call->deadline : stoker_now () + BACKGROUND_TIME } };
  STOKER_LOCK_GUARD (&client->lock);
  memcpy (job.region, client->region, sizeof job.region);
  return job;
}

/* The server has taken a request in the job's region, so later ones go there at once. */
static void
adopt_region (const Job *job)
{
  StokerS3Client *client = job->client;
  STOKER_LOCK_GUARD (&client->lock);
  if (client->endpoint->has_region && !g_str_equal (client->region, job->region))
    g_message ("s3://%s: the bucket is in region %s, not %s; going on there", client->endpoint->bucket,
               job->region, client->region);
  memcpy (client->region, job->region, sizeof job->region);
}

/* Even a call that is past its deadline gets a moment for each thing that it needs. */
static gint64
end_of_wait (const Job *job)
{
  return MAX (job->request.deadline, stoker_now () + STOKER_SECOND);
}

/* Makes one attempt. Returns FALSE, with the job's refusal set, unless it ends in a whole reply of success.
 */
static gboolean
attempt (Job *job)
{
  StokerS3Client *client = job->client;
  StokerHttpRequest request = job->request;
  gint64 deadline = end_of_wait (job);
  stoker_http_reply_clear (&job->reply);
  guint round = 0;
  if (!stoker_depth_enter (&client->depth, job->is_urgent, deadline, &round)) {
    stoker_refusal_set (&job->refusal, -EIO, STOKER_REMEDY_NONE,
                        "the server keeps asking for fewer requests");
    return FALSE;
  }
  g_autoptr (GError) error = NULL;
  g_clear_pointer (&job->keys, stoker_s3_keys_unref);
  if (client->credentials
      && !(job->keys = stoker_s3_credentials_get (client->credentials, deadline, &error))) {
    stoker_depth_leave (&client->depth, round, FALSE);
    stoker_refusal_set (&job->refusal, -EIO, STOKER_REMEDY_RETRY, "%s", error->message);
    return FALSE;
  }

  g_autoptr (GString) url = stoker_endpoint_url (client->endpoint, job->region, job->query ? "" : job->key);
  request.url = g_string_append (url, job->query ? job->query : "")->str;
  request.keys = job->keys;
  request.region = job->region;
  ++*job->count;
  stoker_http_exchange (client->http, &request, &job->reply);

  gboolean is_success = job->reply.outcome == STOKER_HTTP_COMPLETE && job->reply.status / 100 == 2;
  if (!is_success)
    stoker_refusal_judge (&job->refusal, &request, &job->reply, stoker_s3_client_origin (client));
  gboolean is_too_deep = !is_success && job->refusal.remedy == STOKER_REMEDY_SLOW_DOWN;
  stoker_depth_leave (&client->depth, round, is_too_deep);
  client->slow_downs += is_too_deep;
  if (is_success && job->has_other_region)
    adopt_region (job);
  STOKER_TRACE ("s3: %s %s: %s", request.method, request.url, is_success ? "done" : job->refusal.line);
  return is_success;
}

/* Returns the errno of the job's refusal, and gives its line. */
static int
explain (const Job *job, GError **error)
{
  g_autofree char *subject =
      g_strconcat ("s3://", job->client->endpoint->bucket, *job->key ? "/" : "", job->key, NULL);
  stoker_fail (error, job->refusal.result == -ENOENT ? STOKER_ERROR_NOT_FOUND : STOKER_ERROR_FAILED, subject,
               "%s", job->refusal.line);
  return job->refusal.result;
}

/* The pause is anything up to a bound that doubles, so that callers who failed together do not return
 * together. */
static gboolean
back_off (Job *job)
{
  gint64 now = stoker_now (), deadline = job->request.deadline;
  if (!job->pause)
    job->give_up_at = deadline < STOKER_FOREVER / 2 ? deadline : now + RETRY_TIME;
  if (now >= job->give_up_at)
    return FALSE;
  if (job->reply.outcome == STOKER_HTTP_STALLED)
    job->request.patience = MIN (2 * job->request.patience, LONGEST_PATIENCE);
  job->pause = CLAMP (2 * job->pause, FIRST_PAUSE, LONGEST_PAUSE);
  if (job->client->note_trouble
      && (job->pause >= NOTABLE_PAUSE || job->reply.outcome == STOKER_HTTP_STALLED)) {
    g_autoptr (GError) error = NULL;
    explain (job, &error);
    job->client->note_trouble (error->message, job->client->data);
  }
  gint64 pause = g_random_int_range (0, (gint32)job->pause);
  g_usleep (MIN (pause, job->give_up_at - now));
  return TRUE;
}

/* Applies the refusal's remedy. Returns FALSE if there is none, or no time for it. */
static gboolean
should_retry (Job *job)
{
  gboolean retries = FALSE;
  switch (job->refusal.remedy) {
  case STOKER_REMEDY_NONE:
    break;
  case STOKER_REMEDY_RETRY:
  case STOKER_REMEDY_SLOW_DOWN:
    retries = back_off (job);
    break;
  case STOKER_REMEDY_OTHER_KEYS:
    retries = job->keys && !job->has_other_keys
              && stoker_s3_credentials_replace (job->client->credentials, job->keys, end_of_wait (job));
    job->has_other_keys = TRUE;
    break;
  case STOKER_REMEDY_OTHER_REGION:
    retries = !job->has_other_region;
    job->has_other_region = TRUE;
    memcpy (job->region, job->refusal.region, sizeof job->region);
    break;
  }
  job->client->retries += retries;
  return retries;
}

/* Objects */

/* libcurl would resolve a step of "." or "..", and so ask for another object, or another bucket. */
static gboolean
check_key (Job *job)
{
  g_autofree char *steps = g_strconcat ("/", job->key, "/", NULL);
  if (*job->key && !strstr (steps, "/./") && !strstr (steps, "/../"))
    return TRUE;
  stoker_refusal_set (&job->refusal, -ENOENT, STOKER_REMEDY_NONE, "the key is not a path");
  return FALSE;
}

static StokerS3Object
object_of (const StokerHttpReply *reply, guint64 size)
{
  StokerS3Object object = { .size = size, .mtime = MAX (reply->modified, 0) };
  memcpy (object.etag, reply->etag, sizeof object.etag);
  return object;
}

int
stoker_s3_head (StokerS3Client *client, const StokerCall *call, const char *key, StokerS3Object *object,
                GError **error)
{
  g_auto (Job) job = job_for (client, call, "HEAD", key, &client->heads);
  if (!check_key (&job))
    return explain (&job, error);
  while (!attempt (&job))
    if (!should_retry (&job))
      return explain (&job, error);
  if (job.reply.length < 0) {
    stoker_refusal_set (&job.refusal, -EIO, STOKER_REMEDY_NONE, "the server does not give the object's size");
    return explain (&job, error);
  }
  *object = object_of (&job.reply, job.reply.length);
  return 0;
}

/* Moves @text past @before and the number after it. */
static gboolean
scan_number (const char **text, const char *before, guint64 *number)
{
  gsize skipped = strlen (before);
  if (g_ascii_strncasecmp (*text, before, skipped) != 0 || !g_ascii_isdigit ((*text)[skipped]))
    return FALSE;
  *number = g_ascii_strtoull (*text + skipped, (char **)text, 10);
  return *number <= G_MAXINT64;
}

/* Are the reply's bytes those from @offset, and no more than @size? Gives the size of the whole object. */
static gboolean
has_range (const StokerHttpReply *reply, guint64 offset, gsize size, guint64 *total)
{
  if (reply->outcome == STOKER_HTTP_TOO_LONG)
    return FALSE;
  if (!*reply->range) {
    *total = reply->length;
    return reply->status == 200 && offset == 0 && reply->length >= 0 && *total <= size;
  }
  const char *text = reply->range;
  guint64 first = 0, last = 0;
  return scan_number (&text, "bytes ", &first) && scan_number (&text, "-", &last)
         && scan_number (&text, "/", total) && first == offset && first <= last && last < *total
         && last - first < size && reply->received <= last - first + 1;
}

/* Makes one attempt at the bytes from @offset. Returns how many came, of @version if that has an ETag, or
 * else of the one that it is set to. If they are too few, the job's refusal says why. */
static gsize
read_some (Job *job, guint64 offset, guint8 *buffer, gsize size, StokerS3Object *version)
{
  char range[80], match[STOKER_S3_ETAG_SIZE + 16];
  g_snprintf (range, sizeof range, "Range: bytes=%" G_GUINT64_FORMAT "-%" G_GUINT64_FORMAT, offset,
              offset + size - 1);
  g_snprintf (match, sizeof match, "If-Match: \"%s\"", version->etag);
  job->request.headers[0] = range;
  job->request.headers[1] = *version->etag ? match : NULL;
  job->request.buffer = buffer;
  job->request.size = size;
  gboolean is_whole = attempt (job);
  job->request.headers[0] = job->request.headers[1] = NULL;

  const StokerHttpReply *reply = &job->reply;
  guint64 total = 0;
  if (reply->status / 100 != 2) {
    if (job->refusal.result == -ENOENT && *version->etag)
      stoker_refusal_set (&job->refusal, -ESTALE, STOKER_REMEDY_NONE, "the object has been deleted");
  } else if (*version->etag && *reply->etag && !g_str_equal (version->etag, reply->etag)) {
    stoker_refusal_set (&job->refusal, -ESTALE, STOKER_REMEDY_NONE, "the object has been replaced");
  } else if (!has_range (reply, offset, size, &total)) {
    stoker_refusal_set (&job->refusal, -EIO, STOKER_REMEDY_NONE,
                        "the server ignores the range that was asked for");
  } else {
    StokerS3Object seen = object_of (reply, total);
    if (!*seen.etag)
      memcpy (seen.etag, version->etag, sizeof seen.etag);
    *version = seen;
    if (is_whole)
      stoker_refusal_set (&job->refusal, -EIO, STOKER_REMEDY_RETRY, "the reply was cut short");
    return reply->received;
  }
  return 0;
}

/* Some servers find a range past the end before they look at If-Match, and a shorter successor is not the end
 * of the file. */
static int
confirm_version (Job *job, const StokerCall *call, const char *etag, GError **error)
{
  StokerS3Object now = { 0 };
  int result = stoker_s3_head (job->client, call, job->key, &now, error);
  if (result < 0 || g_str_equal (now.etag, etag))
    return result == -ENOENT ? -ESTALE : result;
  stoker_refusal_set (&job->refusal, -ESTALE, STOKER_REMEDY_NONE, "the object has been replaced");
  return explain (job, error);
}

gssize
stoker_s3_get (StokerS3Client *client, const StokerCall *call, const char *key, const char *etag,
               guint64 offset, guint8 *buffer, gsize size, StokerS3Object *object, GError **error)
{
  g_auto (Job) job = job_for (client, call, "GET", key, &client->gets);
  if (!check_key (&job))
    return explain (&job, error);
  gboolean takes_any = !etag || !*etag;
  StokerS3Object version = { .size = G_MAXUINT64 };
  g_strlcpy (version.etag, takes_any ? "" : etag, sizeof version.etag);

  for (gsize done = 0;;) {
    gsize got = read_some (&job, offset + done, buffer + done, size - done, &version);
    done += got;
    if (job.reply.status == 416 && !done)
      return takes_any ? 0 : confirm_version (&job, call, etag, error);
    if (done == size || offset + done >= version.size) {
      if (object)
        *object = version;
      return (gssize)done;
    }
    /* Only an ETag shows that the rest belongs to what has come. */
    gboolean is_replaced = takes_any && done && job.refusal.result == -ESTALE;
    if (is_replaced || !*version.etag) {
      version = (StokerS3Object){ .size = G_MAXUINT64 };
      done = got = 0;
    }
    if (is_replaced)
      job.refusal.remedy = STOKER_REMEDY_RETRY;
    if (got >= GOOD_PROGRESS && job.refusal.remedy == STOKER_REMEDY_RETRY) {
      job.pause = 0;
      client->retries++;
    } else if (!should_retry (&job)) {
      return explain (&job, error);
    }
  }
}

/* Listings */

static void
add_parameter (GString *query, const char *name, const char *value)
{
  if (value) {
    g_string_append_printf (query, "%c%s=", query->len ? '&' : '?', name);
    stoker_url_append (query, value, NULL);
  }
}

/* Returns FALSE, with the job's refusal set, unless the reply is a page that gets beyond @token. */
static gboolean
read_page (Job *job, const char *token, StokerS3Page **page)
{
  g_autoptr (StokerS3Page) parsed = NULL;
  int result = stoker_s3_parse_page (job->reply.text, &parsed);
  g_autofree char *code = result == -EPROTO ? stoker_s3_xml_find (job->reply.text, "Code") : NULL;
  if (result == -EAGAIN || code) /* A server that fails after its status has gone out says so in the body. */
    stoker_refusal_set (&job->refusal, -EIO, STOKER_REMEDY_RETRY, "the listing was cut short");
  else if (result < 0 || (token && !g_strcmp0 (parsed->token, token)))
    stoker_refusal_set (&job->refusal, -EIO, STOKER_REMEDY_NONE,
                        "the reply is not one of ListObjectsV2; is the endpoint that of an S3 server?");
  else
    return (*page = g_steal_pointer (&parsed)) != NULL;
  return FALSE;
}

int
stoker_s3_list (StokerS3Client *client, const StokerCall *call, const StokerS3Query *query,
                StokerS3Page **page, GError **error)
{
  /* A signature covers the parameters in the order of their names, and libcurl before 8.3 does not sort them.
   */
  g_autoptr (GString) text = g_string_new (NULL);
  g_autofree char *max_keys = query->max_keys ? g_strdup_printf ("%u", query->max_keys) : NULL;
  add_parameter (text, "continuation-token", query->token);
  add_parameter (text, "delimiter", query->delimiter);
  add_parameter (text, "encoding-type", "url");
  add_parameter (text, "list-type", "2");
  add_parameter (text, "max-keys", max_keys);
  add_parameter (text, "prefix", query->prefix ? query->prefix : ""); /* a policy may name the empty one */
  add_parameter (text, "start-after", query->start_after);

  g_auto (Job) job = job_for (client, call, "GET", query->prefix ? query->prefix : "", &client->lists);
  job.query = text->str;
  while (!attempt (&job) || !read_page (&job, query->token, page))
    if (!should_retry (&job))
      return explain (&job, error);
  return 0;
}
