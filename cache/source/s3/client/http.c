/* Each caller drives a multi handle of its own, which keeps one connection. No thread stands between the
 * socket and the caller's buffer, and decryption spreads over as many processors as there are callers. */
#include "cache/source/s3/client/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <fcntl.h>

#include "cache/source/s3/client/sign.h"
#include "cache/source/s3/client/trust.h"
#include "cache/source/s3/client/xml.h"
#include "lib/base/test-hook.h"

#define OLDEST_LIBCURL 0x074400 /* 7.68 */
#define LONGEST_TEXT (32 * STOKER_MIB)
#define LEAST_PROGRESS STOKER_KIB
#define RECEIVE_SIZE (256 * STOKER_KIB)

/* clang-format off */
#define FUNCTIONS(X) \
  X (global_init) X (version_info) X (getdate) X (slist_append) X (slist_free_all) \
  X (easy_init) X (easy_reset) X (easy_setopt) X (easy_strerror) X (easy_cleanup) \
  X (multi_init) X (multi_add_handle) X (multi_perform) X (multi_poll) X (multi_info_read) \
  X (multi_remove_handle) X (multi_cleanup)
/* clang-format on */

/* Written once, by load_libcurl(). */
static struct {
#define DECLARE(name) __typeof__ (curl_##name) *(name);
  FUNCTIONS (DECLARE)
  void *library;
  gboolean can_sign;
  char *failure;
} curl;

typedef struct Connection {
  struct Connection *next;
  CURLM *multi;
  CURL *easy;
  char error[CURL_ERROR_SIZE];
} Connection;

struct StokerHttp {
  char *ca_file, *ca_directory; /* at most one */
  StokerTrust *trust;           /* may be NULL */

  pthread_mutex_t lock; /* innermost; guards idle */
  Connection *idle;     /* the last used comes first, as the likeliest to be still open */
};

typedef struct {
  const StokerHttpRequest *request;
  StokerHttpReply *reply;
  int status;
  guint64 progress;
  StokerTrust *trust;
  gboolean shares_trust;
  void *tls_context; /* held, of a new connection that does not */
} Exchange;

/* OpenSSL would free its tables in exit(), under threads that are still in a request. */
static void
forbid_cleanup_at_exit (void *library)
{
  enum { OPENSSL_INIT_NO_ATEXIT = 0x80000 };
  int (*init) (guint64 options, const void *settings) = dlsym (library, "OPENSSL_init_crypto");
  if (init)
    init (OPENSSL_INIT_NO_ATEXIT, NULL);
}

static void
load_libcurl (void)
{
  void *library = dlopen ("libcurl.so.4", RTLD_NOW);
  g_autofree char *why = library ? NULL : g_strdup (dlerror ());
  if (!library && !(library = dlopen ("libcurl-gnutls.so.4", RTLD_NOW))) {
    curl.failure = g_strdup_printf ("a bucket needs libcurl; install libcurl4 or libcurl (%s)", why);
    return;
  }
  forbid_cleanup_at_exit (library);
  gboolean has_all = TRUE;
#define FIND(name) has_all &= (curl.name = dlsym (library, "curl_" #name)) != NULL;
  FUNCTIONS (FIND)
  guint version = has_all ? curl.version_info (CURLVERSION_NOW)->version_num : 0;
  if (version < OLDEST_LIBCURL)
    curl.failure = g_strdup ("a bucket needs libcurl 7.68 or later");
  else if (curl.global_init (CURL_GLOBAL_DEFAULT) != CURLE_OK)
    curl.failure = g_strdup ("libcurl fails to start");
  curl.library = library;
  curl.can_sign = stoker_libcurl_signs_right (version) && !STOKER_TEST_HOOK ("STOKER_TEST_OLD_LIBCURL");
}

StokerHttp *
stoker_http_new (const char *ca_bundle, GError **error)
{
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once (&once, load_libcurl);
  if (curl.failure) {
    g_set_error_literal (error, STOKER_ERROR, STOKER_ERROR_UNSUPPORTED, curl.failure);
    return NULL;
  }
  if (ca_bundle && access (ca_bundle, R_OK) != 0) {
    stoker_fail_errno (error, ca_bundle, "cannot read the CA bundle", errno);
    return NULL;
  }
  StokerHttp *http = g_new0 (StokerHttp, 1);
  http->trust = stoker_trust_new (curl.library, curl.version_info (CURLVERSION_NOW)->ssl_version);
  if (ca_bundle)
    *(g_file_test (ca_bundle, G_FILE_TEST_IS_DIR) ? &http->ca_directory : &http->ca_file) =
        g_strdup (ca_bundle);
  return http;
}

