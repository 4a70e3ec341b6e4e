#include "daemon/health.h"

#include "daemon/control/status.h"
#include "daemon/state/fdstore.h"
#include "lib/base/thread.h"

#define BEAT (500 * STOKER_MS)
#define REPORT_INTERVAL (5 * STOKER_SECOND)

static void *
beat (void *data)
{
  StokerVfs *vfs = data;
  for (;; g_usleep (BEAT)) {
    stoker_nodes_count (vfs->nodes);
    stoker_handles_get (vfs->handles, 0, 0);
    stoker_shared_status ()->heartbeat++;
  }
  return NULL;
}

void
stoker_heartbeat_start (StokerVfs *vfs)
{
  pthread_detach (stoker_thread_start ("heartbeat", beat, vfs));
}

static char *
size_of (const json_t *status, const char *key)
{
  return stoker_size_format (json_integer_value (json_object_get (status, key)));
}

void
stoker_health_report (StokerVfs *vfs)
{
  static gint64 due;
  if (!g_getenv ("NOTIFY_SOCKET") || stoker_now () < due)
    return;
  due = stoker_now () + REPORT_INTERVAL;

  g_autoptr (json_t) status = stoker_status_report (vfs);
  g_autofree char *cached = size_of (status, "cache_bytes");
  g_autofree char *fetched = size_of (status, "source_read_bytes");
  g_autofree char *dirty = size_of (status, "dirty_bytes");
  g_autofree char *mountpoint = stoker_text_printable (vfs->places->mountpoint);
  g_autofree char *line = g_strdup_printf (
      "STATUS=%s cached, %s fetched, %s unflushed, %" JSON_INTEGER_FORMAT " requests waiting, at %s", cached,
      fetched, dirty, json_integer_value (json_object_get (status, "waiting_requests")), mountpoint);
  stoker_tell_supervisor (STOKER_LINK_NOTICE, line);
}
