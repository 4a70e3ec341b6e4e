#pragma once

#include <glib.h>

/* The numbers below @count in a random order. The caller frees them. */
static inline guint *
shuffled (GRand *random, guint count)
{
  guint *order = g_new0 (guint, count);
  for (guint i = 0; i < count; i++) {
    guint other = g_rand_int_range (random, 0, (gint32)i + 1);
    order[i] = order[other];
    order[other] = i;
  }
  return order;
}
