#include "cache/source/s3/client/refusal.h"

#include "cache/source/s3/client/endpoint.h"
#include "cache/source/s3/client/xml.h"

#define LARGEST_SKEW_SECONDS (15 * 60)
#define LONGEST_MESSAGE 300

/* Where a cause ends in "from", the origin of the credentials follows. */
static const struct {
  const char *code;
  int result;
  StokerRemedy remedy;
  const char *cause;
} known[] = {
  { "NoSuchKey", -ENOENT, STOKER_REMEDY_NONE, "no such object" },
  { "KeyTooLongError", -ENAMETOOLONG, STOKER_REMEDY_NONE, "the key is too long" },
  { "NoSuchBucket", -EIO, STOKER_REMEDY_NONE, "no such bucket" },
  { "InvalidBucketName", -EIO, STOKER_REMEDY_NONE, "no bucket can have this name" },
  { "InvalidObjectState", -ENODATA, STOKER_REMEDY_NONE,
    "the object is archived, and must be restored first" },
  { "InvalidAccessKeyId", -EACCES, STOKER_REMEDY_OTHER_KEYS,
    "the server does not know the access key ID from" },
  { "SignatureDoesNotMatch", -EACCES, STOKER_REMEDY_OTHER_KEYS, "wrong secret access key from" },
  { "ExpiredToken", -EACCES, STOKER_REMEDY_OTHER_KEYS, "expired session token from" },
  { "TokenRefreshRequired", -EACCES, STOKER_REMEDY_OTHER_KEYS, "expired session token from" },
  { "InvalidToken", -EACCES, STOKER_REMEDY_OTHER_KEYS, "wrong session token from" },
  { "InvalidTokenId", -EACCES, STOKER_REMEDY_OTHER_KEYS, "wrong session token from" },
  { "SlowDown", -EIO, STOKER_REMEDY_SLOW_DOWN, "the server keeps asking for fewer requests" },
  { "RequestTimeout", -EIO, STOKER_REMEDY_RETRY, "the server gave up waiting" },
};

void
stoker_refusal_set (StokerRefusal *refusal, int result, StokerRemedy remedy, const char *format, ...)
{
  refusal->result = result;
  refusal->remedy = remedy;
  va_list arguments;
  va_start (arguments, format);
  g_vsnprintf (refusal->line, sizeof refusal->line, format, arguments);
  va_end (arguments);
}

gboolean
stoker_reply_may_pass (const StokerHttpReply *reply)
{
  if (reply->outcome != STOKER_HTTP_COMPLETE)
    return reply->outcome == STOKER_HTTP_BROKEN || reply->outcome == STOKER_HTTP_STALLED;
  return reply->status == 408 || reply->status == 429 || (reply->status >= 500 && reply->status != 501);
}

char *
stoker_reply_describe (const StokerHttpReply *reply, const char *secret, const char *token)
{
  if (reply->outcome != STOKER_HTTP_COMPLETE)
    return g_strdup (reply->problem);
  /* The other elements of an error repeat the request, and its token. */
  g_autofree char *code = stoker_s3_xml_find (reply->text, "Code");
  g_autofree char *message = stoker_s3_xml_find (reply->text, "Message");
  if (!code && !message && *reply->text->str
      && !strpbrk (reply->text->str, "<{")) /* as when TLS was expected */
    message = g_strndup (reply->text->str, strcspn (reply->text->str, "\r\n"));
  GString *line = g_string_new (NULL);
  g_string_printf (line, "HTTP %d%s%s%s%s", reply->status, code ? " " : "", code ? code : "",
                   message ? ": " : "", message ? message : "");
  if (token && *token)
    g_string_replace (line, token, "...", 0);
  if (secret && *secret)
    g_string_replace (line, secret, "...", 0);
  return g_string_free (g_string_truncate (line, LONGEST_MESSAGE), FALSE);
}

/* Returns FALSE if the region is not at fault. Some servers name theirs in every error, so that alone says
 * nothing. */
static gboolean
judge_region (StokerRefusal *refusal, const StokerHttpRequest *request, const StokerHttpReply *reply,
              const char *code, const char *words)
{
  static const char *const codes[] = { "AuthorizationHeaderMalformed", "IllegalLocationConstraintException",
                                       "InvalidRegion", "PermanentRedirect", NULL };
  gboolean is_blamed = code && g_strv_contains (codes, code);
  if (!is_blamed && reply->status / 100 != 3 && (reply->status != 400 || code))
    return FALSE;
  g_autofree char *region =
      *reply->region ? g_strdup (reply->region) : stoker_s3_xml_find (reply->text, "Region");
  if (stoker_is_region (region) && !g_str_equal (region, request->region)) {
    g_strlcpy (refusal->region, region, sizeof refusal->region);
    stoker_refusal_set (refusal, -EIO, STOKER_REMEDY_OTHER_REGION,
                        "wrong region: the bucket is in %s, not %s", region, request->region);
  } else if (*reply->moved_to) {
    stoker_refusal_set (
        refusal, -EIO, STOKER_REMEDY_NONE,
        "the server redirects to %s, where credentials do not follow; if you trust it, make it the "
        "endpoint",
        reply->moved_to);
  } else if (is_blamed || reply->status == 301) {
    stoker_refusal_set (
        refusal, -EIO, STOKER_REMEDY_NONE,
        "wrong region: this endpoint does not serve the bucket in %s; check AWS_REGION and the "
        "endpoint (%s)",
        request->region, words);
  } else {
    return FALSE;
  }
  return TRUE;
}

