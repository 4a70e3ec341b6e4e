/* The daemon's steps of `stoker-mpi flush`. The ranks only say when; the flusher does the work. */
#include "daemon/control/cluster/dialog.h"
#include "daemon/writes/joined/joined.h"
#include "daemon/writes/overlay/claims.h"
#include "daemon/writes/overlay/round.h"
#include "daemon/writes/writes.h"

#define LONGEST_HOLD (10 * STOKER_SECOND)

typedef struct {
  StokerDialog *dialog;
  StokerVfs *vfs;
  gboolean stands_by; /* it is `stoker-mpi share`, which leaves the rounds to any other flusher */
  StokerRound *round;
  gint64 began;
  const StokerCut *cut; /* the round's, once it has one */
} Flush;

static gboolean
check_cut (const Flush *flush, GError **error)
{
  if (!flush->cut)
    stoker_fail (error, STOKER_ERROR_FAILED, flush->vfs->places->mountpoint, "no round is under way");
  return flush->cut != NULL;
}

static void
drop_round (Flush *flush)
{
  flush->cut = NULL;
  g_clear_pointer (&flush->round, stoker_round_free);
}

static json_t *
poll_work (void *job, const json_t *request, GError **error)
{
  StokerVfs *vfs = ((Flush *)job)->vfs;
  gboolean is_wanted = stoker_round_is_wanted (vfs, ((Flush *)job)->stands_by);
  return json_pack ("{s:i, s:i}", "work", is_wanted || stoker_round_has_work (vfs), "wanted", is_wanted);
}

static json_t *
hold (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  gint64 limit = (gint64)stoker_json_count (request, "limit");
  drop_round (flush);
  flush->began = stoker_now ();
  flush->round = stoker_round_begin (flush->vfs, MIN (limit, LONGEST_HOLD), &flush->dialog->is_cut_off);
  return json_object ();
}

/* The connection's paths are the names of the markers. Returns NULL for the usual ones. */
static const char **
list_markers (const Flush *flush)
{
  const GPtrArray *names = flush->dialog->command->paths;
  const char **markers = names->len ? g_new0 (const char *, names->len + 1) : NULL;
  for (guint i = 0; i < names->len; i++)
    markers[i] = names->pdata[i];
  return markers;
}

static json_t *
describe_cut (const StokerCut *cut)
{
  return json_pack ("{s:I, s:I, s:I, s:I}", "bytes", (json_int_t)cut->bytes, //
                    "entries", (json_int_t)cut->entries,                     //
                    "withdrawals", (json_int_t)cut->withdrawals,             //
                    "paths", (json_int_t)cut->path_hashes->len);
}

/* Rotations travel as one list of numbers, two for each. */
static json_t *
cut (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  g_autofree const char **markers = list_markers (flush);
  flush->cut = flush->round ? stoker_round_cut (flush->round, markers) : NULL;
  if (!flush->cut)
    return json_pack ("{s:i}", "spoilt", 1);
  json_t *answer = describe_cut (flush->cut), *numbers = json_array ();
  for (guint i = 0; i < flush->cut->rotations->len; i++) {
    const StokerRotation *rotation = &g_array_index (flush->cut->rotations, StokerRotation, i);
    json_array_append_new (numbers, json_integer (rotation->path_hash));
    json_array_append_new (numbers, json_integer (rotation->renamed_at));
  }
  json_object_set_new (answer, "rotations", numbers);
  json_object_set_new (
      answer, "holder",
      json_integer (flush->cut->is_partial ? 0 : (json_int_t)stoker_joined_holder (flush->vfs)));
  json_object_set_new (answer, "lost_from", json_integer (flush->cut->lost_from));
  json_object_set_new (answer, "lost_until", json_integer (flush->cut->lost_until));
  return answer;
}

static json_t *
defer (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  if (!check_cut (flush, error))
    return NULL;
  const json_t *numbers = json_object_get (request, "rotations");
  gsize count = json_array_size (numbers) / 2;
  g_autofree StokerRotation *rotations = g_new (StokerRotation, count + 1);
  for (gsize i = 0; i < count; i++)
    rotations[i] = (StokerRotation){ json_integer_value (json_array_get (numbers, 2 * i)),
                                     json_integer_value (json_array_get (numbers, 2 * i + 1)) };
  g_autofree const char **markers = list_markers (flush);
  stoker_round_defer (flush->round, rotations, count, markers);
  return describe_cut (flush->cut);
}

