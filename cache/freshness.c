#include "cache/freshness.h"

#include "lib/base/base.h"

/* Both stay under the promise, because the kernel rounds its timeouts up. */
static StokerAges
ages_within (gint64 promise)
{
  return (StokerAges){ promise / 4 * 3, promise / 20 * 19 };
}

gint64
stoker_freshness_listing_age (const StokerFreshness *freshness)
{
  return freshness->immutable ? STOKER_FOREVER : ages_within (freshness->ttl).name;
}

gint64
stoker_freshness_absence_age (const StokerFreshness *freshness)
{
  return freshness->read_only ? stoker_freshness_listing_age (freshness) : 0;
}

gint64
stoker_freshness_swept_age (const StokerFreshness *freshness)
{
  if (freshness->immutable)
    return STOKER_FOREVER;
  return freshness->ttl ? 2 * MAX (freshness->sweep_pass, freshness->ttl) : 0;
}

StokerAges
stoker_freshness_ages (const StokerFreshness *freshness, const StokerEntry *entry)
{
  if (freshness->immutable)
    return (StokerAges){ STOKER_FOREVER, STOKER_FOREVER };
  if (!S_ISREG (entry->attr.mode) && !S_ISLNK (entry->attr.mode))
    return ages_within (freshness->ttl);

  /* A link cannot be edited, only replaced, so it is as good as its name. */
  if (S_ISLNK (entry->attr.mode) || (entry->klass == STOKER_CLASS_DATASET && !entry->followed))
    return (StokerAges){ stoker_freshness_listing_age (freshness), stoker_freshness_swept_age (freshness) };
  return ages_within (stoker_class_traits (entry->klass)->changeable ? MIN (freshness->ttl, STOKER_SECOND)
                                                                     : freshness->ttl);
}

gboolean
stoker_freshness_checks_open (const StokerFreshness *freshness, StokerClass klass)
{
  if (freshness->immutable)
    return FALSE;
  return freshness->ttl == 0 || (!freshness->read_only && klass != STOKER_CLASS_DATASET);
}
