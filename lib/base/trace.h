/* The trace of --log-level debug: a line for each request, fetch, prefetch decision and flush step. */
#pragma once

#include <glib.h>

/* Only a program sets it, before it starts threads. */
extern gboolean stoker_is_tracing;

/* The arguments are not evaluated while the trace is off. A line opens with its subject, as in "fetch: ". */
#define STOKER_TRACE(...)                                                                                    \
  do {                                                                                                       \
    if (G_UNLIKELY (stoker_is_tracing))                                                                      \
      g_debug (__VA_ARGS__);                                                                                 \
  } while (0)
