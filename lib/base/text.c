#include "lib/base/text.h"

#include "lib/base/base.h"

char *
stoker_text_printable (const char *text)
{
  GString *out = g_string_new (NULL);
  while (*text) {
    gunichar letter = g_utf8_get_char_validated (text, -1);
    if (letter > 0x10ffff || g_unichar_iscntrl (letter)) {
      g_string_append_printf (out, "\\x%02x", (guchar)*text++);
    } else {
      g_string_append_unichar (out, letter);
      text = g_utf8_next_char (text);
    }
  }
  return g_string_free (out, FALSE);
}

/* Splits "1.5 GiB" into 1.5 and "gib". Signs, exponents and hexadecimal are not numbers here. */
static char *
split_quantity (const char *text, double *number)
{
  text += strspn (text, " \t");
  g_autofree char *digits = g_strndup (text, strspn (text, "0123456789."));
  char *end = NULL;
  *number = g_ascii_strtod (digits, &end);
  if (end == digits || *end)
    return NULL;
  return g_strstrip (g_ascii_strdown (text + strlen (digits), -1));
}

gboolean
stoker_size_parse (const char *text, StokerSize *size)
{
  static const char prefixes[] = "kmgtp";
  double number = 0;
  g_autofree char *unit = split_quantity (text, &number);
  if (!unit)
    return FALSE;

  if (g_str_equal (unit, "%")) {
    if (number > 100)
      return FALSE;
    *size = (StokerSize){ .given = TRUE, .relative = TRUE, .fraction = number / 100 };
    return TRUE;
  }

  const char *prefix = *unit ? strchr (prefixes, *unit) : NULL;
  const char *rest = unit;
  if (prefix) {
    number *= (double)(STOKER_KIB << (10 * (prefix - prefixes)));
    rest += unit[1] == 'i' ? 2 : 1;
  }
  if ((*rest && !g_str_equal (rest, "b")) || number >= 0x1p62)
    return FALSE;
  *size = (StokerSize){ .given = TRUE, .bytes = (guint64)number };
  return TRUE;
}

guint64
stoker_size_resolve (const StokerSize *size, guint64 whole, guint64 fallback)
{
  if (!size->given)
    return fallback;
  return size->relative ? (guint64)(size->fraction * (double)whole) : size->bytes;
}

char *
stoker_size_format (guint64 bytes)
{
  static const char *const units[] = { "KiB", "MiB", "GiB", "TiB", "PiB" };
  if (bytes < STOKER_KIB)
    return g_strdup_printf ("%u B", (guint)bytes);
  guint power = MIN ((g_bit_storage (bytes) - 1) / 10, G_N_ELEMENTS (units));
  return g_strdup_printf ("%.1f %s", (double)bytes / (double)((guint64)1 << 10 * power), units[power - 1]);
}

gboolean
stoker_duration_parse (const char *text, gint64 *microseconds)
{
  static const struct {
    const char *unit;
    double seconds;
  } units[] = { { "", 1 },   { "ms", 0.001 }, { "s", 1 },    { "sec", 1 },
                { "m", 60 }, { "min", 60 },   { "h", 3600 }, { "d", 86400 } };
  const double longest_seconds = 3650 * 86400.0;
  double number = 0;
  g_autofree char *unit = split_quantity (text, &number);

  for (gsize i = 0; unit && i < G_N_ELEMENTS (units); i++) {
    if (g_str_equal (unit, units[i].unit) && number * units[i].seconds <= longest_seconds) {
      *microseconds = (gint64)(number * units[i].seconds * STOKER_SECOND);
      return TRUE;
    }
  }
  return FALSE;
}

guint
stoker_text_distance (const char *a, const char *b)
{
  gsize length = strlen (b);
  g_autofree guint *row = g_new (guint, length + 1);
  for (gsize j = 0; j <= length; j++)
    row[j] = j;
  for (; *a; a++) {
    guint diagonal = row[0]++;
    for (gsize j = 1; j <= length; j++) {
      guint replace = diagonal + (*a != b[j - 1]);
      diagonal = row[j];
      row[j] = MIN (replace, MIN (row[j], row[j - 1]) + 1);
    }
  }
  return row[length];
}
