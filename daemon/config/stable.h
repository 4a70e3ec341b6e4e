/* Finds the paths of --stable in the source. */
#pragma once

#include "cache/source/source.h"
#include "daemon/config/options.h"

/* Sets the options' stable_in_source: each path as it was named, and where its links lead now. Fails with
 * STOKER_ERROR_USAGE for one outside the source. Blocks on the source. */
gboolean stoker_stable_resolve (StokerOptions *options, const StokerSource *source, GError **error);
