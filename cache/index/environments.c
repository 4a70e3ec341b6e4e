#include "cache/index/environments.h"

#include "cache/index/index-private.h"
#include "lib/base/path.h"

gboolean
stoker_index_is_environment (StokerIndex *index, const char *path)
{
  STOKER_INDEX_GUARD (index);
  return stoker_index_dir_locked (index, path)->is_environment;
}

gboolean
stoker_index_may_be_environment (StokerIndex *index, const char *path)
{
  if (!index->freshness->ttl || !stoker_is_environment_part (stoker_path_name (path)))
    return FALSE;
  STOKER_INDEX_GUARD (index);
  const Dir *top = stoker_index_parent_locked (index, path);
  gint64 known_at = MAX (top->probed_at, top->named_at);
  return !top->is_environment && !top->has_marker
         && (!known_at || stoker_now () - known_at > stoker_freshness_listing_age (index->freshness));
}

void
stoker_index_probe_environment (StokerIndex *index, const StokerCall *call, const char *path)
{
  g_autofree char *top = stoker_path_parent (path);
  int result = -ENOENT;
  for (const char *const *name = stoker_environment_markers; *name && result == -ENOENT; name++) {
    g_autofree char *marker = stoker_path_join (top, *name);
    StokerFound found;
    result = stoker_index_ask (index, call, marker, STOKER_ASK_NOTHING, &found);
  }
  STOKER_INDEX_GUARD (index);
  stoker_index_dir_locked (index, top)->probed_at = stoker_now ();
}

/* One name */

static gboolean
counts (const Dir *dir, gint64 checked_at, gint64 since)
{
  return checked_at >= since && checked_at > dir->floor;
}

static int
recall_locked (StokerIndex *index, Dir *dir, const char *name, gint64 since, StokerFound *found)
{
  const StokerEntry *entry = stoker_index_entry_locked (dir, name);
  gboolean is_checked = entry && !entry->from_client && counts (dir, entry->checked_at, since);
  if (!entry || entry->gone)
    return is_checked || counts (dir, dir->named_at, since) ? -ENOENT : -EAGAIN;
  if (is_checked)
    stoker_index_describe_locked (index, dir, name, entry, found);
  return is_checked ? 0 : -EAGAIN;
}

/* Until the check of a directory has ended, the share's client may reach the files of the one that had its
 * name. */
static void
confirm_locked (StokerIndex *index, const char *path, const StokerFound *found)
{
  Dir *dir = stoker_index_dir_locked (index, path);
  if (found->checked_at <= dir->confirmed_at)
    return;
  if (dir->confirmed_at && dir->confirmed_ino != found->attr.ino)
    stoker_index_distrust_below_locked (dir, stoker_now ());
  dir->confirmed_at = found->checked_at;
  dir->confirmed_ino = found->attr.ino;
}

/* Returns -EAGAIN if it falls to the caller to ask. A listing that is on its way may show a name to be
 * absent. */
static int
recall_or_claim_locked (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                        StokerFound *found)
{
  const char *name = stoker_path_name (path);
  for (;;) {
    Dir *dir = stoker_index_parent_locked (index, path);
    int result = recall_locked (index, dir, name, since, found);
    if (result == 0 && S_ISDIR (found->attr.mode))
      confirm_locked (index, path, found);
    if (result != -EAGAIN || !call)
      return result;
    gboolean awaits_listing = dir->busy && dir->is_environment && !stoker_index_entry_locked (dir, name);
    if (!awaits_listing && !g_hash_table_contains (index->checking, path)) {
      g_hash_table_add (index->checking, (void *)path);
      return -EAGAIN;
    }
    if (!stoker_wait_until (stoker_index_end_of (index, awaits_listing ? dir->path : path), &index->lock,
                            MAX (call->deadline, stoker_now () + STOKER_SHORTEST_WAIT)))
      return -EIO;
  }
}

