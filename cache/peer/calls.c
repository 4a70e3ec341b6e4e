/* Questions and their answers, and the pings that tell a node that takes long from one that is silent. */
#include "cache/peer/peers-private.h"
#include "lib/base/box.h"
#include "lib/base/buffer.h"
#include "lib/base/hash.h"
#include "lib/base/pools.h"

#define PING_INTERVAL (200 * STOKER_MS)
#define ANSWER_TIMEOUT (5 * STOKER_SECOND) /* for room in the carrier */

typedef enum { QUESTION, ANSWER, PING, PONG } Type;

/* The nodes of a job have one byte order. */
typedef struct {
  guint64 checksum; /* of the rest and the body, seeded with the join */
  guint64 call;
  guint32 life; /* of the sender */
  gint32 result;
  guint32 type, kind;
} Head;

G_STATIC_ASSERT (sizeof (Head) + STOKER_LARGEST_CALL <= STOKER_LARGEST_MESSAGE);

static guint64
checksum (const StokerMembers *members, Head head, const void *body, gsize size)
{
  head.checksum = 0;
  return stoker_hash (&head, sizeof head,
                      size ? stoker_hash (body, size, members->join.id) : members->join.id);
}

static int
send_message (StokerMembers *members, guint node, Head head, GBytes *body, gint64 deadline)
{
  gsize size = 0;
  const void *bytes = body ? g_bytes_get_data (body, &size) : NULL;
  if (size > STOKER_LARGEST_CALL)
    return -EMSGSIZE;
  head.life = members->life;
  head.checksum = checksum (members, head, bytes, size);
  return members->carrier.send (members->carrier.data, node, &head, sizeof head, bytes, size, deadline);
}

/* Silence */

void
stoker_peer_ping (StokerMembers *members, guint node)
{
  StokerPeer *peer = &members->nodes[node];
  gint64 now = stoker_now ();
  {
    STOKER_LOCK_GUARD (&members->peers->lock);
    if (now - peer->pinged_at < PING_INTERVAL)
      return;
    peer->pinged_at = now;
    peer->doubted_at = peer->doubted_at ? peer->doubted_at : now;
  }
  send_message (members, node, (Head){ .type = PING }, NULL, 0);
}

static gboolean
is_silent_locked (const StokerPeer *peer)
{
  return peer->doubted_at && stoker_now () - peer->doubted_at >= stoker_peers_silence ();
}

gboolean
stoker_peer_is_silent (StokerMembers *members, guint node)
{
  STOKER_LOCK_GUARD (&members->peers->lock);
  return is_silent_locked (&members->nodes[node]);
}

static void
hear (StokerMembers *members, guint node, guint32 life)
{
  StokerPeer *peer = &members->nodes[node];
  STOKER_LOCK_GUARD (&members->peers->lock);
  peer->heard_at = stoker_now ();
  peer->doubted_at = 0;
  if (peer->heard_at >= peer->shunned_until)
    peer->is_shunned = FALSE;
  peer->gaps += life > peer->life;
  peer->life = MAX (life, peer->life);
}

void
stoker_peers_note_gap (StokerPeers *peers, guint node)
{
  STOKER_LOCK_GUARD (&peers->lock);
  if (peers->members && node < peers->members->join.count)
    peers->members->nodes[node].gaps++;
}

/* Answering */

typedef struct {
  StokerMembers *members;
  guint from;
  Head head;
  GBytes *body;
} Question;

void
stoker_peers_handle (StokerPeers *peers, StokerCallKind kind, StokerCallHandler handler, void *data)
{
  peers->handlers[kind] = handler;
  peers->handler_data[kind] = data;
}

static int
handle (StokerPeers *peers, guint kind, guint from, GBytes *question, GBytes **answer)
{
  if (kind >= STOKER_CALL_KINDS || !peers->handlers[kind])
    return -EOPNOTSUPP;
  return peers->handlers[kind](peers->handler_data[kind], from, question, answer);
}

