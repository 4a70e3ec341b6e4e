#include "cache/model/units.h"

#include "lib/base/hash.h"

#include <zstd.h>

enum { CODEC_RAW, CODEC_ZSTD };
enum { CODEC_SHIFT = 16, CHECKSUM_SHIFT = 18 };
enum { ZSTD_LEVEL = 3, PROBE_SPOTS = 8, PROBE_BYTES = 128, MAX_FAILURES = 2, PROBED_UNIT_STEP = 3 };

/* Contexts are large, and there are many more threads than compress at once. */
static pthread_mutex_t contexts_lock; /* innermost; guards both lists */
static GSList *compressors, *decompressors;

static void *
borrow (GSList **idle)
{
  STOKER_LOCK_GUARD (&contexts_lock);
  void *context = *idle ? (*idle)->data : NULL;
  *idle = g_slist_delete_link (*idle, *idle);
  return context;
}

static void
give_back (GSList **idle, void *context)
{
  STOKER_LOCK_GUARD (&contexts_lock);
  *idle = g_slist_prepend (*idle, context);
}

/* The chance that two sampled bytes are equal: 0.4% for JPEG, 2% for dense floats, 5% and up for text. */
static gboolean
looks_compressible (const guint8 *data, gsize size)
{
  const guint sampled = PROBE_SPOTS * PROBE_BYTES;
  guint16 counts[256] = { 0 };
  guint equal_pairs = 0;
  if (size < sampled)
    return FALSE;
  for (gsize spot = 0; spot < PROBE_SPOTS; spot++) {
    const guint8 *sample = data + (size - PROBE_BYTES) * spot / (PROBE_SPOTS - 1);
    for (guint i = 0; i < PROBE_BYTES; i++)
      equal_pairs += counts[sample[i]]++;
  }
  return equal_pairs * 100 > sampled * (sampled - 1) / 2 * 3;
}

/* Returns 0 unless a quarter is saved: less is not worth decompressing at each read. */
static gsize
compress_unit (const guint8 *data, gsize size, guint8 *stored)
{
  ZSTD_CCtx *context = borrow (&compressors);
  if (!context && !(context = ZSTD_createCCtx ()))
    return 0;
  gsize packed = ZSTD_compressCCtx (context, stored, size / 4 * 3, data, size, ZSTD_LEVEL);
  give_back (&compressors, context);
  return ZSTD_isError (packed) ? 0 : packed;
}

static StokerUnit
describe (StokerContentId content, guint64 index, guint codec, const guint8 *stored, gsize size)
{
  guint64 seed = stoker_hash_pair (index << 2 | codec, content.seed);
  return stoker_hash (stored, size, seed) << CHECKSUM_SHIFT | codec << CODEC_SHIFT | (size - 1);
}

static guint
codec_of (StokerUnit unit)
{
  return unit >> CODEC_SHIFT & 3;
}

gboolean
stoker_unit_is_raw (StokerUnit unit)
{
  return codec_of (unit) == CODEC_RAW;
}

gsize
stoker_units_encode (StokerContentId content, guint64 first, const guint8 *data, gsize size,
                     gboolean compress, guint8 *stored, StokerUnit *units)
{
  gsize stored_size = 0;
  /* The disk tier takes whole blocks, so there is nothing to gain within one. */
  guint failures = compress && size > STOKER_BLOCK ? 0 : MAX_FAILURES;

  for (guint i = 0; i * STOKER_UNIT_SIZE < size; i++) {
    const guint8 *unit = data + i * STOKER_UNIT_SIZE;
    gsize unit_size = MIN (size - i * STOKER_UNIT_SIZE, STOKER_UNIT_SIZE);
    gsize packed = 0;
    if (failures < MAX_FAILURES && looks_compressible (unit, unit_size)) {
      packed = compress_unit (unit, unit_size, stored + stored_size);
      failures += !packed;
    }
    if (!packed)
      memcpy (stored + stored_size, unit, unit_size);
    units[i] = describe (content, first + i, packed ? CODEC_ZSTD : CODEC_RAW, stored + stored_size,
                         packed ? packed : unit_size);
    stored_size += stoker_unit_stored_size (units[i]);
  }
  return stored_size;
}

gboolean
stoker_units_encode_in_place (StokerContentId content, guint64 first, const guint8 *data, gsize size,
                              gboolean compress, StokerUnit *units)
{
  for (gsize at = 0; compress && at < size; at += PROBED_UNIT_STEP * STOKER_UNIT_SIZE)
    if (looks_compressible (data + at, MIN (size - at, STOKER_UNIT_SIZE)))
      return FALSE;
  for (gsize at = 0, i = 0; at < size; at += STOKER_UNIT_SIZE, i++)
    units[i] = describe (content, first + i, CODEC_RAW, data + at, MIN (size - at, STOKER_UNIT_SIZE));
  return TRUE;
}

gsize
stoker_units_stored_size (const StokerUnit *units, guint count)
{
  gsize size = 0;
  for (guint i = 0; i < count; i++)
    size += stoker_unit_stored_size (units[i]);
  return size;
}

gboolean
stoker_unit_verify (StokerContentId content, guint64 index, StokerUnit unit, const guint8 *stored)
{
  return describe (content, index, codec_of (unit), stored, stoker_unit_stored_size (unit)) == unit;
}

gboolean
stoker_unit_decode (StokerUnit unit, const guint8 *stored, guint8 *data, gsize size)
{
  if (stoker_unit_is_raw (unit)) {
    if (stoker_unit_stored_size (unit) != size)
      return FALSE;
    if (data != stored)
      memcpy (data, stored, size);
    return TRUE;
  }

  ZSTD_DCtx *context = borrow (&decompressors);
  if (!context && !(context = ZSTD_createDCtx ()))
    return FALSE;
  gsize unpacked = ZSTD_decompressDCtx (context, data, size, stored, stoker_unit_stored_size (unit));
  give_back (&decompressors, context);
  return unpacked == size;
}
