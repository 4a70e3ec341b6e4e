/* A checksum of a file that is written from start to end in pieces of any size, and read back in whole blocks
 * in any order: the sum of a hash of each block with its number. The caller locks. */
#pragma once

#include "lib/base/base.h"

typedef struct {
  guint64 size;
  guint64 of_blocks;
  guint8 tail[STOKER_BLOCK];
} StokerDigest;

void stoker_digest_append (StokerDigest *digest, const guint8 *data, gsize size);
guint64 stoker_digest_value (const StokerDigest *digest);

/* What these bytes add to it. They start at a block, and end at one or with the file. */
guint64 stoker_digest_of (guint64 offset, const guint8 *data, gsize size);
