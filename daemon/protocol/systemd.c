/* The protocol is one datagram, and libsystemd would be one more library for a wheel or tarball to carry. */
#include "daemon/protocol/systemd.h"

#include "lib/base/trace.h"

#include "lib/base/base.h"
#include "lib/base/text.h"

#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <syslog.h>

void
stoker_systemd_notify (const char *lines)
{
  const char *name = g_getenv ("NOTIFY_SOCKET");
  struct sockaddr_un address = { .sun_family = AF_UNIX };
  if (!name || (*name != '/' && *name != '@') || strlen (name) >= sizeof address.sun_path)
    return;
  g_strlcpy (address.sun_path, name, sizeof address.sun_path);
  if (*name == '@')
    address.sun_path[0] = '\0';
  stoker_autofd int fd = socket (AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (fd >= 0)
    sendto (fd, lines, strlen (lines), MSG_NOSIGNAL, (const struct sockaddr *)&address,
            offsetof (struct sockaddr_un, sun_path) + strlen (name));
}

gint64
stoker_systemd_watchdog (void)
{
  const char *time = g_getenv ("WATCHDOG_USEC"), *process = g_getenv ("WATCHDOG_PID");
  if (!time || (process && g_ascii_strtoll (process, NULL, 10) != getpid ()))
    return 0;
  return CLAMP (g_ascii_strtoll (time, NULL, 10), 0, STOKER_FOREVER);
}

/* Set before there are threads that log. */
static GLogLevelFlags most_verbose;
static enum { TO_SYSLOG, TO_STDERR, TO_JOURNAL } destination;

static gboolean
stderr_is_journal (void)
{
  struct stat st;
  g_autofree char *own = fstat (STDERR_FILENO, &st) == 0
                             ? g_strdup_printf ("%ju:%ju", (uintmax_t)st.st_dev, (uintmax_t)st.st_ino)
                             : NULL;
  return own && g_strcmp0 (g_getenv ("JOURNAL_STREAM"), own) == 0;
}

static void
write_log (const char *domain, GLogLevelFlags level, const char *message, void *data)
{
  level &= G_LOG_LEVEL_MASK;
  if (level > most_verbose)
    return;
  g_autofree char *line = stoker_text_printable (message);
  int priority = level <= G_LOG_LEVEL_CRITICAL  ? LOG_ERR
                 : level == G_LOG_LEVEL_WARNING ? LOG_WARNING
                 : level == G_LOG_LEVEL_DEBUG   ? LOG_DEBUG
                                                : LOG_INFO;
  if (destination == TO_SYSLOG)
    syslog (priority, "%s", line);
  else if (destination == TO_JOURNAL)
    fprintf (stderr, "<%d>%s\n", priority, line);
  else
    fprintf (stderr, "stoker: %s\n", line);
}

void
stoker_log_start (GLogLevelFlags level, gboolean to_stderr)
{
  most_verbose = level;
  stoker_is_tracing = level >= G_LOG_LEVEL_DEBUG;
  destination = !to_stderr ? TO_SYSLOG : stderr_is_journal () ? TO_JOURNAL : TO_STDERR;
  if (!to_stderr)
    openlog ("stoker", LOG_PID, LOG_DAEMON);
  g_log_set_default_handler (write_log, NULL);
}
