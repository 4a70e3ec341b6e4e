#include "cache/peer/ranges.h"

#include "cache/peer/peers-private.h"
#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/trace.h"

#define PATIENCE stoker_peers_silence ()
#define SLOWER_THAN_SOURCE 8 /* an owner may take so many times as long, beyond that */
#define UNAWAITED_PATIENCE (30 * STOKER_SECOND)
#define MOST_OWNERS 2 /* that one range waits for */

static guint64
key_of (const char *path, guint64 offset)
{
  return stoker_hash (path, strlen (path), offset / STOKER_STRIPE_SIZE);
}

static gboolean
is_cut_off (const StokerMembers *members)
{
  return members->carrier.is_stalled (members->carrier.data, stoker_peers_silence ());
}

static gboolean
has_served_its_time (StokerMembers *members, guint node)
{
  STOKER_LOCK_GUARD (&members->peers->lock);
  return stoker_now () >= members->nodes[node].shunned_until;
}

/* A shunned node is trusted again once it answers a ping, for which nobody waits. */
static guint
find_owner (StokerMembers *members, guint64 key, guint but)
{
  guint first = stoker_members_choose (members, key, STOKER_AMONG_WEIGHTED, but);
  if (!members->nodes[first].is_shunned)
    return first;
  if (has_served_its_time (members, first))
    stoker_peer_ping (members, first);
  return stoker_members_choose (members, key, STOKER_AMONG_TRUSTED, but);
}

gboolean
stoker_peers_are_joined (StokerPeers *peers)
{
  return peers->has_members;
}

guint
stoker_peers_count (StokerPeers *peers)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  if (!members || is_cut_off (members) || (!members->has_only_ranges && !peers->is_announced))
    return 0;
  guint count = 0;
  for (guint i = 0; i < members->join.count; i++) {
    if (members->nodes[i].is_shunned && has_served_its_time (members, i))
      stoker_peer_ping (members, i);
    count += i != members->join.self && !members->nodes[i].is_shunned;
  }
  return count;
}

gboolean
stoker_peers_own (StokerPeers *peers, const char *path, guint64 offset)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  return !members || find_owner (members, key_of (path, offset), STOKER_NO_NODE) == members->join.self;
}

static StokerMembers *
get_former (StokerPeers *peers)
{
  if (stoker_now () >= peers->former_until)
    return NULL;
  STOKER_LOCK_GUARD (&peers->lock);
  return stoker_box_acquire (peers->former);
}

gboolean
stoker_peers_fill (StokerPeers *peers, const char *path, guint64 offset, guint64 size)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  if (!members && !(members = get_former (peers)))
    return TRUE;
  for (guint64 at = offset - offset % STOKER_STRIPE_SIZE; at < offset + size; at += STOKER_STRIPE_SIZE)
    if (stoker_members_choose (members, key_of (path, at), STOKER_AMONG_TRUSTED, STOKER_NO_NODE)
        == members->join.self)
      return TRUE;
  return FALSE;
}

/* An owner that answers pings is at work, and may take as long as the source does. Returns -ETIMEDOUT for one
 * that is to be shunned. */
static int
ask_node (StokerMembers *members, guint node, const StokerRangeAsk *ask, GBytes **answer)
{
  StokerPeerCall call;
  gint64 began = stoker_now (), deadline = began + PATIENCE;
  stoker_peer_call_begin (&call, members, node, STOKER_CALL_RANGE, ask->question);
  while (stoker_now () < deadline
         && !stoker_peer_call_await (&call, MIN (deadline, stoker_now () + PATIENCE), TRUE)
         && !stoker_peer_is_silent (members, node) && !members->nodes[node].is_shunned) {
    gint64 allowed =
        ask->time_source ? PATIENCE + SLOWER_THAN_SOURCE * ask->time_source (ask->data) : UNAWAITED_PATIENCE;
    /* That leaves time for its silence to show, and for the source to be timed. */
    deadline = began + MAX (allowed, 3 * PATIENCE / 2);
  }
  int result = stoker_peer_call_finish (&call, answer);
  gboolean is_excused = !ask->time_source && stoker_now () >= began + UNAWAITED_PATIENCE;
  return result == -ETIMEDOUT && is_excused ? -ECANCELED : result;
}

/* An error from the owner's source may be the file's, so nobody is shunned for it. */
int
stoker_peers_ask_range (StokerPeers *peers, const StokerRangeAsk *ask, GBytes **answer)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  guint node = STOKER_NO_NODE;
  for (guint tries = 0; members && tries < MOST_OWNERS && !is_cut_off (members); tries++) {
    node = find_owner (members, key_of (ask->path, ask->offset), node);
    if (node == members->join.self)
      break;
    gint64 began = stoker_now ();
    int result = ask_node (members, node, ask, answer);
    STOKER_TRACE ("peer: %s at %" G_GUINT64_FORMAT " from node %u: %d in %" G_GINT64_FORMAT " us", ask->path,
                  ask->offset, node, result, stoker_now () - began);
    if ((result == -ETIMEDOUT || result == -EBADMSG) && !is_cut_off (members))
      stoker_members_shun (members, node);
    else if (result != -ENODATA)
      return result;
  }
  return -ENOTCONN;
}
