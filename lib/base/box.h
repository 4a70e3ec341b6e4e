/* Memory with an atomic count of references: GLib's rc box, in a form that ThreadSanitizer can follow. */
#pragma once

#include <glib.h>

/* Zeroed, with one reference. */
void *stoker_box_alloc (gsize size);
#define stoker_box_new(type) ((type *)stoker_box_alloc (sizeof (type)))

void *stoker_box_acquire (void *box);
/* Does anybody but the caller have a reference? */
gboolean stoker_box_is_shared (const void *box);
/* With the last reference, calls @clear, which may be NULL, and frees it. */
void stoker_box_release (void *box, GDestroyNotify clear);
/* Is the caller's reference the only one? That lasts only while nobody else can find the box. */
gboolean stoker_box_is_sole (const void *box);
