#include "lib/graph/metis.h"

#include "lib/base/base.h"

#include <metis.h>
#include <signal.h>

G_STATIC_ASSERT (sizeof (idx_t) == sizeof (guint32));

gboolean
stoker_metis_split (const StokerAdjacency *graph, guint32 n_parts, gboolean recursive, int seed,
                    guint32 *parts, const char *subject, GError **error)
{
  static pthread_mutex_t lock;
  idx_t options[METIS_NOPTIONS];
  METIS_SetDefaultOptions (options);
  options[METIS_OPTION_SEED] = MAX (seed, -1);
  idx_t nodes = (idx_t)graph->n_nodes;
  idx_t wanted = (idx_t)n_parts;
  idx_t constraints = 1;
  idx_t cut = 0;

  /* METIS catches these two, and puts the old handlers back without their flags. */
  STOKER_LOCK_GUARD (&lock);
  struct sigaction on_term;
  struct sigaction on_abort;
  sigaction (SIGTERM, NULL, &on_term);
  sigaction (SIGABRT, NULL, &on_abort);
  int status = (recursive ? METIS_PartGraphRecursive : METIS_PartGraphKway) (
      &nodes, &constraints, (idx_t *)graph->starts, (idx_t *)graph->neighbours, NULL, NULL, NULL, &wanted,
      NULL, NULL, options, &cut, (idx_t *)parts);
  sigaction (SIGTERM, &on_term, NULL);
  sigaction (SIGABRT, &on_abort, NULL);
  return status == METIS_OK
         || stoker_fail (error, STOKER_ERROR_FAILED, subject, "METIS %s",
                         status == METIS_ERROR_MEMORY ? "ran out of memory" : "failed, or was told to end");
}
