/* Gets keys in each of the ways. */
#include "cache/source/s3/client/providers-private.h"

#include <arpa/inet.h>
#include <jansson.h>

#include "cache/source/s3/client/process.h"
#include "cache/source/s3/client/refusal.h"
#include "cache/source/s3/client/sign.h"
#include "cache/source/s3/client/xml.h"
#include "lib/base/box.h"
#include "lib/base/hash.h"

#define ATTEMPTS 3
#define PATIENCE (5 * STOKER_SECOND)

/* Returns NULL, for a function that returns a pointer. */
#define FAIL(self, ...) (stoker_fail (error, STOKER_ERROR_FAILED, (self)->origin, __VA_ARGS__), NULL)

static void
set_role (StokerProvider *self, const char *role)
{
  g_free (self->role);
  self->role = g_strdup (role);
}

/* Keys */

static void
clear_keys (void *data)
{
  StokerS3Keys *keys = data;
  g_free (keys->id);
  g_free (keys->secret);
  g_free (keys->token);
}

void
stoker_s3_keys_unref (StokerS3Keys *keys)
{
  if (keys)
    stoker_box_release (keys, clear_keys);
}

static gboolean
fits_a_header (const char *text)
{
  while (text && g_ascii_isprint (*text))
    text++;
  return !text || !*text;
}

static char *
stripped (const char *text)
{
  return text && *text ? g_strstrip (g_strdup (text)) : NULL;
}

static StokerS3Keys *
make_keys (const StokerProvider *self, const char *id, const char *secret, const char *token,
           const char *expiry, GError **error)
{
  g_autoptr (StokerS3Keys) keys = stoker_box_new (StokerS3Keys);
  *keys = (StokerS3Keys){ stripped (id), stripped (secret), stripped (token), 0, 0 };
  gint64 seconds = 0;
  if (!keys->id || !keys->secret)
    return FAIL (self, "the %s is missing", keys->id ? "secret access key" : "access key ID");
  if (!fits_a_header (keys->id) || !fits_a_header (keys->token))
    return FAIL (self, "the access key ID or the session token holds a character that none has");
  if (expiry && !stoker_s3_parse_time (expiry, &seconds))
    return FAIL (self, "the Expiration is not a time such as 2030-01-01T12:00:00Z");
  keys->expires_at = seconds * STOKER_SECOND;
  return g_steal_pointer (&keys);
}

static const char *
member (const json_t *object, const char *name)
{
  return json_string_value (json_object_get (object, name));
}

/* Jansson's own error would quote the text. */
static StokerS3Keys *
keys_from_json (StokerProvider *self, const GString *text, gboolean is_from_process, GError **error)
{
  json_auto_t *object = json_loadb (text->str, text->len, 0, NULL);
  if (!json_is_object (object))
    return FAIL (self, "the answer is not a JSON object");
  if (is_from_process && json_integer_value (json_object_get (object, "Version")) != 1)
    return FAIL (self, "the answer must have \"Version\": 1");
  if (!is_from_process && member (object, "RoleArn"))
    set_role (self, member (object, "RoleArn"));
  return make_keys (self, member (object, "AccessKeyId"), member (object, "SecretAccessKey"),
                    member (object, is_from_process ? "SessionToken" : "Token"),
                    member (object, "Expiration"), error);
}

/* Keys that are written down */

static StokerS3Keys *
from_environment (StokerProvider *self, GError **error)
{
  const char *token = stoker_profile_get (self->profile, "AWS_SESSION_TOKEN", NULL);
  return make_keys (self, g_getenv ("AWS_ACCESS_KEY_ID"), g_getenv ("AWS_SECRET_ACCESS_KEY"),
                    token ? token : g_getenv ("AWS_SECURITY_TOKEN"), NULL, error);
}

/* The files are read anew, because some tools keep writing fresh keys into them. */
static StokerS3Keys *
from_profile (StokerProvider *self, GError **error)
{
  g_autoptr (StokerProfile) profile = stoker_profile_load (self->profile->name, error);
  if (!profile)
    return NULL;
  GHashTable *file = stoker_profile_has_keys (profile->credentials) ? profile->credentials : profile->config;
  const char *token = g_hash_table_lookup (file, "aws_session_token");
  return make_keys (self, g_hash_table_lookup (file, "aws_access_key_id"),
                    g_hash_table_lookup (file, "aws_secret_access_key"),
                    token ? token : g_hash_table_lookup (file, "aws_security_token"), NULL, error);
}

