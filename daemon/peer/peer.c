#include "daemon/peer/peer.h"

#include "cache/peer/carrier.h"
#include "daemon/state/fdstore.h"
#include "lib/base/box.h"
#include "lib/base/pools.h"
#include "lib/base/thread.h"

#include <poll.h>
#include <sys/socket.h>

#define STORED_SOCKET "rank-socket"
#define STORED_MEMORY "rank-memory"
#define IDENTITY_NOTE "node identity"
#define SLOT_PAUSE STOKER_MS
#define WEIGHT_BITS 4

G_STATIC_ASSERT (STOKER_LARGEST_MESSAGE <= STOKER_SLOT_SIZE);

/* In a box. The members do not change. */
typedef struct {
  StokerPeers *peers;
  StokerExchangeEnd end;
  guint32 life;
  gboolean has_watcher;
  atomic_bool rank_has_gone;

  pthread_mutex_t lock; /* is held through a change of phase, and guards has_ended */
  gboolean has_ended;
} Rank;

static atomic_bool is_attached;

static void
clear_rank (void *data)
{
  Rank *rank = data;
  stoker_exchange_close (&rank->end);
  pthread_mutex_destroy (&rank->lock);
}

static void
unref_rank (void *rank)
{
  stoker_box_release (rank, clear_rank);
}

/* Sending */

