/* The sync command: waits for the views' commits, and then for the flush. */
#include "daemon/control/commands.h"
#include "daemon/views/views.h"
#include "daemon/writes/writes.h"

static gboolean
tell_client (guint64 done, guint64 total, void *client)
{
  g_autoptr (json_t) message =
      json_pack ("{s:I, s:I}", "progress", (json_int_t)done, "total", (json_int_t)total);
  return stoker_wire_send (*(int *)client, message);
}

json_t *
stoker_command_sync (const StokerCommand *command)
{
  StokerVfs *vfs = command->vfs;
  const json_t *request = command->request, *timeout = json_object_get (request, "timeout");
  gboolean leaves = json_is_true (json_object_get (request, "leaves"));
  int client = command->client;
  StokerSync sync = { .set_aside = command->paths,
                      .guest = command->creds,
                      .timeout = timeout ? CLAMP (json_integer_value (timeout), 0, STOKER_FOREVER / 2)
                                         : stoker_writes_timeout (vfs->options),
                      .outlasts_errors = timeout || leaves,
                      .leaves = leaves,
                      .is_alone = json_is_true (json_object_get (request, "alone")),
                      .forces = json_is_true (json_object_get (request, "force")),
                      .progress = tell_client,
                      .data = &client };
  gboolean have_committed =
      timeout && !leaves ? stoker_views_await_commits (vfs, sync.timeout) : stoker_views_drain (vfs, FALSE);
  json_t *report = stoker_writes_sync (vfs, &sync);
  /* A mount that ends keeps such rows on the node. */
  if (!have_committed && !leaves && !json_object_get (report, "error"))
    json_object_set_new (report, "error",
                         json_string ("the share has not answered the commit of a view's rows"));
  return report;
}