static StokerS3Keys *
from_process (StokerProvider *self, GError **error)
{
  const char *command = stoker_profile_get (self->profile, NULL, "credential_process");
  g_autoptr (GString) output = stoker_run_credential_process (command, self->origin, error);
  StokerS3Keys *keys = output ? keys_from_json (self, output, TRUE, error) : NULL;
  set_role (self, keys && keys->expires_at ? command : NULL);
  return keys;
}

/* Keys that a service hands out */

/* Returns the body of a success. @secret, which may be NULL, is kept out of the error. */
static GString *
ask (const StokerProvider *self, StokerHttpRequest request, const char *secret, GError **error)
{
  gboolean is_probe = request.patience != 0;
  request.patience = is_probe ? request.patience : PATIENCE;
  request.deadline = STOKER_FOREVER;
  g_auto (StokerHttpReply) reply = { 0 };
  for (int attempt = 1;; attempt++) {
    stoker_http_exchange (self->http, &request, &reply);
    if (reply.outcome == STOKER_HTTP_COMPLETE && reply.status == 200)
      return g_steal_pointer (&reply.text);
    if (attempt == ATTEMPTS || !stoker_reply_may_pass (&reply) || (is_probe && !reply.status))
      break;
    g_usleep (g_random_int_range (50, 250) * STOKER_MS * attempt);
  }
  g_autofree char *line = stoker_reply_describe (&reply, secret, NULL);
  return FAIL (self, "%s", line);
}

static char *
read_token (const StokerProvider *self, const char *path, GError **error)
{
  g_autoptr (GError) failure = NULL;
  char *token = NULL;
  return g_file_get_contents (path, &token, NULL, &failure) ? g_strstrip (token)
                                                            : FAIL (self, "%s", failure->message);
}

static void
add_field (GString *form, const char *name, const char *value)
{
  if (value) {
    g_string_append_printf (form, "&%s=", name);
    stoker_url_append (form, value, NULL);
  }
}

/* Sends @form to STS, signed with @signer or else vouched for by @token. */
static StokerS3Keys *
assume (StokerProvider *self, GString *form, const char *role, const char *session,
        const StokerS3Keys *signer, const char *token, GError **error)
{
  g_autofree char *base = stoker_endpoint_of_sts (self->endpoint, self->profile, error);
  if (!base)
    return NULL;
  g_autofree char *url =
      g_strconcat (base, strchr (strstr (base, "://") + strlen ("://"), '/') ? "" : "/", NULL);
  add_field (form, "Version", "2011-06-15");
  add_field (form, "RoleArn", role);
  add_field (form, "RoleSessionName", session ? session : "stoker");
  add_field (form, "WebIdentityToken", token);
  StokerHttpRequest request = { .method = "POST",
                                .url = url,
                                .body = form->str,
                                .headers = { "Expect:", STOKER_FORM_TYPE },
                                .keys = signer,
                                .region = self->endpoint->region };
  g_autoptr (GString) xml = ask (self, request, signer ? signer->token : token, error);
  if (!xml)
    return NULL;
  g_autofree char *id = stoker_s3_xml_find (xml, "AccessKeyId"),
                  *secret = stoker_s3_xml_find (xml, "SecretAccessKey");
  g_autofree char *session_token = stoker_s3_xml_find (xml, "SessionToken");
  g_autofree char *expiry = stoker_s3_xml_find (xml, "Expiration");
  g_autofree char *subject = stoker_s3_xml_find (xml, "SubjectFromWebIdentityToken");
  g_autofree char *both = g_strconcat (role, " ", subject, NULL);
  set_role (self, both);
  return make_keys (self, id, secret, session_token, expiry, error);
}

