/* The catalog's record of a segment: its extents in the order of their blocks, each as a StokerStoredExtent
 * up to its last unit, in this machine's byte order. */
#pragma once

#include "cache/model/units.h"

typedef struct {
  guint64 key;
  gint64 used_at_ms;
  guint32 first; /* unit */
  guint32 set;
  guint32 block;
  guint32 count; /* of units */
  StokerUnit units[STOKER_CHUNK_UNITS];
} StokerStoredExtent;

/* The record's key. */
char *stoker_segment_record_key (guint32 segment);
void stoker_segment_record_append (GByteArray *record, const StokerStoredExtent *extent);
/* Reads the extent at @offset, and moves that on. FALSE at the end, or at one that makes no sense. */
gboolean stoker_segment_record_next (GBytes *record, gsize *offset, StokerStoredExtent *extent);

static inline guint32
stoker_stored_extent_blocks (const StokerStoredExtent *extent)
{
  return stoker_div_up (stoker_units_stored_size (extent->units, extent->count), STOKER_BLOCK);
}
