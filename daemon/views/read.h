/* The bytes of views. Any thread. */
#pragma once

#include "daemon/views/files.h"

/* The provider's read. */
void stoker_views_read (const StokerRequest *request, guint64 offset, gsize size);

/* Reads a range that lies inside @view, which is of @edition. Blocks. Returns 0, -ESTALE if the edition has
 * left the source, -EACCES or -EIO. */
int stoker_view_fetch (StokerViewFile *file, StokerEdition *edition, StokerView *view, const StokerCall *call,
                       guint64 offset, gsize size, guint8 *buffer);

/* ahead.c. Shows a read to the file's detector, and sets off what that advises. Does not block. */
void stoker_view_look_ahead (StokerViewFile *file, const StokerRequest *request, guint64 offset, gsize size);
