/* The pages that have been written to a view. They lie in a file with no name, at their own offsets: on the
 * cache disk, or without one in memory. After them comes a byte for each, which is set once it is there. The
 * view's header is never written, so the file's first page is the caller's. The caller locks. */
#pragma once

#include "daemon/vfs/vfs.h"

#define STOKER_PAGE (4 * STOKER_KIB)
/* Pages are tracked, and compared, this much of the view at a time. */
#define STOKER_PAGE_WINDOW STOKER_MIB

typedef struct StokerPages StokerPages;

/* Returns a descriptor or a negative errno. */
int stoker_scratch_file (StokerVfs *vfs);

/* Takes over @fd: a scratch file that is new, or that held the pages of this view before. NULL if it cannot
 * be read. */
StokerPages *stoker_pages_new (int fd, guint64 view_size);
int stoker_pages_fd (const StokerPages *pages);
void stoker_pages_free (StokerPages *pages);
void stoker_pages_clear (StokerPages *pages);
guint64 stoker_pages_count (const StokerPages *pages);

/* Have all the pages that the range touches been written? */
gboolean stoker_pages_cover (const StokerPages *pages, guint64 offset, guint64 size);
/* The rest of the pages that the range touches must have been written before, or lie past the view's end. */
int stoker_pages_write (StokerPages *pages, guint64 offset, const void *data, gsize size);
/* Lays the written pages over the bytes in @buffer. */
int stoker_pages_overlay (const StokerPages *pages, guint64 offset, gsize size, guint8 *buffer);

/* The offsets of the windows that have written pages, rising, as guint64. */
GArray *stoker_pages_windows (const StokerPages *pages);
/* Moves @offset to the first written byte before @end, and returns how many follow it up to there; or 0. */
guint64 stoker_pages_next_run (const StokerPages *pages, guint64 *offset, guint64 end);
