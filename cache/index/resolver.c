#include "cache/index/resolver-private.h"

#include "cache/model/racy.h"
#include "lib/base/path.h"

#define MAX_LINKS 40

StokerResolver *
stoker_resolver_new (StokerSource *source, StokerIndex *index, StokerLinkStore store)
{
  return g_memdup2 (&(StokerResolver){ source, index, store }, sizeof (StokerResolver));
}

/* A target is cached only if the link had the same version before and after it was read. */
int
stoker_resolver_readlink (StokerResolver *resolver, const StokerCall *call, const char *path,
                          const StokerContent *link, char **target)
{
  gboolean may_cache = link->size && link->size < PATH_MAX;
  *target = may_cache ? resolver->store.load (resolver->store.data, link) : NULL;
  if (*target || !call)
    return *target ? 0 : -EAGAIN;

  StokerFound before, after;
  may_cache =
      may_cache && stoker_index_peek (resolver->index, path, &before) && !stoker_racy_for (&before.attr);
  int result = stoker_source_readlink (resolver->source, call, path, target);
  if (result == 0 && may_cache && strlen (*target) == link->size
      && stoker_index_lookup (resolver->index, call, path, stoker_now (), &after) == 0
      && stoker_content_equal (stoker_attr_content (&after.attr), link->id))
    resolver->store.save (resolver->store.data, link, *target);
  return result;
}

/* Replaces the link that is the first @length bytes of @path by where it leads. */
static int
step_through_link (StokerResolver *resolver, const StokerCall *call, char **path, gsize length,
                   const StokerFound *found)
{
  g_autofree char *link = g_strndup (*path, length);
  g_autofree char *target = NULL;
  StokerFileInfo info = stoker_file_info (link, found);
  int result = stoker_resolver_readlink (resolver, call, link, &info.content, &target);
  if (result < 0)
    return result;

  const StokerPlaces *places = stoker_source_places (resolver->source);
  gboolean leaves = FALSE;
  g_autofree char *translated = stoker_link_translate (places, link, target, &leaves);
  g_autofree char *dir = stoker_path_parent (link);
  g_autofree char *start = stoker_path_join (places->mountpoint, dir);
  g_autofree char *onward = g_strconcat (translated, *path + length, NULL);
  g_autofree char *absolute = g_canonicalize_filename (onward, start);
  const char *inside = stoker_path_below (absolute, places->mountpoint);
  if (leaves || !inside)
    return -EXDEV;
  g_free (*path);
  *path = g_strdup (inside);
  return 0;
}

int
stoker_resolver_resolve (StokerResolver *resolver, const StokerCall *call, const char *path, char **resolved,
                         StokerFound *found)
{
  g_autofree char *current = g_strdup (path);
  for (gsize length = 0, links = 0; links <= MAX_LINKS;) {
    length += strcspn (current + length, "/");
    g_autofree char *head = g_strndup (current, length);
    int result = stoker_index_lookup (resolver->index, call, head, 0, found);
    if (result == 0 && S_ISLNK (found->attr.mode)) {
      result = step_through_link (resolver, call, &current, length, found);
      length = 0;
      links++;
    } else if (result == 0 && !current[length]) {
      *resolved = g_steal_pointer (&current);
      return 0;
    } else if (result == 0) {
      result = S_ISDIR (found->attr.mode) ? 0 : -ENOTDIR;
      length++;
    }
    if (result < 0)
      return result;
  }
  return -ELOOP;
}
