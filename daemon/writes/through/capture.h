/* Captures for the cache what is written through to a file that was empty, so that reading it back is free.
 *
 * Another node's write must not hide behind the version that the bytes are cached under. It shows only as a
 * change of version while this node writes nothing, so the version is taken whenever the writer syncs, closes
 * or pauses, and compared when it goes on or ends. That costs round trips, and makes NFS send what it would
 * have gathered. Where it does not pay, the bytes written so far are dropped instead. An edit is never
 * captured: the bytes that it leaves alone may be anyone's.
 *
 * Any thread; calls may block on the source. */
#pragma once

#include "cache/cache.h"

typedef struct StokerWriteCapture StokerWriteCapture;

/* Captures nothing until it is started. */
StokerWriteCapture *stoker_capture_new (StokerCache *cache, guint64 node);
void stoker_capture_free (StokerWriteCapture *capture);

/* The file behind @fd has just been emptied. */
void stoker_capture_start (StokerWriteCapture *capture, int fd, const char *path);
/* Has this node emptied the file, or begun to change its bytes? */
gboolean stoker_capture_saw_change (const StokerWriteCapture *capture);

typedef enum {
  STOKER_CAPTURED_NOTHING, /* it leaves the bytes alone, though the file may grow to the offset */
  STOKER_CAPTURED_WRITE,
  STOKER_CAPTURED_APPEND,  /* at the end, wherever the source has that */
  STOKER_CAPTURED_RESIZE,  /* to the offset */
  STOKER_CAPTURED_UNKNOWN, /* it may have changed the bytes in some other way */
} StokerCapturedKind;

typedef struct {
  StokerCapturedKind kind;
  guint64 offset;
  const guint8 *data;
  gsize size;
  /* Called as soon as the writer can be let go; may be NULL. */
  void (*reply) (void *data);
  void *reply_data;
} StokerCaptured;

/* A change made through @fd, to the bytes from @from up to @to, is framed by these two. */
void stoker_capture_begin (StokerWriteCapture *capture, int fd, guint64 from, guint64 to);
void stoker_capture_end (StokerWriteCapture *capture, int fd, const StokerCaptured *change);

/* The source has all that was written. Call it before the writer hears of that, and tells other nodes. */
void stoker_capture_note_flush (StokerWriteCapture *capture, int fd);
/* The source has lost writes that it had taken. */
void stoker_capture_spoil (StokerWriteCapture *capture);

/* The last writer has left the file in @version. TRUE if nobody else has written to it. */
gboolean stoker_capture_finish (StokerWriteCapture *capture, const StokerAttr *version);
