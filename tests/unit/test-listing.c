#include "cache/listing.h"

static const char *const names[] = { "b", "a", "\xff line\nbreak", "c" };

static GBytes *
stored_listing (void)
{
  g_autoptr (StokerListing) listing = stoker_listing_new (&(StokerAttr){ .ino = 99 });
  for (guint i = 0; i < G_N_ELEMENTS (names); i++) {
    StokerEntry *entry = stoker_listing_add (listing, names[i]);
    entry->attr = (StokerAttr){ .ino = i, .mode = i ? S_IFREG : S_IFDIR };
    entry->bare = i % 2;
  }
  stoker_listing_seal (listing);
  return stoker_listing_serialize (listing);
}

static void
test_round_trip (void)
{
  g_autoptr (GBytes) bytes = stored_listing ();
  g_autoptr (StokerListing) listing = stoker_listing_parse (bytes);
  g_assert_cmpuint (listing->version.ino, ==, 99);
  g_assert_cmpuint (listing->subdirs, ==, 1);
  g_assert_cmpuint (stoker_listing_rank (listing, "c"), ==, 2);
  g_assert_null (stoker_listing_find (listing, "bb"));
  for (guint i = 0; i < G_N_ELEMENTS (names); i++) {
    g_assert_cmpstr (stoker_listing_name (listing, i), ==, names[i]);
    g_assert_cmpuint (stoker_listing_find (listing, names[i])->attr.ino, ==, i);
    g_assert_cmpuint (listing->entries[i].bare, ==, i % 2);
  }
}

/* A cut between entries leaves a shorter listing, which is for the catalog's checksum to catch. */
static void
test_a_cut_inside_an_entry_is_refused (void)
{
  g_autoptr (GBytes) bytes = stored_listing ();
  gsize boundary = sizeof (StokerAttr);
  for (gsize size = 0, entries = 0; size < g_bytes_get_size (bytes); size++) {
    g_autoptr (GBytes) cut = g_bytes_new (g_bytes_get_data (bytes, NULL), size);
    g_autoptr (StokerListing) listing = stoker_listing_parse (cut);
    g_assert_cmpint (listing != NULL, ==, size == boundary);
    if (listing && entries < G_N_ELEMENTS (names))
      boundary += sizeof (StokerAttr) + strlen (names[entries++]) + 2;
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/listing/round-trip", test_round_trip);
  g_test_add_func ("/listing/a-cut-inside-an-entry-is-refused", test_a_cut_inside_an_entry_is_refused);
  return g_test_run ();
}
