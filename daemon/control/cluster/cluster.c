#include "daemon/control/cluster/cluster.h"

#include "daemon/control/cluster/dialog.h"

json_t *
stoker_command_cluster (const StokerCommand *command)
{
  StokerDialog dialog = { .command = command };
  const char *job = json_string_value (json_object_get (command->request, "job"));
  g_autoptr (GError) error = NULL;
  if (stoker_json_count (command->request, "protocol") != STOKER_CLUSTER_PROTOCOL)
    g_set_error (&error, STOKER_ERROR, STOKER_ERROR_FAILED,
                 "its daemon is of another release, " STOKER_VERSION);
  else if (!g_strcmp0 (job, "flush"))
    stoker_cluster_flush (&dialog, &error);
  else if (!g_strcmp0 (job, "share"))
    stoker_cluster_share (&dialog, &error);
  else if (!g_strcmp0 (job, "warm"))
    stoker_cluster_warm (&dialog, &error);
  else
    g_set_error (&error, STOKER_ERROR, STOKER_ERROR_FAILED, "the daemon does not know this job");
  pthread_cond_destroy (&dialog.ended);
  pthread_mutex_destroy (&dialog.lock);
  return error ? stoker_dialog_refusal (error) : json_object ();
}
