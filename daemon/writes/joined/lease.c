#include "daemon/writes/joined/lease.h"

#include "daemon/state/region.h"
#include "daemon/writes/joined/revoke.h"

#define FORMAT 1
#define SHORTEST_TERM STOKER_SECOND
#define LONGEST_TERM (60 * STOKER_SECOND)
#define SLACK                                                                                                \
  (250 * STOKER_MS) /* for what the kernel may keep without a lease, and for the clocks' rates               \
                     */

typedef struct {
  gint64 until, granted_until;
  guint64 is_required;
} State;

struct StokerLease {
  StokerVfs *vfs;
  gint64 term;
  pthread_mutex_t lock; /* innermost; guards the state */
  StokerRegion region;
};

static State *
state_of (StokerLease *lease)
{
  return (State *)lease->region.bytes;
}

static void
apply_locked (StokerLease *lease)
{
  const State *state = state_of (lease);
  stoker_cache_trust_until (lease->vfs->cache, state->is_required ? MAX (state->until, 1) : 0);
}

StokerLease *
stoker_lease_new (StokerVfs *vfs)
{
  const StokerFreshness *freshness = stoker_cache_freshness (vfs->cache);
  StokerLease *lease = g_new0 (StokerLease, 1);
  lease->vfs = vfs;
  if (freshness->ttl)
    lease->term = CLAMP (freshness->ttl / 4, SHORTEST_TERM, LONGEST_TERM);
  stoker_region_open (&lease->region, "lease", FORMAT);
  apply_locked (lease);
  return lease;
}

gint64
stoker_lease_term (const StokerLease *lease)
{
  return lease->term;
}

static gboolean
has_lapsed_locked (StokerLease *lease)
{
  return state_of (lease)->is_required && stoker_now () >= state_of (lease)->until;
}

/* Nothing that was learnt before or during a lapse may be trusted again. The index's lock comes before the
 * lease's, and the paths stay strict meanwhile. */
static void
lock_after_lapse (StokerLease *lease)
{
  pthread_mutex_lock (&lease->lock);
  if (!has_lapsed_locked (lease))
    return;
  pthread_mutex_unlock (&lease->lock);
  stoker_index_refresh (stoker_cache_index (lease->vfs->cache), "");
  pthread_mutex_lock (&lease->lock);
}

void
stoker_lease_require (StokerLease *lease)
{
  if (!lease->term)
    return;
  {
    STOKER_LOCK_GUARD (&lease->lock);
    state_of (lease)->is_required = TRUE;
    apply_locked (lease);
  }
  stoker_revoke_attributes (lease->vfs, ""); /* which the kernel was given for longer */
}

void
stoker_lease_waive (StokerLease *lease)
{
  lock_after_lapse (lease);
  state_of (lease)->is_required = FALSE;
  apply_locked (lease);
  pthread_mutex_unlock (&lease->lock);
}

void
stoker_lease_renew (StokerLease *lease, gint64 asked_at)
{
  lock_after_lapse (lease);
  state_of (lease)->until = asked_at + lease->term;
  apply_locked (lease);
  pthread_mutex_unlock (&lease->lock);
}

void
stoker_lease_note_missed (StokerLease *lease)
{
  {
    STOKER_LOCK_GUARD (&lease->lock);
    if (!lease->term || has_lapsed_locked (lease))
      return;
  }
  stoker_index_refresh (stoker_cache_index (lease->vfs->cache), "");
  stoker_revoke_attributes (lease->vfs, "");
}

void
stoker_lease_grant (StokerLease *lease, gint64 term)
{
  STOKER_LOCK_GUARD (&lease->lock);
  State *state = state_of (lease);
  state->granted_until = MAX (state->granted_until, stoker_now () + MIN (term, LONGEST_TERM) + SLACK);
}

gint64
stoker_lease_granted_until (StokerLease *lease)
{
  STOKER_LOCK_GUARD (&lease->lock);
  return state_of (lease)->granted_until;
}