static void
connection_free (Connection *connection)
{
  curl.easy_cleanup (connection->easy);
  if (connection->multi)
    curl.multi_cleanup (connection->multi);
  g_free (connection);
}

void
stoker_http_free (StokerHttp *http)
{
  while (http->idle) {
    Connection *connection = http->idle;
    http->idle = connection->next;
    connection_free (connection);
  }
  g_clear_pointer (&http->trust, stoker_trust_free);
  g_free (http->ca_file);
  g_free (http->ca_directory);
  g_free (http);
}

/* Returns NULL for want of memory or descriptors. */
static Connection *
take_connection (StokerHttp *http)
{
  {
    STOKER_LOCK_GUARD (&http->lock);
    Connection *kept = http->idle;
    if (kept) {
      http->idle = kept->next;
      return kept;
    }
  }
  Connection *connection = g_new0 (Connection, 1);
  connection->multi = curl.multi_init ();
  connection->easy = curl.easy_init ();
  if (!connection->multi || !connection->easy)
    g_clear_pointer (&connection, connection_free);
  return connection;
}

static void
keep_connection (StokerHttp *http, Connection *connection)
{
  curl.easy_reset (connection->easy);
  STOKER_LOCK_GUARD (&http->lock);
  connection->next = http->idle;
  http->idle = connection;
}

/* Replies */

static void
copy_whole (char *to, gsize room, const char *text)
{
  if (g_strlcpy (to, text, room) >= room)
    *to = '\0';
}

static void
note_header (StokerHttpReply *reply, const char *name, const char *value)
{
  if (!g_ascii_strcasecmp (name, "content-length")) {
    g_ascii_string_to_signed (value, 10, 0, G_MAXINT64, &reply->length, NULL);
  } else if (!g_ascii_strcasecmp (name, "content-range")) {
    copy_whole (reply->range, sizeof reply->range, value);
  } else if (!g_ascii_strcasecmp (name, "etag")) {
    stoker_s3_parse_etag (value, reply->etag);
  } else if (!g_ascii_strcasecmp (name, "last-modified")) {
    reply->modified = curl.getdate (value, NULL);
  } else if (!g_ascii_strcasecmp (name, "date")) {
    reply->date = curl.getdate (value, NULL);
  } else if (!g_ascii_strcasecmp (name, "x-amz-bucket-region")) {
    copy_whole (reply->region, sizeof reply->region, value);
  } else if (!g_ascii_strcasecmp (name, "location")) {
    g_autofree char *host = NULL;
    if (g_uri_split (value, G_URI_FLAGS_ENCODED, NULL, NULL, &host, NULL, NULL, NULL, NULL, NULL) && host)
      copy_whole (reply->moved_to, sizeof reply->moved_to, host);
  }
}

static size_t
on_header (const char *bytes, size_t one, size_t length, void *data)
{
  Exchange *exchange = data;
  if (exchange->reply->status)
    return length; /* a trailer */
  g_autofree char *line = g_strndup (bytes, length);
  char *colon = strchr (g_strchomp (line), ':'), *space = strchr (line, ' ');
  if (g_str_has_prefix (line, "HTTP/") && space) {
    exchange->status = (int)g_ascii_strtoull (space, NULL, 10);
  } else if (colon) {
    *colon = '\0';
    note_header (exchange->reply, line, g_strchug (colon + 1));
  } else if (!*line && exchange->status >= 200) {
    exchange->reply->status = exchange->status;
    exchange->progress += LEAST_PROGRESS;
  }
  return length;
}

static size_t
on_body (const char *bytes, size_t one, size_t length, void *data)
{
  Exchange *exchange = data;
  const StokerHttpRequest *request = exchange->request;
  StokerHttpReply *reply = exchange->reply;
  gboolean is_data = request->buffer && reply->status / 100 == 2;
  if (length > (is_data ? request->size - reply->received : LONGEST_TEXT - reply->text->len)) {
    reply->outcome = STOKER_HTTP_TOO_LONG;
    return 0;
  }
  if (is_data) {
    memcpy (request->buffer + reply->received, bytes, length);
    reply->received += length;
  } else {
    g_string_append_len (reply->text, bytes, (gssize)length);
  }
  exchange->progress += length;
  return length;
}

