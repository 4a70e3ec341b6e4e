/* stoker-mpi flush: one round, or with --follow as many as there is work for. */
#include "tools/mpi/flush.h"

#include <signal.h>

#define POLL_INTERVAL (50 * STOKER_MS)
#define PAUSE_BETWEEN_ROUNDS (250 * STOKER_MS) /* each holds up the job's closes for a moment */
#define MOST_LAST_ROUNDS 3
#define FIRST_PAUSE STOKER_SECOND
#define LONGEST_PAUSE (30 * STOKER_SECOND)

static atomic_bool is_asked_to_end;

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

static gboolean
was_signalled (void *data)
{
  return is_asked_to_end;
}

gboolean
stoker_flush_connect (StokerFollower *follower, GError **error)
{
  StokerRank *rank = follower->rank;
  g_autoptr (GError) failure = NULL;
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (follower->mountpoint, TRUE, &failure);
  g_autoptr (GPtrArray) markers = g_ptr_array_new ();
  g_autoptr (GString) terms = g_string_new (NULL);
  for (char **name = rank->markers; name && *name; name++) {
    if (!failure && (!**name || strchr (*name, '/')))
      stoker_fail (&failure, STOKER_ERROR_USAGE, "--marker",
                   "'%s' is not the name of a file, without its directory", *name);
    g_ptr_array_add (markers, *name);
    g_string_append_printf (terms, "--marker %s\n", *name);
  }
  g_clear_pointer (&follower->link, stoker_link_free);
  follower->link = stoker_link_open (
      rank, failure, mount, json_pack ("{s:s, s:b}", "job", "flush", "stands_by", follower->only_when_wanted),
      markers, terms->str, error);
  return follower->link != NULL;
}

typedef struct {
  StokerFollower *follower;
  gint64 pause_ends_at, polled_at;
  gboolean has_failed; /* the latest round; then the pause holds for one that is wanted too */
  gboolean has_work, has_told_of_end;
} Wait;

/* A daemon that does not answer counts as work, so that the round reports it. */
static gboolean
has_news (void *data)
{
  Wait *wait = data;
  StokerFollower *follower = wait->follower;
  if (stoker_now () - wait->polled_at < POLL_INTERVAL)
    return FALSE;
  wait->polled_at = stoker_now ();
  g_autoptr (json_t) answer =
      follower->link ? stoker_link_ask (follower->link, json_pack ("{s:s}", "step", "poll"), NULL) : NULL;
  gboolean is_wanted = stoker_answer_number (answer, "wanted") != 0;
  if (stoker_now () < wait->pause_ends_at)
    wait->has_work = is_wanted && !wait->has_failed;
  else
    wait->has_work =
        !answer || is_wanted || (stoker_answer_number (answer, "work") && !follower->only_when_wanted);
  return wait->has_work || (!wait->has_told_of_end && follower->wants_end (follower->data));
}

/* Waits until any node has work. Returns TRUE if it is time for the last round instead. */
static gboolean
await_work (Wait *wait)
{
  StokerFollower *follower = wait->follower;
  for (wait->has_work = FALSE;;) {
    stoker_team_await_news (&follower->rank->team, has_news, wait);
    wait->has_told_of_end = follower->wants_end (follower->data);
    enum { ENDS, GOES_ON, HAS_WORK };
    gint64 any[] = { wait->has_told_of_end, !wait->has_told_of_end, wait->has_work };
    stoker_team_reduce (&follower->rank->team, any, G_N_ELEMENTS (any), MPI_MAX);
    gboolean is_over = follower->serves_commands ? !any[GOES_ON] : any[ENDS] != 0;
    if (is_over || any[HAS_WORK])
      return is_over;
  }
}

static gboolean
run_round (StokerFollower *follower, gboolean is_last, GError **error)
{
  return (follower->link || stoker_flush_connect (follower, error))
         && stoker_flush_round (follower->link, is_last, &follower->flushed, error);
}

/* It is repeated only for a serving process that has been replaced. */
static gboolean
run_last_round (StokerFollower *follower, GError **error)
{
  for (int tries = 1;; tries++) {
    g_autoptr (GError) failure = NULL;
    gboolean has_landed = run_round (follower, TRUE, &failure);
    gint64 was_cut_off = follower->link && follower->link->fd < 0;
    g_clear_pointer (&follower->link, stoker_link_free);
    if (has_landed)
      return TRUE;
    stoker_team_reduce (&follower->rank->team, &was_cut_off, 1, MPI_MAX);
    if (!was_cut_off || tries == MOST_LAST_ROUNDS) {
      g_propagate_error (error, g_steal_pointer (&failure));
      return FALSE;
    }
  }
}

