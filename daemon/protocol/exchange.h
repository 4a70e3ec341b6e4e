/* How a daemon and its rank of `stoker-mpi share` hand each other the messages of joined nodes.
 *
 * They share memory, and a SOCK_SEQPACKET socket for notes. A short message follows its note, and a long one
 * lies in a slot. The supervisor keeps both descriptors, so a restarted serving process carries on, and the
 * socket closes only when the rank or the mount has ended. Neither side ever waits for the other without a
 * bound. */
#pragma once

#include "lib/base/base.h"

#define STOKER_EXCHANGE_FORMAT 1
#define STOKER_LONGEST_SHORT_MESSAGE (16 * STOKER_KIB)
#define STOKER_SLOT_SIZE (STOKER_MIB + 12 * STOKER_KIB)
#define STOKER_SLOT_COUNT 64 /* each way; only those that have been used take memory */
#define STOKER_MOST_NODES 65536

typedef enum {
  STOKER_NOTE_SHORT,
  STOKER_NOTE_LONG,
  STOKER_NOTE_GAP,   /* to the daemon: messages to or from the node were dropped */
  STOKER_NOTE_PHASE, /* to the daemon: there is a new one */
  STOKER_NOTE_HELLO, /* from a successor, whose mark is in the serial */
} StokerNoteWord;

typedef struct {
  guint32 word, node, size, slot;
  guint64 serial; /* of a long message to the daemon; they count up */
} StokerNote;

typedef enum {
  STOKER_PHASE_ATTACHED,
  STOKER_PHASE_JOINED,
  STOKER_PHASE_LEAVING,
  STOKER_PHASE_LEFT,
} StokerJoinPhase;

enum { STOKER_MEMBER_IDENTITY, STOKER_MEMBER_WEIGHT, STOKER_MEMBER_FACTS };

typedef struct {
  guint8 outgoing[STOKER_SLOT_COUNT][STOKER_SLOT_SIZE];
  guint8 incoming[STOKER_SLOT_COUNT][STOKER_SLOT_SIZE];

  /* The rank sets these before it offers the memory. */
  guint32 format, count, self, has_only_ranges;
  guint64 join;
  guint64 members[STOKER_MOST_NODES][STOKER_MEMBER_FACTS];

  atomic_uint phase;      /* the rank's to set */
  atomic_uint reached;    /* the last phase that the daemon has been through */
  atomic_llong turned_at; /* when the rank last looked for messages */
  atomic_ullong taken;    /* the serial of the last long message that the daemon is done with */
  /* A serving process claims an outgoing slot with a mark of its own, and the rank frees it with 0. */
  atomic_uint claims[STOKER_SLOT_COUNT];
} StokerExchange;

/* Each side's descriptors and mapping. */
typedef struct {
  int socket, memory;
  StokerExchange *shared;
} StokerExchangeEnd;

/* Rank side: makes both ends, and sends the daemon's down @connection. Sets errno on failure. */
gboolean stoker_exchange_create (StokerExchangeEnd *own, int *other_socket);
gboolean stoker_exchange_offer (int connection, int socket, int memory);
/* Daemon side: receives the descriptors, and maps the memory if it is what it should be. */
gboolean stoker_exchange_accept (int connection, StokerExchangeEnd *end);
gboolean stoker_exchange_map (StokerExchangeEnd *end);
void stoker_exchange_close (StokerExchangeEnd *end);
