/* Paths as text. A path inside the source is relative, and the source's root is "". */
#pragma once

#include <glib.h>

char *stoker_path_join (const char *dir, const char *name);
char *stoker_path_parent (const char *path);
const char *stoker_path_name (const char *path);

/* What is left of @path below @top: "" for @top itself, NULL if it lies elsewhere. */
const char *stoker_path_below (const char *path, const char *top);

#define STOKER_BUCKET_SCHEME "s3://"

static inline gboolean
stoker_path_is_bucket (const char *path)
{
  return g_str_has_prefix (path, STOKER_BUCKET_SCHEME);
}

/* Absolute and free of links, as far as the path exists and answers; the rest is kept as written. A bucket's
 * URL only loses the slashes at its end. */
char *stoker_path_resolve (const char *path);

/* Is it relative, with no part that could lead out of where it starts? */
gboolean stoker_path_is_plain (const char *path);
