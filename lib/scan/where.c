/* A recursive-descent parser that builds the program as it goes.
 *
 * After the first error the parser sees only the end of the text, so every rule returns without checks of
 * its own. */
#include "lib/scan/where.h"

#include "lib/base/base.h"

#include <math.h>

#define EXCERPT_LETTERS 20

typedef struct {
  const char *text;
  const char *at; /* never on a space */
  const StokerColumn *columns;
  guint column_count;
  StokerProgram *program;
  guint depth;
  GError *error;
} Parser;

typedef struct {
  const char *spelling;
  StokerOp op;
  gboolean swapped;
} Operator;

/* In each table, a spelling comes before any that it begins with. */
static const Operator comparisons[] = {
  { "<=", STOKER_OP_AT_MOST, FALSE }, { "≤", STOKER_OP_AT_MOST, FALSE },  { ">=", STOKER_OP_AT_MOST, TRUE },
  { "≥", STOKER_OP_AT_MOST, TRUE },   { "!=", STOKER_OP_UNEQUAL, FALSE }, { "<>", STOKER_OP_UNEQUAL, FALSE },
  { "≠", STOKER_OP_UNEQUAL, FALSE },  { "==", STOKER_OP_EQUAL, FALSE },   { "=", STOKER_OP_EQUAL, FALSE },
  { "<", STOKER_OP_LESS, FALSE },     { ">", STOKER_OP_LESS, TRUE },      { 0 },
};
static const Operator sums[] = {
  { "+", STOKER_OP_ADD, FALSE }, { "-", STOKER_OP_SUBTRACT, FALSE }, { "−", STOKER_OP_SUBTRACT, FALSE }, { 0 }
};
static const Operator products[] = {
  { "*", STOKER_OP_MULTIPLY, FALSE },
  { "//", STOKER_OP_QUOTIENT, FALSE },
  { "/", STOKER_OP_DIVIDE, FALSE },
  { "%", STOKER_OP_REMAINDER, FALSE },
  { 0 },
};
static const Operator functions[] = {
  { "abs", STOKER_OP_ABS, FALSE },   { "floor", STOKER_OP_FLOOR, FALSE }, { "ceil", STOKER_OP_CEIL, FALSE },
  { "sqrt", STOKER_OP_SQRT, FALSE }, { "exp", STOKER_OP_EXP, FALSE },     { "log", STOKER_OP_LOG, FALSE },
  { "min", STOKER_OP_MIN, FALSE },   { "max", STOKER_OP_MAX, FALSE },     { 0 },
};

/* Returns a value to go on with. */
G_GNUC_PRINTF (3, 4)
static StokerValue
fail_at (Parser *parser, const char *place, const char *format, ...)
{
  if (!parser->error) {
    va_list arguments;
    va_start (arguments, format);
    g_autofree char *problem = g_strdup_vprintf (format, arguments);
    va_end (arguments);
    g_autofree char *excerpt = g_utf8_substring (place, 0, MIN (g_utf8_strlen (place, -1), EXCERPT_LETTERS));
    g_autofree char *sight = *place ? g_strdup_printf ("\"%s\"", excerpt) : g_strdup ("the end");
    stoker_fail (&parser->error, STOKER_ERROR_USAGE, "where", "at position %ld (%s): %s",
                 g_utf8_pointer_to_offset (parser->text, place) + 1, sight, problem);
  }
  parser->at += strlen (parser->at);
  return stoker_value_truth (FALSE);
}

static void
advance_to (Parser *parser, const char *place)
{
  const gunichar byte_order_mark = 0xfeff;
  while (g_unichar_isspace (g_utf8_get_char (place)) || g_utf8_get_char (place) == byte_order_mark)
    place = g_utf8_next_char (place);
  parser->at = place;
  if (stoker_program_length (parser->program) > STOKER_WHERE_MAX_STEPS)
    fail_at (parser, place, "more than the limit of %d operations", STOKER_WHERE_MAX_STEPS);
}

static const char *
end_of_word (const char *text)
{
  while (*text == '_' || *text == '.' || g_unichar_isalnum (g_utf8_get_char (text))
         || g_unichar_ismark (g_utf8_get_char (text)))
    text = g_utf8_next_char (text);
  return text;
}

