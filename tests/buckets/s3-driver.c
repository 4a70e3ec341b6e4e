/* Lets a test call the S3 client: s3-driver BUCKET [--unsigned | --profile NAME | --endpoint-url URL].
 *
 * It prints a line of JSON about the client, and then answers each line of JSON that it reads. Keys go both
 * ways with %XX for odd bytes. */
#include <jansson.h>
#include <stdio.h>

#include "cache/source/s3/client/client.h"
#include "lib/base/parallel.h"

static StokerS3Client *client;

static const char *
text_of (const json_t *order, const char *name)
{
  return json_string_value (json_object_get (order, name));
}

static gint64
number_of (const json_t *order, const char *name)
{
  return json_integer_value (json_object_get (order, name));
}

static json_t *
escaped (const char *key)
{
  g_autofree char *text = g_uri_escape_string (key, "/", FALSE);
  return json_string (text);
}

static json_t *
describe (const char *key, const StokerS3Object *object)
{
  return json_pack ("{so sI sI ss}", "key", escaped (key), "size", (json_int_t)object->size, "mtime",
                    (json_int_t)object->mtime, "etag", object->etag);
}

static int
list (const json_t *order, const StokerCall *call, const char *key, json_t *answer, GError **error)
{
  StokerS3Query query = { key, text_of (order, "delimiter"), text_of (order, "start_after"),
                          text_of (order, "token"), number_of (order, "max_keys") };
  g_autoptr (StokerS3Page) page = NULL;
  int result = stoker_s3_list (client, call, &query, &page, error);
  if (result < 0)
    return result;
  json_t *items = json_array (), *prefixes = json_array ();
  for (guint i = 0; i < page->items->len; i++) {
    const StokerS3Item *item = &g_array_index (page->items, StokerS3Item, i);
    json_array_append_new (items, describe (item->key, &item->object));
  }
  for (guint i = 0; i < page->prefixes->len; i++)
    json_array_append_new (prefixes, escaped (page->prefixes->pdata[i]));
  json_object_update_new (answer, json_pack ("{so so ss? si}", "items", items, "prefixes", prefixes, "token",
                                             page->token, "with_nul", page->with_nul));
  return 0;
}

/* @answer may be NULL. */
static gssize
carry_out (const json_t *order, json_t *answer, GError **error)
{
  g_autofree char *key = g_uri_unescape_string (text_of (order, "key"), NULL);
  gint64 time = number_of (order, "ms") * STOKER_MS;
  StokerCall call = { NULL, time ? stoker_now () + time : 0 };
  if (g_str_equal (text_of (order, "do"), "list"))
    return list (order, &call, key, answer, error);

  StokerS3Object object = { 0 };
  gsize size = number_of (order, "size");
  g_autofree guint8 *buffer = g_malloc (size);
  gssize result = size ? stoker_s3_get (client, &call, key, text_of (order, "etag"),
                                        number_of (order, "offset"), buffer, size, &object, error)
                       : stoker_s3_head (client, &call, key, &object, error);
  if (result >= 0 && answer) {
    g_autofree char *digest = g_compute_checksum_for_data (G_CHECKSUM_MD5, buffer, result);
    json_object_update_new (answer, describe (key, &object));
    json_object_set_new (answer, "md5", json_string (digest));
  }
  return result;
}

static gboolean
take_turn (gsize index, void *order, GError **error)
{
  return carry_out (order, NULL, error) >= 0;
}

static void
print (json_t *answer, const GError *error)
{
  json_object_set_new (answer, "error", error ? json_string (error->message) : json_null ());
  json_object_set_new (answer, "holder",
                       json_integer (client ? (json_int_t)stoker_s3_client_holder (client) : 0));
  json_dumpf (answer, stdout, 0);
  puts ("");
  fflush (stdout);
  json_decref (answer);
}

static void
obey (json_t *order)
{
  g_autoptr (GError) error = NULL;
  json_t *answer = json_object ();
  gsize times = number_of (order, "times");
  gssize result = times ? stoker_parallel (times, number_of (order, "threads"), take_turn, order, &error) - 1
                        : carry_out (order, answer, &error);
  StokerS3Counts counts = stoker_s3_client_counts (client);
  json_object_update_new (answer, json_pack ("{sI si si si si si si}", "result", (json_int_t)result, "lists",
                                             (int)counts.lists, "gets", (int)counts.gets, "heads",
                                             (int)counts.heads, "retries", (int)counts.retries, "slow_downs",
                                             (int)counts.slow_downs, "depth", counts.depth));
  print (answer, error);
}

int
main (int count, char **words)
{
  const char *flag = count > 2 ? words[2] : "";
  StokerS3Options options = { .bucket = words[1],
                              .endpoint_url = g_str_equal (flag, "--endpoint-url") ? words[3] : NULL,
                              .profile = g_str_equal (flag, "--profile") ? words[3] : NULL,
                              .is_unsigned = g_str_equal (flag, "--unsigned") };
  g_autoptr (GError) error = NULL;
  if (!(client = stoker_s3_client_new (&options, &error))) {
    print (json_object (), error);
    return 0;
  }
  print (json_pack ("{ss ss ss}", "endpoint", stoker_s3_client_endpoint (client), "identity",
                    stoker_s3_client_identity (client), "origin", stoker_s3_client_origin (client)),
         NULL);
  for (json_t *order; (order = json_loadf (stdin, JSON_DISABLE_EOF_CHECK, NULL)); json_decref (order))
    obey (order);
  stoker_s3_client_free (client);
  return 0;
}