static StokerS3Keys *
from_web_identity (StokerProvider *self, GError **error)
{
  const StokerProfile *profile = self->profile;
  gboolean variables = self->uses_variables;
  const char *role = stoker_profile_get (profile, variables ? "AWS_ROLE_ARN" : NULL, "role_arn");
  const char *session =
      stoker_profile_get (profile, variables ? "AWS_ROLE_SESSION_NAME" : NULL, "role_session_name");
  g_autofree char *path = stoker_profile_get_path (profile, variables ? "AWS_WEB_IDENTITY_TOKEN_FILE" : NULL,
                                                   "web_identity_token_file");
  if (!role)
    return FAIL (self, "there is a token file, but no %s", variables ? "AWS_ROLE_ARN" : "role_arn");
  g_autofree char *token = read_token (self, path, error);
  g_autoptr (GString) form = g_string_new ("Action=AssumeRoleWithWebIdentity");
  return token ? assume (self, form, role, session, NULL, token, error) : NULL;
}

static StokerS3Keys *
from_role (StokerProvider *self, GError **error)
{
  const StokerProfile *profile = self->profile;
  g_autofree char *signer_role = NULL;
  g_autoptr (StokerS3Keys) signer = stoker_provider_fetch (self->signer, &signer_role, error);
  if (!signer)
    return NULL;
  const char *role = stoker_profile_get (profile, NULL, "role_arn");
  const char *session = stoker_profile_get (profile, NULL, "role_session_name");
  g_autoptr (GString) form = g_string_new ("Action=AssumeRole");
  add_field (form, "DurationSeconds", stoker_profile_get (profile, NULL, "duration_seconds"));
  add_field (form, "ExternalId", stoker_profile_get (profile, NULL, "external_id"));
  StokerS3Keys *keys = assume (self, form, role, session, signer, NULL, error);
  /* A policy may name the session, and MinIO gives the signer's own rights whatever the role. */
  g_autofree char *all = g_strconcat (role, " ", signer_role, " ", session, NULL);
  set_role (self, all);
  return keys;
}

/* Without TLS the token may go only to this machine, or to the agents of ECS and EKS. */
static gboolean
is_safe_for_container (GUri *uri)
{
  static const char *const hosts[] = { "localhost",      "::1",          "169.254.170.2",
                                       "169.254.170.23", "fd00:ec2::23", NULL };
  struct in_addr address;
  return g_str_equal (g_uri_get_scheme (uri), "https") || g_strv_contains (hosts, g_uri_get_host (uri))
         || (inet_pton (AF_INET, g_uri_get_host (uri), &address) == 1
             && ntohl (address.s_addr) >> 24 == IN_LOOPBACKNET);
}

