#include "lib/graph/text-table.h"

#include "lib/base/base.h"
#include "lib/base/lines.h"

#define LINE "line %" G_GUINT64_FORMAT
#define MAX_HEADINGS 20
#define MAX_COLUMNS 1024
#define MAX_LINE (64 * STOKER_KIB)
#define MAX_TRANSPOSED_LINE STOKER_GIB
#define LONG_LINE_ADVICE                                                                                     \
  "give each row its own line, or --edge-shape 2xE for a line of sources and one of targets"

/* A line above the first row of numbers: a title, or the header. */
typedef struct {
  guint64 line;
  GStrv fields;
  char separator;
} Heading;

typedef struct {
  const char *path;
  gboolean transposed;
  guint64 max_rows;
  StokerTextTable *table;
  Heading headings[MAX_HEADINGS];
  guint n_headings;
  GStrv remark;
  guint64 first_line; /* of numbers */

  /* The current line, without the empty fields at its end. */
  guint64 line;
  char **fields;
  guint capacity; /* of @fields, which also has room for a NULL */
  guint n_fields;
  char separator;
} Parser;

/* Splitting */

static gsize
blank_length (const char *text)
{
  if (*text == ' ' || *text == '\t')
    return 1;
  return text[0] == '\xc2' && text[1] == '\xa0' ? 2 : 0;
}

static char *
skip_blanks (char *text)
{
  for (gsize length = 0; (length = blank_length (text));)
    text += length;
  return text;
}

static char *
trim (char *field)
{
  field = skip_blanks (field);
  char *end = field;
  for (char *at = field; *at; at = skip_blanks (at))
    end = ++at;
  *end = '\0';
  if (end - field < 2 || (*field != '"' && *field != '\'') || end[-1] != *field)
    return field;
  end[-1] = '\0';
  return g_strstrip (field + 1);
}

/* What a spreadsheet saves for a formula that failed. As a comment, it would silently take its row along. */
static gboolean
is_cell_error (const char *text)
{
  static const char *const errors[] = { "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!" };
  for (gsize i = 0; i < G_N_ELEMENTS (errors); i++)
    if (g_str_has_prefix (text, errors[i]))
      return TRUE;
  return FALSE;
}

/* Cuts off the comment, and returns the separator. A comma beside semicolons or tabs is a decimal one. */
static char
find_separator (char *line)
{
  static const char by_rank[] = " |,\t;";
  const char *best = by_rank;
  gboolean quoted = FALSE;
  for (char *at = line; *at; at++) {
    quoted ^= *at == '"';
    if (quoted || g_ascii_isalnum (*at))
      continue;
    if (*at == '#' && !is_cell_error (at)) {
      *at = '\0';
      break;
    }
    const char *rank = strchr (by_rank, *at);
    /* A tab before a comment, or beside a comma, only lines things up. */
    if (*at == '\t' && (strchr ("#,", *skip_blanks (at)) || (at > line && strchr (",\t ", at[-1]))))
      continue;
    if (rank && rank > best)
      best = rank;
  }
  return *best;
}

static gboolean
split (Parser *parser, char *line, GError **error)
{
  char *at = skip_blanks (line);
  char separator = parser->separator = find_separator (at);
  guint count = 0;
  parser->n_fields = 0;
  while (*at) {
    if (count == MAX_COLUMNS && !parser->transposed)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path,
                          LINE " has more than %d fields; " LONG_LINE_ADVICE, parser->line, MAX_COLUMNS);
    if (count == parser->capacity)
      parser->fields = g_renew (char *, parser->fields, (gsize)(parser->capacity *= 2) + 1);
    char *field = at;
    gsize gap = 0;
    for (gboolean quoted = FALSE; *at; at++) {
      quoted ^= *at == '"';
      if (!quoted && (gap = separator == ' ' ? blank_length (at) : *at == separator))
        break;
    }
    char *next = skip_blanks (at + gap);
    *at = '\0';
    at = next;
    parser->fields[count++] = field = trim (field);
    if (*field)
      parser->n_fields = count;
  }
  /* NetworkX ends each line with the edge's attributes, even where there are none. */
  if (parser->n_fields && g_str_equal (parser->fields[parser->n_fields - 1], "{}"))
    parser->n_fields--;
  parser->fields[parser->n_fields] = NULL;
  return TRUE;
}

