#include "daemon/sweep.h"

#include "daemon/recheck.h"
#include "daemon/service/kept.h"
#include "lib/base/path.h"

#define FILES_A_TTL 10000
#define THREADS 32
#define MAX_UNDER_WAY (4 * THREADS)

/* Rechecks that run side by side. */
typedef struct {
  StokerDaemon *daemon;
  gboolean is_awaited;  /* by a user, who wants errors retried and the kernel told before it ends */
  pthread_mutex_t lock; /* innermost; guards the rest */
  pthread_cond_t progress;
  guint under_way;
  int error;
} Round;

typedef struct {
  Round *round;
  guint64 node;
  gint64 since;
} Check;

static StokerPool *checkers;

static void
run_check (void *data)
{
  g_autofree Check *check = data;
  Round *round = check->round;
  StokerCall call = round->is_awaited ? stoker_cache_call (round->daemon->cache, NULL) : (StokerCall){ 0 };
  int result = stoker_recheck_unasked (round->daemon, &call, check->node, check->since, call.deadline);

  STOKER_HOLD (&round->lock);
  round->error = result < 0 && result != -EACCES ? result : round->error;
  round->under_way--;
  pthread_cond_signal (&round->progress);
}

/* Returns the last error so far. */
static int
await_fewer (Round *round, guint most)
{
  STOKER_HOLD (&round->lock);
  while (round->under_way > most)
    pthread_cond_wait (&round->progress, &round->lock);
  return round->error;
}

static int
dispatch (Round *round, guint64 node, gint64 since)
{
  Check check = { round, node, since };
  int error = await_fewer (round, MAX_UNDER_WAY);
  STOKER_HOLD (&round->lock);
  round->under_way++;
  stoker_pool_push (checkers, run_check, g_memdup2 (&check, sizeof check));
  return error;
}

/* The kernel asks again about other classes by itself, unless the file is only mapped. */
static gboolean
needs_sweeping (const StokerNode *node)
{
  return S_ISREG (node->type) && (node->klass == STOKER_CLASS_DATASET || node->has_pages);
}

/* Spreads its checks evenly over the length of the pass, a tick's worth at a time. */
static void
sweep_once (Round *round)
{
  StokerDaemon *daemon = round->daemon;
  gint64 ttl = daemon->options->ttl, began = stoker_now ();
  gint64 tick = CLAMP (ttl / 10, 10 * STOKER_MS, STOKER_SECOND);
  StokerNode node;

  guint visited = 0;
  for (guint32 cursor = 0; stoker_nodes_next (daemon->nodes, &cursor, &node); visited++) {
    guint count = MAX (stoker_nodes_count (daemon->nodes), visited) + 1;
    double length = (double)ttl * MAX ((double)count / FILES_A_TTL, 1);
    daemon->cache->freshness.sweep_pass = (gint64)MIN (length, (double)STOKER_FOREVER / 4);
    gint64 early = began + (gint64)(length * visited / count) - stoker_now ();
    if (early > 0)
      g_usleep (MAX (early, tick));
    if (needs_sweeping (&node))
      dispatch (round, node.id, began);
  }
  await_fewer (round, 0);
  g_usleep (MAX (began + MAX (ttl, tick) - stoker_now (), 0));
}

static void *
sweep (void *daemon)
{
  Round round = { .daemon = daemon };
  if (!stoker_is_successor ())
    g_usleep (round.daemon->options->ttl / 2); /* a new mount has checked whatever it knows */
  for (;;)
    sweep_once (&round);
  return NULL;
}

void
stoker_sweep_start (StokerDaemon *daemon)
{
  checkers = stoker_pool_new ("sweep", THREADS);
  if (daemon->options->ttl && !daemon->options->immutable)
    pthread_detach (stoker_thread_start ("sweep", sweep, daemon));
}

static gboolean
has_name_below (StokerDaemon *daemon, guint64 node, GHashTable *tops)
{
  g_autoptr (GArray) names = stoker_nodes_names (daemon->nodes, node);
  for (guint i = 0; i < names->len; i++)
    for (char *path = g_array_index (names, StokerNodeName, i).path, *slash = path + strlen (path); slash;
         slash = strrchr (path, '/')) {
      *slash = '\0';
      if (g_hash_table_contains (tops, path))
        return TRUE;
    }
  return g_hash_table_contains (tops, "");
}

/* One listing checks a whole directory. Errors show again in the checks that follow. */
static void
list_again (StokerCache *cache, const char *path)
{
  g_auto (GStrv) dirs = stoker_index_listed_below (cache->index, path);
  for (char **dir = dirs; *dir; dir++)
    stoker_index_list_soon (cache->index, NULL, *dir);
  for (char **dir = dirs; *dir && cache->settings.ttl; dir++) {
    StokerCall call = stoker_cache_call (cache, NULL);
    g_autoptr (StokerListing) listing = NULL;
    if (stoker_index_list (cache->index, &call, *dir, 0, STOKER_LIST_CHECKED, &listing) == -EIO)
      return;
  }
}

int
stoker_sweep_refresh (StokerDaemon *daemon, const GPtrArray *paths)
{
  Round round = { .daemon = daemon, .is_awaited = TRUE };
  StokerNode node;
  g_autoptr (GHashTable) tops = g_hash_table_new (g_str_hash, g_str_equal);
  for (guint i = 0; i < paths->len; i++) {
    g_hash_table_add (tops, paths->pdata[i]);
    stoker_index_distrust (daemon->cache->index, paths->pdata[i]);
  }
  for (guint i = 0; i < paths->len; i++)
    list_again (daemon->cache, paths->pdata[i]);

  int error = 0;
  for (guint32 cursor = 0; !error && stoker_nodes_next (daemon->nodes, &cursor, &node);)
    if (has_name_below (daemon, node.id, tops))
      error = dispatch (&round, node.id, 0);
  return await_fewer (&round, 0);
}
