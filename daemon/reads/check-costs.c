#include "daemon/reads/check-costs.h"

#include "lib/base/base.h"

#define MAX_DIRECTORIES 4096
#define FEWEST_CHECKS 32
#define LEAST_TIME (100 * STOKER_MS)

struct StokerCheckCosts {
  pthread_mutex_t lock; /* innermost; guards the rest */
  guint64 count;
  gint64 duration;
  GHashTable *below; /* directory -> how many of them were below it, as a guint64 */
};

StokerCheckCosts *
stoker_check_costs_new (void)
{
  StokerCheckCosts *costs = g_new0 (StokerCheckCosts, 1);
  costs->below = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);
  return costs;
}

static gboolean
is_minor (void *dir, void *count, void *costs)
{
  return *(guint64 *)count < ((StokerCheckCosts *)costs)->count / 100 + 2;
}

void
stoker_check_costs_note (StokerCheckCosts *costs, const char *path, gint64 duration)
{
  g_autofree char *dir = g_strdup (path);
  STOKER_LOCK_GUARD (&costs->lock);
  costs->count++;
  costs->duration += duration;
  if (g_hash_table_size (costs->below) >= MAX_DIRECTORIES)
    g_hash_table_foreach_remove (costs->below, is_minor, costs);
  for (char *slash; (slash = strrchr (dir, '/'));) {
    *slash = '\0';
    guint64 *count = g_hash_table_lookup (costs->below, dir);
    if (!count)
      g_hash_table_insert (costs->below, g_strdup (dir), count = g_new0 (guint64, 1));
    ++*count;
  }
}

/* The deepest directory that has two thirds of them. */
static char *
choose_locked (StokerCheckCosts *costs)
{
  const char *chosen = NULL;
  GHashTableIter iterator;
  g_hash_table_iter_init (&iterator, costs->below);
  for (void *dir = NULL, *count = NULL; g_hash_table_iter_next (&iterator, &dir, &count);)
    if (*(guint64 *)count * 3 >= costs->count * 2 && (!chosen || strlen (dir) > strlen (chosen)))
      chosen = dir;
  return g_strdup (chosen ? chosen : ".");
}

char *
stoker_check_costs_report (StokerCheckCosts *costs, gint64 waited, guint64 *count, gint64 *duration)
{
  STOKER_LOCK_GUARD (&costs->lock);
  *count = costs->count;
  *duration = costs->duration;
  return *count >= FEWEST_CHECKS && *duration >= MAX (LEAST_TIME, waited / 5) ? choose_locked (costs) : NULL;
}
