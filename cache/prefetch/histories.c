#include "cache/prefetch/histories.h"

#include "lib/base/pools.h"

#define BYTES_AN_ITEM 256 /* of a history in memory, roughly */
#define MAX_ITEMS 32768
#define IDLE_USERS 4 /* whose histories stay in memory */
#define QUIET_TIME (2 * STOKER_SECOND)
#define SAVE_INTERVAL (30 * STOKER_SECOND)

struct StokerHistories {
  const StokerPrefetchParts *parts;
  atomic_bool is_saving;
  pthread_mutex_t lock; /* guards users, and their holders going up from 0; taken before a user's */
  GQueue users;         /* the one that came last first */
};

StokerHistories *
stoker_histories_new (const StokerPrefetchParts *parts)
{
  return g_memdup2 (&(StokerHistories){ .parts = parts }, sizeof (StokerHistories));
}

static char *
note_key (const StokerUserRecord *user)
{
  return g_strdup_printf ("history %u", (guint)user->uid);
}

static void
load_history (void *data)
{
  StokerUserRecord *user = data;
  g_autofree char *key = note_key (user);
  g_autoptr (GBytes) note = stoker_chunks_load_note (user->histories->parts->chunks, key);
  {
    STOKER_LOCK_GUARD (&user->lock);
    if (note)
      stoker_use_history_load (user->history, note);
    user->is_loaded = TRUE;
  }
  user->holders--;
}

StokerUserRecord *
stoker_histories_acquire (StokerHistories *histories, uid_t uid)
{
  STOKER_LOCK_GUARD (&histories->lock);
  for (const GList *each = histories->users.head; each; each = each->next) {
    StokerUserRecord *user = each->data;
    if (user->uid == uid) {
      user->holders++;
      return user;
    }
  }
  guint64 items = CLAMP (histories->parts->memory_limit / 8 / BYTES_AN_ITEM, 64, MAX_ITEMS);
  StokerUserRecord *user = g_new (StokerUserRecord, 1);
  *user = (StokerUserRecord){
    .histories = histories, .uid = uid, .holders = 2, .history = stoker_use_history_new (items)
  };
  g_queue_push_head (&histories->users, user);
  stoker_pool_push (stoker_pool (STOKER_POOL_DISK), load_history, user);
  return user;
}

static void
save_history (StokerUserRecord *user)
{
  g_autoptr (GBytes) note = NULL;
  {
    STOKER_LOCK_GUARD (&user->lock);
    note = user->is_loaded ? stoker_use_history_serialize (user->history) : NULL;
  }
  if (!note)
    return;
  g_autofree char *key = note_key (user);
  stoker_chunks_save_note (user->histories->parts->chunks, key, note);
  user->saved_at = stoker_now ();
}

static gboolean
is_due (const StokerUserRecord *user, gint64 now)
{
  return now - user->used_at > QUIET_TIME && (!user->saved_at || now - user->saved_at > SAVE_INTERVAL);
}

static void
save_histories (StokerHistories *histories, gboolean all)
{
  g_autoptr (GSList) due = NULL;
  {
    STOKER_LOCK_GUARD (&histories->lock);
    for (const GList *each = histories->users.head; each; each = each->next) {
      StokerUserRecord *user = each->data;
      if (all || is_due (user, stoker_now ())) {
        user->holders++;
        due = g_slist_prepend (due, user);
      }
    }
  }
  for (const GSList *each = due; each; each = each->next) {
    save_history (each->data);
    ((StokerUserRecord *)each->data)->holders--;
  }
}

void
stoker_histories_save (StokerHistories *histories)
{
  save_histories (histories, TRUE);
}

static void
drop_idle_users (StokerHistories *histories)
{
  guint idle = 0;
  STOKER_LOCK_GUARD (&histories->lock);
  for (GList *link = histories->users.head, *next; link; link = next) {
    StokerUserRecord *user = link->data;
    next = link->next;
    if (user->holders || stoker_now () - user->used_at < 2 * SAVE_INTERVAL || ++idle <= IDLE_USERS)
      continue;
    g_queue_delete_link (&histories->users, link);
    stoker_use_history_free (user->history);
    g_free (user);
  }
}

static void
tidy (void *data)
{
  StokerHistories *histories = data;
  save_histories (histories, FALSE);
  drop_idle_users (histories);
  histories->is_saving = FALSE;
}

void
stoker_histories_keep_house (StokerHistories *histories)
{
  if (!atomic_exchange (&histories->is_saving, TRUE))
    stoker_pool_push (stoker_pool (STOKER_POOL_DISK), tidy, histories);
}