static void
note_failure (StokerHttpReply *reply, CURLcode code, const char *detail)
{
  const char *cause = "the connection broke";
  reply->outcome = STOKER_HTTP_BROKEN;
  switch (code) {
  case CURLE_COULDNT_RESOLVE_PROXY:
  case CURLE_COULDNT_RESOLVE_HOST:
  case CURLE_COULDNT_CONNECT:
    cause = "cannot reach the server";
    break;
  case CURLE_SSL_CONNECT_ERROR:
    cause = "cannot start TLS";
    break;
  case CURLE_PEER_FAILED_VERIFICATION:
    cause = "the server's certificate is not trusted (AWS_CA_BUNDLE names the authorities to trust)";
    reply->outcome = STOKER_HTTP_HOPELESS;
    break;
  case CURLE_SSL_CACERT_BADFILE:
    cause = "cannot load the certificates to trust (set AWS_CA_BUNDLE, or install ca-certificates)";
    /* This is also how a want of descriptors shows. */
    reply->outcome = stoker_has_spare_descriptors () ? STOKER_HTTP_HOPELESS : STOKER_HTTP_BROKEN;
    break;
  case CURLE_UNSUPPORTED_PROTOCOL:
  case CURLE_URL_MALFORMAT:
  case CURLE_NOT_BUILT_IN:
  case CURLE_BAD_FUNCTION_ARGUMENT:
    cause = "cannot speak HTTP with the server";
    reply->outcome = STOKER_HTTP_HOPELESS;
    break;
  default:
    break;
  }
  /* libcurl quotes a proxy's URL that it cannot use, with its password. */
  g_snprintf (reply->problem, sizeof reply->problem, "%s: %s", cause,
              *detail && !strchr (detail, '@') ? detail : curl.easy_strerror (code));
}

/* Requests */

static int
on_socket (void *data, curl_socket_t socket, curlsocktype purpose)
{
  fcntl (socket, F_SETFD, FD_CLOEXEC);
  return CURL_SOCKOPT_OK;
}

static CURLcode
on_tls_context (CURL *easy, void *context, void *data)
{
  Exchange *exchange = data;
  if (exchange->shares_trust) {
    stoker_trust_apply (exchange->trust, context);
  } else {
    stoker_trust_release (exchange->trust, exchange->tls_context, FALSE);
    exchange->tls_context = stoker_trust_hold (exchange->trust, context);
  }
  return CURLE_OK;
}

static void
choose_certificates (const StokerHttp *http, CURL *easy, Exchange *exchange)
{
  if ((exchange->trust = http->trust)) {
    exchange->shares_trust = stoker_trust_is_ready (http->trust);
    curl.easy_setopt (easy, CURLOPT_SSL_CTX_FUNCTION, on_tls_context);
    curl.easy_setopt (easy, CURLOPT_SSL_CTX_DATA, exchange);
  }
  if (exchange->shares_trust) {
    /* Given no place at all, some builds would read the system's bundle. */
    curl.easy_setopt (easy, CURLOPT_CAINFO, NULL);
    curl.easy_setopt (easy, CURLOPT_CAPATH, "/dev/null");
  } else if (http->ca_file || http->ca_directory) {
    curl.easy_setopt (easy, CURLOPT_CAINFO, http->ca_file);
    curl.easy_setopt (easy, CURLOPT_CAPATH, http->ca_directory);
  }
}

static void
add_header (struct curl_slist **headers, const char *line)
{
  if (line && !(*headers = curl.slist_append (*headers, line)))
    g_error ("out of memory");
}

static void
sign (CURL *easy, const StokerHttpRequest *request, struct curl_slist **headers)
{
  const StokerS3Keys *keys = request->keys;
  g_autofree char *token = keys->token ? g_strconcat ("x-amz-security-token: ", keys->token, NULL) : NULL;
  add_header (headers, token);
  add_header (headers, g_str_equal (request->method, "HEAD") ? STOKER_S3_CHECKSUM_MODE : NULL);
  add_header (headers, request->body ? NULL : "x-amz-content-sha256: " STOKER_S3_EMPTY_SHA256);
  if (!request->body && curl.can_sign && stoker_libcurl_sends_id (keys->id)) {
    g_autofree char *scope = g_strconcat ("aws:amz:", request->region, ":s3", NULL);
    curl.easy_setopt (easy, CURLOPT_AWS_SIGV4, scope);
    curl.easy_setopt (easy, CURLOPT_USERNAME, keys->id);
    curl.easy_setopt (easy, CURLOPT_PASSWORD, keys->secret);
  } else {
    g_auto (GStrv) lines = stoker_s3_sign (request, g_get_real_time () / STOKER_SECOND);
    for (char **line = lines; *line; line++)
      add_header (headers, *line);
  }
}

