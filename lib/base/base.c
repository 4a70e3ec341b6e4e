#include "lib/base/base.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include "lib/base/text.h"

GQuark
stoker_error_quark (void)
{
  return g_quark_from_static_string ("stoker-error");
}

#ifdef __SANITIZE_THREAD__
/* GLib makes a lock at the first GError, and each errno's text at its first use, in ways that ThreadSanitizer
 * takes for races. */
__attribute__ ((constructor)) static void
make_first_error (void)
{
  g_error_free (g_error_new_literal (STOKER_ERROR, 0, ""));
  for (int errnum = 0; errnum <= EHWPOISON; errnum++)
    g_assert (*g_strerror (errnum));
}
#endif

gboolean
stoker_wait_until (pthread_cond_t *cond, pthread_mutex_t *mutex, gint64 deadline)
{
  gint64 left = MIN (deadline - stoker_now (), 3600 * STOKER_SECOND);
  if (left <= 0)
    return FALSE;

  /* Not pthread_cond_clockwait(), which ThreadSanitizer in GCC 12 misses. */
  gint64 wall = g_get_real_time () + left;
  struct timespec until = { wall / STOKER_SECOND, wall % STOKER_SECOND * 1000 };
  pthread_cond_timedwait (cond, mutex, &until);
  return stoker_now () < deadline;
}

ssize_t
stoker_pread_full (int fd, void *buffer, gsize size, guint64 offset)
{
  gsize done = 0;
  while (done < size) {
    ssize_t got = TEMP_FAILURE_RETRY (pread (fd, (char *)buffer + done, size - done, (off_t)(offset + done)));
    if (got < 0)
      return -errno;
    if (got == 0)
      break;
    done += got;
  }
  return (ssize_t)done;
}

ssize_t
stoker_pwrite_full (int fd, const void *buffer, gsize size, guint64 offset)
{
  for (gsize done = 0; done < size;) {
    ssize_t put =
        TEMP_FAILURE_RETRY (pwrite (fd, (const char *)buffer + done, size - done, (off_t)(offset + done)));
    if (put <= 0)
      return put < 0 ? -errno : -EIO;
    done += put;
  }
  return (ssize_t)size;
}

gboolean
stoker_fail (GError **error, int code, const char *subject, const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *message = g_strdup_vprintf (format, arguments);
  va_end (arguments);

  g_autofree char *line = g_strdup_printf ("%s: %s", subject, message);
  g_autofree char *printable = stoker_text_printable (line);
  g_set_error_literal (error, STOKER_ERROR, code, printable);
  return FALSE;
}

gboolean
stoker_fail_errno (GError **error, const char *subject, const char *action, int errnum)
{
  return stoker_fail (error, STOKER_ERROR_FAILED, subject, "%s: %s", action, g_strerror (ABS (errnum)));
}

/* The lowest free number says little: a call that opens a directory and then a file leaves the same gap each
 * time. But the kernel hands out the highest numbers last, so they are counted only once those are in use. */
gboolean
stoker_has_spare_descriptors (void)
{
  enum { GLANCE = 8 };
  struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
  getrlimit (RLIMIT_NOFILE, &limit);
  int end = (int)MIN (limit.rlim_cur, G_MAXINT), reserve = MIN (end / 8, 256), unused = 0;
  while (unused < GLANCE && fcntl (end - reserve + unused, F_GETFD) < 0)
    unused++;
  if (unused == GLANCE)
    return TRUE;

  stoker_autofd int probe = eventfd (0, EFD_CLOEXEC);
  for (int count = 0, from = 0; count < reserve; count++) {
    stoker_autofd int next = fcntl (probe, F_DUPFD_CLOEXEC, from);
    if (next < 0)
      return FALSE;
    from = next + 1;
  }
  return TRUE;
}
