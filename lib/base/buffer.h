/* Short-lived buffers for O_DIRECT, cut from huge pages.
 *
 * A buffer of ordinary pages is scattered in physical memory, so a disk gets it as hundreds of pieces. On a
 * virtual disk that made reads three times slower. Any thread. */
#pragma once

#include "lib/base/base.h"

#define STOKER_LARGEST_BUFFER (4 * STOKER_MIB)

typedef guint8 StokerBuffer;

/* Has room for @size rounded up to whole blocks. */
StokerBuffer *stoker_buffer_new (gsize size);
void stoker_buffer_free (StokerBuffer *buffer);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerBuffer, stoker_buffer_free)

/* Gives back to the system what is not in use. */
void stoker_buffers_trim (void);
