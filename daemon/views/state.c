#include "daemon/views/state.h"

void
stoker_views_report_error (StokerViews *views, const char *message)
{
  {
    STOKER_LOCK_GUARD (&views->lock);
    if (!g_strcmp0 (message, views->last_error))
      return;
    g_free (views->last_error);
    views->last_error = g_strdup (message);
  }
  g_warning ("%s", message);
}
