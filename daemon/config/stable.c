#include "daemon/config/stable.h"

#include "cache/source/posix/posix.h"
#include "lib/base/base.h"
#include "lib/base/path.h"

static char *
name_in_source (const StokerPlaces *places, const char *given)
{
  if (stoker_path_is_bucket (places->source))
    return g_strdup (""); /* all of it is stable already */
  g_autofree char *absolute = g_canonicalize_filename (given, places->source);
  const char *const tops[] = { places->source, places->source_as_given, places->mountpoint };
  for (gsize i = 0; i < G_N_ELEMENTS (tops); i++)
    if (stoker_path_below (absolute, tops[i]))
      return g_strdup (stoker_path_below (absolute, tops[i]));
  /* A link elsewhere may lead into the source, as a home directory's does to a project's. */
  g_autofree char *resolved = stoker_path_resolve (absolute);
  return g_strdup (stoker_path_below (resolved, places->source));
}

/* Goes by the root's descriptor, because the mount may cover the source's path. */
static char *
follow_links (const StokerSource *source, const char *path)
{
  stoker_autofd int fd = openat (stoker_source_root (source), *path ? path : ".", O_PATH | O_CLOEXEC);
  g_autofree char *link = g_strdup_printf ("/proc/self/fd/%d", fd);
  g_autofree char *target = fd < 0 ? NULL : g_file_read_link (link, NULL);
  if (fd < 0 && errno == ENOENT)
    g_warning ("--stable %s: the source has no such path yet", path);
  return target ? g_strdup (stoker_path_below (target, stoker_source_places (source)->source)) : NULL;
}

gboolean
stoker_stable_resolve (StokerOptions *options, const StokerSource *source, GError **error)
{
  const StokerPlaces *places = stoker_source_places (source);
  g_autoptr (GStrvBuilder) paths = g_strv_builder_new ();
  for (guint i = 0; i < options->stable->len; i++) {
    g_autofree char *named = name_in_source (places, options->stable->pdata[i]);
    if (!named)
      return stoker_fail (error, STOKER_ERROR_USAGE, options->stable->pdata[i],
                          "--stable needs a path inside the source %s", places->source);
    g_autofree char *target = follow_links (source, named);
    g_strv_builder_add (paths, named);
    if (target && !g_str_equal (target, named))
      g_strv_builder_add (paths, target);
  }
  g_strfreev (options->stable_in_source);
  options->stable_in_source = g_strv_builder_end (paths);
  return TRUE;
}
