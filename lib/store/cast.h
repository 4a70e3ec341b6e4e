/* Conversions between bigfile's types. */
#pragma once

#include "lib/store/block-text.h"

gboolean stoker_cast_possible (const StokerItemType *from, const StokerItemType *to);
/* The two must not overlap. Real numbers that an integer cannot hold become its nearest; NaN becomes 0. */
void stoker_cast (const StokerItemType *from, const void *source, const StokerItemType *to, void *target,
                  gsize count);
/* Reverses each run of @width bytes. */
void stoker_swap_bytes (void *items, gsize size, guint width);