/* Lines */

/* A row may have words in it, and a title numbers. What they begin with, or mostly hold, tells them apart. */
static gboolean
is_heading (const Parser *parser)
{
  guint numbers = 0;
  guint words = 0;
  for (guint i = 0; i < parser->n_fields; i++) {
    const char *field = parser->fields[i];
    if (stoker_text_is_numeric (field))
      numbers++;
    else if (*field && !words && numbers)
      return FALSE;
    else
      words += *field != '\0';
  }
  return words > numbers;
}

static gboolean
fail_without_numbers (const Parser *parser, GError **error)
{
  if (!parser->n_headings)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path, "has no rows");
  const Heading *last = &parser->headings[parser->n_headings - 1];
  g_autofree char *text = g_strjoinv (" ", last->fields);
  return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path,
                      "no row of numbers up to " LINE " ('%.60s'); ids are whole numbers, counted from 0",
                      last->line, text);
}

/* The header is the last heading, if it is as wide as a row. One of another width is a title, unless it is
 * divided as the rows are. A second one of the rows' width may be a row, which must not be lost. */
static gboolean
find_header (const Parser *parser, GStrv *header, GError **error)
{
  if (!parser->n_headings)
    return TRUE;
  const Heading *last = &parser->headings[parser->n_headings - 1];
  guint width = g_strv_length (last->fields);
  if (width != parser->n_fields)
    return width == 1 || last->separator == ' ' || last->separator != parser->separator
           || stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path,
                           LINE " has %u fields, but the header has %u", parser->line, parser->n_fields,
                           width);

  const Heading *above = parser->n_headings > 1 ? last - 1 : NULL;
  if (above && above->line + 1 == last->line && above->separator == last->separator
      && g_strv_length (above->fields) == width)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path,
                        LINE " and the next both have words in place of numbers, and only one can be the "
                             "header; put # before a title",
                        above->line);
  *header = last->fields;
  return TRUE;
}

static gboolean
start_columns (Parser *parser, GError **error)
{
  GStrv header = NULL;
  if (!find_header (parser, &header, error))
    return FALSE;
  for (guint i = 0; i < parser->n_fields; i++)
    g_ptr_array_add (parser->table->columns, stoker_text_column_new (header ? header[i] : NULL));
  if (!header && parser->remark && g_strv_length (parser->remark) == parser->n_fields)
    parser->table->remark = g_steal_pointer (&parser->remark);
  parser->first_line = parser->line;
  return TRUE;
}

static gboolean
fail_on_width (const Parser *parser, guint expected, GError **error)
{
  return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path, LINE " has %u field%s, but " LINE " has %u",
                      parser->line, parser->n_fields, parser->n_fields == 1 ? "" : "s", parser->first_line,
                      expected);
}

static gboolean
add_row (Parser *parser, GError **error)
{
  StokerTextTable *table = parser->table;
  if (parser->n_fields != table->columns->len)
    return fail_on_width (parser, table->columns->len, error);
  if (table->rows++ == parser->max_rows)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path,
                        "has more rows than the limit of %" G_GUINT64_FORMAT, parser->max_rows);
  for (guint i = 0; i < parser->n_fields; i++)
    stoker_text_column_add (table->columns->pdata[i], parser->fields[i], parser->line);
  return TRUE;
}

