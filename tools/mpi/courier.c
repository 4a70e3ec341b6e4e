/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Testsome ends a request */
#include "tools/mpi/courier.h"

#include "lib/base/thread.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>

#define SHORTEST_NAP 20
#define LONGEST_NAP (4 * STOKER_MS)
#define IDLE_NAP (10 * STOKER_MS) /* after a second in which nothing happened */
#define NAP_SHARE 8
#define SENDS_AT_ONCE 4         /* of each tag, to one rank */
#define STALL (400 * STOKER_MS) /* after which a rank that takes nothing may hold no more slots than that */
#define LARGEST_BATCH STOKER_MIB
#define MOST_IN_A_TURN 256

/* A batch is short messages, each after its size in 32 bits. A size of 0 stands for a gap. */
enum { TAG_BATCH, TAG_LONG, TAGS };

typedef struct {
  int rank;
  guint sends[TAGS]; /* under way */
  gint64 moved_at;
  GByteArray *batch; /* these two wait */
  GQueue notes;      /* StokerNote, of long messages */
  gboolean has_gap;
} Destination;

typedef struct {
  Destination *to; /* NULL for a receive */
  int from;
  guint32 size;
  guint32 slot;
  guint8 *batch; /* NULL for a long message */
} Transfer;

struct StokerCourier {
  MPI_Comm comm;
  int socket;
  StokerExchange *shared;
  pthread_t thread;
  atomic_bool is_hushed, is_quiet, is_over;

  /* The rest is the thread's. */
  gboolean has_daemon;
  GHashTable *destinations;           /* rank -> Destination */
  GArray *requests, *transfers;       /* MPI_Request, and Transfer at the same index */
  GQueue inbox;                       /* GBytes: packets for which the socket had no room */
  gboolean holds[STOKER_SLOT_COUNT];  /* an outgoing slot */
  guint64 serials[STOKER_SLOT_COUNT]; /* of what is in each incoming slot; G_MAXUINT64 while it comes */
  guint64 last_serial;
  StokerCourierCounts counts;
};

static MPI_Request *
add_transfer (StokerCourier *self, Transfer transfer)
{
  g_array_append_val (self->transfers, transfer);
  g_array_set_size (self->requests, self->transfers->len);
  return &g_array_index (self->requests, MPI_Request, self->requests->len - 1);
}

/* To the daemon */

static void
post (StokerCourier *self, StokerNote note, const guint8 *message, gsize size)
{
  guint8 *packet = g_memdup2 (&note, sizeof note);
  if (size)
    memcpy ((packet = g_realloc (packet, sizeof note + size)) + sizeof note, message, size);
  g_queue_push_tail (&self->inbox, g_bytes_new_take (packet, sizeof note + size));
}

static void
empty_inbox (StokerCourier *self)
{
  for (GBytes *packet; (packet = g_queue_peek_head (&self->inbox));
       g_bytes_unref (g_queue_pop_head (&self->inbox)))
    if (self->has_daemon
        && send (self->socket, g_bytes_get_data (packet, NULL), g_bytes_get_size (packet),
                 MSG_DONTWAIT | MSG_NOSIGNAL)
               < 0)
      return;
}

static void
post_batch (StokerCourier *self, const Transfer *transfer)
{
  guint32 size = 0;
  for (gsize at = 0; at + sizeof size <= transfer->size; at += size) {
    memcpy (&size, transfer->batch + at, sizeof size);
    at += sizeof size;
    if (size > MIN (transfer->size - at, STOKER_LONGEST_SHORT_MESSAGE))
      return;
    post (self, (StokerNote){ size ? STOKER_NOTE_SHORT : STOKER_NOTE_GAP, transfer->from, .size = size },
          transfer->batch + at, size);
  }
}

static int
find_incoming_slot (const StokerCourier *self)
{
  guint64 taken = self->has_daemon ? self->shared->taken : self->last_serial;
  for (int slot = 0; slot < STOKER_SLOT_COUNT; slot++)
    if (self->serials[slot] <= taken)
      return slot;
  return -1;
}

/* Nothing is taken in while the daemon is behind. */
static gboolean
start_receive (StokerCourier *self)
{
  if (self->inbox.length)
    return FALSE;
  int slot = find_incoming_slot (self), has_come = FALSE, size = 0;
  MPI_Message message;
  MPI_Status status;
  /* One call may only take in the message that the next one finds. */
  for (int i = 0; i < 2 && !has_come; i++)
    MPI_Improbe (MPI_ANY_SOURCE, slot < 0 ? TAG_BATCH : MPI_ANY_TAG, self->comm, &has_come, &message,
                 &status);
  if (!has_come)
    return FALSE;
  MPI_Get_count (&status, MPI_BYTE, &size);
  Transfer transfer = { .from = status.MPI_SOURCE, .size = size, .slot = slot };
  if (status.MPI_TAG == TAG_BATCH)
    transfer.batch = g_malloc (size);
  else
    self->serials[slot] = G_MAXUINT64;
  MPI_Imrecv (transfer.batch ? transfer.batch : self->shared->incoming[slot],
              transfer.batch ? size : (int)STOKER_SLOT_SIZE, MPI_BYTE, &message,
              add_transfer (self, transfer));
  return TRUE;
}

