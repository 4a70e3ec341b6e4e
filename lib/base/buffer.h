/* Counted buffers for O_DIRECT, cut from huge pages.
 *
 * A buffer of ordinary pages is scattered in physical memory, so a disk gets it as hundreds of pieces. On a
 * virtual disk that made reads three times slower. Any thread. */
#pragma once

#include "lib/base/base.h"

#define STOKER_LARGEST_BUFFER (4 * STOKER_MIB)

typedef guint8 StokerBuffer;

/* Has room for @size rounded up to whole blocks, and one reference. */
StokerBuffer *stoker_buffer_new (gsize size);
StokerBuffer *stoker_buffer_ref (StokerBuffer *buffer);
/* Drops a reference. @buffer may be NULL. */
void stoker_buffer_free (StokerBuffer *buffer);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerBuffer, stoker_buffer_free)

/* A reference to a buffer, and the place in it that matters to the holder. */
typedef struct {
  StokerBuffer *buffer;
  const guint8 *bytes;
} StokerLoan;

/* The memory that it takes. */
gsize stoker_buffer_capacity (const StokerBuffer *buffer);

/* Gives back to the system what is not in use. */
void stoker_buffers_trim (void);
