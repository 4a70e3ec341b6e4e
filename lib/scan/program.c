#include "lib/scan/program.h"

#include <math.h>

#define LARGEST_WHOLE_POWER 64

/* A kernel, a load, or else a literal. */
typedef struct {
  StokerKernel *kernel;
  guint a, b;
  const StokerLoader *loader;
  guint column;
  gsize offset, row_bytes;
  StokerValue literal;
} Step;

struct StokerProgram {
  GArray *steps;
  guint result;
};

struct StokerRunner {
  const StokerProgram *program;
  StokerLanes *lanes;   /* by step */
  const void **results; /* by step: its lanes, or a column's own memory */
};

StokerProgram *
stoker_program_new (void)
{
  StokerProgram *program = g_new0 (StokerProgram, 1);
  program->steps = g_array_new (FALSE, FALSE, sizeof (Step));
  return program;
}

void
stoker_program_free (StokerProgram *program)
{
  g_array_unref (program->steps);
  g_free (program);
}

static const Step *
step_at (const StokerProgram *program, guint index)
{
  return &g_array_index (program->steps, Step, index);
}

guint
stoker_program_length (const StokerProgram *program)
{
  return program->steps->len;
}

gboolean
stoker_program_reads (const StokerProgram *program, guint column)
{
  for (guint i = 0; i < program->steps->len; i++)
    if (step_at (program, i)->loader && step_at (program, i)->column == column)
      return TRUE;
  return FALSE;
}

static gsize
lane_size (StokerLaneType type)
{
  return type == STOKER_LANE_TRUTH ? 1 : type == STOKER_LANE_FLOAT ? sizeof (float) : sizeof (double);
}

static void
fill_lanes (StokerLanes *lanes, StokerValue value)
{
  gsize size = lane_size (value.type);
  memcpy (lanes, &value.literal, size);
  for (gsize filled = size; filled < size * STOKER_LANES; filled *= 2)
    memcpy ((guint8 *)lanes + filled, lanes, filled);
}

static guint
add_step (StokerProgram *program, Step step)
{
  g_array_append_val (program->steps, step);
  return program->steps->len - 1;
}

static guint
step_of (StokerProgram *program, StokerValue value)
{
  return value.is_literal ? add_step (program, (Step){ .literal = value }) : value.step;
}

static StokerValue
emit (StokerProgram *program, StokerKernel *kernel, StokerLaneType type, StokerValue a, StokerValue b)
{
  StokerValue result = { .type = type, .is_literal = a.is_literal && b.is_literal };
  if (result.is_literal) {
    g_autofree StokerLanes *lanes = g_new (StokerLanes, 3);
    fill_lanes (&lanes[1], a);
    fill_lanes (&lanes[2], b);
    kernel (&lanes[0], &lanes[1], &lanes[2]);
    memcpy (&result.literal, lanes, lane_size (type));
  } else {
    Step step = { .kernel = kernel, .a = step_of (program, a) };
    step.b = step_of (program, b);
    result.step = add_step (program, step);
  }
  return result;
}

StokerValue
stoker_program_load (StokerProgram *program, guint column, const StokerLoader *loader, gsize offset,
                     gsize row_bytes)
{
  StokerValue value = { .type = loader->type, .loader = loader };
  for (; value.step < program->steps->len; value.step++) {
    const Step *step = step_at (program, value.step);
    if (step->loader && step->column == column && step->offset == offset)
      return value;
  }
  add_step (program, (Step){ .loader = loader, .column = column, .offset = offset, .row_bytes = row_bytes });
  return value;
}

static StokerValue
cast (StokerProgram *program, StokerValue value, StokerLaneType type)
{
  if (value.type == type)
    return value;
  if (type == STOKER_LANE_TRUTH)
    return stoker_program_apply (program, STOKER_OP_UNEQUAL, value, stoker_value_whole (0));
  if (type == STOKER_LANE_FLOAT && value.is_literal) {
    float single = (float)cast (program, value, STOKER_LANE_DOUBLE).literal.real;
    return (StokerValue){ .type = type, .is_literal = TRUE, .literal.single = single };
  }
  return emit (program, stoker_kernel_cast (value.type, type), type, value, value);
}

