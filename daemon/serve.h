/* The life of a serving process. */
#pragma once

#include <glib.h>

/* `stoker serve`. @handoff_fd is as in protocol/link.h. Returns only if no supervisor has started it. */
void stoker_serve (int handoff_fd, GError **error);
