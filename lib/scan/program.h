/* An expression over a table's columns, as a list of operations on blocks of rows.
 *
 * Types follow NumPy where that is cheap: integers have 64 bits, float32 stays float32 beside a literal, and
 * other mixtures are double. Operations on literals are done at once. One thread builds a program; after
 * that it is constant, and any number of runners may share it. */
#pragma once

#include "lib/scan/lanes.h"

typedef struct StokerProgram StokerProgram;

/* The outcome of some operations, or a literal. */
typedef struct {
  StokerLaneType type;
  gboolean is_literal;
  union {
    guint8 truth;
    gint64 integer;
    float single;
    double real;
  } literal;
  guint step;
  const StokerLoader *loader; /* of a column's item that nothing was done to */
} StokerValue;

StokerProgram *stoker_program_new (void);
void stoker_program_free (StokerProgram *program);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerProgram, stoker_program_free)

static inline StokerValue
stoker_value_truth (gboolean truth)
{
  return (StokerValue){ .type = STOKER_LANE_TRUTH, .is_literal = TRUE, .literal.truth = truth };
}

static inline StokerValue
stoker_value_whole (guint64 number)
{
  StokerLaneType type = number > G_MAXINT64 ? STOKER_LANE_UINT : STOKER_LANE_INT;
  return (StokerValue){ .type = type, .is_literal = TRUE, .literal.integer = (gint64)number };
}

static inline StokerValue
stoker_value_real (double number)
{
  return (StokerValue){ .type = STOKER_LANE_DOUBLE, .is_literal = TRUE, .literal.real = number };
}

/* The item at @offset in each of @column's rows, which take @row_bytes. */
StokerValue stoker_program_load (StokerProgram *program, guint column, const StokerLoader *loader,
                                 gsize offset, gsize row_bytes);
/* An operation with one operand is given it twice. A number is true where it is not zero. */
StokerValue stoker_program_apply (StokerProgram *program, StokerOp op, StokerValue a, StokerValue b);
StokerValue stoker_program_negate (StokerProgram *program, StokerValue value);
/* Makes @value the result, as a truth value or a double. */
void stoker_program_finish (StokerProgram *program, StokerValue value, StokerLaneType type);

guint stoker_program_length (const StokerProgram *program);
gboolean stoker_program_reads (const StokerProgram *program, guint column);

/* One thread's room to run a program in. */
typedef struct StokerRunner StokerRunner;

StokerRunner *stoker_runner_new (const StokerProgram *program);
void stoker_runner_free (StokerRunner *runner);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerRunner, stoker_runner_free)

/* The result's lanes for at most STOKER_LANES rows from @first. @columns has the address of each column's
 * row 0, aligned for its dtype. The lanes last until the next run. */
const void *stoker_runner_run (StokerRunner *runner, guint8 *const *columns, gsize first, guint count);
