#include "cache/source/s3/client/endpoint.h"

#define LOWER_AND_DIGITS G_CSET_a_2_z G_CSET_DIGITS

static gboolean
is_made_of (const char *text, const char *letters, gsize longest)
{
  gsize length = strspn (text, letters);
  return length > 0 && length <= longest && !text[length];
}

gboolean
stoker_is_region (const char *text)
{
  return text && is_made_of (text, LOWER_AND_DIGITS G_CSET_A_2_Z "-_", STOKER_REGION_SIZE - 1);
}

void
stoker_url_append (GString *url, const char *text, const char *kept)
{
  g_string_append_uri_escaped (url, text, kept, FALSE);
}

GUri *
stoker_parse_http_url (const char *url, const char *subject, GError **error)
{
  g_autoptr (GUri) uri = g_uri_parse (url, G_URI_FLAGS_ENCODED, NULL);
  const char *scheme = uri ? g_uri_get_scheme (uri) : "", *host = uri ? g_uri_get_host (uri) : NULL;
  if ((!g_str_equal (scheme, "http") && !g_str_equal (scheme, "https")) || !host || !*host
      || strpbrk (url, " \t\r\n"))
    stoker_fail (error, STOKER_ERROR_USAGE, subject, "must look like https://host or http://host:port");
  else if (g_uri_get_userinfo (uri))
    stoker_fail (error, STOKER_ERROR_USAGE, subject, "may not hold a user or a password");
  else
    return g_steal_pointer (&uri);
  return NULL;
}

/* Takes the first of the places where AWS's tools look. The nested setting is that of the CLI's endpoint
 * plugin, which several providers tell their users to write. */
static const char *
configured_url (const StokerProfile *profile, const char *service)
{
  if (stoker_profile_is_true (profile, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                              "ignore_configured_endpoint_urls"))
    return NULL;
  g_autofree char *upper = g_ascii_strup (service, -1);
  g_autofree char *variable = g_strconcat ("AWS_ENDPOINT_URL_", upper, NULL);
  g_autofree char *name = g_strconcat ("services.", service, ".endpoint_url", NULL);
  const char *url = stoker_profile_get (profile, variable, NULL);
  url = url ? url : stoker_profile_get (profile, "AWS_ENDPOINT_URL", name);
  url = url ? url : stoker_profile_get (profile, NULL, name + strlen ("services."));
  return url ? url : stoker_profile_get (profile, NULL, "endpoint_url");
}

/* Gives @url one spelling, without the scheme's own port, which a signature must leave out. */
static char *
tidy_url (const char *url, gboolean *is_address, GError **error)
{
  g_autoptr (GUri) uri = stoker_parse_http_url (url, "the endpoint URL", error);
  if (!uri)
    return NULL;
  if (g_uri_get_query (uri) || g_uri_get_fragment (uri)) {
    stoker_fail (error, STOKER_ERROR_USAGE, "the endpoint URL", "may not have a query");
    return NULL;
  }
  const char *scheme = g_uri_get_scheme (uri);
  int port = g_uri_get_port (uri), usual = g_str_equal (scheme, "https") ? 443 : 80;
  g_autofree char *host = g_ascii_strdown (g_uri_get_host (uri), -1);
  *is_address = g_hostname_is_ip_address (host);
  char *tidy = g_uri_join (G_URI_FLAGS_ENCODED, scheme, NULL, host, port == usual ? -1 : port,
                           g_uri_get_path (uri), NULL, NULL);
  while (g_str_has_suffix (tidy, "/"))
    tidy[strlen (tidy) - 1] = '\0';
  return tidy;
}

static gboolean
choose_style (StokerEndpoint *endpoint, const StokerProfile *profile, gboolean is_address, GError **error)
{
  const char *style = stoker_profile_get (profile, NULL, "s3.addressing_style"), *bucket = endpoint->bucket;
  gboolean is_auto = !style || g_str_equal (style, "auto");
  if (!is_auto && !g_str_equal (style, "virtual") && !g_str_equal (style, "path"))
    return stoker_fail (error, STOKER_ERROR_USAGE, "addressing_style", "'%s' is not auto, virtual or path",
                        style);
  /* A certificate for *.host does not cover a bucket with a dot in its name. */
  gboolean is_plain = g_str_has_prefix (endpoint->url, "http:");
  gboolean fits = is_made_of (bucket, is_plain ? LOWER_AND_DIGITS "-." : LOWER_AND_DIGITS "-", 63)
                  && *bucket != '-' && !g_str_has_suffix (bucket, "-");
  endpoint->is_host_style =
      fits && !is_address && (is_auto ? !*endpoint->url : g_str_equal (style, "virtual"));
  return TRUE;
}

