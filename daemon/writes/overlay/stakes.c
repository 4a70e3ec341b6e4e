/* One thread tells the other nodes of the paths whose claims have changed, as they are at that moment. After
 * any failure it starts over with all claims, so nothing has to be remembered for any one node. */
#include "daemon/writes/overlay/stakes.h"

#include "lib/base/thread.h"

#define RETRY_PAUSE STOKER_SECOND

struct StokerStake {
  GQueue steps; /* that claim the path, by sequence number */
  guint64 landed, inode;
  gint64 staked_at;
  gboolean is_news, has_moved;
  char path[];
};

/* The format */

void
stoker_claim_append (GByteArray *claims, const StokerClaim *claim, const char *path)
{
  guint at = claims->len, size = stoker_round_up (sizeof *claim + strlen (path) + 1, sizeof (guint64));
  StokerClaim *copy = memset (g_byte_array_set_size (claims, at + size)->data + at, 0, size);
  memcpy (copy, claim, sizeof *claim);
  memcpy (copy->path, path, strlen (path) + 1);
  copy->size = size;
}

const StokerClaim *
stoker_claim_next (const guint8 *claims, gsize size, gsize *at)
{
  const StokerClaim *claim = size - *at > sizeof *claim ? (const void *)(claims + *at) : NULL;
  if (!claim || claim->size <= sizeof *claim || claim->size > size - *at || claim->size % sizeof (guint64)
      || claims[*at + claim->size - 1] || claim->kind > STOKER_CLAIM_OTHER || !*claim->path)
    return NULL;
  *at += claim->size;
  return claim;
}

/* Stakes */

gboolean
stoker_step_is_held (const StokerStep *step)
{
  return step->state == STOKER_STEP_OPEN && step->flags & STOKER_STEP_AT_REST && step->item->attr.size;
}

static gboolean
is_pinned (const StokerStep *step)
{
  return step->seq && !stoker_step_is_sealed (step) && step->state != STOKER_STEP_CLOSING;
}

static void
note_news_locked (StokerClaims *claims, StokerStake *stake)
{
  if (!stake->is_news)
    g_ptr_array_add (claims->news, stake);
  stake->is_news = TRUE;
  claims->changes++;
  pthread_cond_signal (&claims->work);
}

static StokerStake *
get_stake_locked (StokerClaims *claims, const char *path)
{
  StokerStake *stake = g_hash_table_lookup (claims->stakes, path);
  if (!stake) {
    stake = g_malloc0 (sizeof *stake + strlen (path) + 1);
    g_hash_table_insert (claims->stakes, memcpy (stake->path, path, strlen (path) + 1), stake);
  }
  return stake;
}

static void
note_links (StokerStake *stake, const StokerAttr *file)
{
  if (S_ISREG (file->mode) && file->nlink > 1)
    stake->inode = file->place || (stake->inode && stake->inode != file->ino) ? STOKER_ANY_INODE : file->ino;
}

/* To claim a directory for its attributes would make every node's save in it wait. */
void
stoker_stake_locked (StokerOverlay *overlay, StokerStep *step)
{
  gboolean is_attribute = step->kind == STOKER_STEP_ATTRS || step->kind == STOKER_STEP_XATTR;
  if (!overlay->claims.are_bound || (is_attribute && S_ISDIR (step->item->attr.mode)))
    return;
  const char *paths[] = { step->path, stoker_step_target (step) };
  for (guint i = 0; i < (paths[0] == paths[1] ? 1 : 2); i++) {
    if (!step->stakes[i]) {
      GQueue *steps = &(step->stakes[i] = get_stake_locked (&overlay->claims, paths[i]))->steps;
      GList *before = steps->tail;
      while (before && step->seq && ((const StokerStep *)before->data)->seq > step->seq)
        before = before->prev;
      g_queue_insert_after (steps, before, step);
    }
    note_links (step->stakes[i], &step->item->on_share);
    step->stakes[i]->staked_at = stoker_now ();
    note_news_locked (&overlay->claims, step->stakes[i]);
  }
}