/* Connects anew if any rank has lost its daemon, and returns TRUE then. */
static gboolean
mend_links (StokerFollower *follower)
{
  gint64 is_cut_off = !follower->link || follower->link->fd < 0;
  stoker_team_reduce (&follower->rank->team, &is_cut_off, 1, MPI_MAX);
  if (is_cut_off)
    stoker_flush_connect (follower, NULL);
  return is_cut_off != 0;
}

/* A round that fails is tried again, less and less often. */
gboolean
stoker_flush_follow (StokerFollower *follower, GError **error)
{
  g_autofree char *last_complaint = NULL;
  Wait wait = { .follower = follower };
  for (gint64 pause = 0; !await_work (&wait); wait.pause_ends_at = stoker_now () + pause) {
    g_autoptr (GError) failure = NULL;
    if (follower->only_when_wanted && mend_links (follower)) {
      pause = follower->link ? 0 : CLAMP (2 * pause, FIRST_PAUSE, LONGEST_PAUSE);
      continue;
    }
    wait.has_failed = !run_round (follower, FALSE, &failure);
    if (!wait.has_failed) {
      pause = PAUSE_BETWEEN_ROUNDS;
      g_clear_pointer (&last_complaint, g_free);
      continue;
    }
    pause = CLAMP (2 * pause, FIRST_PAUSE, LONGEST_PAUSE);
    /* A new link abandons the round, and lets writers go on waiting for room. */
    if (follower->link && !stoker_flush_connect (follower, follower->serves_commands ? NULL : error)
        && !follower->serves_commands)
      return FALSE;
    if (follower->rank->team.rank == 0 && g_strcmp0 (failure->message, last_complaint) != 0)
      fprintf (stderr, "stoker-mpi: %s; the data is kept, and the round will be repeated\n",
               failure->message);
    g_free (last_complaint);
    last_complaint = g_strdup (failure->message);
  }
  if (follower->only_when_wanted)
    g_clear_pointer (&follower->link, stoker_link_free);
  return follower->only_when_wanted || run_last_round (follower, error);
}

json_t *
stoker_flushed_report (const StokerRank *rank, const StokerFlushed *flushed)
{
  return json_pack ("{s:i, s:I, s:I, s:I, s:I, s:I}", "ranks", rank->team.size, "rounds",
                    (json_int_t)flushed->rounds, "changes", (json_int_t)flushed->entries, "bytes",
                    (json_int_t)flushed->bytes, "conflicts", (json_int_t)flushed->conflicts, "incident_count",
                    (json_int_t)flushed->incidents);
}

gboolean
stoker_flushed_check (const StokerFlushed *flushed, GError **error)
{
  if (flushed->incidents)
    g_set_error (error, STOKER_ERROR, STOKER_ERROR_FAILED,
                 "%" G_GINT64_FORMAT " of the changes did not land as made; each rank has said which",
                 flushed->incidents);
  return !flushed->incidents;
}

static void
report (const StokerRank *rank, const StokerFlushed *flushed)
{
  g_autoptr (json_t) outcome = stoker_flushed_report (rank, flushed);
  g_autofree char *size = stoker_size_format (flushed->bytes);
  if (rank->as_json)
    stoker_cli_print_json (outcome);
  else if (isatty (STDOUT_FILENO))
    printf ("Flushed %s from %d node%s\n", size, rank->team.size, rank->team.size == 1 ? "" : "s");
}

gboolean
stoker_rank_flush (StokerRank *rank, GError **error)
{
  StokerFollower follower = { .rank = rank, .mountpoint = rank->operands[0], .wants_end = was_signalled };
  gboolean has_landed =
      rank->follow ? stoker_flush_connect (&follower, error) && stoker_flush_follow (&follower, error)
                   : run_round (&follower, TRUE, error);
  g_clear_pointer (&follower.link, stoker_link_free);
  if (has_landed && rank->team.rank == 0)
    report (rank, &follower.flushed);
  return has_landed && stoker_flushed_check (&follower.flushed, error);
}
