#include "cache/model/links.h"

#include "lib/base/path.h"

#include <string.h>

static gboolean
climbs_out (const char *dir, const char *target)
{
  g_autofree char *whole = stoker_path_join (dir, target);
  g_auto (GStrv) parts = g_strsplit (whole, "/", -1);
  int depth = 0;
  for (char **part = parts; *part && depth >= 0; part++) {
    if (g_str_equal (*part, ".."))
      depth--;
    else if (**part && !g_str_equal (*part, "."))
      depth++;
  }
  return depth < 0;
}

/* Only leading dots are resolved: they climb real directories, while a later ".." may follow a link. */
static char *
make_absolute (const char *source, const char *dir, const char *target)
{
  gsize dots = 0;
  for (;;) {
    gsize length = strcspn (target + dots, "/");
    if (length == 0 || length > 2 || strspn (target + dots, ".") != length)
      break;
    dots += length + strspn (target + dots + length, "/");
  }
  g_autofree char *climb = g_strndup (target, dots);
  g_autofree char *start = stoker_path_join (source, dir);
  g_autofree char *top = g_canonicalize_filename (climb, start);
  return stoker_path_join (top, target + dots);
}

char *
stoker_link_translate (const StokerPlaces *places, const char *path, const char *target, gboolean *leaves)
{
  g_autofree char *dir = stoker_path_parent (path);
  *leaves = FALSE;
  if (*target != '/' && !climbs_out (dir, target))
    return g_strdup (target);

  g_autofree char *absolute =
      *target == '/' ? g_strdup (target) : make_absolute (places->source, dir, target);
  const char *inside = stoker_path_below (absolute, places->source);
  if (!inside)
    inside = stoker_path_below (absolute, places->source_as_given);
  if (inside && !climbs_out ("", inside))
    return stoker_path_join (places->mountpoint, inside);

  *leaves = inside || !stoker_path_below (absolute, places->mountpoint);
  return g_steal_pointer (&absolute);
}

char *
stoker_link_untranslate (const StokerPlaces *places, const char *target)
{
  const char *inside = *target == '/' ? stoker_path_below (target, places->mountpoint) : NULL;
  if (!inside || g_str_equal (places->mountpoint, places->source))
    return g_strdup (target);
  return *inside ? stoker_path_join (places->source, inside) : g_strdup (places->source);
}
