#include "lib/base/descriptor.h"

#include "lib/base/base.h"
#include "lib/base/box.h"

StokerDescriptor *
stoker_descriptor_new (int fd)
{
  StokerDescriptor *descriptor = stoker_box_new (StokerDescriptor);
  descriptor->fd = fd;
  return descriptor;
}

StokerDescriptor *
stoker_descriptor_ref (StokerDescriptor *descriptor)
{
  return stoker_box_acquire (descriptor);
}

static void
clear (void *descriptor)
{
  stoker_close (&((StokerDescriptor *)descriptor)->fd);
}

void
stoker_descriptor_unref (StokerDescriptor *descriptor)
{
  if (descriptor)
    stoker_box_release (descriptor, clear);
}
