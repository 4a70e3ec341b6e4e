/* A sum that carries its own rounding error (Knuth's TwoSum), so that small terms survive large ones. */
#pragma once

#include <math.h>

typedef struct {
  double rounded, lost;
} StokerSum;

static inline void
stoker_sum_step (double *rounded, double *lost, double term)
{
  double next = *rounded + term, taken = next - *rounded;
  *lost += (*rounded - (next - taken)) + (term - taken);
  *rounded = next;
}

static inline void
stoker_sum_merge (StokerSum *sum, StokerSum other)
{
  stoker_sum_step (&sum->rounded, &sum->lost, other.rounded);
  sum->lost += other.lost;
}

/* An infinite term leaves NaN as the error. */
static inline double
stoker_sum_value (StokerSum sum)
{
  return isfinite (sum.rounded) ? sum.rounded + sum.lost : sum.rounded;
}
