/* What a caller asks to write: checking it, and turning dirty rows into deltas. */
#pragma once

#include "lib/store/delta.h"

static inline gboolean
stoker_write_is_delta (const StokerTensorWrite *write)
{
  return write->mode == STOKER_WRITE_DIRTY || write->mode == STOKER_WRITE_UPDATE;
}

/* The first delta among @writes, or NULL. */
const StokerTensorWrite *stoker_writes_first_delta (const StokerTensorWrite *writes, gsize count);
/* Fails with STOKER_ERROR_USAGE. @base may be NULL if there is no delta. */
gboolean stoker_writes_check (const StokerTensorWrite *writes, gsize count, const StokerManifest *base,
                              GError **error);

/* The rest take a write that passed that check, and its tensor's entry in the base. */

/* Returns the entry that follows @old. */
StokerEntry *stoker_write_delta (const StokerTensorWrite *write, const StokerEntry *old,
                                 StokerDeltaWriter *writer, GError **error);

/* Makes a write to the same effect that owns its memory, of which a delta needs its rows alone. */
gboolean stoker_write_copy (const StokerTensorWrite *write, const StokerEntry *old, StokerTensorWrite *copy,
                            GError **error);
void stoker_write_clear (StokerTensorWrite *copy);
