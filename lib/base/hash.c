#include "lib/base/hash.h"

#include <xxhash.h>

/* It picks vector code for the processor, but only some builds of xxHash have it. The library that is loaded
 * need not be the one that was linked: in a conda environment it is conda's. */
extern __typeof__ (XXH3_64bits_withSeed) XXH3_64bits_withSeed_dispatch __attribute__ ((weak));

guint64
stoker_hash (const void *data, gsize length, guint64 seed)
{
  return (XXH3_64bits_withSeed_dispatch ? XXH3_64bits_withSeed_dispatch : XXH3_64bits_withSeed) (data, length,
                                                                                                 seed);
}

/* The library picks its code at the first long input, without a lock: do that before there are threads. */
__attribute__ ((constructor)) static void
choose_vector_code (void)
{
  static const char zeros[1024];
  volatile guint64 sum = stoker_hash (zeros, sizeof zeros, 1);
  (void)sum;
}