static gboolean
add_transposed (Parser *parser, GError **error)
{
  StokerTextTable *table = parser->table;
  if (!parser->first_line) {
    parser->first_line = parser->line;
    table->rows = parser->n_fields;
  }
  if (parser->n_fields != table->rows)
    return fail_on_width (parser, table->rows, error);
  if (table->columns->len == MAX_COLUMNS)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path,
                        "has more than %d lines, so it is not a line of sources and one of targets",
                        MAX_COLUMNS);
  StokerTextColumn *column = stoker_text_column_new (NULL);
  g_ptr_array_add (table->columns, column);
  for (guint i = 0; i < parser->n_fields; i++)
    stoker_text_column_add (column, parser->fields[i], parser->line);
  return TRUE;
}

/* These would pass for rows, and give edges that the graph does not have. */
static gboolean
check_first_line (const Parser *parser, const char *line, GError **error)
{
  if (g_ascii_strncasecmp (line, "%%MatrixMarket", 14) == 0)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, parser->path,
                        "a Matrix Market file, whose first row is a size and whose ids count from 1; save "
                        "its entries as a plain list");
  if (g_str_equal (line, ",0,1") || g_str_has_prefix (line, ",0,1,2"))
    return stoker_fail (
        error, STOKER_ERROR_DAMAGED, parser->path,
        "line 1 ('%.60s') may be a row, or the header that pandas makes up; name the columns, "
        "or save with header=False, index=False",
        line);
  return TRUE;
}

/* NumPy and SNAP write their headers as comments. One with a number may be a row that was taken out. */
static void
note_remark (Parser *parser, const char *comment)
{
  g_autofree char *words = g_strdup (comment + strspn (comment, "#%"));
  gboolean are_words = split (parser, words, NULL);
  if (are_words && !parser->n_fields)
    return;
  for (guint i = 0; are_words && i < parser->n_fields; i++)
    are_words = !stoker_text_is_numeric (parser->fields[i]);
  g_strfreev (parser->remark);
  parser->remark = are_words ? g_strdupv (parser->fields) : NULL;
}

static gboolean
parse_line (char *line, guint64 number, void *data, GError **error)
{
  Parser *parser = data;
  parser->line = number;
  if (number == 1 && !check_first_line (parser, line, error))
    return FALSE;
  char first = *skip_blanks (line);
  if (!parser->first_line && (first == '#' || first == '%'))
    note_remark (parser, skip_blanks (line));
  if (first == '%' || *line == '`') /* a comment, or a fence that was pasted along */
    return TRUE;
  if (!split (parser, line, error))
    return FALSE;
  if (!parser->n_fields)
    return TRUE;
  if (parser->first_line || !is_heading (parser)) {
    if (parser->transposed)
      return add_transposed (parser, error);
    return (parser->first_line || start_columns (parser, error)) && add_row (parser, error);
  }
  if (parser->n_headings == MAX_HEADINGS)
    return fail_without_numbers (parser, error);
  parser->headings[parser->n_headings++] = (Heading){ number, g_strdupv (parser->fields), parser->separator };
  return TRUE;
}

StokerTextTable *
stoker_text_table_read (const char *path, gboolean transposed, guint64 max_rows, GError **error)
{
  g_autoptr (StokerTextTable) table = g_new0 (StokerTextTable, 1);
  table->columns = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_text_column_free);
  Parser parser = {
    .path = path, .transposed = transposed, .max_rows = max_rows, .table = table, .capacity = 16
  };
  parser.fields = g_new (char *, parser.capacity + 1);
  gboolean ok = stoker_lines_visit (path, transposed ? MAX_TRANSPOSED_LINE : MAX_LINE,
                                    transposed ? "save the edges as .npy" : LONG_LINE_ADVICE, parse_line,
                                    &parser, error)
                && (table->rows || fail_without_numbers (&parser, error));
  g_free (parser.fields);
  g_strfreev (parser.remark);
  for (guint i = 0; i < parser.n_headings; i++)
    g_strfreev (parser.headings[i].fields);
  return ok ? g_steal_pointer (&table) : NULL;
}

void
stoker_text_table_free (StokerTextTable *table)
{
  g_ptr_array_unref (table->columns);
  g_strfreev (table->remark);
  g_free (table);
}
