/* The URLs of AWS itself, which no other test can reach. Nothing here makes a request. */
#include "cache/source/s3/client/endpoint.h"

static void
expect (const char *bucket, const char *url, const char *name, const char *value, const char *wanted)
{
  g_autoptr (StokerProfile) profile = stoker_profile_load (NULL, NULL);
  if (name)
    g_hash_table_insert (profile->config, g_strdup (name), g_strdup (value));
  StokerEndpoint *endpoint =
      stoker_endpoint_new (&(StokerS3Options){ .bucket = bucket, .endpoint_url = url }, profile, NULL);
  g_autoptr (GString) made = stoker_endpoint_url (endpoint, endpoint->region, "a b/c+~");
  g_assert_true (g_str_has_suffix (made->str, "/a%20b/c%2B~"));
  g_assert_cmpstr (g_string_truncate (made, made->len - strlen ("/a%20b/c%2B~"))->str, ==, wanted);
  stoker_endpoint_free (endpoint);
}

static void
test_aws (void)
{
  expect ("data", NULL, NULL, NULL, "https://data.s3.us-east-1.amazonaws.com");
  expect ("data", NULL, "region", "cn-north-1", "https://data.s3.cn-north-1.amazonaws.com.cn");
  expect ("my.data", NULL, "region", "eu-west-3", "https://s3.eu-west-3.amazonaws.com/my.data");
  expect ("Old_Data", NULL, NULL, NULL, "https://s3.us-east-1.amazonaws.com/Old_Data");
  expect ("data", NULL, "s3.addressing_style", "path", "https://s3.us-east-1.amazonaws.com/data");
  expect ("data", NULL, "use_fips_endpoint", "True", "https://data.s3-fips.us-east-1.amazonaws.com");
  expect ("data", NULL, "use_dualstack_endpoint", "true",
          "https://data.s3.dualstack.us-east-1.amazonaws.com");
}

static void
test_others (void)
{
  expect ("data", "HTTPS://S3.Example:443/", NULL, NULL, "https://s3.example/data");
  expect ("data", "http://s3.example:9000/gate//", NULL, NULL, "http://s3.example:9000/gate/data");
  expect ("data", "https://s3.example", "s3.addressing_style", "virtual", "https://data.s3.example");
  expect ("data", "http://[::1]:9000", "s3.addressing_style", "virtual", "http://[::1]:9000/data");
}

int
main (int count, char **words)
{
  g_auto (GStrv) names = g_listenv ();
  for (char **name = names; *name; name++)
    if (g_str_has_prefix (*name, "AWS_"))
      g_unsetenv (*name);
  g_setenv ("AWS_CONFIG_FILE", "/dev/null", TRUE);
  g_setenv ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", TRUE);
  g_test_init (&count, &words, NULL);
  g_test_add_func ("/s3-endpoint/aws", test_aws);
  g_test_add_func ("/s3-endpoint/others", test_others);
  return g_test_run ();
}