static void
answer_question (void *data)
{
  g_autofree Question *question = data;
  g_autoptr (StokerMembers) members = question->members;
  g_autoptr (GBytes) body = question->body;
  g_autoptr (GBytes) answer = NULL;
  Head head = { .type = ANSWER, .call = question->head.call };
  head.result = handle (members->peers, question->head.kind, question->from, body, &answer);
  head.result = send_message (members, question->from, head, head.result < 0 ? NULL : answer,
                              stoker_now () + ANSWER_TIMEOUT);
  if (head.result < 0)
    send_message (members, question->from, head, NULL, stoker_now () + ANSWER_TIMEOUT);
}

/* Takes @answer, unless that is NULL or comes too late. So one thread alone has the buffer at any time. */
static void
end_call_locked (StokerPeerCall *call, int result, GBytes **answer)
{
  if (call->is_over)
    return;
  call->is_over = TRUE;
  call->result = result;
  call->answer = answer ? g_steal_pointer (answer) : NULL;
  pthread_cond_signal (&call->ended);
}

static void
take_answer (StokerPeers *peers, guint from, guint64 id, int result, GBytes **answer)
{
  STOKER_LOCK_GUARD (&peers->lock);
  StokerPeerCall *call = g_hash_table_lookup (peers->calls, &id);
  if (call && call->node == from)
    end_call_locked (call, result, answer);
}

/* An answer is at the start of a StokerBuffer, so that a range can go to the cache as it is. */
static GBytes *
copy_body (const Head *head, const guint8 *bytes, gsize size)
{
  if (head->type != ANSWER || !size)
    return g_bytes_new (bytes, size);
  StokerBuffer *buffer = stoker_buffer_new (size);
  return g_bytes_new_with_free_func (memcpy (buffer, bytes, size), size, (GDestroyNotify)stoker_buffer_free,
                                     buffer);
}

void
stoker_peers_receive (StokerPeers *peers, guint from, const guint8 *message, gsize size)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  Head head;
  if (!members || from >= members->join.count || size < sizeof head || size > STOKER_LARGEST_MESSAGE)
    return;
  memcpy (&head, message, sizeof head);
  size -= sizeof head;
  g_autoptr (GBytes) body = copy_body (&head, message + sizeof head, size);
  if (head.checksum != checksum (members, head, g_bytes_get_data (body, NULL), size)) {
    g_warning ("a damaged message came from the node of rank %u", from);
    if (head.type == ANSWER)
      take_answer (peers, from, head.call, -EBADMSG, NULL);
    else if (head.type == QUESTION)
      send_message (members, from, (Head){ .type = ANSWER, .call = head.call, .result = -EBADMSG }, NULL, 0);
    return;
  }

  hear (members, from, head.life);
  if (head.type == PING) {
    send_message (members, from, (Head){ .type = PONG }, NULL, 0);
  } else if (head.type == ANSWER) {
    take_answer (peers, from, head.call, head.result, &body);
  } else if (head.type == QUESTION) {
    Question question = { g_steal_pointer (&members), from, head, g_steal_pointer (&body) };
    stoker_pool_push (
        stoker_pool (head.kind == STOKER_CALL_RANGE ? STOKER_POOL_PEER_RANGES : STOKER_POOL_PEER_NAMES),
        answer_question, g_memdup2 (&question, sizeof question));
  }
}

/* Asking */

void
stoker_peer_call_begin (StokerPeerCall *call, StokerMembers *members, guint node, StokerCallKind kind,
                        GBytes *question)
{
  STOKER_LOCK_GUARD (&members->peers->lock);
  *call = (StokerPeerCall){ members, node, kind, question, .id = ++members->peers->last_call };
  g_hash_table_insert (members->peers->calls, &call->id, call);
}

