#include "lib/base/hash.h"

#include <xxhash.h>
#ifdef HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

guint64
stoker_hash (const void *data, gsize length, guint64 seed)
{
  return XXH3_64bits_withSeed (data, length, seed);
}

/* The library picks its code at the first long input, without a lock: do that before there are threads. */
__attribute__ ((constructor)) static void
choose_vector_code (void)
{
  static const char zeros[1024];
  volatile guint64 sum = stoker_hash (zeros, sizeof zeros, 1);
  (void)sum;
}
