/* Keeps in the cache what is written through to the source, unless another node writes to the file too.
 *
 * Another node's write shows as a change of version while this node writes nothing. So the version is taken
 * whenever writing pauses, and compared when it goes on or ends. Any thread; calls may block on the source.
 */
#pragma once

#include "cache/cache.h"

typedef struct StokerKeeping StokerKeeping;

/* Keeps nothing until it is started. */
StokerKeeping *stoker_keeping_new (StokerCache *cache);
void stoker_keeping_free (StokerKeeping *keeping);

/* The file has just been emptied. */
void stoker_keeping_start (StokerKeeping *keeping, const char *path);

/* A change made through @fd is framed by these two. */
void stoker_keeping_begin (StokerKeeping *keeping, int fd);

typedef struct {
  guint64 offset;
  const guint8 *data; /* NULL if it wrote nothing */
  gsize size;
  gboolean spoils; /* it may have changed the bytes in some other way */
  /* Called as soon as the writer can be let go; may be NULL. */
  void (*reply) (void *data);
  void *reply_data;
} StokerKept;

void stoker_keeping_end (StokerKeeping *keeping, int fd, const StokerKept *change);

/* The last writer has left the file in @version. TRUE if nobody else has written to it. */
gboolean stoker_keeping_finish (StokerKeeping *keeping, const StokerAttr *version);