/* A log is claimed when it is closed, and not for each piece that is sent while it is open. */
void
stoker_stake_queued_locked (StokerOverlay *overlay, StokerStep *step)
{
  if (!(step->flags & STOKER_STEP_STREAM && step->item->writers))
    stoker_stake_locked (overlay, step);
}

void
stoker_unstake_locked (StokerOverlay *overlay, StokerStep *step)
{
  for (guint i = 0; i < G_N_ELEMENTS (step->stakes); i++) {
    StokerStake *stake = g_steal_pointer (&step->stakes[i]);
    if (!stake)
      continue;
    g_queue_remove (&stake->steps, step);
    if (stoker_step_has_ended (step) && step->was_tried)
      stake->landed = MAX (stake->landed, step->seq);
    note_news_locked (&overlay->claims, stake);
  }
}

void
stoker_stake_passed_locked (StokerOverlay *overlay, const char *path, gboolean has_moved)
{
  if (!overlay->claims.are_bound || !path || !*path)
    return;
  StokerStake *stake = get_stake_locked (&overlay->claims, path);
  stake->has_moved |= has_moved;
  note_news_locked (&overlay->claims, stake);
}

gboolean
stoker_step_was_staked (const StokerStep *step, gint64 since)
{
  return step->stakes[0] && step->stakes[0]->staked_at >= since;
}

/* Telling */

static void
describe_locked (StokerOverlay *overlay, StokerStake *stake, GByteArray *news)
{
  const StokerStep *step = g_queue_peek_tail (&stake->steps);
  StokerClaim claim = { .kind = STOKER_CLAIM_ENDED, .landed = stake->landed, .inode = stake->inode };
  claim.flags = stake->has_moved || stake->landed ? STOKER_CLAIM_MOVED : 0;
  for (const GList *link = stake->steps.head; link; link = link->next)
    claim.flags |= is_pinned (link->data) ? STOKER_CLAIM_PINNED : 0;
  if (step) {
    const StokerItem *item = step->item;
    gboolean is_file = S_ISREG (item->attr.mode);
    gboolean is_whole = step->kind == STOKER_STEP_PUT || item->whole || !stoker_item_is_on_share (item);
    claim.last = step->seq ? step->seq : overlay->last_seq + 1;
    claim.flags |= step->seq ? 0 : STOKER_CLAIM_HELD;
    claim.attr = stoker_step_has_data (step) && stoker_step_is_sealed (step) ? step->attrs.to : item->attr;
    if (step->kind == STOKER_STEP_REMOVE || (step->kind == STOKER_STEP_RENAME && stake == step->stakes[0]))
      claim.kind = STOKER_CLAIM_ABSENT;
    else
      claim.kind = is_file && is_whole && item->attr.nlink == 1 ? STOKER_CLAIM_FILE : STOKER_CLAIM_OTHER;
  }
  stoker_claim_append (news, &claim, stake->path);
}

static GByteArray *
take_news_locked (StokerOverlay *overlay, gboolean all)
{
  StokerClaims *claims = &overlay->claims;
  GByteArray *news = g_byte_array_new ();
  GHashTableIter iter;
  g_hash_table_iter_init (&iter, claims->stakes);
  for (void *stake; all && g_hash_table_iter_next (&iter, NULL, &stake);)
    describe_locked (overlay, stake, news);
  for (guint i = 0; i < claims->news->len; i++) {
    StokerStake *stake = claims->news->pdata[i];
    if (!all)
      describe_locked (overlay, stake, news);
    stake->is_news = FALSE;
    if (!stake->steps.length)
      g_hash_table_remove (claims->stakes, stake->path);
  }
  g_ptr_array_set_size (claims->news, 0);
  return news;
}

