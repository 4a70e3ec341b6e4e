/* Claims on their way between daemons. A message is a Header and then claims, and its answer an Answer. */
#include "daemon/writes/joined/joined.h"

#include "cache/peer/peers.h"
#include "daemon/writes/joined/claimed.h"
#include "daemon/writes/joined/heard.h"
#include "daemon/writes/joined/lease.h"
#include "daemon/writes/journal/journal.h"
#include "lib/base/hash.h"

#define FORMAT 2
#define RENEWALS_PER_TERM 3
#define LARGEST_PART (256 * STOKER_KIB)
/* That is enough for a node to restart its serving process. */
#define PATIENCE (4 * STOKER_SECOND + stoker_peers_silence ())

typedef struct {
  guint64 format, holder;
  gint64 serial; /* the holder's monotonic clock, which a restart does not set back */
  gint64 voids_before;
  gint64 term;        /* of the lease that it asks for, or 0 */
  guint64 has_missed; /* some of its news may not have arrived, and is not repeated */
} Header;

typedef struct {
  guint64 holder;
  guint64 grants; /* the lease */
} Answer;

G_STATIC_ASSERT (sizeof (StokerClaim) == 128); /* or FORMAT has to change, here and in heard.c */

/* These two never change once the mount serves. */
static guint64 own_holder;
static StokerLease *lease;
static gboolean has_missed;   /* the telling thread's, from then on */
static atomic_bool is_joined; /* for more than the ranges of a `stoker-mpi warm` */

/* Hearing */

/* A change that finds the news unheard between the two looks may not have seen the grant. */
static gboolean
grant (StokerVfs *vfs, gint64 term)
{
  if (term <= 0 || stoker_claims_are_unheard (stoker_overlay_of (vfs)))
    return FALSE;
  stoker_lease_grant (lease, term);
  return !stoker_claims_are_unheard (stoker_overlay_of (vfs));
}

static int
hear (void *vfs, guint from, GBytes *question, GBytes **answer)
{
  gsize size = 0, at = sizeof (Header);
  const void *bytes = g_bytes_get_data (question, &size);
  g_autofree Header *header = size >= at ? g_memdup2 (bytes, size) : NULL; /* which aligns it */
  if (!header || header->format != FORMAT)
    return -EPROTO;
  while (stoker_claim_next ((const guint8 *)header, size, &at))
    continue;
  if (at != size)
    return -EPROTO;
  stoker_heard_take (stoker_heard_of (vfs), header->holder, header->serial, header->voids_before,
                     (const guint8 *)(header + 1), size - sizeof *header);
  if (header->has_missed)
    stoker_lease_note_missed (lease);
  *answer = g_bytes_new (&(Answer){ own_holder, grant (vfs, header->term) }, sizeof (Answer));
  return 0;
}

/* Telling. One thread does that. */

typedef struct {
  GArray *hearers;
  int error;
  gboolean is_refused; /* the lease */
} Outcome;

/* A mount that is not collective has no handler, and has been promised nothing. */
static void
take_answer (void *data, guint node, int result, GBytes *answer)
{
  Outcome *outcome = data;
  Answer said;
  if (result == 0 && g_bytes_get_size (answer) == sizeof said) {
    memcpy (&said, g_bytes_get_data (answer, NULL), sizeof said);
    g_array_append_val (outcome->hearers, said.holder);
    outcome->is_refused |= !said.grants;
  } else if (result != -EOPNOTSUPP) {
    outcome->error = result ? result : -EPROTO;
  }
}

static gint64
next_serial (void)
{
  static gint64 last;
  last = MAX (last + 1, stoker_now ());
  return last;
}

static void
tell_part (StokerVfs *vfs, const guint8 *claims, gsize size, gint64 voids_before, Outcome *outcome)
{
  Header header = {
    FORMAT, own_holder, next_serial (), voids_before, stoker_lease_term (lease), has_missed && voids_before
  };
  GByteArray *message = g_byte_array_append (g_byte_array_new (), (const guint8 *)&header, sizeof header);
  g_autoptr (GBytes) question = g_byte_array_free_to_bytes (g_byte_array_append (message, claims, size));
  g_array_set_size (outcome->hearers, 0);
  int result = stoker_peers_call_all (stoker_cache_peers (vfs->cache), STOKER_CALL_NAMES, question,
                                      stoker_now () + PATIENCE, take_answer, outcome);
  if (result < 0 && result != -EOPNOTSUPP)
    outcome->error = result;
}

