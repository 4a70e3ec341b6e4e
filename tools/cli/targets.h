/* Sorts the paths that a user names by the mount that they belong to, however they are written: absolute or
 * relative, on the mount or on its source. */
#pragma once

#include "tools/cli/cli.h"

typedef struct {
  StokerMount *mount;
  GPtrArray *sources; /* the ways to spell its source */
  GPtrArray *paths;   /* relative to the source */
  gboolean is_home;   /* a relative path of a list may start at its root */
} StokerTarget;

typedef struct {
  GPtrArray *all; /* StokerTarget */
  GHashTable *resolved_dirs;
  json_t *strays; /* a "path" and a "cause" for each that belongs to no mount */
} StokerTargets;

/* With @only, no other mount is considered, and it is home. */
StokerTargets *stoker_targets_new (const StokerMount *only);
void stoker_targets_free (StokerTargets *targets);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerTargets, stoker_targets_free)

void stoker_targets_add (StokerTargets *targets, const char *path);
/* One path a line, or between NULs; "-" is standard input. */
gboolean stoker_targets_add_list (StokerTargets *targets, const char *list, GError **error);
