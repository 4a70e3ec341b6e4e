#include "lib/graph/text-column.h"

#include "lib/base/base.h"

#include <math.h>

#define LINE "line %" G_GUINT64_FORMAT
#define LARGEST_EXACT_DOUBLE 9007199254740992.0

typedef enum { FIELD_WORD, FIELD_INTEGER, FIELD_REAL } FieldKind;

typedef union {
  gint64 integer;
  double real;
} Number;

/* 1,234 is more than a thousand in one country, and less than two in the next. */
static gboolean
may_have_thousands (const char *text, char mark)
{
  text += *text == '-' || *text == '+';
  gsize before = strspn (text, "0123456789");
  return *text != '0' && before >= 1 && before <= 3 && text[before] == mark
         && strspn (text + before + 1, "0123456789") == 3 && !text[before + 4];
}

static FieldKind
parse_real (const char *text, Number *number)
{
  char copy[128];
  if (g_strlcpy (copy, text, sizeof copy) >= sizeof copy || strpbrk (text, "xX")
      || may_have_thousands (text, ','))
    return FIELD_WORD;
  char *end = NULL;
  number->real = g_ascii_strtod (g_strdelimit (copy, ",", '.'), &end);
  return end > copy && !*end ? FIELD_REAL : FIELD_WORD;
}

static FieldKind
parse_number (const char *text, Number *number)
{
  const char *digits = text + (*text == '-' || *text == '+');
  const char *at = digits;
  gint64 value = 0;
  for (; g_ascii_isdigit (*at); at++)
    if (__builtin_mul_overflow (value, 10, &value) || __builtin_add_overflow (value, *at - '0', &value))
      return parse_real (text, number);
  if (*at || at == digits)
    return parse_real (text, number);
  number->integer = *text == '-' ? -value : value;
  return FIELD_INTEGER;
}

gboolean
stoker_text_is_numeric (const char *text)
{
  Number number;
  return parse_number (text, &number) != FIELD_WORD || may_have_thousands (text, ',');
}

void
stoker_text_column_free (StokerTextColumn *column)
{
  g_free (column->name);
  g_clear_pointer (&column->values, g_array_unref);
  g_free (column->word.text);
  g_free (column->fraction.text);
  g_free (column->thousands.text);
  g_free (column->negative.text);
  g_free (column);
}

StokerTextColumn *
stoker_text_column_new (const char *name)
{
  StokerTextColumn *column = g_new0 (StokerTextColumn, 1);
  column->name = name ? g_utf8_make_valid (name, -1) : NULL;
  column->values = g_array_new (FALSE, FALSE, sizeof (Number));
  column->blank = TRUE;
  return column;
}

static void
note (StokerTextField *first, guint64 line, const char *text)
{
  if (!first->line)
    *first = (StokerTextField){ line, g_strndup (text, 60) };
}

static void
make_real (StokerTextColumn *column)
{
  Number *numbers = (Number *)column->values->data;
  for (guint i = 0; i < column->values->len; i++)
    numbers[i].real = (double)numbers[i].integer;
  column->real = TRUE;
}

void
stoker_text_column_add (StokerTextColumn *column, const char *text, guint64 line)
{
  column->blank &= !*text;
  if (!column->values)
    return;
  Number number;
  FieldKind kind = parse_number (text, &number);
  if (kind == FIELD_WORD) {
    note (&column->word, line, text);
    g_clear_pointer (&column->values, g_array_unref);
    return;
  }

  double real = kind == FIELD_REAL ? number.real : (double)number.integer;
  if (real < 0)
    note (&column->negative, line, text);
  if (kind == FIELD_REAL && !(fabs (real) <= LARGEST_EXACT_DOUBLE && real == (double)(gint64)real))
    note (&column->fraction, line, text);
  column->has_integer |= kind == FIELD_INTEGER;
  if (kind == FIELD_REAL && may_have_thousands (text, '.'))
    note (&column->thousands, line, text);
  if (kind == FIELD_REAL && !column->real)
    make_real (column);
  if (column->real)
    number.real = real;
  g_array_append_val (column->values, number);
}

gboolean
stoker_text_column_check (const StokerTextColumn *column, const char *path, GError **error)
{
  const StokerTextField *word = &column->word;
  if (!word->line)
    return TRUE;
  if (!*word->text)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, path, LINE " has an empty field", word->line);
  return stoker_fail (error, STOKER_ERROR_DAMAGED, path, LINE ": '%s' %s", word->line, word->text,
                      may_have_thousands (word->text, ',')
                          ? "is ambiguous: write thousands without a comma, and fractions with a point"
                          : "is not a number");
}

gboolean
stoker_text_column_make_index (StokerTextColumn *column, const char *path, const char *what, GError **error)
{
  if (!stoker_text_column_check (column, path, error))
    return FALSE;
  if (column->negative.line)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, path, LINE ": %s is negative, so it is not %s",
                        column->negative.line, column->negative.text, what);
  if (column->thousands.line && column->has_integer)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, path, LINE ": %s is ambiguous: write %s as digits alone",
                        column->thousands.line, column->thousands.text, what);
  if (column->fraction.line)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, path,
                        LINE ": %s is not %s: it is too large, or not a whole number", column->fraction.line,
                        column->fraction.text, what);

  Number *numbers = (Number *)column->values->data;
  for (guint i = 0; column->real && i < column->values->len; i++)
    numbers[i].integer = (gint64)MIN (numbers[i].real, LARGEST_EXACT_DOUBLE);
  column->real = FALSE;
  return TRUE;
}
