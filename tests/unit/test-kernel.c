#include "lib/base/kernel.h"

#define BUILT_ON "\nCONFIG_INIT_ON_ALLOC_DEFAULT_ON=y\n"
#define BUILT_OFF "\n# CONFIG_INIT_ON_ALLOC_DEFAULT_ON is not set\n"

static void
test_page_tails (void)
{
  static const struct {
    const char *release, *cmdline, *config;
    gboolean is_safe;
  } kernels[] = {
    { "7.0.1", "", NULL, TRUE },
    { "6.11.0-9-generic", "", NULL, TRUE },
    { "6.10.7", "", NULL, TRUE },
    { "6.10.6", "", NULL, FALSE },
    { "6.9.12", "", NULL, FALSE },
    { "5.15.166+", "", NULL, TRUE },
    { "5.14.0-427.el9.x86_64", "quiet", BUILT_OFF, FALSE },
    { "5.14.0-427.el9.x86_64", "quiet init_on_alloc=1\n", BUILT_OFF, TRUE },
    { "4.18.0-80.el8.x86_64", "init_on_alloc=1", "\nCONFIG_FUSE_FS=m\n", FALSE },
    { "5.15.0-119-generic", "", BUILT_ON, TRUE },
    { "5.15.0-119-generic", "init-on-alloc=0 quiet", BUILT_ON, FALSE },
    { "5.15.0-119-generic", "", NULL, FALSE },
    { "", "", NULL, FALSE },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (kernels); i++)
    g_assert_cmpint (
        stoker_kernel_would_zero_page_tails (kernels[i].release, kernels[i].cmdline, kernels[i].config), ==,
        kernels[i].is_safe);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/kernel/page-tails", test_page_tails);
  return g_test_run ();
}
