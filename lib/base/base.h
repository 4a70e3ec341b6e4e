/* Small things that every module needs: scoped locks and descriptors, clocks, errors. */
#pragma once

#include <errno.h>
#include <glib.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <stoker-error.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#define STOKER_KIB ((guint64)1024)
#define STOKER_MIB (1024 * STOKER_KIB)
#define STOKER_GIB (1024 * STOKER_MIB)

/* Times are microseconds; points in time are on the monotonic clock. */
#define STOKER_MS ((gint64)1000)
#define STOKER_SECOND (1000 * STOKER_MS)
#define STOKER_FOREVER (G_MAXINT64 / 4)

/* What O_DIRECT asks of addresses, offsets and lengths. */
#define STOKER_BLOCK (4 * STOKER_KIB)

static inline guint64
stoker_div_up (guint64 value, guint64 step)
{
  return (value + step - 1) / step;
}
static inline guint64
stoker_round_up (guint64 value, guint64 step)
{
  return stoker_div_up (value, step) * step;
}
static inline gint64
stoker_now (void)
{
  return g_get_monotonic_time ();
}

/* Locks are pthread's, because ThreadSanitizer cannot see GMutex. A zeroed mutex or condition is ready. */
static inline pthread_mutex_t *
stoker_lock_guard_begin (pthread_mutex_t *mutex)
{
  pthread_mutex_lock (mutex);
  return mutex;
}

static inline void
stoker_lock_guard_end (pthread_mutex_t **mutex)
{
  pthread_mutex_unlock (*mutex);
}

/* Holds @mutex until the end of the block. */
#define STOKER_LOCK_GUARD(mutex)                                                                             \
  __attribute__ ((cleanup (stoker_lock_guard_end), unused)) pthread_mutex_t *G_PASTE (held_, __LINE__) =     \
      stoker_lock_guard_begin (mutex)

/* Returns FALSE once @deadline has passed. */
gboolean stoker_wait_until (pthread_cond_t *cond, pthread_mutex_t *mutex, gint64 deadline);

static inline void
stoker_close (int *fd)
{
  if (*fd >= 0)
    close (*fd);
  *fd = -1;
}

#define stoker_autofd __attribute__ ((cleanup (stoker_close)))

/* Turns a system call's -1 into a negative errno. */
static inline int
stoker_result (long value)
{
  return value < 0 ? -errno : (int)value;
}

/* Is @result, a negative errno, a want of descriptors or memory? That passes, and says nothing of a file. */
static inline gboolean
stoker_is_shortage (gssize result)
{
  return result == -EMFILE || result == -ENFILE || result == -ENOMEM;
}

/* FALSE once the process has used all but an eighth of its descriptors, or all but 256. Whoever would keep
 * one for as long as a user likes asks first, so that the rest are left for calls that need one briefly. */
gboolean stoker_has_spare_descriptors (void);

/* These return the bytes moved (a read is short only at the end of the file) or a negative errno. */
ssize_t stoker_pread_full (int fd, void *buffer, gsize size, guint64 offset);
ssize_t stoker_pwrite_full (int fd, const void *buffer, gsize size, guint64 offset);

/* Its codes are StokerErrorCode. */
#define STOKER_ERROR (stoker_error_quark ())
GQuark stoker_error_quark (void);

/* Sets "@subject: message" with @subject made printable, and returns FALSE. */
gboolean stoker_fail (GError **error, int code, const char *subject, const char *format, ...)
    G_GNUC_PRINTF (4, 5);
/* The same, ending in the text of @errnum, which may have either sign. */
gboolean stoker_fail_errno (GError **error, const char *subject, const char *action, int errnum);
