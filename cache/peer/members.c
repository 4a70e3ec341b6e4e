/* Who is joined, and which of them owns a key. */
#include "cache/peer/peers-private.h"
#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/test-hook.h"

#include <math.h>

#define FIRST_SHUN (5 * STOKER_SECOND)
#define LONGEST_SHUN (600 * STOKER_SECOND)
#define SHORTEST_AFTERLIFE (30 * STOKER_SECOND)
#define AFTERLIFE_SPREAD (300 * STOKER_SECOND)

StokerPeers *
stoker_peers_new (void)
{
  StokerPeers *peers = g_new0 (StokerPeers, 1);
  peers->calls = g_hash_table_new (g_int64_hash, g_int64_equal);
  return peers;
}

gint64
stoker_peers_silence (void)
{
  const char *seconds = STOKER_TEST_HOOK ("STOKER_PATIENT_PEERS");
  return (seconds ? g_ascii_strtoll (seconds, NULL, 10) : 1) * STOKER_SECOND;
}

StokerMembers *
stoker_members_get (StokerPeers *peers)
{
  if (!peers->has_members)
    return NULL;
  STOKER_LOCK_GUARD (&peers->lock);
  return peers->members ? stoker_box_acquire (peers->members) : NULL;
}

static void
clear_members (void *data)
{
  StokerMembers *members = data;
  if (members->carrier.free)
    members->carrier.free (members->carrier.data);
}

void
stoker_members_unref (StokerMembers *members)
{
  stoker_box_release (members, clear_members);
}

void
stoker_peers_begin (StokerPeers *peers, const StokerJoinTerms *terms, const StokerCarrier *carrier)
{
  StokerMembers *members = stoker_box_alloc (sizeof *members + terms->join.count * sizeof (StokerPeer));
  *members = (StokerMembers){ peers, terms->join, *carrier, terms->life, terms->has_only_ranges };
  g_autoptr (GHashTable) seen = g_hash_table_new (g_int64_hash, g_int64_equal);
  for (guint i = 0; i < terms->join.count; i++) {
    StokerMember *member = &members->nodes[i].member;
    *member = terms->members[i];
    /* Nodes that were started from one disk image have one identity. */
    while (g_hash_table_contains (seen, &member->identity))
      member->identity = stoker_hash_pair (member->identity, i);
    g_hash_table_add (seen, &member->identity);
  }
  STOKER_LOCK_GUARD (&peers->lock);
  g_assert (!peers->members);
  peers->members = members;
  peers->has_members = TRUE;
  /* An answer to the process before must match no call of this one. */
  peers->last_call = MAX (peers->last_call, (guint64)terms->life << 44);
}

static void
remember_locked (StokerPeers *peers, const StokerMembers *lost)
{
  g_clear_pointer (&peers->former, stoker_members_unref);
  peers->former = stoker_box_alloc (sizeof *lost + lost->join.count * sizeof (StokerPeer));
  peers->former->join = lost->join;
  for (guint i = 0; i < lost->join.count; i++)
    peers->former->nodes[i].member = lost->nodes[i].member;
  peers->former_until =
      stoker_now () + SHORTEST_AFTERLIFE + AFTERLIFE_SPREAD * lost->join.self / MAX (lost->join.count, 1);
}

void
stoker_peers_end (StokerPeers *peers, gboolean is_lost)
{
  g_autoptr (StokerMembers) members = NULL;
  STOKER_LOCK_GUARD (&peers->lock);
  members = g_steal_pointer (&peers->members);
  peers->former_until = 0;
  if (is_lost && !members->has_only_ranges)
    remember_locked (peers, members);
  peers->has_members = FALSE;
  GHashTableIter each;
  g_hash_table_iter_init (&each, peers->calls);
  for (void *call; g_hash_table_iter_next (&each, NULL, &call);)
    pthread_cond_signal (&((StokerPeerCall *)call)->ended);
}

StokerJoin
stoker_peers_join (StokerPeers *peers)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  return members && !members->has_only_ranges ? members->join : (StokerJoin){ 0 };
}

void
stoker_peers_watch (StokerPeers *peers, void (*watch) (void *data, StokerPeersEvent event), void *data)
{
  peers->watch = watch;
  peers->watch_data = data;
}

void
stoker_peers_tell (StokerPeers *peers, StokerPeersEvent event)
{
  if (peers->watch)
    peers->watch (peers->watch_data, event);
  peers->is_announced = event != STOKER_PEERS_LEFT && event != STOKER_PEERS_LOST;
}

/* Ownership */

/* From 0 to 1, and neither. This is SplitMix64's mixer. */
static double
draw (guint64 key, guint64 identity)
{
  guint64 bits = key ^ identity;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return ((double)((bits ^ bits >> 31) >> 12) + 0.5) / (double)((guint64)1 << 52);
}

/* A weighted rendezvous hash: the greatest weight / -log (draw) wins. Since -log (x) >= 1 - x, few nodes need
 * their logarithm taken. */
guint
stoker_members_choose (const StokerMembers *members, guint64 key, StokerAmong among, guint but)
{
  guint winner = members->join.self;
  double best = 0;
  for (guint i = 0; i < members->join.count; i++) {
    const StokerPeer *node = &members->nodes[i];
    double weight = among == STOKER_AMONG_EQUALS ? 1 : (double)node->member.weight;
    double drawn = draw (key, node->member.identity);
    if (weight <= best * (1 - drawn) || i == but || (among == STOKER_AMONG_TRUSTED && node->is_shunned))
      continue;
    double score = among == STOKER_AMONG_EQUALS ? 1 / (1 - drawn) : weight / -log (drawn);
    if (score > best) {
      best = score;
      winner = i;
    }
  }
  return winner;
}

guint
stoker_peers_owner (StokerPeers *peers, guint64 key)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  return members && !members->has_only_ranges
             ? stoker_members_choose (members, key, STOKER_AMONG_EQUALS, STOKER_NO_NODE)
             : 0;
}

void
stoker_members_shun (StokerMembers *members, guint node)
{
  StokerPeer *peer = &members->nodes[node];
  gint64 now = stoker_now ();
  {
    STOKER_LOCK_GUARD (&members->peers->lock);
    if (peer->is_shunned)
      return;
    gboolean is_relapse = peer->shunned_for && now - peer->shunned_until < LONGEST_SHUN;
    peer->shunned_for = is_relapse ? MIN (4 * peer->shunned_for, LONGEST_SHUN) : FIRST_SHUN;
    peer->shunned_until = now + peer->shunned_for;
    peer->is_shunned = TRUE;
  }
  g_warning ("the node of rank %u is silent or slow; the others take its part until it is back", node);
}
