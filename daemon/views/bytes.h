/* Puts the bytes of a view together, from the cache and from a draft's pages. Any thread; these block. */
#pragma once

#include "daemon/views/files.h"

/* Reads a range that lies inside @view, which is of @version. Returns 0, -ESTALE if the version has
 * left the source, -EACCES or -EIO. */
int stoker_view_fetch (StokerViewFile *file, StokerViewVersion *version, StokerView *view,
                       const StokerCall *call, guint64 offset, gsize size, guint8 *buffer);
/* Reads a range of a file that has a draft, with its written pages, and returns as stoker_view_fetch(). */
int stoker_view_draft_read (StokerViewFile *file, const StokerCall *call, guint64 offset, gsize size,
                            guint8 *buffer);
