/* Opening a directory soon after its parent is a walk. Each such step pays for a few more listings among
 * its siblings and children, so the work stays in proportion to what the walker does. */
#include "cache/index/walk-ahead.h"

#include "lib/base/base.h"
#include "lib/base/path.h"

#define LISTINGS_A_STEP 32
#define WALK_PAUSE (10 * STOKER_SECOND)
#define MAX_VISITS 1024

typedef struct {
  StokerListing *listing;
  gint64 active_at;
  guint32 passed; /* entries up to here, in each order, have been queued */
} Visit;

struct StokerWalkAhead {
  StokerIndex *index;
  pthread_mutex_t lock; /* guards the rest; taken before the index's */
  GHashTable *visits;   /* path -> Visit, for directories with subdirectories */
};

static void
free_visit (void *data)
{
  g_autofree Visit *visit = data;
  stoker_listing_unref (visit->listing);
}

StokerWalkAhead *
stoker_walk_ahead_new (StokerIndex *index)
{
  StokerWalkAhead *ahead = g_new0 (StokerWalkAhead, 1);
  ahead->index = index;
  ahead->visits = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, free_visit);
  return ahead;
}

static gboolean
queue_if_directory (StokerWalkAhead *ahead, const StokerCreds *creds, const char *path, const Visit *visit,
                    guint32 position)
{
  StokerFound found;
  if (!stoker_index_entry (ahead->index, path, visit->listing, position, &found)
      || !S_ISDIR (found.attr.mode))
    return FALSE;
  g_autofree char *child = stoker_path_join (path, stoker_listing_name (visit->listing, position));
  stoker_index_list_names_soon (ahead->index, creds, child);
  return TRUE;
}

/* Walkers go by name, in the source's order, or backwards through it from a stack. */
static void
queue_more_locked (StokerWalkAhead *ahead, const StokerCreds *creds, const char *path, Visit *visit)
{
  const StokerListing *listing = visit->listing;
  guint32 end = MIN (listing->count, visit->passed + 64 * LISTINGS_A_STEP);
  for (guint queued = 0; queued < LISTINGS_A_STEP && visit->passed < end; visit->passed++) {
    queued += queue_if_directory (ahead, creds, path, visit, visit->passed);
    queued += queue_if_directory (ahead, creds, path, visit, listing->by_name[visit->passed]);
    queued += queue_if_directory (ahead, creds, path, visit, listing->count - 1 - visit->passed);
  }
}

static gboolean
is_elsewhere (void *path, void *visit, void *current)
{
  return !stoker_path_below (current, path);
}

void
stoker_walk_ahead_note (StokerWalkAhead *ahead, const StokerCreds *creds, const char *path,
                        StokerListing *listing, gint64 asked_at)
{
  g_autofree char *parent_path = stoker_path_parent (path);

  STOKER_LOCK_GUARD (&ahead->lock);
  if (g_hash_table_size (ahead->visits) >= MAX_VISITS)
    g_hash_table_foreach_remove (ahead->visits, is_elsewhere, (void *)path);
  Visit *visit = NULL;
  if (listing->subdirs) {
    visit = g_new (Visit, 1);
    *visit = (Visit){ .listing = stoker_listing_ref (listing), .active_at = asked_at };
    g_hash_table_insert (ahead->visits, g_strdup (path), visit);
  }

  Visit *parent = *path ? g_hash_table_lookup (ahead->visits, parent_path) : NULL;
  if (!parent || asked_at - parent->active_at > WALK_PAUSE)
    return;
  parent->active_at = asked_at;
  if (visit)
    queue_more_locked (ahead, creds, path, visit);
  queue_more_locked (ahead, creds, parent_path, parent);
}
