#include "lib/base/kernel.h"

#include <string.h>
#include <sys/utsname.h>

/* Distributions number their kernels in their own ways, which makes those look older than they are. */
static gboolean
has_fix (const char *release)
{
  static const guint64 first_stable[][3] = { { 4, 19, 321 }, { 5, 4, 283 }, { 5, 10, 225 }, { 5, 15, 166 },
                                             { 6, 1, 107 },  { 6, 6, 48 },  { 6, 10, 7 } };
  guint64 version[3] = { 0 };
  char *rest = (char *)release;
  for (gsize i = 0; i < G_N_ELEMENTS (version); i++) {
    version[i] = g_ascii_strtoull (rest, &rest, 10);
    if (*rest++ != '.')
      break;
  }
  for (gsize i = 0; i < G_N_ELEMENTS (first_stable); i++)
    if (version[0] == first_stable[i][0] && version[1] == first_stable[i][1])
      return version[2] >= first_stable[i][2];
  return version[0] > 6 || (version[0] == 6 && version[1] >= 11);
}

/* Debian's and Ubuntu's kernels zero every page that they hand out. */
static gboolean
zeroes_new_pages (const char *cmdline, const char *config)
{
  gboolean is_built_in = config && strstr (config, "\nCONFIG_INIT_ON_ALLOC_DEFAULT_ON=y");
  gboolean is_on = is_built_in;
  g_auto (GStrv) words = g_strsplit_set (cmdline, " \n", -1);
  for (char **word = words; *word; word++)
    if (g_str_has_prefix (g_strdelimit (*word, "-", '_'), "init_on_alloc="))
      is_on = g_strv_contains ((const char *[]){ "1", "y", "Y", "on", NULL }, strchr (*word, '=') + 1);
  /* A kernel without the feature ignores the word. */
  return is_on && config && strstr (config, "CONFIG_INIT_ON_ALLOC_DEFAULT_ON");
}

gboolean
stoker_kernel_would_zero_page_tails (const char *release, const char *cmdline, const char *config)
{
  return has_fix (release) || zeroes_new_pages (cmdline, config);
}

gboolean
stoker_kernel_zeroes_page_tails (void)
{
  struct utsname name;
  g_autofree char *cmdline = NULL, *config = NULL;
  if (uname (&name) != 0)
    return FALSE;
  g_autofree char *config_path = g_strconcat ("/boot/config-", name.release, NULL);
  if (g_file_get_contents ("/proc/cmdline", &cmdline, NULL, NULL))
    g_file_get_contents (config_path, &config, NULL, NULL);
  return stoker_kernel_would_zero_page_tails (name.release, cmdline ? cmdline : "", config);
}

static gboolean
is_at_least (const char *release)
{
  struct utsname name;
  return uname (&name) == 0 && strverscmp (name.release, release) >= 0;
}

gboolean
stoker_kernel_caches_whole_links (void)
{
  return is_at_least ("6.14");
}

gboolean
stoker_kernel_shows_waiting_calls (void)
{
  return is_at_least ("5.7");
}