/* After a failure the other parts are still sent, for the sake of the nodes that do hear. */
static gboolean
tell (void *data, const GByteArray *claims, gboolean are_all)
{
  StokerVfs *vfs = data;
  if (!is_joined) {
    has_missed |= claims->len > 0;
    return FALSE;
  }
  g_autoptr (GArray) hearers = g_array_new (FALSE, FALSE, sizeof (guint64));
  Outcome outcome = { .hearers = hearers };
  gint64 began = next_serial ();
  gsize to = 0;
  do {
    gsize from = to;
    while (to - from < LARGEST_PART && stoker_claim_next (claims->data, claims->len, &to))
      continue;
    tell_part (vfs, claims->len ? claims->data + from : NULL, to - from,
               are_all && to == claims->len ? began : 0, &outcome);
  } while (to < claims->len);
  if (are_all && !outcome.error)
    stoker_heard_end (stoker_heard_of (vfs), (const void *)hearers->data, hearers->len, FALSE, began);
  has_missed = outcome.error ? has_missed || claims->len : has_missed && !are_all;
  if (!outcome.error && !outcome.is_refused)
    stoker_lease_renew (lease, began);
  return !outcome.error;
}

static gboolean
has_others (void *vfs)
{
  return stoker_heard_any (stoker_heard_of (vfs));
}

static gint64
trusts_until (void *vfs)
{
  return stoker_lease_granted_until (lease);
}

/* Joining and parting */

static void
set_bound (StokerVfs *vfs, gboolean is_bound)
{
  if (!is_bound)
    stoker_lease_waive (lease);
  stoker_heard_set_bound (stoker_heard_of (vfs), is_bound);
  (is_bound ? stoker_claims_bind : stoker_claims_unbind) (stoker_overlay_of (vfs));
}

/* Ranks that are lost leave the claims bound: the job goes on, and counts on the one view. */
static void
watch (void *data, StokerPeersEvent event)
{
  StokerVfs *vfs = data;
  is_joined = event != STOKER_PEERS_LEFT && event != STOKER_PEERS_LOST;
  if (event == STOKER_PEERS_JOINED || event == STOKER_PEERS_RESUMED)
    set_bound (vfs, TRUE);
  if (event == STOKER_PEERS_JOINED || event == STOKER_PEERS_LEAVING)
    stoker_claims_await_heard (stoker_overlay_of (vfs));
  if (event == STOKER_PEERS_JOINED)
    stoker_lease_require (lease);
  if (event == STOKER_PEERS_LEAVING || event == STOKER_PEERS_LEFT)
    set_bound (vfs, FALSE);
}

/* A later mount that takes up the journal is the same holder. */
static guint64
name_holder (const char *journal_dir)
{
  struct stat st = { 0 };
  stat (journal_dir, &st);
  const char *boot = stoker_boot_id ();
  return stoker_hash (boot, strlen (boot), stoker_hash_pair (st.st_dev, st.st_ino)) >> 1 | 1;
}

void
stoker_joined_start (StokerVfs *vfs, const char *journal_dir)
{
  if (vfs->options->writes != STOKER_WRITES_COLLECTIVE || !stoker_overlay_of (vfs))
    return;
  own_holder = name_holder (journal_dir);
  vfs->layer_state[STOKER_LAYER_CLAIMED] = stoker_heard_new (vfs);
  vfs->providers[STOKER_LAYER_CLAIMED] = &stoker_claimed_provider;
  lease = stoker_lease_new (vfs);
  has_missed = stoker_heard_was_bound (stoker_heard_of (vfs));
  gint64 interval = stoker_lease_term (lease) / RENEWALS_PER_TERM;
  stoker_claims_start (stoker_overlay_of (vfs),
                       (StokerAudience){ tell, has_others, trusts_until, interval, vfs });
  if (stoker_heard_was_bound (stoker_heard_of (vfs)))
    stoker_claims_bind (stoker_overlay_of (vfs));
  stoker_peers_handle (stoker_cache_peers (vfs->cache), STOKER_CALL_NAMES, hear, vfs);
  stoker_peers_watch (stoker_cache_peers (vfs->cache), watch, vfs);
}

gboolean
stoker_joined_is_claimed (StokerVfs *vfs, guint64 node)
{
  StokerHeard *heard = stoker_heard_of (vfs);
  g_autofree char *path = heard && stoker_heard_any (heard) ? stoker_nodes_path (vfs->nodes, node) : NULL;
  StokerClaim claim;
  return path && stoker_heard_find (heard, path, &claim);
}

guint64
stoker_joined_holder (StokerVfs *vfs)
{
  return own_holder;
}

void
stoker_joined_end_round (StokerVfs *vfs, const guint64 *holders, gsize count, gint64 began)
{
  if (stoker_heard_of (vfs))
    stoker_heard_end (stoker_heard_of (vfs), holders, count, TRUE, began);
}

void
stoker_joined_give_up (StokerVfs *vfs)
{
  if (!stoker_heard_of (vfs) || is_joined)
    return;
  set_bound (vfs, FALSE);
  stoker_heard_end (stoker_heard_of (vfs), NULL, 0, FALSE, STOKER_FOREVER);
}
