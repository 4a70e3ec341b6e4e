/* How long what was learnt from the source may be used: the table in docs/consistency.md. No I/O. */
#pragma once

#include <glib.h>
#include <stdatomic.h>

typedef struct {
  gint64 ttl;
  gboolean read_only;
  gboolean immutable;
  const char *const *stable;  /* paths in the source; may be NULL */
  gboolean lacks_ctime;       /* so other bytes can have the same version, as after a rename */
  atomic_llong trusted_until; /* unless it is 0, nothing is stable or an environment from then on */
} StokerFreshness;

/* Ages up to which a check holds. A name's limit is the shorter, so that a file that was just opened by
 * its name can still be read. */
typedef struct {
  gint64 name;
  gint64 attr;
} StokerAges;

/* Is every use of @path the share's to answer? Otherwise it is stable, and a check holds for a while. */
gboolean stoker_freshness_is_strict (const StokerFreshness *freshness, const char *path);
/* Can no check show that cached bytes of @path are still the share's? They then last until its next open. */
static inline gboolean
stoker_freshness_ends_at_open (const StokerFreshness *freshness, const char *path)
{
  return freshness->lacks_ctime && stoker_freshness_is_strict (freshness, path);
}
/* Is @path, which is not the root, a directory on the way to a stable one? Its name is then stable too. */
gboolean stoker_freshness_leads_to_stable (const StokerFreshness *freshness, const char *path);

gboolean stoker_freshness_has_lapsed (const StokerFreshness *freshness);
/* The longest that the kernel may keep anything that it is told now. */
gint64 stoker_freshness_longest_age (const StokerFreshness *freshness);

/* An installed Python environment is part of a strict path where a check holds for the processes that started
 * before it. It is a directory that one of these two says so of, and all below that. */

/* Does the directory's own path show it? */
gboolean stoker_is_package_directory (const char *path);
/* Does it if it stands beside one of the markers? The rest of such a directory may be a project's. */
gboolean stoker_is_environment_part (const char *name);
extern const char *const stoker_environment_markers[]; /* ends with NULL */

/* Of what is stable, or only guides prefetch. */
StokerAges stoker_freshness_ages (const StokerFreshness *freshness, gboolean is_in_large_set);
/* Of a listing that only guides a guess. */
gint64 stoker_freshness_listing_age (const StokerFreshness *freshness);
/* What the kernel may keep of a strict path. It has no say in an open, and looks a name up again before it
 * creates it. So it can be left a name that the share's own client @keeps too. */
StokerAges stoker_freshness_strict_ages (const StokerFreshness *freshness, gboolean keeps,
                                         gboolean is_in_large_set);
/* What it may keep of an environment. It must ask for something in each walk of a path, or the daemon would
 * not hear of a new process: for a file's name, or a directory's attributes. */
StokerAges stoker_freshness_environment_ages (const StokerFreshness *freshness, gboolean is_directory);
