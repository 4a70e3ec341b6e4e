#include "cache/source/s3/client/credentials.h"

#include "lib/base/box.h"
#include "lib/base/thread.h"
#include "lib/base/trace.h"

#define RENEWAL_LEAD (15 * 60 * STOKER_SECOND)
#define SHORTEST_PAUSE (STOKER_SECOND / 2)
#define LONGEST_PAUSE (16 * STOKER_SECOND)

struct StokerS3Credentials {
  StokerProvider *provider; /* used by the renewer alone */
  char *identity;
  _Atomic guint64 holder; /* that of the keys, for those who take no lock */

  pthread_mutex_t lock; /* guards the rest; never held while the provider is asked */
  pthread_cond_t renewed;
  StokerS3Keys *keys;
  gint64 renew_at; /* on the wall clock, which also runs while the machine sleeps */
  gboolean is_renewing;
  gint64 pause, asked_at; /* the pause grows for as long as the provider has nothing new */
  char *failure;          /* of the last renewal, or NULL */
};

static gboolean
has_expired (const StokerS3Keys *keys)
{
  return keys->expires_at && keys->expires_at <= g_get_real_time ();
}

static gboolean
are_same (const StokerS3Keys *a, const StokerS3Keys *b)
{
  return g_str_equal (a->id, b->id) && g_str_equal (a->secret, b->secret) && !g_strcmp0 (a->token, b->token);
}

/* A service may hand out the same keys until shortly before their end, so it is asked at each half of what is
 * left. */
static void
adopt_locked (StokerS3Credentials *credentials, StokerS3Keys *keys)
{
  stoker_s3_keys_unref (credentials->keys);
  credentials->keys = keys;
  credentials->holder = keys->holder;
  gint64 left = keys->expires_at - g_get_real_time ();
  credentials->renew_at =
      keys->expires_at ? keys->expires_at - CLAMP (left / 2, 0, RENEWAL_LEAD) : G_MAXINT64;
}

StokerS3Credentials *
stoker_s3_credentials_new (StokerProvider *provider, GError **error)
{
  g_autofree char *role = NULL;
  StokerS3Keys *keys = stoker_provider_fetch (provider, &role, error);
  if (!keys) {
    stoker_provider_free (provider);
    return NULL;
  }
  StokerS3Credentials *credentials = g_new0 (StokerS3Credentials, 1);
  credentials->provider = provider;
  credentials->identity = g_compute_checksum_for_string (G_CHECKSUM_SHA256, role, -1);
  credentials->identity[32] = '\0';
  adopt_locked (credentials, keys);
  return credentials;
}

static void
await_renewal_locked (StokerS3Credentials *credentials, gint64 deadline)
{
  while (credentials->is_renewing && stoker_wait_until (&credentials->renewed, &credentials->lock, deadline))
    ;
}

void
stoker_s3_credentials_free (StokerS3Credentials *credentials)
{
  pthread_mutex_lock (&credentials->lock);
  await_renewal_locked (credentials, STOKER_FOREVER);
  pthread_mutex_unlock (&credentials->lock);
  stoker_provider_free (credentials->provider);
  stoker_s3_keys_unref (credentials->keys);
  g_free (credentials->identity);
  g_free (credentials->failure);
  g_free (credentials);
}

const char *
stoker_s3_credentials_identity (const StokerS3Credentials *credentials)
{
  return credentials->identity;
}

const char *
stoker_s3_credentials_origin (const StokerS3Credentials *credentials)
{
  return stoker_provider_origin (credentials->provider);
}

guint64
stoker_s3_credentials_holder (const StokerS3Credentials *credentials)
{
  return credentials->holder;
}

static void *
renew (void *data)
{
  StokerS3Credentials *credentials = data;
  g_autoptr (GError) error = NULL;
  StokerS3Keys *keys = stoker_provider_fetch (credentials->provider, NULL, &error);
  STOKER_TRACE ("s3: renewing credentials: %s", keys ? "done" : error->message);

  STOKER_LOCK_GUARD (&credentials->lock);
  gboolean is_new = keys && !are_same (keys, credentials->keys);
  credentials->pause = CLAMP (is_new ? 0 : 2 * credentials->pause, SHORTEST_PAUSE, LONGEST_PAUSE);
  credentials->asked_at = stoker_now ();
  g_free (credentials->failure);
  credentials->failure = keys ? NULL : g_strdup (error->message);
  if (keys)
    adopt_locked (credentials, keys);
  credentials->is_renewing = FALSE;
  pthread_cond_broadcast (&credentials->renewed);
  return NULL;
}

/* Does nothing if one is under way, or ended less than @pause ago. */
static void
start_renewal_locked (StokerS3Credentials *credentials, gint64 pause)
{
  if (credentials->is_renewing || (credentials->asked_at && stoker_now () < credentials->asked_at + pause))
    return;
  pthread_t renewer;
  credentials->is_renewing = stoker_thread_try_start (&renewer, NULL, renew, credentials) == 0;
  if (credentials->is_renewing)
    pthread_detach (renewer);
}

/* Keys that come already expired are used all the same. Either this machine's clock is wrong, or the service
 * is in trouble and AWS has extended them; the server will say. */
StokerS3Keys *
stoker_s3_credentials_get (StokerS3Credentials *credentials, gint64 deadline, GError **error)
{
  STOKER_LOCK_GUARD (&credentials->lock);
  if (g_get_real_time () >= credentials->renew_at)
    start_renewal_locked (credentials, credentials->pause);
  if (has_expired (credentials->keys))
    await_renewal_locked (credentials, deadline);
  if (has_expired (credentials->keys) && (credentials->failure || credentials->is_renewing)) {
    stoker_fail (error, STOKER_ERROR_FAILED, "the credentials have expired, and cannot be renewed", "%s",
                 credentials->failure ? credentials->failure : "no answer yet");
    return NULL;
  }
  return stoker_box_acquire (credentials->keys);
}

gboolean
stoker_s3_credentials_replace (StokerS3Credentials *credentials, const StokerS3Keys *keys, gint64 deadline)
{
  STOKER_LOCK_GUARD (&credentials->lock);
  if (are_same (keys, credentials->keys)) {
    start_renewal_locked (credentials, SHORTEST_PAUSE);
    await_renewal_locked (credentials, deadline);
  }
  return !are_same (keys, credentials->keys);
}
