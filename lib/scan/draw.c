#include "lib/scan/draw.h"

/* Each kind of draw has its own, or a subsample would keep the rows that a bootstrap gives no weight. */
enum { SUBSAMPLE_SALT = 1, BOOTSTRAP_SALT = 2 };

/* P(X <= k) for X of Poisson(1), as far as a double can tell it from 1. */
static const double at_most[] = {
  0.36787944117144233, 0.7357588823428847, 0.9196986029286058, 0.9810118431238462, 0.9963401531726563,
  0.9994058151824183,  0.999916758850712,  0.9999897508033253, 0.999998874797402,  0.9999998885745217,
  0.9999999899522336,  0.9999999991683892, 0.9999999999364022, 0.9999999999954802, 0.9999999999997,
  0.9999999999999813,  0.9999999999999989, 0.9999999999999999,
};
#define LIKELY_COUNTS 5

static inline guint64
splitmix (guint64 x)
{
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

/* From 0 up to 1. */
STOKER_VECTORISED static void
draw_uniform (guint64 seed, guint64 salt, guint64 first, double *restrict draws)
{
  guint64 key = splitmix (splitmix (seed) ^ salt);
  for (guint64 i = 0; i < STOKER_LANES; i++)
    draws[i] = (double)(gint64)(splitmix (key ^ (first + i)) >> 11) * 0x1p-53;
}

STOKER_VECTORISED static void
keep_below (const double *restrict draws, double share, guint8 *restrict keep)
{
  for (guint i = 0; i < STOKER_LANES; i++)
    keep[i] &= draws[i] < share;
}

void
stoker_draw_subsample (guint64 seed, guint64 first, double share, guint8 *keep)
{
  double draws[STOKER_LANES];
  draw_uniform (seed, SUBSAMPLE_SALT, first, draws);
  keep_below (draws, share, keep);
}

STOKER_VECTORISED static void
count_likely (const double *restrict draws, double *restrict counts)
{
  for (guint i = 0; i < STOKER_LANES; i++) {
    int count = 0;
#pragma GCC unroll 8
    for (guint k = 0; k < LIKELY_COUNTS; k++)
      count += draws[i] >= at_most[k];
    counts[i] = count;
  }
}

void
stoker_draw_bootstrap (guint64 seed, guint64 first, double *counts)
{
  double draws[STOKER_LANES];
  draw_uniform (seed, BOOTSTRAP_SALT, first, draws);
  count_likely (draws, counts);
  for (guint i = 0; i < STOKER_LANES; i++)
    for (guint k = LIKELY_COUNTS; k < G_N_ELEMENTS (at_most) && draws[i] >= at_most[k]; k++)
      counts[i]++;
}
