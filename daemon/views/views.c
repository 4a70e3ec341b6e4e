#include "daemon/views/views.h"

void
stoker_views_start (StokerDaemon *daemon, gboolean are_listed)
{
}

int
stoker_views_add_names (StokerDaemon *daemon, const StokerCall *call, guint64 dir,
                        const StokerListing *listing, GArray *names)
{
  return 0;
}

void
stoker_views_settle (StokerDaemon *daemon, gboolean is_ending)
{
}