/* From the daemon */

static void
free_destination (void *data)
{
  Destination *to = data;
  g_byte_array_unref (to->batch);
  g_free (to);
}

static Destination *
destination_of (StokerCourier *self, int rank)
{
  Destination *to = g_hash_table_lookup (self->destinations, GINT_TO_POINTER (rank));
  if (!to) {
    to = g_new (Destination, 1);
    *to = (Destination){ rank, .moved_at = stoker_now (), .batch = g_byte_array_new () };
    g_hash_table_insert (self->destinations, GINT_TO_POINTER (rank), to);
  }
  return to;
}

static void
add_to_batch (Destination *to, const guint8 *message, guint32 size)
{
  if (to->batch->len + size > LARGEST_BATCH) {
    to->has_gap = TRUE;
    return;
  }
  g_byte_array_append (to->batch, (const guint8 *)&size, sizeof size);
  if (size)
    g_byte_array_append (to->batch, message, size);
}

static void
free_slot (StokerCourier *self, guint slot)
{
  self->holds[slot] = FALSE;
  self->shared->claims[slot] = 0;
}

/* A killed process may have claimed slots that it never sent. */
static void
greet_successor (StokerCourier *self, guint mark)
{
  for (guint slot = 0; slot < STOKER_SLOT_COUNT; slot++) {
    unsigned claim = self->shared->claims[slot];
    if (claim && claim < mark && !self->holds[slot])
      free_slot (self, slot);
  }
}

static gboolean
take_note (StokerCourier *self)
{
  struct {
    StokerNote note;
    guint8 rest[STOKER_LONGEST_SHORT_MESSAGE];
  } packet;
  const StokerNote *note = &packet.note;
  ssize_t got = self->has_daemon ? recv (self->socket, &packet, sizeof packet, MSG_DONTWAIT) : 0;
  if (got == 0 || (got < 0 && errno == ECONNRESET))
    self->has_daemon = FALSE;
  if (got < (ssize_t)sizeof *note)
    return FALSE;
  if (note->word == STOKER_NOTE_HELLO) {
    greet_successor (self, note->serial);
  } else if (note->word == STOKER_NOTE_SHORT && note->node < self->shared->count) {
    add_to_batch (destination_of (self, (int)note->node), packet.rest, got - sizeof *note);
    self->counts.messages++;
  } else if (note->node < self->shared->count && note->slot < STOKER_SLOT_COUNT
             && note->size <= STOKER_SLOT_SIZE) {
    self->holds[note->slot] = TRUE;
    g_queue_push_tail (&destination_of (self, (int)note->node)->notes, g_memdup2 (note, sizeof *note));
    self->counts.messages++;
  }
  return TRUE;
}

/* A send ends only once it is being received. So a rank that has stopped shows, and what waits for a busy one
 * grows into a batch. */
static void
start_send (StokerCourier *self, Transfer transfer)
{
  int tag = transfer.batch ? TAG_BATCH : TAG_LONG;
  if (!transfer.to->sends[TAG_BATCH] && !transfer.to->sends[TAG_LONG])
    transfer.to->moved_at = stoker_now ();
  transfer.to->sends[tag]++;
  self->counts.sends++;
  MPI_Issend (transfer.batch ? transfer.batch : self->shared->outgoing[transfer.slot], (int)transfer.size,
              MPI_BYTE, transfer.to->rank, tag, self->comm, add_transfer (self, transfer));
}

/* Returns TRUE if there is nothing left to remember of it. */
static gboolean
serve_destination (void *rank, void *value, void *data)
{
  StokerCourier *self = data;
  Destination *to = value;
  while (
      to->notes.length
      && (to->sends[TAG_LONG] < SENDS_AT_ONCE || stoker_now () - to->moved_at > STALL || !self->has_daemon)) {
    g_autofree StokerNote *note = g_queue_pop_head (&to->notes);
    if (to->sends[TAG_LONG] < SENDS_AT_ONCE && self->has_daemon) {
      start_send (self, (Transfer){ to, .size = note->size, .slot = note->slot });
    } else {
      free_slot (self, note->slot);
      to->has_gap = TRUE;
    }
  }
  gboolean is_flowing = to->sends[TAG_BATCH] < SENDS_AT_ONCE && to->sends[TAG_LONG] < SENDS_AT_ONCE;
  if (to->has_gap && is_flowing) {
    to->has_gap = FALSE;
    add_to_batch (to, NULL, 0);
    post (self, (StokerNote){ STOKER_NOTE_GAP, .node = to->rank }, NULL, 0);
  }
  if (to->batch->len && to->sends[TAG_BATCH] < SENDS_AT_ONCE && self->has_daemon) {
    guint32 size = to->batch->len;
    start_send (self, (Transfer){ to, .size = size, .batch = g_byte_array_steal (to->batch, NULL) });
  }
  return !to->sends[TAG_BATCH] && !to->sends[TAG_LONG];
}

