/* Runs one function on several threads, the caller's among them. */
#pragma once

#include "lib/base/pool.h"

/* Calls @run for each index below @count, on up to @threads, and returns when all have ended. */
void stoker_crew_run (StokerPool *pool, guint threads, guint count, void (*run) (guint index, void *data),
                      void *data);
