#include "cache/model/racy.h"

#include "lib/base/hash.h"

/* No clock is taken to be further behind than this. */
#define LARGEST_SKEW (3600 * STOKER_SECOND)

enum { SETS = 1 << 18, WAYS = 4, OWN_WRITES = 256 };

/* A version's hash in the high half, and in the low the millisecond by which it had been seen. One that is
 * forgotten counts as new again. Untouched pages cost nothing. */
static atomic_ullong first_seen[SETS][WAYS];
static atomic_ullong own_writes[OWN_WRITES];
/* The server's clock is at least this far ahead of the monotonic one. */
static atomic_llong server_lead = G_MININT64 / 2;

static gint64
to_microseconds (StokerTime time)
{
  struct timespec parts = stoker_time_unpack (time);
  return parts.tv_sec * STOKER_SECOND + parts.tv_nsec / 1000;
}

static gint64
known_for (const StokerAttr *attr, gint64 now)
{
  guint64 hash = stoker_attr_own_content (attr).key, tag = hash >> 32 | 1;
  guint32 millisecond = (guint32)(now / STOKER_MS);
  atomic_ullong *set = first_seen[hash % SETS];
  int way = 0;
  for (guint64 slot = 0; way < WAYS && (slot = set[way]); way++)
    if (slot >> 32 == tag)
      return MAX ((gint32)(millisecond - (guint32)slot), 0) * STOKER_MS;
  set[way < WAYS ? way : (int)(now % WAYS)] = tag << 32 | (guint32)(millisecond + 1);
  return 0;
}

/* A time that any file has shown has passed on the server. A file can be dated in the future, so no time
 * counts as later than this machine's. */
static gint64
age_on_server (gint64 changed, gint64 now, gint64 wall_clock)
{
  long long lead = server_lead, shown = MIN (changed, wall_clock) - now;
  while (shown > lead && !atomic_compare_exchange_weak (&server_lead, &lead, shown))
    continue;
  return now + MAX (lead, shown) - changed;
}

gint64
stoker_racy_for_at (const StokerAttr *attr, gint64 now, gint64 wall_clock)
{
  StokerTime latest = MAX (attr->ctime, attr->mtime);
  gint64 changed = to_microseconds (latest);
  if (attr->is_tagged || changed < wall_clock - LARGEST_SKEW)
    return 0;
  /* Whole seconds often come from the clients' clocks, as on Lustre, so one file says nothing of another. */
  if (!stoker_time_unpack (attr->ctime).tv_nsec && !stoker_time_unpack (latest).tv_nsec)
    return MAX (STOKER_SECOND + STOKER_SHORT_TICK - known_for (attr, now), 0);
  if (age_on_server (changed, now, wall_clock) >= STOKER_SHORT_TICK)
    return 0;
  return MAX (STOKER_SHORT_TICK - known_for (attr, now), 0);
}

gint64
stoker_racy_for (const StokerAttr *attr)
{
  return stoker_racy_for_at (attr, stoker_now (), g_get_real_time ());
}

static guint64
mark_of_write (const StokerAttr *attr)
{
  return stoker_hash_pair (attr->mtime, attr->size);
}

void
stoker_racy_note_own (const StokerAttr *attr)
{
  own_writes[mark_of_write (attr) % OWN_WRITES] = mark_of_write (attr);
}

gboolean
stoker_racy_is_own (const StokerAttr *attr)
{
  return own_writes[mark_of_write (attr) % OWN_WRITES] == mark_of_write (attr);
}
