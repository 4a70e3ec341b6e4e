/* Opening a directory soon after its parent is a walk. Each such step pays for a few more listings among
 * its siblings and children, so the work stays in proportion to what the walker does. In a tree that does not
 * fit in the index, those far ahead would be freed before their turn, so only the walker's next few are made.
 */
#include "cache/index/walk-ahead.h"

#include "cache/index/index-private.h"
#include "lib/base/path.h"

#define LISTINGS_A_STEP 32
#define WALK_PAUSE (10 * STOKER_SECOND)
#define MAX_VISITS 1024

/* Walkers go by name, in the source's order, or backwards through it from a stack. */
typedef enum { BY_NAME, BY_POSITION, BACKWARDS, ORDERS } Order;

typedef struct {
  StokerListing *listing;
  gint64 active_at;
  guint32 passed;       /* entries up to here, in each order, have been queued */
  guint32 last[ORDERS]; /* the walker's place in each order */
  Order order;          /* of its last step */
  guint32 followed;     /* entries from its place up to here, in that order, have been queued too */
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

static guint32
position_at (const StokerListing *listing, Order order, guint32 place)
{
  return order == BY_NAME ? listing->by_name[place] : order == BACKWARDS ? listing->count - 1 - place : place;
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

static void
queue_more_locked (StokerWalkAhead *ahead, const StokerCreds *creds, const char *path, Visit *visit)
{
  const StokerListing *listing = visit->listing;
  guint32 end = MIN (listing->count, visit->passed + 64 * LISTINGS_A_STEP);
  for (guint queued = 0; queued < LISTINGS_A_STEP && visit->passed < end; visit->passed++)
    for (Order order = 0; order < ORDERS; order++)
      queued += queue_if_directory (ahead, creds, path, visit, position_at (listing, order, visit->passed));
}

/* The walker has come to @name. Queues what is next in the order in which that was the shortest step. */
static void
follow_locked (StokerWalkAhead *ahead, const StokerCreds *creds, const char *path, Visit *visit,
               const char *name)
{
  const StokerListing *listing = visit->listing;
  guint32 rank = stoker_listing_rank (listing, name);
  if (rank == listing->count)
    return;
  const guint32 places[ORDERS] = { rank, listing->by_name[rank],
                                   listing->count - 1 - listing->by_name[rank] };
  Order taken = BY_NAME;
  guint32 shortest = LISTINGS_A_STEP + 1;
  for (Order order = 0; order < ORDERS; order++) {
    if (places[order] > visit->last[order] && places[order] - visit->last[order] < shortest) {
      shortest = places[order] - visit->last[order];
      taken = order;
    }
    visit->last[order] = places[order];
  }
  if (shortest > LISTINGS_A_STEP)
    return;
  guint32 place = places[taken], end = MIN (place + 1 + LISTINGS_A_STEP, listing->count);
  if (visit->followed <= place || visit->followed > end || taken != visit->order)
    visit->followed = place + 1;
  for (visit->order = taken; visit->followed < end; visit->followed++)
    queue_if_directory (ahead, creds, path, visit, position_at (listing, taken, visit->followed));
}

static gboolean
is_crowded (StokerIndex *index, const char *path)
{
  STOKER_INDEX_GUARD (index);
  return stoker_index_is_crowded (stoker_index_dir_locked (index, path));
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
  if (is_crowded (ahead->index, path))
    follow_locked (ahead, creds, parent_path, parent, stoker_path_name (path));
  else
    queue_more_locked (ahead, creds, parent_path, parent);
}
