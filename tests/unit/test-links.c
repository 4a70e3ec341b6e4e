#include "cache/model/links.h"

static void
test_links_lead_where_they_do_on_the_source (void)
{
  static const struct {
    const char *path, *target, *seen;
    gboolean leaves;
  } cases[] = {
    { "a/link", "../b/file", "../b/file", FALSE },
    { "link", "/nfs/set/a", "/mnt/a", FALSE },
    { "link", "/data/a", "/mnt/a", FALSE },
    { "link", "/mnt/a", "/mnt/a", FALSE },
    { "link", "../set/a", "/mnt/a", FALSE },
    { "link", "/nfs/set2/a", "/nfs/set2/a", TRUE },
    { "link", "/nfs/set/../other", "/nfs/set/../other", TRUE },
    { "a/link", "../../blobs/x", "/nfs/blobs/x", TRUE },
    { "link", "b/../../x", "/nfs/set/b/../../x", TRUE },
  };
  const StokerPlaces places = { "/nfs/set", "/data", "/mnt", NULL };
  for (gsize i = 0; i < G_N_ELEMENTS (cases); i++) {
    gboolean leaves = !cases[i].leaves;
    g_autofree char *seen = stoker_link_translate (&places, cases[i].path, cases[i].target, &leaves);
    g_assert_cmpstr (seen, ==, cases[i].seen);
    g_assert_cmpint (leaves, ==, cases[i].leaves);
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/links/links-lead-where-they-do-on-the-source",
                   test_links_lead_where_they_do_on_the_source);
  return g_test_run ();
}
