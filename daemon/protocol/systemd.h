/* The service manager, if there is one, and the log. */
#pragma once

#include <glib.h>

/* Sends lines of sd_notify(3). */
void stoker_systemd_notify (const char *lines);
/* Within what time it wants to hear WATCHDOG=1 from this process, or 0. */
gint64 stoker_systemd_watchdog (void);

/* Sends GLib's messages up to @level to standard error, or else to syslog. */
void stoker_log_start (GLogLevelFlags level, gboolean to_stderr);
