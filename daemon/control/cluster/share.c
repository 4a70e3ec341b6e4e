/* The daemon's steps of joining. What follows them goes through daemon/peer. */
#include "daemon/control/cluster/dialog.h"
#include "daemon/peer/peer.h"

static json_t *
describe (void *job, const json_t *request, GError **error)
{
  const StokerDialog *dialog = job;
  guint64 facts[STOKER_MEMBER_FACTS];
  stoker_peer_describe (dialog->command->vfs->cache, facts);
  return json_pack ("{s:I, s:I, s:i}", "identity", (json_int_t)facts[STOKER_MEMBER_IDENTITY], "weight",
                    (json_int_t)facts[STOKER_MEMBER_WEIGHT], "joined", stoker_peer_is_attached ());
}

static json_t *
attach (void *job, const json_t *request, GError **error)
{
  const StokerCommand *command = ((const StokerDialog *)job)->command;
  StokerExchangeEnd end;
  const char *objection = stoker_exchange_accept (command->client, &end)
                              ? stoker_peer_attach (command->vfs->cache, &end)
                              : "its daemon cannot share memory with this rank";
  stoker_exchange_close (&end);
  if (objection)
    stoker_fail (error, STOKER_ERROR_FAILED, command->vfs->places->mountpoint, "%s", objection);
  return objection ? NULL : json_object ();
}

/* Bytes from a rank are taken on trust. So control.c lets only the daemon's own user and root come here, who
 * could write to the cache's files anyway. */
void
stoker_cluster_share (StokerDialog *dialog, GError **error)
{
  static const StokerDialogStep steps[] = { { "describe", describe }, { "attach", attach }, { 0 } };
  stoker_dialog_run (dialog, steps, dialog);
}
