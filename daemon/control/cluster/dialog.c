#include "daemon/control/cluster/dialog.h"

#include "cache/source/posix/posix.h"
#include "lib/base/thread.h"

static void *
send_pulses (void *data)
{
  StokerDialog *dialog = data;
  STOKER_LOCK_GUARD (&dialog->lock);
  while (!dialog->is_over) {
    stoker_wait_until (&dialog->ended, &dialog->lock, stoker_now () + STOKER_CLUSTER_PULSE);
    g_autoptr (json_t) pulse =
        dialog->in_step ? json_pack ("{s:I}", "progress", (json_int_t)dialog->progress) : NULL;
    if (pulse && !stoker_wire_send (dialog->command->client, pulse))
      dialog->is_cut_off = TRUE;
  }
  return NULL;
}

static void
begin_step (StokerDialog *dialog)
{
  STOKER_LOCK_GUARD (&dialog->lock);
  dialog->progress = 0;
  dialog->in_step = TRUE;
}

static void
end_step (StokerDialog *dialog, json_t *answer)
{
  STOKER_LOCK_GUARD (&dialog->lock);
  dialog->in_step = FALSE;
  if (!stoker_wire_send (dialog->command->client, answer))
    dialog->is_cut_off = TRUE;
  json_decref (answer);
}

static json_t *
run_step (const StokerDialogStep *steps, void *job, const json_t *request)
{
  const char *name = json_string_value (json_object_get (request, "step"));
  while (steps->name && g_strcmp0 (steps->name, name))
    steps++;
  if (!steps->name)
    return json_pack ("{s:s}", "error", "the daemon does not know this step");
  g_autoptr (GError) error = NULL;
  json_t *answer = steps->run (job, request, &error);
  return answer ? answer : stoker_dialog_refusal (error);
}

/* Tells this process from every other daemon of the cluster. */
static json_int_t
identity (void)
{
  static atomic_llong chosen;
  long long none = 0;
  atomic_compare_exchange_strong (&chosen, &none, (long long)g_random_int () << 31 ^ g_random_int ());
  return chosen;
}

/* The source's own has its root's inode number in it, which sshfs and the like count for each client. */
static json_int_t
common_fingerprint (StokerSource *source)
{
  return stoker_source_is_renumbered (source) ? 0 : (json_int_t)(stoker_source_fingerprint (source) >> 1);
}

void
stoker_dialog_run (StokerDialog *dialog, const StokerDialogStep *steps, void *job)
{
  const StokerVfs *vfs = dialog->command->vfs;
  int client = dialog->command->client;
  stoker_wire_set_timeout (client, 0); /* the rank may wait hours for its turn */
  end_step (dialog, json_pack ("{s:I, s:o, s:I}", "identity", identity (), //
                               "source", stoker_json_text (vfs->places->source), "fingerprint",
                               common_fingerprint (stoker_cache_source (vfs->cache))));

  pthread_t pulses = stoker_thread_start ("pulse", send_pulses, dialog);
  while (!dialog->is_cut_off) {
    g_autoptr (json_t) request = stoker_wire_receive (client, STOKER_WIRE_LARGEST_REQUEST);
    if (!request)
      break;
    begin_step (dialog);
    end_step (dialog, run_step (steps, job, request));
  }
  {
    STOKER_LOCK_GUARD (&dialog->lock);
    dialog->is_over = TRUE;
    pthread_cond_signal (&dialog->ended);
  }
  pthread_join (pulses, NULL);
}
