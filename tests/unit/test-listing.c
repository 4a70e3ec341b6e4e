#include "cache/model/listing.h"

static const char *const names[] = { "b", "a", "\xff line\nbreak", "c" };

static void
test_both_orders (void)
{
  g_autoptr (StokerListing) listing = stoker_listing_new (&(StokerAttr){ .ino = 99 });
  for (guint i = 0; i < G_N_ELEMENTS (names); i++)
    stoker_listing_add (listing, names[i])->attr = (StokerAttr){ .ino = i, .mode = i ? S_IFREG : S_IFDIR };
  stoker_listing_seal (listing);

  g_assert_cmpuint (listing->subdirs, ==, 1);
  g_assert_cmpuint (stoker_listing_rank (listing, "c"), ==, 2);
  g_assert_null (stoker_listing_find (listing, "bb"));
  for (guint i = 0; i < G_N_ELEMENTS (names); i++) {
    g_assert_cmpstr (stoker_listing_name (listing, i), ==, names[i]);
    g_assert_cmpuint (stoker_listing_find (listing, names[i])->attr.ino, ==, i);
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/listing/both-orders", test_both_orders);
  return g_test_run ();
}
