/* A file descriptor with a count of references, so that one thread may drop it while another uses it. */
#pragma once

#include <glib.h>

typedef struct {
  int fd; /* may be a negative errno */
} StokerDescriptor;

/* Takes @fd. */
StokerDescriptor *stoker_descriptor_new (int fd);
StokerDescriptor *stoker_descriptor_ref (StokerDescriptor *descriptor);
/* The last one closes it, which may block. @descriptor may be NULL. */
void stoker_descriptor_unref (StokerDescriptor *descriptor);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerDescriptor, stoker_descriptor_unref)