/* Servers differ in their codes for this, but all give their time. */
static gboolean
judge_clock (StokerRefusal *refusal, const StokerHttpRequest *request, const StokerHttpReply *reply,
             const char *code, const char *words)
{
  gint64 ahead = reply->date < 0 ? 0 : g_get_real_time () / STOKER_SECOND - reply->date;
  gboolean is_far =
      request->keys && (reply->status == 400 || reply->status == 403) && ABS (ahead) > LARGEST_SKEW_SECONDS;
  if (is_far)
    stoker_refusal_set (refusal, -EIO, STOKER_REMEDY_NONE,
                        "this machine's clock is %" G_GINT64_FORMAT " minutes %s the server's (%s)",
                        (ABS (ahead) + 30) / 60, ahead > 0 ? "ahead of" : "behind", words);
  else if (!g_strcmp0 (code, "RequestTimeTooSkewed"))
    stoker_refusal_set (refusal, -EIO, STOKER_REMEDY_NONE,
                        "this machine's clock is too far from the server's (%s)", words);
  else
    return FALSE;
  return TRUE;
}

/* A reply to HEAD has no body to tell an expired token from another refusal. */
static void
judge_status (StokerRefusal *refusal, const StokerHttpRequest *request, int status, const char *origin,
              const char *words)
{
  gboolean is_head = g_str_equal (request->method, "HEAD");
  if (status == 404 && is_head)
    stoker_refusal_set (refusal, -ENOENT, STOKER_REMEDY_NONE, "no such object");
  else if (status == 412)
    stoker_refusal_set (refusal, -ESTALE, STOKER_REMEDY_NONE, "the object has been replaced");
  else if ((status == 401 || status == 403) && request->keys)
    stoker_refusal_set (refusal, -EACCES, is_head ? STOKER_REMEDY_OTHER_KEYS : STOKER_REMEDY_NONE,
                        "access denied to the key from %s (%s)", origin, words);
  else if (status == 401 || status == 403)
    stoker_refusal_set (refusal, -EACCES, STOKER_REMEDY_NONE, "access denied without credentials (%s)",
                        words);
  else if (status == 429 || status == 503)
    stoker_refusal_set (refusal, -EIO, STOKER_REMEDY_SLOW_DOWN, "the server is too busy (%s)", words);
  else if (status == 400 && is_head && request->keys)
    stoker_refusal_set (refusal, -EIO, STOKER_REMEDY_OTHER_KEYS, "the server refuses the request (%s)",
                        words);
  else
    stoker_refusal_set (refusal, -EIO, STOKER_REMEDY_NONE, "the server refuses the request (%s)", words);
}

void
stoker_refusal_judge (StokerRefusal *refusal, const StokerHttpRequest *request, const StokerHttpReply *reply,
                      const char *origin)
{
  const StokerS3Keys *keys = request->keys;
  g_autofree char *words =
      stoker_reply_describe (reply, keys ? keys->secret : NULL, keys ? keys->token : NULL);
  gboolean may_pass = stoker_reply_may_pass (reply);
  if (reply->outcome != STOKER_HTTP_COMPLETE) {
    stoker_refusal_set (refusal, -EIO, may_pass ? STOKER_REMEDY_RETRY : STOKER_REMEDY_NONE, "%s", words);
    return;
  }
  g_autofree char *code = stoker_s3_xml_find (reply->text, "Code");
  if (judge_region (refusal, request, reply, code, words))
    return;
  for (gsize i = 0; code && i < G_N_ELEMENTS (known); i++)
    if (g_str_equal (code, known[i].code)) {
      gboolean has_origin = g_str_has_suffix (known[i].cause, " from");
      stoker_refusal_set (refusal, known[i].result, known[i].remedy, "%s%s%s (%s)", known[i].cause,
                          has_origin ? " " : "", has_origin ? origin : "", code);
      return;
    }
  if (may_pass && reply->status != 429 && reply->status != 503)
    stoker_refusal_set (refusal, -EIO, STOKER_REMEDY_RETRY, "the server keeps failing (%s)", words);
  else if (!judge_clock (refusal, request, reply, code, words))
    judge_status (refusal, request, reply->status, origin, words);
}
