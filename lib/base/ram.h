/* How much memory this process may count on: the machine's, or less where a cgroup (v1 or v2) says so. */
#pragma once

#include <glib.h>

typedef struct {
  guint64 total;
  guint64 available; /* what could hold files' pages: free memory, and the page cache of today */
} StokerRam;

StokerRam stoker_ram_measure (void);