/* Returns the headers, which must outlast the exchange. */
static struct curl_slist *
prepare (const StokerHttp *http, Connection *connection, Exchange *exchange)
{
  const StokerHttpRequest *request = exchange->request;
  CURL *easy = connection->easy;
  *connection->error = '\0';
  curl.easy_setopt (easy, CURLOPT_ERRORBUFFER, connection->error);
  curl.easy_setopt (easy, CURLOPT_URL, request->url);
  curl.easy_setopt (easy, CURLOPT_USERAGENT, "stoker/" STOKER_VERSION);
  curl.easy_setopt (easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
  curl.easy_setopt (easy, CURLOPT_NOSIGNAL, 1L);
  curl.easy_setopt (easy, CURLOPT_BUFFERSIZE, (long)RECEIVE_SIZE);
  curl.easy_setopt (easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl.easy_setopt (easy, CURLOPT_SOCKOPTFUNCTION, on_socket);
  curl.easy_setopt (easy, CURLOPT_HEADERFUNCTION, on_header);
  curl.easy_setopt (easy, CURLOPT_HEADERDATA, exchange);
  curl.easy_setopt (easy, CURLOPT_WRITEFUNCTION, on_body);
  curl.easy_setopt (easy, CURLOPT_WRITEDATA, exchange);
  if (request->is_direct)
    curl.easy_setopt (easy, CURLOPT_PROXY, "");
  choose_certificates (http, easy, exchange);

  struct curl_slist *headers = NULL;
  if (request->body)
    curl.easy_setopt (easy, CURLOPT_POSTFIELDS, request->body);
  else if (g_str_equal (request->method, "HEAD"))
    curl.easy_setopt (easy, CURLOPT_NOBODY, 1L);
  else if (!g_str_equal (request->method, "GET"))
    curl.easy_setopt (easy, CURLOPT_CUSTOMREQUEST, request->method);
  for (gsize i = 0; i < G_N_ELEMENTS (request->headers); i++)
    add_header (&headers, request->headers[i]);
  if (request->keys)
    sign (easy, request, &headers);
  curl.easy_setopt (easy, CURLOPT_HTTPHEADER, headers);
  return headers;
}

static void
drive (Connection *connection, Exchange *exchange)
{
  const StokerHttpRequest *request = exchange->request;
  StokerHttpReply *reply = exchange->reply;
  gint64 heard_at = stoker_now ();
  int running = 0, queued = 0;
  while (curl.multi_perform (connection->multi, &running) == CURLM_OK && running) {
    gint64 now = stoker_now ();
    if (exchange->progress >= LEAST_PROGRESS) {
      exchange->progress = 0;
      heard_at = now;
    }
    gint64 end = MIN (heard_at + request->patience, MAX (request->deadline, heard_at + STOKER_SECOND));
    if (now >= end) {
      reply->outcome = STOKER_HTTP_STALLED;
      g_snprintf (reply->problem, sizeof reply->problem, "the server has been silent for %d s",
                  (int)((now - heard_at) / STOKER_SECOND));
      return;
    }
    curl.multi_poll (connection->multi, NULL, 0, (int)((end - now) / STOKER_MS) + 1, NULL);
  }
  const CURLMsg *message = curl.multi_info_read (connection->multi, &queued);
  if (reply->outcome == STOKER_HTTP_TOO_LONG)
    g_strlcpy (reply->problem, "the reply is too long", sizeof reply->problem);
  else if (!message || message->data.result != CURLE_OK)
    note_failure (reply, message ? message->data.result : CURLE_OUT_OF_MEMORY, connection->error);
  else if (!reply->status)
    note_failure (reply, CURLE_GOT_NOTHING, "the headers were cut short");
}

void
stoker_http_exchange (StokerHttp *http, const StokerHttpRequest *request, StokerHttpReply *reply)
{
  stoker_http_reply_clear (reply);
  *reply = (StokerHttpReply){ .length = -1, .modified = -1, .date = -1, .text = g_string_new (NULL) };
  Connection *connection = take_connection (http);
  if (!connection) {
    note_failure (reply, CURLE_COULDNT_CONNECT, "out of memory or descriptors");
    return;
  }
  Exchange exchange = { .request = request, .reply = reply };
  struct curl_slist *headers = prepare (http, connection, &exchange);
  curl.multi_add_handle (connection->multi, connection->easy);
  drive (connection, &exchange);
  curl.multi_remove_handle (connection->multi, connection->easy);
  keep_connection (http, connection);
  curl.slist_free_all (headers);
  stoker_trust_release (http->trust, exchange.tls_context, reply->status != 0);
}