static json_t *
distrust (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  if (!check_cut (flush, error))
    return NULL;
  g_autofree const char **markers = list_markers (flush);
  stoker_round_distrust (flush->round, (gint64)stoker_json_count (request, "from"),
                         (gint64)stoker_json_count (request, "until"), markers);
  return json_object ();
}

static json_t *
upload (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  guint64 rate = stoker_json_count (request, "rate");
  return check_cut (flush, error) && stoker_round_upload (flush->round, rate, &flush->dialog->progress, error)
             ? json_object ()
             : NULL;
}

/* One of several parts of the hashes of the paths to publish. */
static json_t *
tell_paths (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  if (!check_cut (flush, error))
    return NULL;
  guint64 part = stoker_json_count (request, "part"), parts = stoker_json_divisor (request, "parts");
  json_t *hashes = json_array ();
  for (guint i = 0; i < flush->cut->path_hashes->len; i++) {
    guint64 hash = g_array_index (flush->cut->path_hashes, guint64, i) >> 1;
    if (hash % parts == part)
      json_array_append_new (hashes, json_integer ((json_int_t)hash));
  }
  return json_pack ("{s:o}", "hashes", hashes);
}

/* Other nodes must know that a path has landed before a directory above it is renamed. */
static json_t *
once_heard (const Flush *flush, json_t *answer)
{
  stoker_claims_await_heard (stoker_overlay_of (flush->vfs));
  return answer;
}

static json_t *
withdraw (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  return check_cut (flush, error) && stoker_round_withdraw (flush->round, error) ? json_object () : NULL;
}

static json_t *
publish (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  return check_cut (flush, error) && stoker_round_publish (flush->round, error)
             ? once_heard (flush, json_object ())
             : NULL;
}

static json_t *
apply (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  gint64 until = (gint64)stoker_json_count (request, "until"), next = 0;
  if (!check_cut (flush, error) || !stoker_round_apply (flush->round, until, &next, error))
    return NULL;
  return once_heard (flush, json_pack ("{s:I}", "next", (json_int_t)next));
}

/* Some of the nodes that have landed all. This ends their claims where no rank joins the nodes any longer. */
static json_t *
note_landed (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  const json_t *numbers = json_object_get (request, "holders");
  g_autofree guint64 *holders = g_new (guint64, json_array_size (numbers) + 1);
  for (gsize i = 0; i < json_array_size (numbers); i++)
    holders[i] = json_integer_value (json_array_get (numbers, i));
  if (!check_cut (flush, error))
    return NULL;
  stoker_joined_end_round (flush->vfs, holders, json_array_size (numbers), flush->began);
  return json_object ();
}

static json_t *
end_round (void *job, const json_t *request, GError **error)
{
  Flush *flush = job;
  guint64 conflicts = flush->round ? stoker_round_finish (flush->round) : 0;
  drop_round (flush);
  json_t *answer = json_pack ("{s:I}", "conflicts", (json_int_t)conflicts);
  if (json_is_true (json_object_get (request, "is_last")))
    stoker_writes_add_notes (flush->vfs, answer);
  return answer;
}

static json_t *
confirm (void *job, const json_t *request, GError **error)
{
  stoker_writes_confirm (((Flush *)job)->vfs, NULL, request);
  return json_object ();
}

void
stoker_cluster_flush (StokerDialog *dialog, GError **error)
{
  static const StokerDialogStep steps[] = { { "poll", poll_work },
                                            { "hold", hold },
                                            { "cut", cut },
                                            { "defer", defer },
                                            { "distrust", distrust },
                                            { "upload", upload },
                                            { "paths", tell_paths },
                                            { "withdraw", withdraw },
                                            { "publish", publish },
                                            { "apply", apply },
                                            { "landed", note_landed },
                                            { "end", end_round },
                                            { "confirm", confirm },
                                            { 0 } };
  Flush flush = { .dialog = dialog,
                  .vfs = dialog->command->vfs,
                  .stands_by = json_is_true (json_object_get (dialog->command->request, "stands_by")) };
  if (flush.vfs->options->writes != STOKER_WRITES_COLLECTIVE || !stoker_overlay_of (flush.vfs)) {
    g_set_error (error, STOKER_ERROR, STOKER_ERROR_FAILED, "it was not mounted with --writes collective");
    return;
  }
  stoker_round_count_flushers (flush.vfs, flush.stands_by ? 0 : 1);
  stoker_dialog_run (dialog, steps, &flush);
  drop_round (&flush);
  stoker_round_count_flushers (flush.vfs, flush.stands_by ? 0 : -1);
}
