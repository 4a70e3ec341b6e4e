/* The life of a serving process. */
#pragma once

#include <glib.h>

/* `stoker serve`. @legacy is as in service/link.h. Returns only if no supervisor has started it. */
void stoker_serve (int legacy, GError **error);
