/* Stands in for http.c in a build without libcurl. */
#include "cache/source/s3/client/http.h"

StokerHttp *
stoker_http_new (const char *ca_bundle, GError **error)
{
  g_set_error_literal (
      error, STOKER_ERROR, STOKER_ERROR_UNSUPPORTED,
      "this stoker was built without libcurl, which a bucket needs; build it with -Ds3=enabled");
  return NULL;
}

void
stoker_http_free (StokerHttp *http)
{
}

void
stoker_http_exchange (StokerHttp *http, const StokerHttpRequest *request, StokerHttpReply *reply)
{
  g_assert_not_reached ();
}
