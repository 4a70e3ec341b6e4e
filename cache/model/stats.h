/* Counters since the mount, in bytes. Any thread. */
#pragma once

#include <stdatomic.h>

typedef struct {
  atomic_ullong hit;  /* reads answered from the cache */
  atomic_ullong miss; /* reads that waited for the source */
  atomic_ullong source_read, source_written;
  atomic_ullong peer_read, peer_served; /* from joined nodes, and to them */
  atomic_ullong disk_read;              /* from the cache's disks, as stored */
  atomic_ullong prefetched;
  atomic_ullong prefetch_unused; /* evicted before anybody read it */
  atomic_ullong pushed;          /* put into the kernel's page cache ahead of the reader */
  atomic_ullong evicted;
  atomic_ullong damaged; /* failed its checksum, or was gone from the disk */
} StokerStats;