static int
send_note (Rank *rank, StokerNote note, struct iovec head, struct iovec body, gint64 deadline)
{
  struct iovec parts[] = { { &note, sizeof note }, head, body };
  struct msghdr packet = { .msg_iov = parts, .msg_iovlen = G_N_ELEMENTS (parts) };
  while (sendmsg (rank->end.socket, &packet, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
    gint64 left = deadline - stoker_now ();
    if (errno == EPIPE || errno == ECONNRESET)
      return -ENOTCONN;
    if (left <= 0)
      return -ETIMEDOUT;
    poll (&(struct pollfd){ .fd = rank->end.socket, .events = POLLOUT }, 1,
          (int)stoker_div_up (MIN (left, STOKER_SECOND), STOKER_MS));
  }
  return 0;
}

/* The lowest that is free, so that few ever take memory. */
static int
claim_slot (Rank *rank, gint64 deadline)
{
  for (;; g_usleep (SLOT_PAUSE)) {
    for (int slot = 0; slot < STOKER_SLOT_COUNT; slot++) {
      unsigned none = 0;
      if (atomic_compare_exchange_strong (&rank->end.shared->claims[slot], &none, rank->life + 1))
        return slot;
    }
    if (rank->rank_has_gone || stoker_now () >= deadline)
      return rank->rank_has_gone ? -ENOTCONN : -ETIMEDOUT;
  }
}

static int
send_message (void *data, guint node, const void *head, gsize head_size, const void *body, gsize size,
              gint64 deadline)
{
  Rank *rank = data;
  StokerNote note = { STOKER_NOTE_SHORT, node, .size = head_size + size };
  if (note.size <= STOKER_LONGEST_SHORT_MESSAGE)
    return send_note (rank, note, (struct iovec){ (void *)head, head_size },
                      (struct iovec){ (void *)body, size }, deadline);

  int slot = claim_slot (rank, deadline);
  if (slot < 0)
    return slot;
  memcpy (mempcpy (rank->end.shared->outgoing[slot], head, head_size), body, size);
  /* The slot's next user may be another thread, and ThreadSanitizer does not see the rank pass it on. */
  rank->end.shared->claims[slot] = rank->life + 1;
  note.word = STOKER_NOTE_LONG;
  note.slot = slot;
  int result = send_note (rank, note, (struct iovec){ 0 }, (struct iovec){ 0 }, deadline);
  if (result < 0)
    rank->end.shared->claims[slot] = 0;
  return result;
}

static gboolean
is_stalled (void *data, gint64 time)
{
  const Rank *rank = data;
  return stoker_now () - rank->end.shared->turned_at >= time;
}

/* Phases */

static void
tell (Rank *rank, StokerPeersEvent event)
{
  if (rank->has_watcher)
    stoker_peers_tell (rank->peers, event);
}

static void
end_locked (Rank *rank)
{
  StokerExchange *shared = rank->end.shared;
  gboolean is_orderly = shared->phase == STOKER_PHASE_LEFT,
           was_joined = shared->reached != STOKER_PHASE_ATTACHED;
  rank->has_ended = TRUE;
  stoker_peers_end (rank->peers, was_joined && !is_orderly);
  if (was_joined)
    tell (rank, is_orderly ? STOKER_PEERS_LEFT : STOKER_PEERS_LOST);
  if (was_joined && !is_orderly)
    g_warning ("this node's rank of stoker-mpi has gone; it reads the share by itself");
  stoker_fdstore_drop (STORED_SOCKET, 0);
  stoker_fdstore_drop (STORED_MEMORY, 0);
  is_attached = FALSE;
  shared->reached = STOKER_PHASE_LEFT;
}

static void
catch_up (Rank *rank)
{
  StokerExchange *shared = rank->end.shared;
  STOKER_LOCK_GUARD (&rank->lock);
  /* A join that has failed on another node skips the phases between. */
  while (!rank->has_ended && !rank->rank_has_gone && shared->phase != STOKER_PHASE_LEFT
         && shared->reached < MIN (shared->phase, STOKER_PHASE_LEAVING)) {
    tell (rank, shared->reached == STOKER_PHASE_ATTACHED ? STOKER_PEERS_JOINED : STOKER_PEERS_LEAVING);
    shared->reached++;
  }
  if (!rank->has_ended && (rank->rank_has_gone || shared->phase == STOKER_PHASE_LEFT))
    end_locked (rank);
}

static void
run_catch_up (void *rank)
{
  catch_up (rank);
  unref_rank (rank);
}

static void
catch_up_soon (Rank *rank)
{
  stoker_pool_push (stoker_pool (STOKER_POOL_CONTROL), run_catch_up, stoker_box_acquire (rank));
}

/* Receiving */

static void
take_note (Rank *rank, const StokerNote *note, const guint8 *rest, gsize size)
{
  if (note->word == STOKER_NOTE_SHORT) {
    stoker_peers_receive (rank->peers, note->node, rest, size);
  } else if (note->word == STOKER_NOTE_LONG && note->slot < STOKER_SLOT_COUNT) {
    stoker_peers_receive (rank->peers, note->node, rank->end.shared->incoming[note->slot], note->size);
    rank->end.shared->taken = note->serial;
  } else if (note->word == STOKER_NOTE_GAP) {
    stoker_peers_note_gap (rank->peers, note->node);
  } else if (note->word == STOKER_NOTE_PHASE) {
    catch_up_soon (rank);
  }
}

static void *
take_notes (void *data)
{
  Rank *rank = data;
  struct {
    StokerNote note;
    guint8 rest[STOKER_LONGEST_SHORT_MESSAGE];
  } packet;
  if (rank->life)
    send_note (rank, (StokerNote){ STOKER_NOTE_HELLO, .serial = rank->life + 1 }, (struct iovec){ 0 },
               (struct iovec){ 0 }, stoker_now () + STOKER_SECOND);
  catch_up_soon (rank);
  for (ssize_t got; (got = TEMP_FAILURE_RETRY (recv (rank->end.socket, &packet, sizeof packet, 0)))
                    >= (ssize_t)sizeof packet.note;)
    take_note (rank, &packet.note, packet.rest, got - sizeof packet.note);
  rank->rank_has_gone = TRUE;
  run_catch_up (rank);
  return NULL;
}

/* Joining */

static gboolean
is_usable (const StokerExchange *shared)
{
  return shared->format == STOKER_EXCHANGE_FORMAT && shared->count <= STOKER_MOST_NODES
         && shared->self < shared->count;
}

static void
begin (StokerCache *cache, StokerExchangeEnd *end, guint32 life)
{
  const StokerExchange *shared = end->shared;
  Rank *rank = stoker_box_new (Rank);
  rank->peers = stoker_cache_peers (cache);
  rank->end = *end;
  rank->life = life;
  rank->has_watcher = !shared->has_only_ranges;
  *end = (StokerExchangeEnd){ -1, -1, NULL };

  StokerJoin join = { shared->join, shared->count, shared->self };
  g_autofree StokerMember *members = g_new (StokerMember, join.count);
  for (guint i = 0; i < join.count; i++)
    members[i] = (StokerMember){ shared->members[i][STOKER_MEMBER_IDENTITY],
                                 shared->members[i][STOKER_MEMBER_WEIGHT] };
  stoker_peers_begin (rank->peers, &(StokerJoinTerms){ join, members, life, !rank->has_watcher },
                      &(StokerCarrier){ send_message, is_stalled, unref_rank, stoker_box_acquire (rank) });
  if (shared->reached != STOKER_PHASE_ATTACHED)
    tell (rank, STOKER_PEERS_RESUMED);
  pthread_detach (stoker_thread_start ("peer", take_notes, rank));
}

void
stoker_peer_inherit (StokerCache *cache)
{
  StokerExchangeEnd end = { (int)stoker_fdstore_take_one (STORED_SOCKET).fd,
                            (int)stoker_fdstore_take_one (STORED_MEMORY).fd, NULL };
  if (end.socket >= 0 && stoker_exchange_map (&end) && is_usable (end.shared)) {
    is_attached = TRUE;
    begin (cache, &end, stoker_shared_status ()->lives + 1);
  } else if (end.socket >= 0 || end.memory >= 0) {
    stoker_fdstore_drop (STORED_SOCKET, 0);
    stoker_fdstore_drop (STORED_MEMORY, 0);
  }
  stoker_exchange_close (&end);
}

gboolean
stoker_peer_is_attached (void)
{
  return is_attached;
}

const char *
stoker_peer_attach (StokerCache *cache, StokerExchangeEnd *end)
{
  if (!is_usable (end->shared))
    return "its daemon is of another release, " STOKER_VERSION;
  if (atomic_exchange (&is_attached, TRUE))
    return "it is joined to other nodes already";
  stoker_fdstore_put (STORED_MEMORY, 0, end->memory, NULL, 0);
  stoker_fdstore_put (STORED_SOCKET, 0, end->socket, NULL, 0);
  begin (cache, end, 0);
  return NULL;
}

/* It is kept with the cache, since that is what it stands for. Saving it again keeps it from making way. */
static guint64
find_identity (StokerChunks *chunks)
{
  static atomic_ullong chosen; /* for a cache that has no disk */
  unsigned long long none = 0;
  atomic_compare_exchange_strong (&chosen, &none, (guint64)g_random_int () << 32 | g_random_int ());
  guint64 identity = chosen;
  g_autoptr (GBytes) kept = stoker_chunks_load_note (chunks, IDENTITY_NOTE);
  if (kept && g_bytes_get_size (kept) == sizeof identity)
    memcpy (&identity, g_bytes_get_data (kept, NULL), sizeof identity);
  g_autoptr (GBytes) note = g_bytes_new (&identity, sizeof identity);
  stoker_chunks_save_note (chunks, IDENTITY_NOTE, note);
  return identity;
}

/* The weight is rounded, so that a limit that follows the disk's free space seldom moves any range. */
void
stoker_peer_describe (StokerCache *cache, guint64 facts[STOKER_MEMBER_FACTS])
{
  StokerChunksUsage usage = stoker_chunks_usage (stoker_cache_chunks (cache));
  guint64 room = MAX (usage.disk_limit ? usage.disk_limit : usage.capacity, 1);
  guint dropped = MAX (g_bit_storage (room), WEIGHT_BITS) - WEIGHT_BITS;
  facts[STOKER_MEMBER_IDENTITY] = find_identity (stoker_cache_chunks (cache)) >> 1;
  facts[STOKER_MEMBER_WEIGHT] = (room + ((guint64)1 << dropped >> 1)) >> dropped << dropped;
}