static gboolean
is_whole (StokerValue value)
{
  return value.type == STOKER_LANE_INT || value.type == STOKER_LANE_UINT;
}

static gboolean
may_be_negative (StokerValue value)
{
  return value.type == STOKER_LANE_INT && (!value.is_literal || value.literal.integer < 0);
}

static StokerLaneType
common_type (StokerValue a, StokerValue b)
{
  if (a.type > b.type)
    return common_type (b, a);
  if (a.type == b.type || a.type == STOKER_LANE_TRUTH)
    return b.type;
  if (b.type == STOKER_LANE_UINT)
    return may_be_negative (a) ? STOKER_LANE_DOUBLE : STOKER_LANE_UINT;
  if ((a.type == STOKER_LANE_FLOAT && b.is_literal) || (b.type == STOKER_LANE_FLOAT && a.is_literal))
    return STOKER_LANE_FLOAT;
  return STOKER_LANE_DOUBLE;
}

/* A stored 0.1 equals the literal 0.1 only if both were rounded to the same dtype. */
static StokerValue
round_like (StokerProgram *program, StokerValue value, const StokerLoader *loader)
{
  if (!value.is_literal || !loader || !loader->mantissa_bits)
    return value;
  double real = cast (program, value, STOKER_LANE_DOUBLE).literal.real;
  if (!isnormal (real))
    return value;
  double unit = ldexp (1, MAX (ilogb (real), loader->least_exponent) - loader->mantissa_bits);
  return stoker_value_real (nearbyint (real / unit) * unit);
}

static StokerValue
compare_as (StokerProgram *program, StokerOp op, StokerLaneType type, StokerValue a, StokerValue b)
{
  a = cast (program, a, type);
  b = cast (program, b, type);
  return emit (program, stoker_kernel_find (op, type), STOKER_LANE_TRUTH, a, b);
}

/* A signed with an unsigned integer: doubles would merge neighbouring ids. */
static StokerValue
compare_across_signs (StokerProgram *program, StokerOp op, StokerValue a, StokerValue b)
{
  gboolean first_is_signed = a.type == STOKER_LANE_INT;
  StokerValue with_sign = first_is_signed ? a : b, zero = stoker_value_whole (0);
  StokerValue as_unsigned = compare_as (program, op, STOKER_LANE_UINT, a, b);
  gboolean holds_if_negative = op == STOKER_OP_UNEQUAL || (op != STOKER_OP_EQUAL && first_is_signed);
  if (holds_if_negative)
    return stoker_program_apply (program, STOKER_OP_OR, as_unsigned,
                                 compare_as (program, STOKER_OP_LESS, STOKER_LANE_INT, with_sign, zero));
  return stoker_program_apply (program, STOKER_OP_AND, as_unsigned,
                               compare_as (program, STOKER_OP_AT_MOST, STOKER_LANE_INT, zero, with_sign));
}

static StokerValue
compare (StokerProgram *program, StokerOp op, StokerValue a, StokerValue b)
{
  a = round_like (program, a, b.loader);
  b = round_like (program, b, a.loader);
  StokerLaneType type = common_type (a, b);
  if (type == STOKER_LANE_DOUBLE && is_whole (a) && is_whole (b))
    return compare_across_signs (program, op, a, b);
  return compare_as (program, op, type, a, b);
}

static StokerValue
compute_as (StokerProgram *program, StokerOp op, StokerLaneType type, StokerValue a, StokerValue b)
{
  a = cast (program, a, type);
  b = op >= STOKER_OP_ABS ? a : cast (program, b, type);
  return emit (program, stoker_kernel_find (op, type), type, a, b);
}

/* Literals do not wrap: one that outgrows its type becomes unsigned, or else a double. */
static StokerValue
compute_literals (StokerProgram *program, StokerOp op, StokerLaneType type, StokerValue a, StokerValue b)
{
  StokerValue rough = compute_as (program, op, STOKER_LANE_DOUBLE, a, b);
  StokerValue exact = compute_as (program, op, type, a, b);
  if (!isfinite (rough.literal.real))
    return exact;
  if (fabs ((double)exact.literal.integer - rough.literal.real) < 0x1p63)
    exact.type = STOKER_LANE_INT;
  else if (fabs ((double)(guint64)exact.literal.integer - rough.literal.real) < 0x1p63)
    exact.type = STOKER_LANE_UINT;
  else
    return rough;
  return exact;
}

