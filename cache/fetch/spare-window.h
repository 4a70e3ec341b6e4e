/* Decides when prefetch that may never be read can have the link.
 *
 * It compares calls that had such prefetch ahead of them with calls of their size that had none, and sets the
 * bytes in flight so that the difference stays within what the waiting jobs can afford. The yardstick is a
 * mean and not the quickest call, because a server answers some reads from its memory and others from its
 * disks. To renew it, spare prefetch pauses for a few round trips now and then.
 *
 * No I/O and no clock; the caller locks. */
#pragma once

#include "lib/base/base.h"

typedef enum {
  STOKER_PRIORITY_DEMAND,
  STOKER_PRIORITY_NEXT, /* what a reader that is waiting now will want next */
  STOKER_PRIORITY_AHEAD,
  STOKER_PRIORITY_SPARE,
  STOKER_PRIORITY_COUNT
} StokerPriority;

/* What a call's duration can tell, by what was in flight when it began. */
typedef enum { STOKER_SHOWS_NOTHING, STOKER_SHOWS_SHARE, STOKER_SHOWS_SPARE } StokerShows;

/* One read from the source. The caller fills in the first four members. */
typedef struct {
  StokerPriority priority;
  guint64 bytes;
  double coverage; /* for a demand: the share of its job's reads that spare prefetch has turned into hits */
  gboolean is_mid_file; /* for a demand: its reader has not had to wait for an open as well */
  StokerShows shows;
  gint64 began_at;
} StokerTransfer;

enum { STOKER_CALL_SIZES = 7 };

/* How long calls of one size take with no spare prefetch ahead of them. */
typedef struct {
  gint64 mean;
  guint count;
  gint64 ceiling, ceiling_at; /* for the mean, and when that was set */
} StokerUsual;

typedef struct {
  guint64 window, smallest_window, largest_window;
  guint64 in_flight[STOKER_PRIORITY_COUNT];
  gint64 spare_ended_at; /* when the last of it left the link */
  gboolean is_paused;
  gboolean is_timing_spare; /* that call goes alone, as any that began with it might overtake it */
  guint calls_in_run;       /* the fewest round trips between two pauses */
  gint64 resumed_at, asked_at;
  gint64 busy_since; /* when spare prefetch began, after a second without any */

  StokerUsual usual[STOKER_CALL_SIZES];
  gint64 round_trip; /* the least of those means */
  gint64 recent;     /* the mean of the size that ended last */
  gint64 demanded_at;
  double coverage;      /* the least that a waiting reader has had, in the last period with any */
  gboolean is_mid_file; /* one of those readers was */

  gint64 period_began;
  guint calls, unjudged;
  double weight, usual_sum, actual_sum;
  gboolean was_limiting, has_demand;
} StokerSpareWindow;

/* What a call of @bytes takes of a window. The smallest still costs the server something. */
static inline guint64
stoker_call_cost (guint64 bytes)
{
  return MAX (bytes, 16 * STOKER_KIB);
}

static inline guint64
stoker_spare_window_ahead (const StokerSpareWindow *self)
{
  return self->in_flight[STOKER_PRIORITY_NEXT] + self->in_flight[STOKER_PRIORITY_AHEAD];
}

void stoker_spare_window_init (StokerSpareWindow *self, guint64 largest_window);
/* For a source that serves many calls as quickly as one. It keeps @smallest_window, and seldom pauses. */
void stoker_spare_window_deepen (StokerSpareWindow *self, guint64 smallest_window);
/* May a spare call of @bytes begin? If not, it may when another ends, or else at
 * stoker_spare_window_resumes_at(). */
gboolean stoker_spare_window_admits (StokerSpareWindow *self, guint64 bytes, gint64 now);
/* 0 unless a pause is running out. */
gint64 stoker_spare_window_resumes_at (const StokerSpareWindow *self);
/* These two are for calls of any priority. One that has @moved nothing is not timed. */
void stoker_spare_window_begin (StokerSpareWindow *self, StokerTransfer *transfer, gint64 now);
void stoker_spare_window_end (StokerSpareWindow *self, const StokerTransfer *transfer, guint64 moved,
                              gint64 now);
