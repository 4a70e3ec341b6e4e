/* Opening a directory soon after its parent is a walk. Each such step pays for a few more listings among
 * its siblings and children, so the work stays in proportion to what the walker does. */
#include "cache/walk-ahead.h"

#include "lib/base/base.h"
#include "lib/base/path.h"

#define LISTINGS_A_STEP 32
#define WALK_PAUSE (10 * STOKER_SECOND)
#define MAX_VISITS 1024
#define BRISK_PAUSE (20 * STOKER_MS)
#define STEPS_FOR_BRISK 8
#define LONGEST_WALK STOKER_SECOND /* after which it counts as a new one */
#define WALKER_SLOTS 64

/* One thread's run of opens in quick succession, each of another directory. */
typedef struct {
  guint32 id;
  gint64 began, stepped_at;
  guint steps;
  GHashTable
      *opened; /* hashes of the paths, and of those above them: to go back to one begins another walk */
} Walker;

typedef struct {
  StokerListing *listing;
  gint64 active_at;
  gint64 since;   /* how new its subdirectories' names must be */
  guint32 passed; /* entries up to here, in each order, have been queued */
} Visit;

struct StokerWalkAhead {
  StokerIndex *index;
  gboolean checks_each_walk;
  pthread_mutex_t lock; /* guards the rest; taken before the index's */
  Walker walkers[WALKER_SLOTS];
  GHashTable *visits; /* path -> Visit, for directories with subdirectories */
};

static void
free_visit (void *data)
{
  g_autofree Visit *visit = data;
  stoker_listing_unref (visit->listing);
}

StokerWalkAhead *
stoker_walk_ahead_new (StokerIndex *index, gboolean checks_each_walk)
{
  StokerWalkAhead *ahead = g_new0 (StokerWalkAhead, 1);
  ahead->index = index;
  ahead->checks_each_walk = checks_each_walk;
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
  stoker_index_list_names_soon (ahead->index, creds, child, visit->since);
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
is_above (void *path, void *visit, void *current)
{
  return stoker_path_below (current, path) != NULL;
}
static gboolean
is_elsewhere (void *path, void *visit, void *current)
{
  return !is_above (path, visit, current);
}

static gboolean
is_next_step (const Walker *walker, guint32 id, const char *path, gint64 now)
{
  return walker->opened && walker->id == id && now - walker->stepped_at < BRISK_PAUSE
         && now - walker->began < LONGEST_WALK
         && !g_hash_table_contains (walker->opened, GUINT_TO_POINTER (g_str_hash (path)));
}

gint64
stoker_walk_ahead_began (StokerWalkAhead *ahead, guint32 id, const char *path, gint64 now)
{
  STOKER_HOLD (&ahead->lock);
  const Walker *walker = &ahead->walkers[id % WALKER_SLOTS];
  return id && is_next_step (walker, id, path, now) && walker->steps >= STEPS_FOR_BRISK ? walker->began : now;
}

/* Returns when its walk began. */
static gint64
record_step_locked (StokerWalkAhead *ahead, guint32 id, const char *path, gint64 asked_at)
{
  Walker *walker = &ahead->walkers[id % WALKER_SLOTS];
  if (!is_next_step (walker, id, path, asked_at)) {
    g_clear_pointer (&walker->opened, g_hash_table_unref);
    *walker = (Walker){ .id = id, .began = asked_at, .opened = g_hash_table_new (NULL, NULL) };
  }
  g_autofree char *above = g_strdup (path);
  while (g_hash_table_add (walker->opened, GUINT_TO_POINTER (g_str_hash (above))) && *above) {
    char *slash = strrchr (above, '/');
    *(slash ? slash : above) = '\0';
  }
  walker->steps++;
  walker->stepped_at = stoker_now ();
  return walker->began;
}

void
stoker_walk_ahead_note (StokerWalkAhead *ahead, const StokerCreds *creds, guint32 walker, const char *path,
                        StokerListing *listing, gint64 asked_at)
{
  g_autofree char *parent_path = stoker_path_parent (path);

  STOKER_HOLD (&ahead->lock);
  gint64 since = ahead->checks_each_walk ? record_step_locked (ahead, walker, path, asked_at) : 0;
  if (g_hash_table_size (ahead->visits) >= MAX_VISITS)
    g_hash_table_foreach_remove (ahead->visits, is_elsewhere, (void *)path);
  Visit *visit = NULL;
  if (listing->subdirs) {
    visit = g_new (Visit, 1);
    *visit = (Visit){ .listing = stoker_listing_ref (listing), .active_at = asked_at, .since = since };
    g_hash_table_insert (ahead->visits, g_strdup (path), visit);
  }

  Visit *parent = *path ? g_hash_table_lookup (ahead->visits, parent_path) : NULL;
  if (!parent || asked_at - parent->active_at > WALK_PAUSE)
    return;
  parent->active_at = asked_at;
  parent->since = since;
  if (visit)
    queue_more_locked (ahead, creds, path, visit);
  queue_more_locked (ahead, creds, parent_path, parent);
}
