#include "cache/source/s3/client/sign.h"

#include <time.h>

enum { DIGEST_SIZE = 32 };

static char *
signature_of (const char *text, const char *secret, const char *scope)
{
  g_autofree char *first = g_strconcat ("AWS4", secret, NULL);
  g_auto (GStrv) parts = g_strsplit (scope, "/", 0);
  guint8 digest[DIGEST_SIZE];
  const guint8 *key = (const guint8 *)first;
  gsize key_size = strlen (first);
  for (char **part = parts; *part; part++) {
    g_autoptr (GHmac) hmac = g_hmac_new (G_CHECKSUM_SHA256, key, key_size);
    g_hmac_update (hmac, (const guint8 *)*part, -1);
    key = digest;
    key_size = sizeof digest;
    g_hmac_get_digest (hmac, digest, &key_size);
  }
  return g_compute_hmac_for_string (G_CHECKSUM_SHA256, key, key_size, text, -1);
}

GStrv
stoker_s3_sign (const StokerHttpRequest *request, gint64 seconds)
{
  const StokerS3Keys *keys = request->keys;
  const char *authority = strstr (request->url, "://") + strlen ("://"), *target = strchr (authority, '/');
  const char *query = strchr (target, '?');
  g_autofree char *host = g_strndup (authority, target - authority);
  g_autofree char *path = g_strndup (target, strcspn (target, "?"));

  char stamp[sizeof "YYYYMMDDThhmmssZ"];
  time_t now = seconds;
  struct tm fields;
  strftime (stamp, sizeof stamp, "%Y%m%dT%H%M%SZ", gmtime_r (&now, &fields));

  gboolean is_head = g_str_equal (request->method, "HEAD");
  g_autofree char *payload =
      g_compute_checksum_for_string (G_CHECKSUM_SHA256, request->body ? request->body : "", -1);
  g_autofree char *names =
      g_strconcat (request->body ? "content-type;" : "", "host;", is_head ? "x-amz-checksum-mode;" : "",
                   request->body ? "" : "x-amz-content-sha256;", "x-amz-date",
                   keys->token ? ";x-amz-security-token" : "", NULL);
  g_autofree char *token = keys->token ? g_strdup_printf ("x-amz-security-token:%s\n", keys->token) : NULL;
  g_autofree char *canonical = g_strdup_printf (
      "%s\n%s\n%s\n%shost:%s\n%s%sx-amz-date:%s\n%s\n%s\n%s", request->method, path, query ? query + 1 : "",
      request->body ? STOKER_FORM_TYPE "\n" : "", host, is_head ? STOKER_S3_CHECKSUM_MODE "\n" : "",
      request->body ? "" : "x-amz-content-sha256:" STOKER_S3_EMPTY_SHA256 "\n", stamp, token ? token : "",
      names, payload);
  g_autofree char *digest = g_compute_checksum_for_string (G_CHECKSUM_SHA256, canonical, -1);
  g_autofree char *scope =
      g_strdup_printf ("%.8s/%s/%s/aws4_request", stamp, request->region, request->body ? "sts" : "s3");
  g_autofree char *text = g_strdup_printf ("AWS4-HMAC-SHA256\n%s\n%s\n%s", stamp, scope, digest);
  g_autofree char *signature = signature_of (text, keys->secret, scope);

  GStrv lines = g_new0 (char *, 4);
  lines[0] = g_strconcat ("Host: ", host, NULL);
  lines[1] = g_strconcat ("x-amz-date: ", stamp, NULL);
  lines[2] =
      g_strdup_printf ("Authorization: AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                       keys->id, scope, names, signature);
  return lines;
}
