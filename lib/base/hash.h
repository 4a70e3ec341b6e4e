/* XXH3, with the widest vector code that this processor runs. */
#pragma once

#include <glib.h>

guint64 stoker_hash (const void *data, gsize length, guint64 seed);

static inline guint64
stoker_hash_pair (guint64 a, guint64 b)
{
  return stoker_hash (&a, sizeof a, b);
}
