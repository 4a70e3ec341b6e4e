/* One HTTP exchange at a time for each caller, with no retries and no redirects.
 *
 * libcurl is loaded at the first use: with the thirty libraries that it needs, it would slow the start of
 * every command. So it is also always the system's own, with the system's certificates. */
#pragma once

#include "cache/source/s3/client/client.h"
#include "lib/base/base.h"

typedef struct StokerHttp StokerHttp;

/* Counted with stoker_box_acquire(), and never changed. */
typedef struct {
  char *id, *secret;
  char *token;       /* may be NULL */
  gint64 expires_at; /* on the wall clock, or 0 */
  guint64 holder;    /* see stoker_s3_client_holder() */
} StokerS3Keys;

typedef struct {
  const char *method;
  const char *url; /* with @keys, its path and query are in the canonical form of Signature Version 4 */
  const char *headers[3]; /* "Name: value", or NULL */
  const char *body;       /* of a POST */
  const StokerS3Keys
      *keys; /* sign it in @region, for STS if it has a body and otherwise for S3; may be NULL */
  const char *region;
  gboolean is_direct; /* past any proxy */
  guint8 *buffer;     /* takes the body of a success, if not NULL */
  gsize size;
  gint64 patience; /* for how long next to nothing may arrive */
  gint64 deadline; /* from when that is at most a second */
} StokerHttpRequest;

typedef enum {
  STOKER_HTTP_COMPLETE,
  STOKER_HTTP_BROKEN,   /* no connection, a reset or a body cut short: it may pass */
  STOKER_HTTP_STALLED,  /* that too may pass */
  STOKER_HTTP_TOO_LONG, /* more came than there is room for */
  STOKER_HTTP_HOPELESS, /* such as a bad certificate */
} StokerHttpOutcome;

enum { STOKER_REGION_SIZE = 64 };

/* A header that is absent or too long leaves its member empty, or at -1. */
typedef struct {
  StokerHttpOutcome outcome;
  char problem[400]; /* unless complete */
  int status;        /* 0 until all headers have come */
  gint64 length, modified, date;
  char etag[STOKER_S3_ETAG_SIZE], range[80], region[STOKER_REGION_SIZE];
  char moved_to[256]; /* only the host, because the rest may hold a signature */
  gsize received;     /* in the request's buffer */
  GString *text;      /* any other body; never NULL after an exchange */
} StokerHttpReply;

/* @ca_bundle is a file or directory that replaces the system's certificates, or NULL. */
StokerHttp *stoker_http_new (const char *ca_bundle, GError **error);
void stoker_http_free (StokerHttp *http);

/* Any thread. @reply is zeroed, or that of an earlier exchange. */
void stoker_http_exchange (StokerHttp *http, const StokerHttpRequest *request, StokerHttpReply *reply);

static inline void
stoker_http_reply_clear (StokerHttpReply *reply)
{
  if (reply->text)
    g_string_free (reply->text, TRUE);
  *reply = (StokerHttpReply){ 0 };
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerHttpReply, stoker_http_reply_clear)
