/* The threads that move a volume's dirty extents to its disk, in batches. */
#pragma once

#include "cache/chunks/volume-private.h"

/* Ends once the volume is closing and nothing is dirty. */
void *stoker_disk_writer_run (void *volume);
/* Queues an extent that has just been admitted. */
void stoker_disk_writer_queue_locked (StokerVolume *volume, MemoryExtent *memory);