static StokerValue
whole_power (StokerProgram *program, StokerValue base, gint64 exponent)
{
  if (exponent == 1)
    return base;
  StokerValue root = whole_power (program, base, exponent / 2);
  StokerValue square = stoker_program_apply (program, STOKER_OP_MULTIPLY, root, root);
  return exponent % 2 ? stoker_program_apply (program, STOKER_OP_MULTIPLY, square, base) : square;
}

StokerValue
stoker_program_apply (StokerProgram *program, StokerOp op, StokerValue a, StokerValue b)
{
  if (op <= STOKER_OP_UNEQUAL)
    return compare (program, op, a, b);
  if (op == STOKER_OP_AND || op == STOKER_OP_OR)
    return compute_as (program, op, STOKER_LANE_TRUTH, a, b);
  if (op == STOKER_OP_POWER && b.is_literal && b.type == STOKER_LANE_INT && b.literal.integer > 0
      && b.literal.integer <= (is_whole (a) ? LARGEST_WHOLE_POWER : 2))
    return whole_power (program, a, b.literal.integer);

  if (op == STOKER_OP_POWER && b.is_literal && b.type == STOKER_LANE_DOUBLE && b.literal.real == 0.5)
    return stoker_program_apply (program, STOKER_OP_SQRT, a, a);

  StokerLaneType type = MAX (common_type (a, b), STOKER_LANE_INT);
  if (!stoker_kernel_find (op, type))
    type = STOKER_LANE_DOUBLE;
  if (a.is_literal && b.is_literal && is_whole (a) && is_whole (b) && type <= STOKER_LANE_UINT
      && op != STOKER_OP_REMAINDER)
    return compute_literals (program, op, type, a, b);
  return compute_as (program, op, type, a, b);
}

StokerValue
stoker_program_negate (StokerProgram *program, StokerValue value)
{
  if (value.is_literal && is_whole (value))
    return stoker_program_apply (program, STOKER_OP_SUBTRACT, stoker_value_whole (0), value);
  StokerValue minus_one = { .type = STOKER_LANE_INT, .is_literal = TRUE, .literal.integer = -1 };
  return stoker_program_apply (program, STOKER_OP_MULTIPLY, value, minus_one);
}

void
stoker_program_finish (StokerProgram *program, StokerValue value, StokerLaneType type)
{
  program->result = step_of (program, cast (program, value, type));
}

/* They start on a cache line, for the sake of vector loads. */
static StokerLanes *
new_lanes (guint count)
{
  gsize size = MAX (count, 1) * sizeof (StokerLanes);
  StokerLanes *lanes = aligned_alloc (64, size);
  if (!lanes)
    g_error ("cannot allocate %" G_GSIZE_FORMAT " bytes", size);
  return memset (lanes, 0, size);
}

StokerRunner *
stoker_runner_new (const StokerProgram *program)
{
  StokerRunner *runner = g_new0 (StokerRunner, 1);
  runner->program = program;
  runner->lanes = new_lanes (program->steps->len);
  runner->results = g_new (const void *, program->steps->len);
  for (guint i = 0; i < program->steps->len; i++) {
    runner->results[i] = &runner->lanes[i];
    if (step_at (program, i)->literal.is_literal)
      fill_lanes (&runner->lanes[i], step_at (program, i)->literal);
  }
  return runner;
}

void
stoker_runner_free (StokerRunner *runner)
{
  free (runner->lanes);
  g_free (runner->results);
  g_free (runner);
}

const void *
stoker_runner_run (StokerRunner *runner, guint8 *const *columns, gsize first, guint count)
{
  for (guint i = 0; i < runner->program->steps->len; i++) {
    const Step *step = step_at (runner->program, i);
    if (step->kernel) {
      step->kernel (&runner->lanes[i], runner->results[step->a], runner->results[step->b]);
    } else if (step->loader) {
      const guint8 *items = columns[step->column] + first * step->row_bytes + step->offset;
      runner->results[i] = step->loader->load (&runner->lanes[i], items, step->row_bytes, count);
    }
  }
  return runner->results[runner->program->result];
}
