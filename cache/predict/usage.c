#include "cache/predict/usage.h"

#include "lib/base/base.h"

#define MAX_PENDING 1024
#define JUDGED_BYTES (8 * STOKER_MIB)
#define MAX_BACKOFF 4

typedef struct {
  guint64 piece, bytes, due;
  StokerGuess guess;
  GList link;
} Pending;

void
stoker_score_add (StokerScore *score, guint64 used, guint64 wasted)
{
  score->used += used;
  score->wasted += wasted;
  guint64 all = score->used + score->wasted;
  if (all < JUDGED_BYTES >> score->backoff)
    return;
  if (score->wasted > all / 4)
    score->backoff += score->backoff < MAX_BACKOFF;
  else if (score->wasted < all / 16)
    score->backoff -= score->backoff > 0;
  score->used = score->wasted = 0;
}

void
stoker_usage_clear (StokerUsage *usage)
{
  g_clear_pointer (&usage->pending, g_hash_table_unref);
}

static void
conclude (StokerUsage *usage, Pending *pending, gboolean was_read)
{
  stoker_score_add (&usage->scores[pending->guess], was_read ? pending->bytes : 0,
                    was_read ? 0 : pending->bytes);
  g_queue_unlink (&usage->order, &pending->link);
  g_hash_table_remove (usage->pending, &pending->piece);
}

void
stoker_usage_note_fetch (StokerUsage *usage, StokerGuess guess, guint64 piece, guint64 bytes, guint due)
{
  if (!usage->pending)
    usage->pending = g_hash_table_new_full (g_int64_hash, g_int64_equal, NULL, g_free);
  if (usage->order.length == MAX_PENDING || g_hash_table_contains (usage->pending, &piece))
    return;
  Pending *pending = g_new (Pending, 1);
  *pending = (Pending){ piece, bytes, usage->files + due, guess, { .data = pending } };
  g_hash_table_insert (usage->pending, &pending->piece, pending);
  g_queue_push_tail_link (&usage->order, &pending->link);
}

void
stoker_usage_note_read (StokerUsage *usage, guint64 piece)
{
  Pending *pending = usage->order.length ? g_hash_table_lookup (usage->pending, &piece) : NULL;
  if (pending)
    conclude (usage, pending, TRUE);
}

void
stoker_usage_note_file (StokerUsage *usage)
{
  usage->files++;
  for (Pending *oldest; (oldest = g_queue_peek_head (&usage->order)) && oldest->due < usage->files;)
    conclude (usage, oldest, FALSE);
}
