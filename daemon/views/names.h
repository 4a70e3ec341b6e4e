/* The provider's part in lookups and listings. */
#pragma once

#include "daemon/views/state.h"

int stoker_views_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                         StokerFound *found, guint64 *node);
/* Lists only a directory that is a view itself. */
int stoker_views_list (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray *names);
int stoker_views_describe_dir (StokerViews *views, const StokerCall *call, guint64 dir, StokerFound *found);
