#include "cache/model/freshness.h"

#include "lib/base/base.h"
#include "lib/base/path.h"

/* Long enough for the fstat() and read() calls that follow an open. */
#define STRICT_ATTR_AGE (50 * STOKER_MS)
/* The least that NFS keeps a directory's names for. */
#define STRICT_SET_AGE (30 * STOKER_SECOND)

gboolean
stoker_freshness_has_lapsed (const StokerFreshness *freshness)
{
  gint64 until = freshness->trusted_until;
  return until && stoker_now () >= until;
}

static const char *const *
stable_paths (const StokerFreshness *freshness)
{
  return stoker_freshness_has_lapsed (freshness) ? NULL : freshness->stable;
}

gint64
stoker_freshness_longest_age (const StokerFreshness *freshness)
{
  gint64 until = freshness->trusted_until;
  return until ? MAX (until - stoker_now (), STRICT_ATTR_AGE) : STOKER_FOREVER;
}

gboolean
stoker_freshness_is_strict (const StokerFreshness *freshness, const char *path)
{
  if (!freshness->ttl || freshness->read_only)
    return !freshness->ttl && !freshness->immutable;
  for (const char *const *top = stable_paths (freshness); top && *top; top++)
    if (stoker_path_below (path, *top))
      return FALSE;
  return TRUE;
}

gboolean
stoker_freshness_leads_to_stable (const StokerFreshness *freshness, const char *path)
{
  for (const char *const *top = stable_paths (freshness); freshness->ttl && *path && top && *top; top++)
    if (stoker_path_below (*top, path))
      return TRUE;
  return FALSE;
}

const char *const stoker_environment_markers[] = { "pyvenv.cfg", "conda-meta", NULL };

gboolean
stoker_is_package_directory (const char *path)
{
  const char *name = stoker_path_name (path);
  if (g_str_equal (name, "site-packages") || g_str_equal (name, "dist-packages"))
    return TRUE;
  g_autofree char *parent = g_str_has_prefix (name, "python3.") ? stoker_path_parent (path) : NULL;
  return parent && g_str_has_prefix (stoker_path_name (parent), "lib")
         && stoker_is_environment_part (stoker_path_name (parent));
}

gboolean
stoker_is_environment_part (const char *name)
{
  return g_str_equal (name, "bin") || g_str_equal (name, "lib") || g_str_equal (name, "lib64");
}

/* Both stay under the promise, because the kernel rounds its timeouts up. */
StokerAges
stoker_freshness_ages (const StokerFreshness *freshness, gboolean is_in_large_set)
{
  gint64 promise = is_in_large_set ? freshness->ttl : MIN (freshness->ttl, STOKER_SECOND);
  return freshness->immutable ? (StokerAges){ STOKER_FOREVER, STOKER_FOREVER }
                              : (StokerAges){ promise / 4 * 3, promise / 20 * 19 };
}

gint64
stoker_freshness_listing_age (const StokerFreshness *freshness)
{
  return stoker_freshness_ages (freshness, TRUE).name;
}

StokerAges
stoker_freshness_strict_ages (const StokerFreshness *freshness, gboolean keeps, gboolean is_in_large_set)
{
  StokerAges most = stoker_freshness_ages (freshness, is_in_large_set);
  return (StokerAges){ keeps ? MIN (most.name, STRICT_SET_AGE) : 0, MIN (most.attr, STRICT_ATTR_AGE) };
}

StokerAges
stoker_freshness_environment_ages (const StokerFreshness *freshness, gboolean is_directory)
{
  StokerAges most = stoker_freshness_strict_ages (freshness, TRUE, FALSE);
  return is_directory ? (StokerAges){ most.name, 0 } : (StokerAges){ 0, most.attr };
}
