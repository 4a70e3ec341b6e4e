#include "daemon/reads/refresh.h"

#include "cache/model/aliases.h"
#include "daemon/reads/reads-private.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/notify.h"
#include "lib/base/path.h"

#define MAX_UNDER_WAY 256
#define TIMEOUT_SLACK (50 * STOKER_MS) /* the kernel starts a timeout at the reply, and rounds it up */

/* Rechecks that run side by side. */
typedef struct {
  StokerVfs *vfs;
  gint64 began;
  GHashTable *openers;  /* node -> the creds of a user who has it open; never changes */
  pthread_mutex_t lock; /* innermost; guards the rest */
  pthread_cond_t progress;
  guint under_way;
  int error;
} Round;

typedef struct {
  Round *round;
  guint64 node;
} Check;

/* The kernel then asks again, and the check is made in the name of whoever it asks for. */
static void
revoke_unchecked (StokerVfs *vfs, guint64 node, gint64 deadline)
{
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, node);
  StokerNode state;
  stoker_notify_attributes (vfs->notifier, node);
  /* A directory that lost its name would be lost as a working directory too. */
  for (guint i = 0; i < names->len && stoker_nodes_get (vfs->nodes, node, &state) && !S_ISDIR (state.type);
       i++) {
    const StokerNodeName *name = &g_array_index (names, StokerNodeName, i);
    stoker_notify_name (vfs->notifier, name->parent, stoker_path_name (name->path), deadline);
  }
}

/* Under root squash the daemon may not look where its users may. */
static int
refresh_node (const Round *round, guint64 node)
{
  StokerVfs *vfs = round->vfs;
  StokerCall call = stoker_source_call (stoker_cache_source (vfs->cache), NULL);
  int result = stoker_recheck_anyhow (vfs, &call, node, round->began, call.deadline);
  if (result != -EACCES && result != -EPERM)
    return result;
  call.creds = g_hash_table_lookup (round->openers, GSIZE_TO_POINTER (node));
  if (call.creds)
    return stoker_recheck_anyhow (vfs, &call, node, round->began, call.deadline);
  revoke_unchecked (vfs, node, call.deadline);
  return 0;
}

static void
run_check (void *data)
{
  g_autofree Check *check = data;
  Round *round = check->round;
  int result = refresh_node (round, check->node);

  STOKER_LOCK_GUARD (&round->lock);
  round->error = result < 0 ? result : round->error;
  round->under_way--;
  pthread_cond_signal (&round->progress);
}

/* Returns the last error so far. */
static int
await_fewer (Round *round, guint most)
{
  STOKER_LOCK_GUARD (&round->lock);
  while (round->under_way > most)
    pthread_cond_wait (&round->progress, &round->lock);
  return round->error;
}

static int
dispatch (Round *round, guint64 node)
{
  int error = await_fewer (round, MAX_UNDER_WAY);
  STOKER_LOCK_GUARD (&round->lock);
  round->under_way++;
  stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), run_check,
                    g_memdup2 (&(Check){ round, node }, sizeof (Check)));
  return error;
}

static gboolean
has_name_below (StokerVfs *vfs, guint64 node, GHashTable *tops)
{
  g_autoptr (GArray) names = stoker_nodes_names (vfs->nodes, node);
  for (guint i = 0; i < names->len; i++)
    for (char *path = g_array_index (names, StokerNodeName, i).path, *slash = path + strlen (path); slash;
         slash = strrchr (path, '/')) {
      *slash = '\0';
      if (g_hash_table_contains (tops, path))
        return TRUE;
    }
  return g_hash_table_contains (tops, "");
}

static GHashTable *
find_openers (StokerVfs *vfs)
{
  GHashTable *openers = g_hash_table_new (NULL, NULL);
  StokerHandleFacts facts;
  for (guint64 handle = 0; stoker_handles_next (vfs->handles, &handle, &facts);)
    if (facts.creds)
      g_hash_table_insert (openers, GSIZE_TO_POINTER (facts.node), (void *)facts.creds);
  return openers;
}

/* From the top, since the share's client reaches a file through the directories that it has cached. */
static int
check_way_to (StokerCache *cache, const char *path)
{
  StokerCall call = stoker_source_call (stoker_cache_source (cache), NULL);
  StokerFound found;
  int result =
      stoker_index_check (stoker_cache_index (cache), &call, "", STOKER_ASK_ATTRS | STOKER_ASK_NAME, &found);
  if (result < 0)
    return result == -EACCES ? 0 : result;
  for (const char *slash = path; result == 0 && (slash = strchr (slash, '/')); slash++) {
    g_autofree char *above = g_strndup (path, slash - path);
    result = stoker_index_check (stoker_cache_index (cache), &call, above, STOKER_ASK_ATTRS | STOKER_ASK_NAME,
                                 &found);
  }
  return result == -EACCES || result == -ENOENT ? 0 : result;
}

static guint
depth_of (StokerVfs *vfs, const StokerNode *node)
{
  g_autofree char *path = S_ISDIR (node->type) ? stoker_nodes_path (vfs->nodes, node->id) : NULL;
  guint depth = path ? *path != '\0' : G_MAXUINT;
  for (const char *at = path; at && *at; at++)
    depth += *at == '/';
  return depth;
}

typedef struct {
  guint64 node;
  guint depth; /* files come after all directories */
} Target;

static int
compare_depths (const void *a, const void *b)
{
  guint first = ((const Target *)a)->depth, second = ((const Target *)b)->depth;
  return (first > second) - (first < second);
}

int
stoker_refresh (StokerVfs *vfs, const GPtrArray *paths)
{
  g_autoptr (GHashTable) tops = g_hash_table_new (g_str_hash, g_str_equal);
  g_autoptr (GHashTable) parents = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  int error = 0;
  stoker_aliases_drop_written ();
  for (guint i = 0; !error && i < paths->len; i++) {
    g_hash_table_add (tops, paths->pdata[i]);
    if (g_hash_table_add (parents, stoker_path_parent (paths->pdata[i])))
      error = check_way_to (vfs->cache, paths->pdata[i]);
    stoker_index_refresh (stoker_cache_index (vfs->cache), paths->pdata[i]);
  }

  gint64 absent_at = stoker_reads_of (vfs)->absent_at;
  g_autoptr (GHashTable) openers = find_openers (vfs);
  Round round = { .vfs = vfs, .began = stoker_now () + 1, .openers = openers };
  g_autoptr (GArray) targets = g_array_new (FALSE, FALSE, sizeof (Target));
  StokerNode node;
  for (guint32 cursor = 0; stoker_nodes_next (vfs->nodes, &cursor, &node);)
    if (has_name_below (vfs, node.id, tops))
      g_array_append_vals (targets, &(Target){ node.id, depth_of (vfs, &node) }, 1);
  g_array_sort (targets, compare_depths);

  for (guint i = 0; !error && i < targets->len; i++) {
    const Target *target = &g_array_index (targets, Target, i);
    if (i > 0 && target[-1].depth != target->depth)
      await_fewer (&round, 0);
    error = dispatch (&round, target->node);
  }
  int last = await_fewer (&round, 0);
  gint64 wait = absent_at + STOKER_ABSENCE_LIFE + TIMEOUT_SLACK - stoker_now ();
  if (absent_at && vfs->skips_opens && wait > 0)
    g_usleep (wait);
  return error ? error : last;
}
