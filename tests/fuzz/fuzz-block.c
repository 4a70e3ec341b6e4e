/* A bigfile block's header and attributes. What parses must come back the same from its own text. */
#include "lib/store/block-text.h"
#include "tests/fuzz/fuzz.h"

static void
check_header (const char *text)
{
  g_autoptr (GArray) files = g_array_new (FALSE, TRUE, sizeof (StokerBlockFile));
  StokerBlockHeader header = { .files = files };
  if (!stoker_block_header_parse (text, &header, "header", NULL))
    return;
  g_autoptr (GString) first = stoker_block_header_format (&header);
  g_assert_true (stoker_block_header_parse (first->str, &header, "header", NULL));
  g_autoptr (GString) second = stoker_block_header_format (&header);
  g_assert_true (g_string_equal (first, second));
}

int
LLVMFuzzerTestOneInput (const uint8_t *data, size_t size)
{
  g_autofree char *text = g_strndup ((const char *)data, size);
  check_header (text);

  g_autoptr (GArray) attributes = stoker_attributes_new ();
  g_autoptr (GArray) again = stoker_attributes_new ();
  stoker_attributes_parse (text, attributes, "attr-v2", NULL);
  stoker_attributes_parse_binary ((const char *)data, size, attributes, "attr", NULL);
  g_autoptr (GString) first = stoker_attributes_format (attributes);
  g_assert_true (stoker_attributes_parse (first->str, again, "attr-v2", NULL));
  g_assert_cmpuint (again->len, ==, attributes->len);
  return 0;
}