static gboolean
configure (StokerEndpoint *endpoint, const StokerS3Options *options, const StokerProfile *profile,
           GError **error)
{
  const char *bucket = options->bucket;
  if (!is_made_of (bucket, LOWER_AND_DIGITS G_CSET_A_2_Z "-._:", 255) || *bucket == '.')
    return stoker_fail (error, STOKER_ERROR_USAGE, "the bucket's name",
                        "may hold only letters, digits and -._");
  if (g_str_has_suffix (bucket, "--x-s3"))
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, bucket, "directory buckets are not supported");
  endpoint->bucket = g_strdup (bucket);

  const char *region = stoker_profile_get (profile, "AWS_REGION", NULL);
  region = region ? region : stoker_profile_get (profile, "AWS_DEFAULT_REGION", "region");
  if (region && !stoker_is_region (region))
    return stoker_fail (error, STOKER_ERROR_USAGE, "the region", "'%s' is not a name such as us-east-1",
                        region);
  g_strlcpy (endpoint->region, region ? region : "us-east-1", sizeof endpoint->region);
  endpoint->has_region = region != NULL;
  endpoint->is_fips = stoker_profile_is_true (profile, "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint");
  endpoint->is_dual_stack =
      stoker_profile_is_true (profile, "AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint")
      || stoker_profile_is_true (profile, NULL, "s3.use_dualstack_endpoint");

  const char *url = options->endpoint_url ? options->endpoint_url : configured_url (profile, "s3");
  gboolean is_address = FALSE;
  endpoint->url = url ? tidy_url (url, &is_address, error) : g_strdup ("");
  return endpoint->url && choose_style (endpoint, profile, is_address, error);
}

StokerEndpoint *
stoker_endpoint_new (const StokerS3Options *options, const StokerProfile *profile, GError **error)
{
  StokerEndpoint *endpoint = g_new0 (StokerEndpoint, 1);
  if (!configure (endpoint, options, profile, error))
    g_clear_pointer (&endpoint, stoker_endpoint_free);
  return endpoint;
}

void
stoker_endpoint_free (StokerEndpoint *endpoint)
{
  g_free (endpoint->bucket);
  g_free (endpoint->url);
  g_free (endpoint);
}

static const char *
domain_of (const char *region)
{
  return g_str_has_prefix (region, "cn-")     ? "amazonaws.com.cn"
         : g_str_has_prefix (region, "eusc-") ? "amazonaws.eu"
                                              : "amazonaws.com";
}

GString *
stoker_endpoint_url (const StokerEndpoint *endpoint, const char *region, const char *key)
{
  GString *url = g_string_new (endpoint->url);
  if (!url->len)
    g_string_printf (url, "https://s3%s%s.%s.%s", endpoint->is_fips ? "-fips" : "",
                     endpoint->is_dual_stack ? ".dualstack" : "", region, domain_of (region));
  if (endpoint->is_host_style) {
    gssize host = strstr (url->str, "://") + strlen ("://") - url->str;
    g_string_insert (g_string_insert_c (url, host, '.'), host, endpoint->bucket);
  } else {
    stoker_url_append (g_string_append_c (url, '/'), endpoint->bucket, NULL);
  }
  if (*key || endpoint->is_host_style)
    stoker_url_append (g_string_append_c (url, '/'), key, "/");
  return url;
}

char *
stoker_endpoint_of_sts (const StokerEndpoint *endpoint, const StokerProfile *profile, GError **error)
{
  const char *url = configured_url (profile, "sts");
  gboolean is_address = FALSE;
  return url ? tidy_url (url, &is_address, error)
             : g_strdup_printf ("https://sts.%s.%s", endpoint->region, domain_of (endpoint->region));
}
