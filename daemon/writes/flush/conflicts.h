/* Tells another node's change from this one's own.
 *
 * A file is as this node left it if its size and mtime are, and its inode number where the filesystem keeps
 * those. Elsewhere two saves within a second look alike, so whenever it matters that a file is a certain one,
 * and not merely unchanged, its bytes decide.
 *
 * The step is busy, and the lock is not held. All block on the source, and fail with a negative errno. */
#pragma once

#include "daemon/writes/overlay/stage.h"

/* Is an inode number in @seen, which has just come from the source, proof of which file that is? */
static inline gboolean
stoker_number_counts (const StokerAttr *seen)
{
  return !seen->place;
}

/* The same, but for what a source with coarser times has cut off. */
gboolean stoker_is_same_time (StokerTime seen, StokerTime known);
/* Could @seen be a version of the file that was @known? */
gboolean stoker_may_be_same_file (const StokerAttr *seen, const StokerAttr *known);
/* Is @seen what was @known? A directory's times do not count. */
gboolean stoker_is_unchanged (const StokerAttr *seen, const StokerAttr *known);

/* Has the share's client ask its server what the last part of @path leads to. */
void stoker_renew_name (StokerStage *stage, const StokerStep *step, const char *path);
/* What the server has at @path now, whatever its client remembers of that name. */
int stoker_look_on_server (StokerStage *stage, const StokerStep *step, const char *path, StokerAttr *seen);

/* These return 1 if @path, which was @seen, has the same bytes as the PUT, or as the file or link at @ours.
 */
int stoker_has_bytes_of_put (StokerStage *stage, const StokerStep *put, const char *path,
                             const StokerAttr *seen);
int stoker_has_bytes_of (StokerStage *stage, const StokerStep *step, const char *path, const StokerAttr *seen,
                         const char *ours, const StokerAttr *our_attr);