/* Takes a sign, or a whole word in any letter case. */
static gboolean
take (Parser *parser, const char *spelling)
{
  gsize length = strlen (spelling);
  if (g_ascii_strncasecmp (parser->at, spelling, length) != 0
      || (g_ascii_isalpha (*spelling) && end_of_word (parser->at) != parser->at + length))
    return FALSE;
  advance_to (parser, parser->at + length);
  return TRUE;
}

static const Operator *
take_one_of (Parser *parser, const Operator *operators)
{
  while (operators->spelling && !take (parser, operators->spelling))
    operators++;
  return operators->spelling ? operators : NULL;
}

static void
expect (Parser *parser, const char *spelling)
{
  if (!take (parser, spelling))
    fail_at (parser, parser->at, "expected '%s'", spelling);
}

static StokerValue
apply (Parser *parser, StokerOp op, StokerValue a, StokerValue b)
{
  return parser->error ? a : stoker_program_apply (parser->program, op, a, b);
}

static StokerValue
opposite (Parser *parser, StokerValue value)
{
  return apply (parser, STOKER_OP_EQUAL, value, stoker_value_truth (FALSE));
}

static StokerValue
nested (Parser *parser, StokerValue (*rule) (Parser *))
{
  if (parser->depth == STOKER_WHERE_MAX_DEPTH)
    return fail_at (parser, parser->at, "nests too deeply; the limit is %d levels", STOKER_WHERE_MAX_DEPTH);
  parser->depth++;
  StokerValue value = rule (parser);
  parser->depth--;
  return value;
}

static StokerValue parse_or (Parser *parser);

static StokerValue
parse_number (Parser *parser)
{
  const char *start = parser->at, *end = end_of_word (start);
  gboolean is_hex = start[0] == '0' && g_ascii_tolower (start[1]) == 'x';
  if (!is_hex && g_ascii_tolower (end[-1]) == 'e' && (*end == '+' || *end == '-'))
    end = end_of_word (end + 1);
  g_autoptr (GString) digits = g_string_new (NULL);
  for (const char *letter = start; letter < end; letter++)
    if (*letter != '_')
      g_string_append_c (digits, *letter);
  advance_to (parser, end);

  char *stop = NULL;
  errno = 0;
  guint64 whole = g_ascii_strtoull (digits->str, &stop, is_hex ? 16 : 10);
  if (!*stop && errno == 0)
    return stoker_value_whole (whole);
  double real = g_ascii_strtod (digits->str, &stop);
  if (*stop)
    return fail_at (parser, start, "not a number; put a column's name in backquotes");
  return stoker_value_real (real);
}

/* `x[1, 2]` or `x[1][2]`. Returns the item's number in its row. A row of one item needs no index. */
static guint64
parse_index (Parser *parser, const StokerColumn *column, const StokerLoader *loader, const char *start)
{
  guint64 item = 0;
  guint given = 0;
  while (take (parser, "[")) {
    do {
      const char *place = parser->at;
      gboolean from_end = take (parser, "-");
      StokerValue index = g_ascii_isdigit (*parser->at) ? parse_number (parser) : stoker_value_real (0);
      guint64 length = given < column->row_dimensions ? column->row_shape[given] : 0;
      guint64 position = index.literal.integer;
      position = from_end ? length - position : position;
      if (index.type != STOKER_LANE_INT)
        fail_at (parser, place, "expected an index");
      else if (given++ == column->row_dimensions)
        fail_at (parser, place, "too many indices for '%s'", column->name);
      else if (position >= length)
        fail_at (parser, place, "out of range: '%s' has %" G_GUINT64_FORMAT " there", column->name, length);
      item = item * length + position;
    } while (take (parser, ","));
    expect (parser, "]");
  }
  if (given < column->row_dimensions && column->row_bytes != loader->size)
    fail_at (parser, start, "a row of '%s' has %zu values; choose one with %u %s in brackets", column->name,
             column->row_bytes / loader->size, column->row_dimensions,
             column->row_dimensions == 1 ? "index" : "indices");
  return item;
}

static StokerValue
parse_column (Parser *parser, const char *name, const char *start)
{
  int index = stoker_column_find (parser->columns, parser->column_count, name);
  if (index < 0) {
    g_autofree char *problem = stoker_column_describe_unknown (parser->columns, parser->column_count, name);
    return fail_at (parser, start, "%s", problem);
  }
  const StokerColumn *column = &parser->columns[index];
  const StokerLoader *loader = stoker_loader_find (column->dtype);
  if (!loader)
    return fail_at (parser, start, "'%s' is %s, which cannot be compared", name, column->dtype);
  guint64 item = parse_index (parser, column, loader, start);
  if (parser->error)
    return stoker_value_truth (FALSE);
  return stoker_program_load (parser->program, index, loader, item * loader->size, column->row_bytes);
}