static int
check_name (StokerIndex *index, const StokerCall *call, const char *path, gint64 since, StokerFound *found)
{
  {
    STOKER_INDEX_GUARD (index);
    int result = recall_or_claim_locked (index, call, path, since, found);
    if (result != -EAGAIN || !call)
      return result;
  }
  int result = stoker_index_ask (index, call, path, STOKER_ASK_ATTRS, found);
  STOKER_INDEX_GUARD (index);
  if (result == 0 && S_ISDIR (found->attr.mode))
    confirm_locked (index, path, found);
  g_hash_table_remove (index->checking, path);
  pthread_cond_broadcast (stoker_index_end_of (index, path));
  return result;
}

/* The way to a name */

static void
check_in_background (const Job *job)
{
  StokerFound found;
  check_name (job->index, &(StokerCall){ .creds = job->creds }, job->path, job->since, &found);
}

static void
check_soon_locked (StokerIndex *index, const StokerCall *call, Dir *dir, const char *path, gint64 since)
{
  if (!g_hash_table_contains (index->checking, path))
    stoker_index_queue_locked (
        &(Job){ check_in_background, index, call->creds, dir, g_strdup (path), .since = since });
}

/* Returns the directories above @path that have to be checked, the highest first. If all were known before,
 * the rest of the way is checked beside the first, so that a new process pays one round trip and not one a
 * step. */
static GSList *
unconfirmed_steps_locked (StokerIndex *index, const StokerCall *call, const char *path, gint64 since)
{
  Dir *parent = stoker_index_parent_locked (index, path);
  const StokerEntry *own = stoker_index_entry_locked (parent, stoker_path_name (path));
  gboolean were_known = TRUE;
  GSList *steps = NULL;
  for (const Dir *dir = parent; dir->parent; dir = dir->parent) {
    were_known = were_known && dir->confirmed_at;
    if (!counts (dir->parent, dir->confirmed_at, since))
      steps = g_slist_prepend (steps, g_strdup (dir->path));
  }
  if (!call || !steps || !were_known)
    return steps;
  for (const GSList *step = steps->next; step; step = step->next)
    check_soon_locked (index, call, parent, step->data, since);
  if (own && !own->gone) /* the client trusts an absent name until it has new attributes of the directory */
    check_soon_locked (index, call, parent, path, since);
  return steps;
}

static int
check_way (StokerIndex *index, const StokerCall *call, const char *path, gint64 since, StokerFound *found)
{
  GSList *steps = NULL;
  {
    STOKER_INDEX_GUARD (index);
    steps = unconfirmed_steps_locked (index, call, path, since);
  }
  int result = 0;
  for (const GSList *step = steps; step && result == 0; step = step->next) {
    result = check_name (index, call, step->data, since, found);
    result = result == 0 && !S_ISDIR (found->attr.mode) ? -ENOENT : result;
  }
  g_slist_free_full (steps, g_free);
  return result < 0 ? result : check_name (index, call, path, since, found);
}

static gint64
within_ttl (const StokerIndex *index, gint64 since)
{
  return MAX (since, stoker_now () - stoker_freshness_listing_age (index->freshness));
}

static gboolean
follows_processes (StokerIndex *index, const char *dir)
{
  return stoker_freshness_is_strict (index->freshness, dir) && stoker_index_is_environment (index, dir);
}

int
stoker_index_lookup_as_of (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                           StokerFound *found)
{
  g_autofree char *dir = stoker_path_parent (path);
  if (!follows_processes (index, dir))
    return stoker_index_lookup (index, call, path, 0, found);
  return check_way (index, call, path, within_ttl (index, since), found);
}

int
stoker_index_list_as_of (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                         StokerListing **listing)
{
  if (!follows_processes (index, path))
    return stoker_index_list (index, call, path, 0, STOKER_LIST_NAMES, listing);
  StokerFound found;
  since = within_ttl (index, since);
  int result = check_way (index, call, path, since, &found);
  return result < 0 ? result : stoker_index_list (index, call, path, since, STOKER_LIST_HINTS, listing);
}
