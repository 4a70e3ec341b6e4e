#include "cache/peer/ranges.h"

#include "cache/peer/peers-private.h"
#include "lib/base/box.h"
#include "lib/base/hash.h"
#include "lib/base/trace.h"

#define PATIENCE STOKER_SECOND
#define SLOWER_THAN_SOURCE 8 /* an owner may take so many times as long, beyond that */
#define MOST_OWNERS 2        /* that one range waits for */

static guint64
key_of (const char *path, guint64 offset)
{
  return stoker_hash (path, strlen (path), offset / STOKER_STRIPE_SIZE);
}

static gboolean
is_cut_off (const StokerMembers *members)
{
  return members->carrier.is_stalled (members->carrier.data, STOKER_PEER_SILENCE);
}

static gboolean
has_served_its_time (StokerMembers *members, guint node)
{
  STOKER_LOCK_GUARD (&members->peers->lock);
  return stoker_now () >= members->nodes[node].shunned_until;
}

/* A shunned node is trusted again once it answers a ping, for which nobody waits. */
static guint
find_owner (StokerMembers *members, guint64 key)
{
  guint first = stoker_members_choose (members, key, STOKER_AMONG_WEIGHTED);
  if (!members->nodes[first].is_shunned)
    return first;
  if (has_served_its_time (members, first))
    stoker_peer_ping (members, first);
  return stoker_members_choose (members, key, STOKER_AMONG_TRUSTED);
}

gboolean
stoker_peers_are_joined (StokerPeers *peers)
{
  return peers->has_members;
}

gboolean
stoker_peers_are_one_user (StokerPeers *peers)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  return !members || members->is_one_user;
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
  return !members || find_owner (members, key_of (path, offset)) == members->join.self;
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
    if (stoker_members_choose (members, key_of (path, at), STOKER_AMONG_TRUSTED) == members->join.self)
      return TRUE;
  return FALSE;
}

/* An owner that answers pings is at work, and may take as long as the source does. */
static int
ask_node (StokerMembers *members, guint node, const StokerRangeAsk *ask, GBytes **answer)
{
  StokerPeerCall call;
  gint64 began = stoker_now (), deadline = began + PATIENCE;
  stoker_peer_call_begin (&call, members, node, STOKER_CALL_RANGE, ask->question);
  while (stoker_now () < deadline && !stoker_peer_call_await (&call, deadline, TRUE)
         && !stoker_peer_is_silent (members, node)) {
    gint64 allowed = PATIENCE + SLOWER_THAN_SOURCE * ask->time_source (ask->data);
    /* Its silence may be about to show. */
    deadline = began + MAX (allowed, 3 * PATIENCE / 2);
  }
  return stoker_peer_call_finish (&call, answer);
}

/* These are faults of the node, and not of the file. */
static gboolean
is_its_fault (int result)
{
  return result == -ETIMEDOUT || result == -EBADMSG || result == -EIO || result == -EOPNOTSUPP;
}

int
stoker_peers_ask_range (StokerPeers *peers, const StokerRangeAsk *ask, GBytes **answer)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  for (guint tries = 0; members && tries < MOST_OWNERS && !is_cut_off (members); tries++) {
    guint node = find_owner (members, key_of (ask->path, ask->offset));
    if (node == members->join.self)
      break;
    gint64 began = stoker_now ();
    int result = ask_node (members, node, ask, answer);
    STOKER_TRACE ("peer: %s at %" G_GUINT64_FORMAT " from node %u: %d in %" G_GINT64_FORMAT " us", ask->path,
                  ask->offset, node, result, stoker_now () - began);
    if (!is_its_fault (result) || is_cut_off (members))
      return result;
    stoker_members_shun (members, node);
  }
  return -ENOTCONN;
}