/* Inside the quotes, a doubled quote stands for one. */
static StokerValue
parse_quoted_column (Parser *parser)
{
  const char *start = parser->at, *letter = start + 1;
  g_autoptr (GString) name = g_string_new (NULL);
  for (; *letter != *start || *++letter == *start; letter++) {
    if (!*letter)
      return fail_at (parser, start, "the quote is not closed");
    g_string_append_c (name, *letter);
  }
  advance_to (parser, letter);
  return parse_column (parser, name->str, start);
}

static StokerValue
parse_call (Parser *parser, const char *name, const char *start)
{
  const Operator *function = functions;
  while (function->spelling && g_ascii_strcasecmp (function->spelling, name) != 0)
    function++;
  StokerValue a = nested (parser, parse_or), b = a;
  if (function->spelling && function->op < STOKER_OP_ABS) {
    expect (parser, ",");
    b = nested (parser, parse_or);
  }

  if (function->spelling)
    a = apply (parser, function->op, a, b);
  else if (g_ascii_strcasecmp (name, "isnan") == 0)
    a = apply (parser, STOKER_OP_UNEQUAL, a, a);
  else if (g_ascii_strcasecmp (name, "isfinite") == 0)
    a = apply (parser, STOKER_OP_LESS, apply (parser, STOKER_OP_ABS, a, a), stoker_value_real (INFINITY));
  else
    fail_at (parser, start, "unknown function");
  expect (parser, ")");
  return a;
}

static StokerValue
parse_word (Parser *parser)
{
  const char *start = parser->at;
  g_autofree char *word = g_strndup (start, end_of_word (start) - start);
  if (stoker_column_find (parser->columns, parser->column_count, word) < 0) {
    if (take (parser, "true"))
      return stoker_value_truth (TRUE);
    if (take (parser, "false"))
      return stoker_value_truth (FALSE);
    if (take (parser, "inf"))
      return stoker_value_real (INFINITY);
    if (take (parser, "nan"))
      return fail_at (parser, start, "nothing equals NaN; use isnan()");
    if (take (parser, "and") || take (parser, "or") || take (parser, "not") || take (parser, "in"))
      return fail_at (parser, start, "expected a value");
  }
  advance_to (parser, start + strlen (word));
  return take (parser, "(") ? parse_call (parser, word, start) : parse_column (parser, word, start);
}

static StokerValue
parse_atom (Parser *parser)
{
  const char *at = parser->at;
  if (take (parser, "(")) {
    StokerValue value = nested (parser, parse_or);
    expect (parser, ")");
    return value;
  }
  if (g_ascii_isdigit (at[at[0] == '.']))
    return parse_number (parser);
  if (*at == '`' || *at == '"')
    return parse_quoted_column (parser);
  if (end_of_word (at) > at)
    return parse_word (parser);
  return fail_at (parser, at, *at == '\'' ? "a table holds no text" : "expected a value");
}

static StokerValue
parse_signed (Parser *parser)
{
  const Operator *sign = take_one_of (parser, sums);
  if (sign) {
    StokerValue value = nested (parser, parse_signed);
    return sign->op == STOKER_OP_ADD ? value : stoker_program_negate (parser->program, value);
  }
  StokerValue base = parse_atom (parser);
  return take (parser, "**") ? apply (parser, STOKER_OP_POWER, base, nested (parser, parse_signed)) : base;
}

static StokerValue
parse_product (Parser *parser)
{
  StokerValue value = parse_signed (parser);
  for (const Operator *sign = NULL; (sign = take_one_of (parser, products));)
    value = apply (parser, sign->op, value, parse_signed (parser));
  return value;
}

static StokerValue
parse_sum (Parser *parser)
{
  StokerValue value = parse_product (parser);
  for (const Operator *sign = NULL; (sign = take_one_of (parser, sums));)
    value = apply (parser, sign->op, value, parse_product (parser));
  return value;
}