/* All nodes make the calls that bring no news together, so that their ranks rest in between. */
static gint64
next_interval (const StokerClaims *claims)
{
  gint64 interval = claims->audience.interval;
  return interval ? stoker_now () + interval - g_get_real_time () % interval : STOKER_FOREVER;
}

static gint64
next_call_locked (const StokerClaims *claims, gint64 due_at)
{
  if (claims->heard != claims->changes || claims->retry_at)
    return claims->retry_at;
  return claims->are_bound ? due_at : STOKER_FOREVER;
}

static void *
tell_news (void *data)
{
  StokerOverlay *overlay = data;
  StokerClaims *claims = &overlay->claims;
  STOKER_LOCK_GUARD (&overlay->lock);
  for (gint64 due_at = 0;;) {
    while (stoker_now () < next_call_locked (claims, due_at))
      stoker_wait_until (&claims->work, &overlay->lock, next_call_locked (claims, due_at));
    due_at = next_interval (claims);
    guint64 changes = claims->changes;
    gboolean all = claims->tells_all, is_wanted = claims->are_bound;
    g_autoptr (GByteArray) news = take_news_locked (overlay, all);
    claims->tells_all = FALSE;
    pthread_mutex_unlock (&overlay->lock);
    gboolean is_heard = !is_wanted || claims->audience.tell (claims->audience.data, news, all);
    pthread_mutex_lock (&overlay->lock);
    /* A new join has not had its try yet. */
    if (!is_heard && !claims->tells_all)
      claims->retry_at = stoker_now () + RETRY_PAUSE;
    claims->tells_all |= !is_heard;
    claims->heard = is_heard ? changes : claims->heard;
    claims->retry_at = is_heard ? 0 : claims->retry_at;
    claims->has_warned &= !is_heard;
    pthread_cond_broadcast (&claims->told);
  }
  return NULL;
}

void
stoker_claims_start (StokerOverlay *overlay, StokerAudience audience)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  overlay->claims.audience = audience;
  overlay->claims.stakes = g_hash_table_new_full (g_str_hash, g_str_equal, NULL, g_free);
  overlay->claims.news = g_ptr_array_new ();
  pthread_detach (stoker_thread_start ("claims", tell_news, overlay));
}

void
stoker_claims_bind (StokerOverlay *overlay)
{
  StokerClaims *claims = &overlay->claims;
  STOKER_LOCK_GUARD (&overlay->lock);
  claims->are_bound = TRUE;
  claims->tells_all = TRUE;
  claims->retry_at = 0;
  claims->changes++;
  pthread_cond_signal (&claims->work);
  for (const GList *link = overlay->queue.head; link; link = link->next)
    stoker_stake_locked (overlay, link->data);
  for (const GList *link = overlay->open_steps.head; link; link = link->next)
    if (stoker_step_is_held (link->data))
      stoker_stake_locked (overlay, link->data);
}

void
stoker_claims_unbind (StokerOverlay *overlay)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  overlay->claims.are_bound = FALSE;
  overlay->claims.retry_at = 0;
  pthread_cond_signal (&overlay->claims.work);
}

gboolean
stoker_claims_are_bound (StokerOverlay *overlay)
{
  return overlay->claims.are_bound;
}

gboolean
stoker_claims_are_unheard (StokerOverlay *overlay)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  return overlay->claims.retry_at != 0;
}

gboolean
stoker_claims_are_pinned (StokerOverlay *overlay)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  const GList *link = overlay->open_steps.head;
  while (link && !is_pinned (link->data))
    link = link->next;
  return link != NULL;
}

gboolean
stoker_claims_await_heard (StokerOverlay *overlay)
{
  StokerClaims *claims = &overlay->claims;
  STOKER_LOCK_GUARD (&overlay->lock);
  guint64 changes = claims->changes;
  while (claims->heard < changes && !claims->retry_at)
    pthread_cond_wait (&claims->told, &overlay->lock);
  return claims->heard >= changes;
}
