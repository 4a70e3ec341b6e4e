/* Memory with an atomic count of references: GLib's rc box, in a form that ThreadSanitizer can follow. */
#pragma once

#include <glib.h>

/* Zeroed, with one reference. */
void *stoker_box_alloc (gsize size);
#define stoker_box_new(type) ((type *)stoker_box_alloc (sizeof (type)))

void *stoker_box_acquire (void *box);
/* With the last reference, calls @clear and frees it. */
void stoker_box_release (void *box, GDestroyNotify clear);
