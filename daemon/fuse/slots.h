/* The requests in flight, in shared memory that the supervisor stores, so that they outlive the process.
 *
 * A slot has room for one request. A worker reads /dev/fuse straight into a slot of the largest size, so the
 * request is here before read() returns. One that has to wait is copied to a slot that fits it.
 *
 * A slot says that a request was read, and not that it is unanswered, nor even that it is whole: only the
 * kernel knows that. Each process has slots of its own, since a thread of a killed one may yet read a
 * request. Any thread. */
#pragma once

#include "lib/base/base.h"

#include <linux/fuse.h>

typedef struct {
  guint64 begun;                 /* the request's number, once a handler may have acted on it */
  struct fuse_in_header request; /* its arguments follow */
} StokerSlot;

static inline gboolean
stoker_slot_wants_reply (const StokerSlot *slot)
{
  guint32 opcode = slot->request.opcode;
  return opcode != FUSE_FORGET && opcode != FUSE_BATCH_FORGET && opcode != FUSE_INTERRUPT;
}

/* Call once. No request has more than @largest_write bytes of data. Takes over the slots of earlier
 * processes. */
void stoker_slots_open (gsize largest_write);

/* For read(), with room for stoker_slots_read_size() bytes. The data of a WRITE begins on a page. */
StokerSlot *stoker_slot_new (void);
gsize stoker_slots_read_size (void);
/* Has a request so many bytes that it had better stay in its slot than be copied? */
gboolean stoker_slot_is_large (const StokerSlot *slot);
/* The copy counts as begun. */
StokerSlot *stoker_slot_copy (const StokerSlot *slot);
/* Its request has been answered. */
void stoker_slot_free (StokerSlot *slot);
/* Gives the memory of free slots back to the system. */
void stoker_slots_trim (void);

/* The slots of earlier processes that are in use, by rising number. A request may be in several. These two
 * are for one thread at a time. */
GPtrArray *stoker_slots_inherited (void);
void stoker_slots_drop_inherited (void);
