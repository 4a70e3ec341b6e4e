#include "daemon/writes/journal/digest.h"

#include "lib/base/hash.h"

guint64
stoker_digest_of (guint64 offset, const guint8 *data, gsize size)
{
  guint64 sum = 0;
  for (gsize at = 0; at < size; at += STOKER_BLOCK)
    sum += stoker_hash_pair (stoker_hash (data + at, MIN (size - at, STOKER_BLOCK), 0),
                             (offset + at) / STOKER_BLOCK);
  return sum;
}

void
stoker_digest_append (StokerDigest *digest, const guint8 *data, gsize size)
{
  while (size) {
    gsize lead = digest->size % STOKER_BLOCK, step = lead ? 0 : size - size % STOKER_BLOCK;
    if (step) {
      digest->of_blocks += stoker_digest_of (digest->size, data, step);
    } else {
      step = MIN (size, STOKER_BLOCK - lead);
      memcpy (digest->tail + lead, data, step);
      if (lead + step == STOKER_BLOCK)
        digest->of_blocks += stoker_digest_of (digest->size - lead, digest->tail, STOKER_BLOCK);
    }
    digest->size += step;
    data += step;
    size -= step;
  }
}

guint64
stoker_digest_value (const StokerDigest *digest)
{
  gsize lead = digest->size % STOKER_BLOCK;
  return digest->of_blocks + stoker_digest_of (digest->size - lead, digest->tail, lead);
}
