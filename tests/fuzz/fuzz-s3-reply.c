/* What an S3 server sends: listings, errors, ETags and times. */
#include "cache/source/s3/client/refusal.h"
#include "cache/source/s3/client/xml.h"
#include "tests/fuzz/fuzz.h"

int
LLVMFuzzerTestOneInput (const uint8_t *data, size_t size)
{
  g_auto (StokerHttpReply) reply = { .status = 400,
                                     .date = -1,
                                     .text = g_string_new_len ((const char *)data, (gssize)size) };
  g_autoptr (StokerS3Page) page = NULL;
  int result = stoker_s3_parse_page (reply.text, &page);
  g_assert_true (page ? result == 0 : result == -EAGAIN || result == -EPROTO);
  for (guint i = 0; page && i < page->items->len; i++) {
    const StokerS3Item *item = &g_array_index (page->items, StokerS3Item, i);
    g_assert_nonnull (item->key);
    g_assert_cmpuint (item->object.size, <=, G_MAXINT64);
    g_assert_null (strpbrk (item->object.etag, "\"\r\n"));
  }

  /* The line never repeats a secret, and the region can be part of a host's name. */
  StokerS3Keys keys = { "id", "SECRET", "TOKEN", 0, 0 };
  StokerHttpRequest request = { .method = "GET", .keys = &keys, .region = "us-east-1" };
  StokerRefusal refusal = { 0 };
  stoker_refusal_judge (&refusal, &request, &reply, "here");
  g_assert_cmpint (refusal.result, <, 0);
  g_assert_true (*refusal.region
                 || (!strstr (refusal.line, keys.secret) && !strstr (refusal.line, keys.token)));
  g_assert_null (strpbrk (refusal.region, "./:@"));
  return 0;
}