static StokerValue
parse_membership (Parser *parser, StokerValue value)
{
  const char *closer = take (parser, "[") ? "]" : ")";
  if (*closer == ')')
    expect (parser, "(");
  StokerValue found = stoker_value_truth (FALSE);
  while (!parser->error && !take (parser, closer)) {
    StokerValue is_equal = apply (parser, STOKER_OP_EQUAL, value, nested (parser, parse_sum));
    found = apply (parser, STOKER_OP_OR, found, is_equal);
    if (*parser->at != *closer && !take (parser, ","))
      fail_at (parser, parser->at, "expected ',' or '%s'", closer);
  }
  return found;
}

/* `a < b < c` means `a < b and b < c`. */
static StokerValue
parse_comparison (Parser *parser)
{
  StokerValue left = parse_sum (parser), outcome = left;
  if (take (parser, "in"))
    return parse_membership (parser, left);
  if (take (parser, "not")) {
    expect (parser, "in");
    return opposite (parser, parse_membership (parser, left));
  }
  const Operator *sign = NULL;
  for (gboolean is_first = TRUE; (sign = take_one_of (parser, comparisons)); is_first = FALSE) {
    StokerValue right = parse_sum (parser);
    StokerValue link = apply (parser, sign->op, sign->swapped ? right : left, sign->swapped ? left : right);
    outcome = is_first ? link : apply (parser, STOKER_OP_AND, outcome, link);
    left = right;
  }
  return outcome;
}

/* Whoever writes `flags & 4` means bits, and would get other rows than they expect. */
static void
refuse_bitwise (Parser *parser, const char *sign, StokerValue a, StokerValue b)
{
  gboolean is_bitwise = *sign == '~' || ((*sign == '&' || *sign == '|') && sign[1] != *sign);
  if (is_bitwise && (a.type != STOKER_LANE_TRUTH || b.type != STOKER_LANE_TRUTH))
    fail_at (parser, sign, "'%c' takes conditions, not numbers", *sign);
}

static StokerValue
parse_not (Parser *parser)
{
  const char *sign = parser->at;
  if (!take (parser, "not") && !take (parser, "!") && !take (parser, "~"))
    return parse_comparison (parser);
  StokerValue value = nested (parser, parse_not);
  refuse_bitwise (parser, sign, value, value);
  return opposite (parser, value);
}

static StokerValue
parse_junction (Parser *parser, const Operator *spellings, StokerValue (*operand) (Parser *))
{
  StokerValue value = operand (parser);
  for (const char *sign = parser->at; take_one_of (parser, spellings); sign = parser->at) {
    StokerValue other = operand (parser);
    refuse_bitwise (parser, sign, value, other);
    value = apply (parser, spellings->op, value, other);
  }
  return value;
}

static StokerValue
parse_and (Parser *parser)
{
  static const Operator spellings[] = {
    { "and", STOKER_OP_AND, FALSE }, { "&&", STOKER_OP_AND, FALSE }, { "&", STOKER_OP_AND, FALSE }, { 0 }
  };
  return parse_junction (parser, spellings, parse_not);
}

static StokerValue
parse_or (Parser *parser)
{
  static const Operator spellings[] = {
    { "or", STOKER_OP_OR, FALSE }, { "||", STOKER_OP_OR, FALSE }, { "|", STOKER_OP_OR, FALSE }, { 0 }
  };
  return parse_junction (parser, spellings, parse_and);
}

StokerProgram *
stoker_where_parse (const char *text, const StokerColumn *columns, guint count, GError **error)
{
  const char *stray = NULL;
  if (strnlen (text, STOKER_WHERE_MAX_BYTES + 1) > STOKER_WHERE_MAX_BYTES) {
    stoker_fail (error, STOKER_ERROR_USAGE, "where", "longer than the limit of %d KiB",
                 (int)(STOKER_WHERE_MAX_BYTES / STOKER_KIB));
    return NULL;
  }
  if (!g_utf8_validate (text, -1, &stray)) {
    stoker_fail (error, STOKER_ERROR_USAGE, "where", "at position %ld: not UTF-8",
                 g_utf8_pointer_to_offset (text, stray) + 1);
    return NULL;
  }

  g_autoptr (StokerProgram) program = stoker_program_new ();
  Parser parser = { .text = text, .columns = columns, .column_count = count, .program = program };
  advance_to (&parser, text);
  StokerValue value = parse_or (&parser);
  if (*parser.at)
    fail_at (&parser, parser.at, *parser.at == ')' ? "nothing to close" : "expected an operator");
  if (parser.error) {
    g_propagate_error (error, parser.error);
    return NULL;
  }
  stoker_program_finish (program, value, STOKER_LANE_TRUTH);
  return g_steal_pointer (&program);
}
