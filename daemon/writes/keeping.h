/* Keeps in the cache what is written through to the source, unless another node writes to the file too.
 *
 * Another node's write shows as a change of version while this node writes nothing. So the version is taken
 * whenever writing pauses, and compared when it goes on or ends. While it *carries* bytes that the file had
 * before, every change counts as followed by a pause. Any thread; calls may block on the source. */
#pragma once

#include "cache/cache.h"

typedef struct StokerKeeping StokerKeeping;

/* Keeps nothing until it is started. */
StokerKeeping *stoker_keeping_new (StokerCache *cache);
void stoker_keeping_free (StokerKeeping *keeping);

/* The file has just been emptied. */
void stoker_keeping_start (StokerKeeping *keeping, const char *path);
/* Or it is about to be edited through @fd, and this node knows it as @content. */
void stoker_keeping_revise (StokerKeeping *keeping, int fd, const char *path, const StokerContent *content);
gboolean stoker_keeping_is_started (const StokerKeeping *keeping);

/* A change made through @fd, to the bytes from @from up to @to, is framed by these two. */
void stoker_keeping_begin (StokerKeeping *keeping, int fd, guint64 from, guint64 to);

typedef enum {
  STOKER_KEPT_NOTHING,
  STOKER_KEPT_WRITE,
  STOKER_KEPT_APPEND,  /* at the end, wherever the source has that */
  STOKER_KEPT_RESIZE,  /* to the offset */
  STOKER_KEPT_EXTEND,  /* the same, unless the file is longer */
  STOKER_KEPT_UNKNOWN, /* it may have changed the bytes in some other way */
} StokerKeptKind;

typedef struct {
  StokerKeptKind kind;
  guint64 offset;
  const guint8 *data;
  gsize size;
  gboolean has_company; /* other nodes are likely to write to the file at the same moment */
  /* Called as soon as the writer can be let go; may be NULL. */
  void (*reply) (void *data);
  void *reply_data;
} StokerKept;

void stoker_keeping_end (StokerKeeping *keeping, int fd, const StokerKept *change);

/* The source has lost writes that it had taken. */
void stoker_keeping_spoil (StokerKeeping *keeping);

/* The last writer has left the file in @version. TRUE if nobody else has written to it. */
gboolean stoker_keeping_finish (StokerKeeping *keeping, const StokerAttr *version);
