/* A row's chances. They depend on the seed and the row's number in the table, and on nothing else. Users rely
 * on getting the same sample from every release. */
#pragma once

#include <glib.h>

/* Each kind of draw has its own, or a subsample would keep the rows that a bootstrap gives no weight. */
enum { STOKER_SALT_SUBSAMPLE = 1, STOKER_SALT_BOOTSTRAP = 2 };

static inline guint64
stoker_splitmix (guint64 x)
{
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static inline guint64
stoker_draw_key (guint64 seed, guint64 salt)
{
  return stoker_splitmix (stoker_splitmix (seed) ^ salt);
}

/* From 0 up to 1. */
static inline double
stoker_draw_uniform (guint64 key, guint64 row)
{
  return (double)(gint64)(stoker_splitmix (key ^ row) >> 11) * 0x1p-53;
}

/* The least k with @u < P(X <= k), for X of Poisson(1). */
static inline guint
stoker_draw_poisson (double u)
{
  const double none = 0.36787944117144233; /* 1/e */
  const guint largest = 18;                /* the chance of more is below what a double resolves */
  double chance = none, below = none;
  guint count = 0, k = 0;
  /* The likely counts take no branch. */
  for (; k < 4; below += chance /= ++k)
    count += u >= below;
  for (; u >= below && k < largest; below += chance /= ++k)
    count++;
  return count;
}