/* Sends the question, unless it is on its way as far as anybody knows. */
static void
send_question (StokerPeerCall *call, gint64 deadline)
{
  StokerMembers *members = call->members;
  {
    STOKER_LOCK_GUARD (&members->peers->lock);
    if (call->is_over || (call->is_sent && call->gaps == members->nodes[call->node].gaps))
      return;
    call->gaps = members->nodes[call->node].gaps;
    call->sent_at = stoker_now ();
  }
  int result =
      send_message (members, call->node, (Head){ .type = QUESTION, .kind = call->kind, .call = call->id },
                    call->question, deadline);
  STOKER_LOCK_GUARD (&members->peers->lock);
  call->is_sent = result == 0;
  if (result < 0 && result != -ETIMEDOUT)
    end_call_locked (call, result, NULL);
}

gboolean
stoker_peer_call_await (StokerPeerCall *call, gint64 deadline, gboolean minds_silence)
{
  StokerPeers *peers = call->members->peers;
  const StokerPeer *peer = &call->members->nodes[call->node];
  for (;;) {
    gint64 until = MIN (stoker_now () + PING_INTERVAL, deadline);
    send_question (call, until);
    {
      STOKER_LOCK_GUARD (&peers->lock);
      while (!call->is_over && peers->members == call->members
             && stoker_wait_until (&call->ended, &peers->lock, until))
        continue;
      if (peers->members != call->members)
        end_call_locked (call, -ENOTCONN, NULL);
      if (call->is_over || until == deadline || (minds_silence && is_silent_locked (peer)))
        return call->is_over;
      if (stoker_now () - peer->heard_at < PING_INTERVAL)
        continue;
    }
    stoker_peer_ping (call->members, call->node);
  }
}

int
stoker_peer_call_finish (StokerPeerCall *call, GBytes **answer)
{
  g_autoptr (GBytes) taken = NULL;
  STOKER_LOCK_GUARD (&call->members->peers->lock);
  g_hash_table_remove (call->members->peers->calls, &call->id);
  pthread_cond_destroy (&call->ended);
  taken = call->answer;
  int result = call->is_over ? call->result : -ETIMEDOUT;
  if (answer && result >= 0)
    *answer = g_steal_pointer (&taken);
  return result;
}

int
stoker_peers_call (StokerPeers *peers, guint node, StokerCallKind kind, GBytes *question, gint64 deadline,
                   GBytes **answer)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  if (!members || members->has_only_ranges || node >= members->join.count)
    return -ENOTCONN;
  if (node == members->join.self) {
    g_autoptr (GBytes) own = NULL;
    int result = handle (peers, kind, node, question, &own);
    if (answer && result >= 0)
      *answer = own ? g_steal_pointer (&own) : g_bytes_new (NULL, 0);
    return result;
  }
  StokerPeerCall call;
  stoker_peer_call_begin (&call, members, node, kind, question);
  stoker_peer_call_await (&call, deadline, FALSE);
  return stoker_peer_call_finish (&call, answer);
}

int
stoker_peers_call_all (StokerPeers *peers, StokerCallKind kind, GBytes *question, gint64 deadline,
                       void (*take) (void *data, guint node, int result, GBytes *answer), void *data)
{
  g_autoptr (StokerMembers) members = stoker_members_get (peers);
  if (!members || members->has_only_ranges)
    return -ENOTCONN;
  guint others = members->join.count - 1;
  g_autofree StokerPeerCall *calls = g_new (StokerPeerCall, others);
  for (guint i = 0; i < others; i++) {
    stoker_peer_call_begin (&calls[i], members, (members->join.self + 1 + i) % (others + 1), kind, question);
    send_question (&calls[i], deadline);
  }
  int first_failure = 0;
  for (guint i = 0; i < others; i++) {
    g_autoptr (GBytes) answer = NULL;
    stoker_peer_call_await (&calls[i], deadline, FALSE);
    int result = stoker_peer_call_finish (&calls[i], &answer);
    if (take)
      take (data, calls[i].node, result, answer);
    first_failure = first_failure ? first_failure : MIN (result, 0);
  }
  return first_failure;
}
