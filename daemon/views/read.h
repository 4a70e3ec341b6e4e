/* READ requests for views. Any thread. */
#pragma once

#include "daemon/views/files.h"

/* The provider's read. */
void stoker_views_read (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size);

/* In ahead.c. Shows a read to the file's detector, and sets off what that advises. Does not block. */
void stoker_view_look_ahead (StokerViewFile *file, const StokerRequest *request, guint64 offset, gsize size);
