#include "lib/graph/metis.h"

#include "lib/base/base.h"

gboolean
stoker_metis_split (const StokerAdjacency *graph, guint32 n_parts, gboolean recursive, int seed,
                    guint32 *parts, const char *subject, GError **error)
{
  return stoker_fail (
      error, STOKER_ERROR_UNSUPPORTED, subject,
      "this Stoker was built without METIS; supply an assignment, or build it with -Dmetis=enabled");
}
