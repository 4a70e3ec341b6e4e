/* The provider's part in lookups, listings and changes of names. */
#pragma once

#include "daemon/vfs/change.h"
#include "daemon/views/state.h"

int stoker_views_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                         StokerFound *found, guint64 *node);
/* Only for a directory that is a view itself. */
int stoker_views_list (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray *names);
int stoker_views_describe_dir (StokerViews *views, const StokerCall *call, guint64 dir, StokerFound *found);

/* name-changes.c. For the verbs that have a name. */
int stoker_views_change_name (StokerViews *views, StokerChangeRequest *change, const StokerCall *call);
