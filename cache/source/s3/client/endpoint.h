/* Where requests go. An endpoint never changes; the region may, so it is passed in. */
#pragma once

#include "cache/source/s3/client/http.h"
#include "cache/source/s3/client/profile.h"

typedef struct {
  char *bucket;
  char *url;                       /* as configured, without a slash at its end; "" for AWS itself */
  char region[STOKER_REGION_SIZE]; /* the one to try first */
  gboolean has_region;             /* that one was configured */
  gboolean is_host_style, is_fips, is_dual_stack;
} StokerEndpoint;

StokerEndpoint *stoker_endpoint_new (const StokerS3Options *options, const StokerProfile *profile,
                                     GError **error);
void stoker_endpoint_free (StokerEndpoint *endpoint);

/* The URL of @key, which is "" for the bucket. */
GString *stoker_endpoint_url (const StokerEndpoint *endpoint, const char *region, const char *key);
/* The URL of the Security Token Service. */
char *stoker_endpoint_of_sts (const StokerEndpoint *endpoint, const StokerProfile *profile, GError **error);

/* Could @text be a region? Nothing else may become part of a host's name. */
gboolean stoker_is_region (const char *text);
/* Checks that the setting called @subject is an HTTP URL with no password in it. */
GUri *stoker_parse_http_url (const char *url, const char *subject, GError **error);
/* Appends @text with all but letters, digits, -._~ and what is in @kept written as %XX. */
void stoker_url_append (GString *url, const char *text, const char *kept);
