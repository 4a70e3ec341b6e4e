#include "trace.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static GString *changes; /* guarded by lock; NULL while there are none */

static void
append_path_locked (const SharePlace *place)
{
  g_autofree char *path = place != NULL ? share_node_path (place->parent, place->name) : g_strdup ("");

  g_string_append (changes, ", \"");
  g_string_append_uri_escaped (changes, path, "/", FALSE);
  g_string_append_c (changes, '"');
}

void
share_trace_add (ShareCall call, const SharePlace *place, const SharePlace *to)
{
  if (!share_settings[SHARE_TRACE])
    return;

  pthread_mutex_lock (&lock);
  if (changes == NULL)
    changes = g_string_new (NULL);
  else
    g_string_append (changes, ", ");
  g_string_append_printf (changes, "[%.6f, \"%s\"", (double)g_get_monotonic_time () / G_USEC_PER_SEC,
                          share_call_names[call]);
  append_path_locked (place);
  append_path_locked (to);
  g_string_append_c (changes, ']');
  pthread_mutex_unlock (&lock);
}

void
share_trace_append (GString *json)
{
  pthread_mutex_lock (&lock);
  g_string_append_printf (json, "\"changes\": [%s]", changes != NULL ? changes->str : "");
  pthread_mutex_unlock (&lock);
}

void
share_trace_reset (void)
{
  pthread_mutex_lock (&lock);
  if (changes != NULL)
    g_string_free (g_steal_pointer (&changes), TRUE);
  pthread_mutex_unlock (&lock);
}
