/* Arithmetic on blocks of rows. A block always has STOKER_LANES values, so that every loop is vectorised; the
 * lanes past a short block's end hold stale values, which no operation traps on. */
#pragma once

#include "lib/base/base.h"

#define STOKER_LANES 512

/* The sanitizers' runtimes are not ready when the loader chooses a clone. */
#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(__clang__) || defined(__SANITIZE_ADDRESS__)       \
    || defined(__SANITIZE_THREAD__)
#define STOKER_VECTORISED
#elif __GNUC__ >= 12
/* A fused multiply-add would round differently, but each operation has a loop of its own. */
#define STOKER_VECTORISED __attribute__ ((target_clones ("arch=x86-64-v4", "avx2", "default")))
#else
#define STOKER_VECTORISED __attribute__ ((target_clones ("avx2", "default")))
#endif

/* A truth value is a byte, 0 or 1. */
typedef enum {
  STOKER_LANE_TRUTH,
  STOKER_LANE_INT,
  STOKER_LANE_UINT,
  STOKER_LANE_FLOAT,
  STOKER_LANE_DOUBLE,
  STOKER_LANE_TYPES
} StokerLaneType;

typedef union {
  guint8 truths[STOKER_LANES];
  gint64 ints[STOKER_LANES];
  float floats[STOKER_LANES];
  double doubles[STOKER_LANES];
} StokerLanes;

typedef enum {
  /* These give truth values. */
  STOKER_OP_LESS,
  STOKER_OP_AT_MOST,
  STOKER_OP_EQUAL,
  STOKER_OP_UNEQUAL,
  /* The others give their operands' type. */
  STOKER_OP_AND,
  STOKER_OP_OR,
  STOKER_OP_ADD,
  STOKER_OP_SUBTRACT,
  STOKER_OP_MULTIPLY,
  STOKER_OP_DIVIDE,
  STOKER_OP_QUOTIENT,
  STOKER_OP_REMAINDER,
  STOKER_OP_POWER,
  STOKER_OP_MIN,
  STOKER_OP_MAX,
  /* These ignore their second operand. */
  STOKER_OP_ABS,
  STOKER_OP_FLOOR,
  STOKER_OP_CEIL,
  STOKER_OP_SQRT,
  STOKER_OP_EXP,
  STOKER_OP_LOG,
  STOKER_OPS
} StokerOp;

typedef void StokerKernel (void *restrict out, const void *restrict a, const void *restrict b);

/* NULL where @type has no such operation. */
StokerKernel *stoker_kernel_find (StokerOp op, StokerLaneType type);
/* To a later type than @from. */
StokerKernel *stoker_kernel_cast (StokerLaneType from, StokerLaneType to);

/* How the items of one dtype become lanes. */
typedef struct {
  const char *dtype; /* as safetensors names it */
  guint size;
  StokerLaneType type;
  /* Returns the lanes: @out, or @in where that holds them as they are. */
  const void *(*load) (StokerLanes *restrict out, const guint8 *restrict in, gsize stride, guint count);
  /* Of a float narrower than its lanes; otherwise 0. */
  int mantissa_bits, least_exponent;
} StokerLoader;

/* NULL for a dtype whose values have no order. */
const StokerLoader *stoker_loader_find (const char *dtype);
