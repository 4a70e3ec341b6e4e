/* stoker-mpi flush: one round, or with --follow as many as there is work for. */
#include "tools/mpi/round.h"

#include <signal.h>

#define POLL_INTERVAL (250 * STOKER_MS)
#define FIRST_PAUSE STOKER_SECOND
#define LONGEST_PAUSE (30 * STOKER_SECOND)

static volatile sig_atomic_t is_asked_to_end;

static void
note_signal (int number)
{
  is_asked_to_end = TRUE;
}

/* mpirun and srun pass SIGUSR1 on as it is, while they soon follow SIGTERM with SIGKILL. */
void
stoker_flush_catch_signals (void)
{
  struct sigaction action = { .sa_handler = note_signal, .sa_flags = SA_RESTART };
  sigaction (SIGTERM, &action, NULL);
  sigaction (SIGINT, &action, NULL);
  sigaction (SIGUSR1, &action, NULL);
}

static StokerLink *
connect_all (StokerRank *rank, GError **error)
{
  g_autoptr (GError) failure = NULL;
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (rank->operands[0], TRUE, &failure);
  g_autoptr (GPtrArray) markers = g_ptr_array_new ();
  g_autoptr (GString) terms = g_string_new (NULL);
  for (char **name = rank->markers; name && *name; name++) {
    if (!failure && (!**name || strchr (*name, '/')))
      stoker_fail (&failure, STOKER_ERROR_USAGE, "--marker",
                   "'%s' is not the name of a file, without its directory", *name);
    g_ptr_array_add (markers, *name);
    g_string_append_printf (terms, "--marker %s\n", *name);
  }
  return stoker_link_open (rank, failure, mount, json_pack ("{s:s}", "job", "flush"), markers, terms->str,
                           error);
}

/* Waits until any node has work and @not_before has come, or any rank is asked to end. Returns TRUE for the
 * latter. A daemon that does not answer counts as work, so that the round reports it. */
static gboolean
await_work (StokerLink *link, gint64 not_before)
{
  for (;;) {
    g_autoptr (json_t) answer = stoker_link_ask (link, json_pack ("{s:s}", "step", "poll"), NULL);
    gint64 any[] = { is_asked_to_end,
                     (!answer || stoker_answer_number (answer, "work")) && stoker_now () >= not_before };
    stoker_team_reduce (&link->rank->team, any, G_N_ELEMENTS (any), MPI_MAX);
    if (any[0] || any[1])
      return any[0] != 0;
    g_usleep (POLL_INTERVAL);
  }
}

/* A round that fails is tried again, less and less often, for as long as the daemons can be reached. */
static gboolean
follow (StokerRank *rank, StokerFlushed *flushed, GError **error)
{
  g_autoptr (StokerLink) link = connect_all (rank, error);
  g_autofree char *last_complaint = NULL;
  gint64 pause = 0;
  while (link) {
    if (await_work (link, stoker_now () + pause))
      return stoker_flush_round (link, TRUE, flushed, error);
    g_autoptr (GError) failure = NULL;
    if (stoker_flush_round (link, FALSE, flushed, &failure)) {
      pause = POLL_INTERVAL; /* every round holds up the job's closes for a moment */
      g_clear_pointer (&last_complaint, g_free);
      continue;
    }
    pause = CLAMP (2 * pause, FIRST_PAUSE, LONGEST_PAUSE);
    stoker_link_free (link);
    link = connect_all (rank, error);
    if (link && rank->team.rank == 0 && g_strcmp0 (failure->message, last_complaint) != 0)
      fprintf (stderr, "stoker-mpi: %s; the data is kept, and the round will be repeated\n",
               failure->message);
    g_free (last_complaint);
    last_complaint = g_strdup (failure->message);
  }
  return FALSE;
}

static gboolean
flush_once (StokerRank *rank, StokerFlushed *flushed, GError **error)
{
  g_autoptr (StokerLink) link = connect_all (rank, error);
  return link && stoker_flush_round (link, TRUE, flushed, error);
}

static void
report (const StokerRank *rank, const StokerFlushed *flushed)
{
  g_autoptr (json_t) outcome = json_pack (
      "{s:i, s:I, s:I, s:I, s:I, s:I}", "ranks", rank->team.size, "rounds", (json_int_t)flushed->rounds,
      "changes", (json_int_t)flushed->entries, "bytes", (json_int_t)flushed->bytes, "conflicts",
      (json_int_t)flushed->conflicts, "incident_count", (json_int_t)flushed->incidents);
  g_autofree char *size = stoker_size_format (flushed->bytes);
  if (rank->as_json)
    stoker_cli_print_json (outcome);
  else if (isatty (STDOUT_FILENO))
    printf ("Flushed %s from %d node%s\n", size, rank->team.size, rank->team.size == 1 ? "" : "s");
}

gboolean
stoker_rank_flush (StokerRank *rank, GError **error)
{
  StokerFlushed flushed = { 0 };
  if (!(rank->follow ? follow : flush_once) (rank, &flushed, error))
    return FALSE;
  if (rank->team.rank == 0)
    report (rank, &flushed);
  if (flushed.incidents)
    g_set_error (error, STOKER_ERROR, STOKER_ERROR_FAILED,
                 "%" G_GINT64_FORMAT " of the changes did not land as made; each rank has said which",
                 flushed.incidents);
  return !flushed.incidents;
}