static StokerS3Keys *
from_container (StokerProvider *self, GError **error)
{
  const char *path = stoker_profile_get (self->profile, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", NULL);
  g_autofree char *url = path ? g_strconcat ("http://169.254.170.2", path, NULL)
                              : g_strdup (g_getenv ("AWS_CONTAINER_CREDENTIALS_FULL_URI"));
  g_autoptr (GUri) uri = stoker_parse_http_url (url, "the container's URI for credentials", error);
  if (!uri)
    return NULL;
  if (!is_safe_for_container (uri))
    return FAIL (self, "%s is not this machine, so it needs https", g_uri_get_host (uri));

  g_autofree char *file =
      stoker_profile_get_path (self->profile, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", NULL);
  g_autofree char *token =
      file ? read_token (self, file, error) : stripped (g_getenv ("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
  if (file && !token)
    return NULL;
  if (!fits_a_header (token))
    return FAIL (self, "the authorization token holds a character that none has");
  g_autofree char *header = token ? g_strconcat ("Authorization: ", token, NULL) : NULL;
  StokerHttpRequest request = { .method = "GET",
                                .url = url,
                                .headers = { header },
                                .is_direct = g_str_equal (g_uri_get_scheme (uri), "http") };
  g_autoptr (GString) json = ask (self, request, token, error);
  return json ? keys_from_json (self, json, FALSE, error) : NULL;
}

static char *
instance_url (const StokerProvider *self, const char *path, const char *name)
{
  const char *mode = stoker_profile_get (self->profile, "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
                                         "ec2_metadata_service_endpoint_mode");
  const char *base = stoker_profile_get (self->profile, "AWS_EC2_METADATA_SERVICE_ENDPOINT",
                                         "ec2_metadata_service_endpoint");
  if (!base)
    base = mode && !g_ascii_strcasecmp (mode, "ipv6") ? "http://[fd00:ec2::254]" : "http://169.254.169.254";
  return g_strconcat (base, g_str_has_suffix (base, "/") ? "" : "/", "latest/", path, name, NULL);
}

static StokerS3Keys *
from_instance (StokerProvider *self, GError **error)
{
  static const char roles[] = "meta-data/iam/security-credentials/";
  g_autofree char *token_url = instance_url (self, "api/token", NULL),
                  *roles_url = instance_url (self, roles, NULL);
  g_autoptr (GUri) uri = stoker_parse_http_url (token_url, self->origin, error);
  /* Most machines have no such service, and their users should not wait to hear it. */
  const char *timeout =
      stoker_profile_get (self->profile, "AWS_METADATA_SERVICE_TIMEOUT", "metadata_service_timeout");
  gint64 patience =
      STOKER_SECOND * (gint64)CLAMP (g_ascii_strtoll (timeout ? timeout : "", NULL, 10), 1, 600);
  StokerHttpRequest request = { .method = "PUT",
                                .url = token_url,
                                .is_direct = TRUE,
                                .headers = { "X-aws-ec2-metadata-token-ttl-seconds: 300",
                                             "Content-Length: 0" },
                                .patience = self->has_answered ? 0 : patience };
  g_autoptr (GString) token = uri ? ask (self, request, NULL, error) : NULL;
  if (!token)
    return NULL;
  if (!fits_a_header (g_strstrip (token->str)))
    return FAIL (self, "the answer is not a token");
  self->has_answered = TRUE;

  g_autofree char *header = g_strconcat ("X-aws-ec2-metadata-token: ", token->str, NULL);
  request =
      (StokerHttpRequest){ .method = "GET", .url = roles_url, .headers = { header }, .is_direct = TRUE };
  g_autoptr (GString) role = ask (self, request, token->str, error);
  if (!role)
    return NULL;
  g_autofree char *name = g_uri_escape_string (g_strstrip (role->str), "+=,@", FALSE);
  g_autofree char *role_url = instance_url (self, roles, name);
  request.url = role_url;
  g_autoptr (GString) json = ask (self, request, token->str, error);
  set_role (self, name);
  return json ? keys_from_json (self, json, FALSE, error) : NULL;
}

/* Any way */

static guint64
hash_text (const char *text, guint64 seed)
{
  return text ? stoker_hash (text, strlen (text), seed) : seed;
}

/* A command may give anybody's keys, so it names no role. Nor does an ID alone name temporary keys, which
 * some servers give their parent's. */
static guint64
holder_of (const StokerProvider *self, const StokerS3Keys *keys)
{
  if (self->role && self->way != STOKER_WAY_PROCESS)
    return hash_text (self->role, self->signer ? self->signer->holder : 1);
  return self->do_keys_expire ? self->holder : hash_text (keys->token, hash_text (keys->id, 2));
}

StokerS3Keys *
stoker_provider_fetch (StokerProvider *provider, char **role, GError **error)
{
  static StokerS3Keys *(*const ways[]) (StokerProvider *, GError **) = {
    [STOKER_WAY_ENVIRONMENT] = from_environment,
    [STOKER_WAY_PROFILE] = from_profile,
    [STOKER_WAY_PROCESS] = from_process,
    [STOKER_WAY_WEB_IDENTITY] = from_web_identity,
    [STOKER_WAY_ROLE] = from_role,
    [STOKER_WAY_CONTAINER] = from_container,
    [STOKER_WAY_INSTANCE] = from_instance,
  };
  g_autoptr (GError) failure = NULL;
  StokerS3Keys *keys = ways[provider->way](provider, &failure);
  if (!keys) {
    if (provider->is_last_resort && role)
      stoker_provider_say_none_found (provider, failure, error);
    else
      g_propagate_error (error, g_steal_pointer (&failure));
    return NULL;
  }
  keys->holder = provider->holder = holder_of (provider, keys);
  provider->do_keys_expire = keys->expires_at != 0;
  if (role)
    *role = g_strdup (provider->role ? provider->role : keys->token ? provider->origin : keys->id);
  return keys;
}
