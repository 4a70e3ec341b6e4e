/* Starting threads, and what /proc says of those of any process. */
#pragma once

#include "lib/base/base.h"

/* A new thread inherits the scheduling class and the processors of the one that starts it. One that has
 * changed its own for a while sets this, and is called back to undo that. */
extern _Thread_local void (*stoker_before_new_thread) (void);

/* As pthread_create(). */
int stoker_thread_try_start (pthread_t *thread, const pthread_attr_t *attributes, void *(*run) (void *),
                             void *data);
/* Starts a joinable thread; aborts if the system has none to give. */
pthread_t stoker_thread_start (const char *name, void *(*run) (void *), void *data);

#define STOKER_THREAD_STAT_SIZE 1024

/* Reads the start of the file @name in the directory of @thread in /proc, as a string. */
gboolean stoker_thread_read (pid_t thread, const char *name, char *text, gsize room);
/* Where a field after the second begins in the text of a thread's "stat", as proc(5) numbers them, or NULL.
 */
const char *stoker_thread_field (const char *stat, int number);
