/* One rank's connection, as the jobs see it. */
#pragma once

#include "daemon/control/commands.h"
#include "daemon/protocol/cluster.h"

typedef struct {
  const StokerCommand *command;
  atomic_ullong progress; /* of the step under way, in bytes */
  atomic_bool is_cut_off; /* the rank has gone, so the step may give up */

  pthread_mutex_t lock; /* guards the rest, and sending */
  pthread_cond_t ended;
  gboolean in_step, is_over;
} StokerDialog;

typedef struct {
  const char *name;
  /* Returns the answer, or NULL with an error. */
  json_t *(*run) (void *job, const json_t *request, GError **error);
} StokerDialogStep;

/* Greets the rank, and runs the steps that it asks for until it goes. An entry without a name ends @steps. */
void stoker_dialog_run (StokerDialog *dialog, const StokerDialogStep *steps, void *job);

static inline guint64
stoker_json_count (const json_t *object, const char *key)
{
  json_int_t count = json_integer_value (json_object_get (object, key));
  return MAX (count, 0);
}

static inline guint64
stoker_json_divisor (const json_t *object, const char *key)
{
  guint64 count = stoker_json_count (object, key);
  return count ? count : 1;
}

static inline json_t *
stoker_dialog_refusal (const GError *error)
{
  return json_pack ("{s:o}", "error", stoker_json_text (error->message));
}

/* The jobs. Each returns once its rank has gone, or at once with an error. */
void stoker_cluster_flush (StokerDialog *dialog, GError **error);
void stoker_cluster_share (StokerDialog *dialog, GError **error);
void stoker_cluster_warm (StokerDialog *dialog, GError **error);
