#include "lib/base/base.h"
#include "lib/base/lines.h"
#include "lib/base/text.h"

#include <sys/mman.h>

#define BYTES(text) text, sizeof (text) - 1

static void
test_sizes (void)
{
  static const struct {
    const char *text;
    guint64 bytes;
  } good[] = { { "0", 0 },
               { "17B", 17 },
               { "512M", 512 * STOKER_MIB },
               { "1.5G", 1536 * STOKER_MIB },
               { "2GiB", 2 * STOKER_GIB },
               { " 2 gb ", 2 * STOKER_GIB },
               { "25%", 250 } };
  static const char *const bad[] = {
    "", "G", "-1", "1e3", "0x10", "1,5G", "1.2.3", "101%", "5X", "9999999P"
  };
  StokerSize size;
  for (gsize i = 0; i < G_N_ELEMENTS (good); i++) {
    g_assert_true (stoker_size_parse (good[i].text, &size));
    g_assert_cmpuint (stoker_size_resolve (&size, 1000, 1), ==, good[i].bytes);
  }
  for (gsize i = 0; i < G_N_ELEMENTS (bad); i++)
    g_assert_false (stoker_size_parse (bad[i], &size));
  g_autofree char *shown = stoker_size_format (1536 * STOKER_MIB);
  g_assert_cmpstr (shown, ==, "1.5 GiB");
}

static void
test_durations (void)
{
  static const struct {
    const char *text;
    gint64 ms;
  } good[] = { { "0", 0 }, { "0.5", 500 }, { "200ms", 200 }, { "5 min", 300000 }, { "1H", 3600000 } };
  static const char *const bad[] = { "", "s", "-1", "1h30m", "inf", "99999d" };
  gint64 duration = 0;
  for (gsize i = 0; i < G_N_ELEMENTS (good); i++) {
    g_assert_true (stoker_duration_parse (good[i].text, &duration));
    g_assert_cmpint (duration, ==, good[i].ms * STOKER_MS);
  }
  for (gsize i = 0; i < G_N_ELEMENTS (bad); i++)
    g_assert_false (stoker_duration_parse (bad[i], &duration));
}

static GStrv
lines_of (const char *data, gsize length, GError **error)
{
  stoker_autofd int fd = memfd_create ("lines", 0);
  g_assert_cmpint (write (fd, data, length), ==, length);
  g_autofree char *path = g_strdup_printf ("/proc/self/fd/%d", fd);
  return stoker_lines_read (path, STOKER_MIB, error);
}

static void
test_lines_that_are_refused (void)
{
  g_autoptr (GError) too_large = NULL, cut_short = NULL;
  g_autofree char *large = g_strnfill (STOKER_MIB + 1, 'x');
  g_auto (GStrv) largest = lines_of (large, STOKER_MIB, NULL);
  g_assert_cmpuint (strlen (largest[0]), ==, STOKER_MIB);
  g_assert_null (lines_of (large, STOKER_MIB + 1, &too_large));
  g_assert_true (g_str_has_suffix (too_large->message, "larger than the limit of 1 MiB"));
  g_assert_null (lines_of (BYTES ("\xff\xfex\0y"), &cut_short));
  g_assert_nonnull (strstr (cut_short->message, "UTF-16"));
}

static void
test_lines (void)
{
  static const struct {
    const char *data;
    gsize length;
    const char *joined;
  } cases[] = {
    { BYTES (""), "" },
    { BYTES ("x\n\ny"), "x||y" },
    { BYTES ("\xef\xbb\xbfx\r\ny\r\n"), "x|y" },
    { BYTES ("x\ry\r"), "x|y" },
    { BYTES ("x\ny\0z\0"), "x\ny|z" },
    { BYTES ("\xff\xfex\0\r\0\n\0y\0"), "x|y" },
    { BYTES ("\xfe\xff\0x\0\n\0y"), "x|y" },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (cases); i++) {
    g_auto (GStrv) lines = lines_of (cases[i].data, cases[i].length, NULL);
    g_autofree char *joined = g_strjoinv ("|", lines);
    g_assert_cmpstr (joined, ==, cases[i].joined);
  }
}

static void
test_printable_text (void)
{
  g_autofree char *shown = stoker_text_printable ("é\n\x1b[2J\xff\xc3");
  g_assert_cmpstr (shown, ==, "é\\x0a\\x1b[2J\\xff\\xc3");
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/text/sizes", test_sizes);
  g_test_add_func ("/text/durations", test_durations);
  g_test_add_func ("/text/lines", test_lines);
  g_test_add_func ("/text/lines-that-are-refused", test_lines_that_are_refused);
  g_test_add_func ("/text/printable-text", test_printable_text);
  return g_test_run ();
}
