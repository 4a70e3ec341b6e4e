/* The ranks of one communicator: waiting without spinning, small collectives, and agreement on errors.
 *
 * Every function is collective unless it says otherwise. A failure of MPI itself ends the job, because ranks
 * that cannot talk cannot agree. One thread at a time.
 *
 * Without on_wait, a wait that lasts a minute is told of on standard error, and one that lasts
 * $STOKER_MPI_TIMEOUT ends the job: a collective cannot be withdrawn. */
#pragma once

#include "lib/base/base.h"

#include <mpi.h>

enum {
  STOKER_TAG_TURN = 1,
  STOKER_TAG_DONE,
  STOKER_TAG_ROWS,
  STOKER_TAG_PART,
  STOKER_TAG_PULSE,
  STOKER_TAG_PATHS,
  STOKER_TAG_ORDER,
  STOKER_TAG_NEWS,
  STOKER_TAG_WHO_RUNS,
  STOKER_TAG_RUNS
};

typedef struct {
  MPI_Comm comm; /* a duplicate, so our messages never meet the caller's */
  int rank, size;
  void (*on_wait) (void *data); /* if set, is called again and again while this rank waits */
  void *on_wait_data;
} StokerTeam;

/* Where part @index of @parts begins, when @total is cut evenly. Not collective. */
static inline guint64
stoker_portion (guint64 total, guint64 index, guint64 parts)
{
  return total / parts * index + total % parts * index / parts;
}

/* Not collective. Sets @timeout to $STOKER_MPI_TIMEOUT, or to STOKER_FOREVER. */
gboolean stoker_team_read_timeout (gint64 *timeout, GError **error);

void stoker_team_init (StokerTeam *team, MPI_Comm comm);
void stoker_team_clear (StokerTeam *team);

/* Not collective. MPI's own waits spin, which takes a core from the job. */
void stoker_team_wait (StokerTeam *team, MPI_Request *request);

/* Returns on all ranks once @has_news is true on any. Until then no message is sent, and a rank looks 50
 * times a second. Call another collective before the next such wait. */
void stoker_team_await_news (StokerTeam *team, gboolean (*has_news) (void *data), void *data);

/* Not collective. Runs @work, which may block for long and must not call MPI, as a wait like any other. */
void stoker_team_work (StokerTeam *team, void (*work) (void *data), void *data);

/* Not collective. Any size; both ends must give the same. */
void stoker_team_send (StokerTeam *team, int to, int tag, const void *data, guint64 size);
void stoker_team_receive (StokerTeam *team, int from, int tag, void *data, guint64 size);

void stoker_team_broadcast (StokerTeam *team, int root, void *data, guint64 size);
/* Returns a copy of the @text of @root, which may be NULL. */
char *stoker_team_broadcast_text (StokerTeam *team, int root, const char *text);
/* Combines @values in place. They are signed because some MPIs compare unsigned ones wrongly. */
void stoker_team_reduce (StokerTeam *team, gint64 *values, int count, MPI_Op operation);
/* Every rank's @count values, in rank order. */
guint64 *stoker_team_collect (StokerTeam *team, const guint64 *own, gsize count);

/* @failure is this rank's, or NULL. If any rank has one, all return FALSE with that of the lowest, named. */
gboolean stoker_team_agree (StokerTeam *team, const GError *failure, GError **error);
/* The same, and if none has, fails unless @terms are equal on all ranks. These are lines; the error quotes
 * the first that differs. */
gboolean stoker_team_agree_on (StokerTeam *team, const GError *failure, const char *terms, GError **error);
