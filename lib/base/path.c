#include "lib/base/path.h"

#include <stdlib.h>
#include <string.h>

char *
stoker_path_join (const char *dir, const char *name)
{
  gboolean needs_slash = *dir && *name && !g_str_has_suffix (dir, "/");
  return g_strconcat (dir, needs_slash ? "/" : "", name, NULL);
}

char *
stoker_path_parent (const char *path)
{
  const char *slash = strrchr (path, '/');
  return g_strndup (path, !slash ? 0 : slash == path ? 1 : slash - path);
}

const char *
stoker_path_name (const char *path)
{
  const char *slash = strrchr (path, '/');
  return slash ? slash + 1 : path;
}

const char *
stoker_path_below (const char *path, const char *top)
{
  gsize length = strlen (top);
  if (strncmp (path, top, length) != 0)
    return NULL;
  const char *rest = path + length;
  if (length == 0 || top[length - 1] == '/' || !*rest)
    return rest;
  return *rest == '/' ? rest + strspn (rest, "/") : NULL;
}

static char *
trim_url (const char *url)
{
  gsize length = strlen (url);
  while (length > strlen (STOKER_BUCKET_SCHEME) && url[length - 1] == '/')
    length--;
  return g_strndup (url, length);
}

char *
stoker_path_resolve (const char *path)
{
  if (stoker_path_is_bucket (path))
    return trim_url (path);
  g_autofree char *cwd = g_path_is_absolute (path) ? g_strdup ("/") : g_get_current_dir ();
  g_autofree char *whole = g_build_filename (cwd, path, NULL);

  for (gsize length = strlen (whole); length > 1; length--) {
    if (whole[length] && whole[length] != '/')
      continue;
    g_autofree char *head = g_strndup (whole, length);
    g_autofree char *real = realpath (head, NULL);
    if (real)
      return g_canonicalize_filename (whole + length + strspn (whole + length, "/"), real);
  }
  return g_canonicalize_filename (whole, NULL);
}

gboolean
stoker_path_is_plain (const char *path)
{
  g_auto (GStrv) parts = g_strsplit (path, "/", -1);
  for (char **part = parts; *part; part++)
    if (!**part || g_str_equal (*part, ".") || g_str_equal (*part, ".."))
      return FALSE;
  return TRUE;
}
