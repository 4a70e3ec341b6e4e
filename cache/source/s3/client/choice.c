/* Chooses the one way in which keys are got. */
#include "cache/source/s3/client/providers-private.h"

#define MOST_ROLES 8 /* in a chain of source_profile */

static gboolean
take (StokerProvider *self, StokerWay way, const char *origin, const char *name)
{
  self->way = way;
  self->origin = g_strconcat (origin, name, NULL);
  return TRUE;
}

static StokerProvider *
new_provider (StokerProfile *profile, const StokerEndpoint *endpoint, StokerHttp *http)
{
  StokerProvider *self = g_new0 (StokerProvider, 1);
  *self = (StokerProvider){ .profile = profile, .endpoint = endpoint, .http = http };
  return self;
}

/* The setting with which the profile asks for a way that we lack, or NULL. Tools that sign on write a
 * credential_process beside their settings, which gives the same rights. */
static const char *
unsupported_setting (const StokerProfile *profile)
{
  static const char *const settings[] = { "sso_session", "sso_start_url", "sso_account_id", "login_session" };
  if (stoker_profile_get (profile, NULL, "role_arn"))
    return stoker_profile_get (profile, NULL, "mfa_serial") ? "mfa_serial" : NULL;
  if (stoker_profile_get (profile, NULL, "credential_process")
      && !stoker_profile_has_keys (profile->credentials))
    return NULL;
  for (gsize i = 0; i < G_N_ELEMENTS (settings); i++)
    if (stoker_profile_get (profile, NULL, settings[i]))
      return settings[i];
  return NULL;
}

static gboolean
has_container (const StokerProfile *profile)
{
  return stoker_profile_get (profile, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", NULL)
         || stoker_profile_get (profile, "AWS_CONTAINER_CREDENTIALS_FULL_URI", NULL);
}

static gboolean
has_instance (const StokerProfile *profile)
{
  return !stoker_profile_is_true (profile, "AWS_EC2_METADATA_DISABLED", NULL);
}

static gboolean choose_in_profile (StokerProvider *self, guint depth, GError **error);

static gboolean
choose_signer (StokerProvider *self, const char *subject, guint depth, GError **error)
{
  const char *name = stoker_profile_get (self->profile, NULL, "source_profile");
  const char *place = stoker_profile_get (self->profile, NULL, "credential_source");
  if (!name == !place)
    return stoker_fail (error, STOKER_ERROR_USAGE, subject,
                        "role_arn needs either source_profile or credential_source");
  if (depth == MOST_ROLES)
    return stoker_fail (error, STOKER_ERROR_USAGE, subject, "source_profile leads round in a circle");
  StokerProfile *profile = stoker_profile_load (name ? name : self->profile->name, error);
  if (!profile)
    return FALSE;
  StokerProvider *signer = self->signer = new_provider (profile, self->endpoint, self->http);

  /* As in AWS's tools, a source's keys go before its role, so a profile may be its own source. */
  if (name && (stoker_profile_has_keys (profile->credentials) || stoker_profile_has_keys (profile->config)))
    return take (signer, STOKER_WAY_PROFILE, "profile ", name);
  if (name)
    return choose_in_profile (signer, depth + 1, error)
           || (!*error
               && stoker_fail (error, STOKER_ERROR_USAGE, subject, "its source_profile %s has no credentials",
                               name));
  if (!g_ascii_strcasecmp (place, "Environment"))
    return take (signer, STOKER_WAY_ENVIRONMENT, "the environment", NULL);
  if (!g_ascii_strcasecmp (place, "EcsContainer") && has_container (profile))
    return take (signer, STOKER_WAY_CONTAINER, "the container endpoint", NULL);
  if (!g_ascii_strcasecmp (place, "Ec2InstanceMetadata") && has_instance (profile))
    return take (signer, STOKER_WAY_INSTANCE, "the instance metadata service", NULL);
  return stoker_fail (error, STOKER_ERROR_USAGE, subject,
                      "credential_source %s is unknown, or not available here", place);
}

/* Leaves @error, which is not NULL, unset if the profile configures no credentials. */
static gboolean
choose_in_profile (StokerProvider *self, guint depth, GError **error)
{
  const StokerProfile *profile = self->profile;
  if (stoker_profile_get (profile, NULL, "web_identity_token_file"))
    return take (self, STOKER_WAY_WEB_IDENTITY, "the web identity of profile ", profile->name);
  g_autofree char *subject = g_strconcat ("profile ", profile->name, NULL);
  const char *setting = unsupported_setting (profile);
  if (setting)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject,
                        "%s is not supported; use another profile with \"credential_process = aws configure "
                        "export-credentials --profile %s\"",
                        setting, profile->name);
  if (stoker_profile_get (profile, NULL, "role_arn"))
    return choose_signer (self, subject, depth, error)
           && take (self, STOKER_WAY_ROLE, "the role of ", subject);
  if (stoker_profile_has_keys (profile->credentials))
    return take (self, STOKER_WAY_PROFILE, subject, NULL);
  if (stoker_profile_get (profile, NULL, "credential_process"))
    return take (self, STOKER_WAY_PROCESS, "the credential_process of ", subject);
  return stoker_profile_has_keys (profile->config) && take (self, STOKER_WAY_PROFILE, subject, NULL);
}

static gboolean
choose (StokerProvider *self, gboolean is_forced, GError **error)
{
  const StokerProfile *profile = self->profile;
  if (!is_forced
      && (stoker_profile_get (profile, "AWS_ACCESS_KEY_ID", NULL)
          || stoker_profile_get (profile, "AWS_SECRET_ACCESS_KEY", NULL)))
    return take (self, STOKER_WAY_ENVIRONMENT, "the environment", NULL);
  if (choose_in_profile (self, 0, error) || *error)
    return !*error;
  if ((self->uses_variables =
           !is_forced && stoker_profile_get (profile, "AWS_WEB_IDENTITY_TOKEN_FILE", NULL)))
    return take (self, STOKER_WAY_WEB_IDENTITY, "the web identity", NULL);
  if (has_container (profile))
    return take (self, STOKER_WAY_CONTAINER, "the container endpoint", NULL);
  self->is_last_resort = TRUE;
  return has_instance (profile) && take (self, STOKER_WAY_INSTANCE, "the instance metadata service", NULL);
}

void
stoker_provider_say_none_found (const StokerProvider *self, const GError *last, GError **error)
{
  stoker_fail (error, STOKER_ERROR_FAILED, "no credentials",
               "none in AWS_ACCESS_KEY_ID or profile %s; a public bucket needs --no-sign-request%s%s%s",
               self->profile->name, last ? " (" : "", last ? last->message : "", last ? ")" : "");
}

StokerProvider *
stoker_provider_choose (StokerProfile *profile, gboolean is_forced, const StokerEndpoint *endpoint,
                        StokerHttp *http, GError **error)
{
  StokerProvider *self = new_provider (profile, endpoint, http);
  GError *failure = NULL;
  if (choose (self, is_forced, &failure))
    return self;
  if (failure)
    g_propagate_error (error, failure);
  else
    stoker_provider_say_none_found (self, NULL, error);
  stoker_provider_free (self);
  return NULL;
}

void
stoker_provider_free (StokerProvider *provider)
{
  g_clear_pointer (&provider->signer, stoker_provider_free);
  stoker_profile_free (provider->profile);
  g_free (provider->origin);
  g_free (provider->role);
  g_free (provider);
}

const char *
stoker_provider_origin (const StokerProvider *provider)
{
  return provider->origin;
}
