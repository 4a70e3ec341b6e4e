/* The operations on lanes. They follow NumPy: integers wrap, and quotients round down. */
#include "lib/scan/lanes.h"

#include <tgmath.h>

#define KERNEL(name, In, Out, result)                                                                        \
  STOKER_VECTORISED static void name (void *restrict out, const void *restrict a, const void *restrict b)    \
  {                                                                                                          \
    for (guint i = 0; i < STOKER_LANES; i++) {                                                               \
      G_GNUC_UNUSED In x = ((const In *)a)[i], y = ((const In *)b)[i];                                       \
      ((Out *)out)[i] = (Out)(result);                                                                       \
    }                                                                                                        \
  }

#define COMPARISONS(type, T)                                                                                 \
  KERNEL (type##_less, T, guint8, x < y)                                                                     \
  KERNEL (type##_at_most, T, guint8, x <= y)                                                                 \
  KERNEL (type##_equal, T, guint8, x == y)                                                                   \
  KERNEL (type##_unequal, T, guint8, x != y)

#define ARITHMETIC(type, T)                                                                                  \
  KERNEL (type##_add, T, T, x + y)                                                                           \
  KERNEL (type##_subtract, T, T, x - y)                                                                      \
  KERNEL (type##_multiply, T, T, (x) * (y))

#define FLOATING(type, T)                                                                                    \
  COMPARISONS (type, T)                                                                                      \
  ARITHMETIC (type, T)                                                                                       \
  KERNEL (type##_divide, T, T, x / y)                                                                        \
  KERNEL (type##_quotient, T, T, y == 0 ? x / y : nearbyint ((x - real_remainder (x, y)) / y))               \
  KERNEL (type##_remainder, T, T, real_remainder (x, y))                                                     \
  KERNEL (type##_power, T, T, pow (x, y))                                                                    \
  KERNEL (type##_min, T, T, x < y || isnan (x) ? x : y)                                                      \
  KERNEL (type##_max, T, T, x > y || isnan (x) ? x : y)                                                      \
  KERNEL (type##_abs, T, T, fabs (x))                                                                        \
  KERNEL (type##_floor, T, T, floor (x))                                                                     \
  KERNEL (type##_ceil, T, T, ceil (x))                                                                       \
  KERNEL (type##_sqrt, T, T, sqrt (x))                                                                       \
  KERNEL (type##_exp, T, T, exp (x))                                                                         \
  KERNEL (type##_log, T, T, log (x))

static inline double
real_remainder (double x, double y)
{
  double rest = fmod (x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

static inline gint64
floor_remainder (gint64 x, gint64 y)
{
  gint64 rest = y == 0 || y == -1 ? 0 : x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

static inline guint64
floor_quotient (gint64 x, gint64 y)
{
  if (y == 0 || y == -1)
    return (guint64)x * (guint64)y;
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

// clang-format off
COMPARISONS (truth, guint8)
KERNEL (truth_and, guint8, guint8, x & y)
KERNEL (truth_or, guint8, guint8, x | y)

COMPARISONS (int, gint64)
KERNEL (int_quotient, gint64, guint64, floor_quotient (x, y))
KERNEL (int_remainder, gint64, gint64, floor_remainder (x, y))
KERNEL (int_min, gint64, gint64, MIN (x, y))
KERNEL (int_max, gint64, gint64, MAX (x, y))
KERNEL (int_abs, gint64, guint64, x < 0 ? -(guint64)x : (guint64)x)

COMPARISONS (uint, guint64)
ARITHMETIC (uint, guint64)
KERNEL (uint_quotient, guint64, guint64, y ? x / y : 0)
KERNEL (uint_remainder, guint64, guint64, y ? x % y : 0)
KERNEL (uint_min, guint64, guint64, MIN (x, y))
KERNEL (uint_max, guint64, guint64, MAX (x, y))
KERNEL (uint_same, guint64, guint64, x)

FLOATING (float, float)
FLOATING (double, double)

KERNEL (truth_to_int, guint8, gint64, x)
KERNEL (truth_to_float, guint8, float, x)
KERNEL (truth_to_double, guint8, double, x)
KERNEL (int_to_double, gint64, double, x)
KERNEL (uint_to_double, guint64, double, x)
KERNEL (float_to_double, float, double, x)

#define FOR_REALS(op) [STOKER_LANE_FLOAT] = float_##op, double_##op
#define FOR_NUMBERS(op) [STOKER_LANE_INT] = int_##op, uint_##op, FOR_REALS (op)
/* Signed integers use the unsigned kernels, whose overflow is defined. */
#define FOR_WRAPPING(op) [STOKER_LANE_INT] = uint_##op, uint_##op, FOR_REALS (op)
// clang-format on

StokerKernel *
stoker_kernel_find (StokerOp op, StokerLaneType type)
{
  static StokerKernel *const kernels[STOKER_OPS][STOKER_LANE_TYPES] = {
    [STOKER_OP_LESS] = { truth_less, FOR_NUMBERS (less) },
    [STOKER_OP_AT_MOST] = { truth_at_most, FOR_NUMBERS (at_most) },
    [STOKER_OP_EQUAL] = { truth_equal, FOR_NUMBERS (equal) },
    [STOKER_OP_UNEQUAL] = { truth_unequal, FOR_NUMBERS (unequal) },
    [STOKER_OP_AND] = { truth_and },
    [STOKER_OP_OR] = { truth_or },
    [STOKER_OP_ADD] = { FOR_WRAPPING (add) },
    [STOKER_OP_SUBTRACT] = { FOR_WRAPPING (subtract) },
    [STOKER_OP_MULTIPLY] = { FOR_WRAPPING (multiply) },
    [STOKER_OP_DIVIDE] = { FOR_REALS (divide) },
    [STOKER_OP_QUOTIENT] = { FOR_NUMBERS (quotient) },
    [STOKER_OP_REMAINDER] = { FOR_NUMBERS (remainder) },
    [STOKER_OP_POWER] = { FOR_REALS (power) },
    [STOKER_OP_MIN] = { FOR_NUMBERS (min) },
    [STOKER_OP_MAX] = { FOR_NUMBERS (max) },
    [STOKER_OP_ABS] = { NULL, int_abs, uint_same, FOR_REALS (abs) },
    [STOKER_OP_FLOOR] = { NULL, uint_same, uint_same, FOR_REALS (floor) },
    [STOKER_OP_CEIL] = { NULL, uint_same, uint_same, FOR_REALS (ceil) },
    [STOKER_OP_SQRT] = { FOR_REALS (sqrt) },
    [STOKER_OP_EXP] = { FOR_REALS (exp) },
    [STOKER_OP_LOG] = { FOR_REALS (log) },
  };
  return kernels[op][type];
}

StokerKernel *
stoker_kernel_cast (StokerLaneType from, StokerLaneType to)
{
  static StokerKernel *const casts[STOKER_LANE_TYPES][STOKER_LANE_TYPES] = {
    [STOKER_LANE_TRUTH] = { NULL, truth_to_int, truth_to_int, truth_to_float, truth_to_double },
    [STOKER_LANE_INT] = { [STOKER_LANE_UINT] = uint_same, [STOKER_LANE_DOUBLE] = int_to_double },
    [STOKER_LANE_UINT][STOKER_LANE_DOUBLE] = uint_to_double,
    [STOKER_LANE_FLOAT][STOKER_LANE_DOUBLE] = float_to_double,
  };
  return casts[from][to];
}