/* Turns */

static void
end_transfer (StokerCourier *self, const Transfer *transfer)
{
  if (transfer->to) {
    transfer->to->sends[transfer->batch ? TAG_BATCH : TAG_LONG]--;
    transfer->to->moved_at = stoker_now ();
    if (!transfer->batch)
      free_slot (self, transfer->slot);
  } else if (transfer->batch) {
    post_batch (self, transfer);
  } else {
    self->serials[transfer->slot] = ++self->last_serial;
    post (self,
          (StokerNote){ STOKER_NOTE_LONG, transfer->from, transfer->size, transfer->slot, self->last_serial },
          NULL, 0);
  }
  g_free (transfer->batch);
}

static gboolean
end_transfers (StokerCourier *self)
{
  if (!self->requests->len)
    return FALSE;
  int ended = 0;
  g_autofree int *indices = g_new (int, self->requests->len);
  MPI_Request *requests = (MPI_Request *)self->requests->data;
  Transfer *transfers = (Transfer *)self->transfers->data;
  MPI_Testsome ((int)self->requests->len, requests, &ended, indices, MPI_STATUSES_IGNORE);
  guint kept = 0;
  for (guint i = 0; i < self->requests->len; i++) {
    if (requests[i] == MPI_REQUEST_NULL) {
      end_transfer (self, &transfers[i]);
    } else {
      requests[kept] = requests[i];
      transfers[kept++] = transfers[i];
    }
  }
  g_array_set_size (self->requests, kept);
  g_array_set_size (self->transfers, kept);
  return ended > 0;
}

/* Returns TRUE if anything happened. */
static gboolean
turn (StokerCourier *self, gboolean has_notes)
{
  gboolean is_hushed = self->is_hushed;
  self->has_daemon &= !is_hushed;
  guint notes = 0, receives = 0;
  while (has_notes && notes < MOST_IN_A_TURN && take_note (self))
    notes++;
  g_hash_table_foreach_remove (self->destinations, serve_destination, self);
  while (receives < MOST_IN_A_TURN && start_receive (self))
    receives++;
  gboolean has_ended_any = end_transfers (self);
  empty_inbox (self);
  self->is_quiet = is_hushed && !self->requests->len;
  return notes || receives || has_ended_any;
}

static void *
run (void *data)
{
  StokerCourier *self = data;
  gboolean has_notes = TRUE;
  for (gint64 busy_at = stoker_now (); !self->is_over || !self->is_quiet;) {
    gboolean was_busy = turn (self, has_notes);
    gint64 now = stoker_now ();
    self->shared->turned_at = now;
    busy_at = was_busy ? now : busy_at;
    gint64 idle = now - busy_at;
    gint64 nap = idle > STOKER_SECOND ? IDLE_NAP : CLAMP (idle / NAP_SHARE, SHORTEST_NAP, LONGEST_NAP);
    struct pollfd daemon = { .fd = self->has_daemon ? self->socket : -1, .events = POLLIN };
    has_notes = was_busy || ppoll (&daemon, 1, &(struct timespec){ 0, nap * 1000 }, NULL) > 0;
  }
  return NULL;
}

StokerCourier *
stoker_courier_start (MPI_Comm comm, const StokerExchangeEnd *end)
{
  StokerCourier *self = g_new0 (StokerCourier, 1);
  self->comm = comm;
  self->socket = end->socket;
  self->shared = end->shared;
  self->has_daemon = TRUE;
  self->destinations = g_hash_table_new_full (NULL, NULL, NULL, free_destination);
  self->requests = g_array_new (FALSE, FALSE, sizeof (MPI_Request));
  self->transfers = g_array_new (FALSE, FALSE, sizeof (Transfer));
  sigset_t all, before;
  sigfillset (&all);
  pthread_sigmask (SIG_SETMASK, &all, &before);
  self->thread = stoker_thread_start ("courier", run, self);
  pthread_sigmask (SIG_SETMASK, &before, NULL);
  return self;
}

void
stoker_courier_hush (StokerCourier *courier)
{
  courier->is_hushed = TRUE;
}

gboolean
stoker_courier_is_quiet (const StokerCourier *courier)
{
  return courier->is_quiet;
}

StokerCourierCounts
stoker_courier_free (StokerCourier *courier)
{
  g_autofree StokerCourier *self = courier;
  self->is_over = TRUE;
  pthread_join (self->thread, NULL);
  g_hash_table_unref (self->destinations);
  g_array_unref (self->requests);
  g_array_unref (self->transfers);
  return self->counts;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */
