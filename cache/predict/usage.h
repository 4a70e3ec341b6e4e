/* Follows how much of what each predictor has fetched is then read. Only pieces that stay in the daemon are
 * counted: a pushed one is read unseen, if at all. No I/O; the caller locks. */
#pragma once

#include <glib.h>

typedef enum {
  STOKER_GUESS_READAHEAD, /* more of the file that is being read */
  STOKER_GUESS_ORDER,     /* the next files */
  STOKER_GUESS_COUNT
} StokerGuess;

typedef struct {
  guint64 used, wasted; /* bytes, since it was last judged */
  guint backoff;        /* how many times its windows are halved */
} StokerScore;

/* Starts zeroed. */
typedef struct {
  GHashTable *pending; /* a piece's hash -> its record */
  GQueue order;        /* of those records, the oldest first */
  guint64 files;       /* that the job has begun; it stands in for a clock */
  StokerScore scores[STOKER_GUESS_COUNT];
} StokerUsage;

void stoker_usage_clear (StokerUsage *usage);
/* @piece is a hash. It is waste unless it is read before the job has begun @due more files. */
void stoker_usage_note_fetch (StokerUsage *usage, StokerGuess guess, guint64 piece, guint64 bytes, guint due);
void stoker_usage_note_read (StokerUsage *usage, guint64 piece);
void stoker_usage_note_file (StokerUsage *usage);

/* Moves the backoff once enough bytes have been counted. */
void stoker_score_add (StokerScore *score, guint64 used, guint64 wasted);
