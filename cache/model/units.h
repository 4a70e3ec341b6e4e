/* A unit is 64 KiB of a file, or its shorter tail: what is present or not, checksummed and compressed as
 * one. A chunk is 16 units: the most that is fetched for one read. No I/O; any thread. */
#pragma once

#include "cache/model/attr.h"
#include "lib/base/buffer.h"

#define STOKER_UNIT_SIZE (64 * STOKER_KIB)
#define STOKER_CHUNK_UNITS 16
#define STOKER_CHUNK_SIZE (STOKER_CHUNK_UNITS * STOKER_UNIT_SIZE)

/* From the low bits up: stored length less one (16), codec (2), checksum of the stored bytes (46). */
typedef guint64 StokerUnit;

static inline gsize
stoker_unit_stored_size (StokerUnit unit)
{
  return (unit & 0xffff) + 1;
}
gboolean stoker_unit_is_raw (StokerUnit unit);

/* @count set bits, from bit @first up. */
static inline guint32
stoker_unit_mask (guint first, guint count)
{
  return (guint32)((((guint64)1 << count) - 1) << first);
}

/* Packs @size bytes, which start at unit @first of the file, into @stored, which has room for as many.
 * Fills in one of @units for each, and returns the packed size. */
gsize stoker_units_encode (StokerContentId content, guint64 first, const guint8 *data, gsize size,
                           gboolean compress, guint8 *stored, StokerUnit *units);

/* The same for @data that is stored as it is, with no copy. With @compress it does nothing and returns FALSE
 * if a sample of it looks worth packing. */
gboolean stoker_units_encode_in_place (StokerContentId content, guint64 first, const guint8 *data, gsize size,
                                       gboolean compress, StokerUnit *units);
gsize stoker_units_stored_size (const StokerUnit *units, guint count);

gboolean stoker_unit_verify (StokerContentId content, guint64 index, StokerUnit unit, const guint8 *stored);
/* Writes exactly @size bytes to @data, which may be @stored if the unit is raw, or returns FALSE. */
gboolean stoker_unit_decode (StokerUnit unit, const guint8 *stored, guint8 *data, gsize size);
