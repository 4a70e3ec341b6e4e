/* Whether a file on the source is the one that the journal has recorded. No I/O.
 *
 * It is if its size and mtime are the same, and its inode number where the filesystem keeps those. */
#pragma once

#include "cache/model/attr.h"

/* Is an inode number in @seen, which has just come from the source, proof of which file that is? */
static inline gboolean
stoker_number_counts (const StokerAttr *seen)
{
  return !seen->place;
}

/* Are they equal, but for what a source with coarser times has cut off? */
gboolean stoker_is_same_time (StokerTime seen, StokerTime known);
/* Could @seen be a version of the file that was @known? */
gboolean stoker_may_be_same_file (const StokerAttr *seen, const StokerAttr *known);
/* Is @seen what was @known? A directory's times do not count. */
gboolean stoker_is_unchanged (const StokerAttr *seen, const StokerAttr *known);
