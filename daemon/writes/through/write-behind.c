#include "daemon/writes/through/write-behind.h"

#include "cache/source/posix/change.h"
#include "daemon/state/fdstore.h"
#include "daemon/state/region.h"
#include "lib/base/pool.h"
#include "lib/base/pools.h"

#include <sys/mman.h>

#define FORMAT 1
#define STREAMS 4
#define BATCH_SIZE (4 * STOKER_MIB)
#define RING_SIZE (2 * BATCH_SIZE) /* one batch fills while the other is sent */
#define LARGEST_PAGE 65536
#define PREDECESSOR_TIMEOUT (10 * STOKER_SECOND)

/* In the region. The byte at an offset of the file is at that offset modulo the size. */
typedef struct {
  guint64 key;      /* of its writer; 0 if it is free */
  guint64 from, to; /* the offsets that have been answered and not sent */
  guint8 padding[LARGEST_PAGE - 3 * sizeof (guint64)];
  guint8 bytes[RING_SIZE];
} Ring;

typedef struct {
  StokerStreamWriter writer; /* its key is 0 if the stream is free */
  gboolean is_filling, is_sending;
  int error;
} Stream;

static pthread_mutex_t lock; /* guards the rest, and all of a ring but its bytes; never held across I/O */
static pthread_cond_t progress;
static StokerRegion region; /* has its full size from the first use on */
static Stream streams[STREAMS];

static Ring *
ring_of (const Stream *stream)
{
  return (Ring *)region.bytes + (stream - streams);
}

static gboolean
is_busy (const Stream *stream)
{
  return stream->is_filling || stream->is_sending;
}

/* Sending */

/* Returns the size of the next batch, or 0 if the sender is to end. @result is that of the last. */
static gsize
next_batch (Stream *stream, gssize result, guint64 *offset)
{
  STOKER_LOCK_GUARD (&lock);
  Ring *ring = ring_of (stream);
  *offset = ring->from += MAX (result, 0);
  stream->error = (int)MIN (result, 0);
  stream->is_sending = !stream->error && ring->from < ring->to;
  pthread_cond_broadcast (&progress);
  return stream->is_sending ? MIN (ring->to - ring->from, BATCH_SIZE - ring->from % BATCH_SIZE) : 0;
}

static void
send_all (void *data)
{
  Stream *stream = data;
  guint64 offset = 0;
  gssize result = 0;
  for (gsize size; (size = next_batch (stream, result, &offset));)
    result = stoker_source_write (stream->writer.creds, stream->writer.fd,
                                  ring_of (stream)->bytes + offset % RING_SIZE, size, offset, FALSE);
}

/* The other's own try must not land after later writes. */
static void
send_again (void *data)
{
  stoker_await_predecessor (stoker_now () + PREDECESSOR_TIMEOUT);
  send_all (data);
}

void
stoker_behind_inherit (const StokerStreamWriter *writers, gsize count)
{
  STOKER_LOCK_GUARD (&lock);
  stoker_region_open (&region, "write-behind", FORMAT);
  for (Stream *stream = streams; region.size >= STREAMS * sizeof (Ring) && stream < streams + STREAMS;
       stream++) {
    for (gsize i = 0; i < count; i++)
      if (writers[i].key == ring_of (stream)->key)
        *stream = (Stream){ .writer = writers[i], .is_sending = TRUE };
    if (stream->is_sending)
      stoker_pool_push (stoker_pool (STOKER_POOL_WRITE_BEHIND), send_again, stream);
    else
      ring_of (stream)->key = 0;
  }
}

/* Waiting */

static Stream *
find_locked (guint64 key)
{
  for (Stream *stream = streams; stream < streams + STREAMS; stream++)
    if (stream->writer.key == key)
      return stream;
  return NULL;
}

/* But for @except, which may be NULL. */
static gboolean
is_under_way_locked (guint64 node, const Stream *except)
{
  for (const Stream *stream = streams; stream < streams + STREAMS; stream++)
    if (stream != except && stream->writer.node == node && is_busy (stream))
      return TRUE;
  return FALSE;
}

int
stoker_behind_await (guint64 node, guint64 key)
{
  STOKER_LOCK_GUARD (&lock);
  while (is_under_way_locked (node, NULL))
    pthread_cond_wait (&progress, &lock);
  const Stream *stream = find_locked (key);
  return stream ? stream->error : 0;
}

void
stoker_behind_forget (guint64 node, guint64 key)
{
  stoker_behind_await (node, 0);
  STOKER_LOCK_GUARD (&lock);
  Stream *stream = find_locked (key);
  if (!stream)
    return;
  ring_of (stream)->key = 0;
  madvise (ring_of (stream)->bytes, RING_SIZE, MADV_REMOVE);
  *stream = (Stream){ 0 };
}

/* Adding */

/* Without a successor, a crash would lose what has been answered. */
static Stream *
take_stream_locked (const StokerStreamWriter *writer)
{
  Stream *stream = find_locked (writer->key);
  if (!stream && !stoker_shared_status ()->last_life && (stream = find_locked (0))) {
    stoker_region_reserve (&region, STREAMS * sizeof (Ring));
    stream->writer = *writer;
    ring_of (stream)->from = ring_of (stream)->to = 0;
  }
  return stoker_shared_status ()->last_life ? NULL : stream;
}

static Stream *
begin_filling (const StokerStreamWriter *writer, guint64 offset, gsize size)
{
  STOKER_LOCK_GUARD (&lock);
  Stream *stream = size <= BATCH_SIZE ? take_stream_locked (writer) : NULL;
  if (!stream || stream->is_filling || is_under_way_locked (writer->node, stream))
    return NULL;
  Ring *ring = ring_of (stream);
  stream->is_filling = TRUE;
  while (stream->is_sending && (ring->to != offset || offset + size - ring->from > RING_SIZE))
    pthread_cond_wait (&progress, &lock);
  if (!stream->is_sending && !stream->error) {
    ring->key = 0;
    STOKER_IN_ORDER ();
    ring->from = ring->to = offset;
    STOKER_IN_ORDER ();
    ring->key = writer->key;
  }
  stream->is_filling = !stream->error;
  pthread_cond_broadcast (&progress);
  return stream->error ? NULL : stream;
}

gboolean
stoker_behind_add (const StokerStreamWriter *writer, guint64 offset, const void *data, gsize size,
                   gboolean (*may_go_on) (void *context), void *context)
{
  Stream *stream = begin_filling (writer, offset, size);
  if (!stream)
    return FALSE;
  Ring *ring = ring_of (stream);
  gsize first = MIN (size, RING_SIZE - offset % RING_SIZE);
  memcpy (ring->bytes + offset % RING_SIZE, data, first);
  memcpy (ring->bytes, (const guint8 *)data + first, size - first);
  gboolean is_wanted = may_go_on (context);

  STOKER_LOCK_GUARD (&lock);
  stream->is_filling = FALSE;
  pthread_cond_broadcast (&progress);
  if (!is_wanted || stream->error)
    return FALSE;
  STOKER_IN_ORDER ();
  ring->to = offset + size;
  if (!stream->is_sending)
    stoker_pool_push (stoker_pool (STOKER_POOL_WRITE_BEHIND), send_all, stream);
  stream->is_sending = TRUE;
  return TRUE;
}
