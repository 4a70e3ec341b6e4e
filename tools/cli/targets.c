#include "tools/cli/targets.h"

#include "lib/base/lines.h"
#include "lib/base/path.h"

#include <sys/stat.h>

#define LARGEST_LIST (STOKER_WIRE_LARGEST_FRAME / 2)
#define LINES_TO_TRY 8

static void
free_target (void *data)
{
  g_autofree StokerTarget *target = data;
  stoker_mount_free (target->mount);
  g_clear_pointer (&target->sources, g_ptr_array_unref);
  g_ptr_array_unref (target->paths);
}

StokerTargets *
stoker_targets_new (const StokerMount *only)
{
  StokerTargets *targets = g_new0 (StokerTargets, 1);
  targets->all = g_ptr_array_new_with_free_func (free_target);
  targets->strays = json_array ();
  targets->resolved_dirs = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);

  g_autoptr (GPtrArray) mounts = stoker_mounts_list ();
  for (guint i = mounts->len; i-- > 0;) {
    const StokerMount *mount = mounts->pdata[i];
    if (!mount->is_stoker || (only && !g_str_equal (mount->mountpoint, only->mountpoint)))
      continue;
    StokerTarget *target = g_new (StokerTarget, 1);
    *target = (StokerTarget){ g_ptr_array_steal_index (mounts, i), NULL,
                              g_ptr_array_new_with_free_func (g_free), only != NULL };
    g_ptr_array_add (targets->all, target);
  }
  return targets;
}

void
stoker_targets_free (StokerTargets *targets)
{
  g_ptr_array_unref (targets->all);
  g_hash_table_unref (targets->resolved_dirs);
  json_decref (targets->strays);
  g_free (targets);
}

/* Its daemon is asked only when a path is on no mount. */
static const GPtrArray *
sources_of (StokerTarget *target)
{
  if (target->sources)
    return target->sources;
  target->sources = g_ptr_array_new_with_free_func (g_free);
  g_autoptr (json_t) answer =
      stoker_cli_ask (target->mount, json_pack ("{s:s}", "command", "ping"), NULL, NULL);
  const json_t *sources = json_object_get (answer, "sources");
  for (gsize i = 0; i < json_array_size (sources); i++) {
    gsize size = 0;
    g_autofree guchar *bytes = g_base64_decode (json_string_value (json_array_get (sources, i)), &size);
    g_ptr_array_add (target->sources, g_strndup ((const char *)bytes, size));
  }
  return target->sources;
}

/* Where two mounts have the same source, the one that the job runs on comes first. */
static gboolean
is_preferred (const StokerTarget *target)
{
  return target->is_home || !g_strcmp0 (target->mount->mountpoint, g_getenv ("STOKER_MOUNT"));
}

static gboolean
place (StokerTargets *targets, const char *absolute)
{
  StokerTarget *best = NULL;
  const char *rest = NULL;
  for (guint i = 0; i < targets->all->len; i++) {
    StokerTarget *target = targets->all->pdata[i];
    const char *below = stoker_path_below (absolute, target->mount->mountpoint);
    if (below && (!best || below > rest)) {
      best = target;
      rest = below;
    }
  }
  gboolean on_mount = best != NULL;
  for (guint i = 0; !on_mount && i < targets->all->len; i++) {
    StokerTarget *target = targets->all->pdata[i];
    for (guint j = 0; j < sources_of (target)->len; j++) {
      const char *below = stoker_path_below (absolute, target->sources->pdata[j]);
      if (below && (!best || (is_preferred (target) && !is_preferred (best)))) {
        best = target;
        rest = below;
      }
    }
  }
  if (best)
    g_ptr_array_add (best->paths, stoker_path_join (on_mount ? best->mount->root + 1 : "", rest));
  return best != NULL;
}

/* As written if that will do, since following links costs calls to the share. */
static gboolean
place_from (StokerTargets *targets, const char *path, const char *base)
{
  g_autofree char *absolute =
      stoker_path_is_bucket (path) ? stoker_path_resolve (path) : g_canonicalize_filename (path, base);
  if (place (targets, absolute))
    return TRUE;

  g_autofree char *dir = stoker_path_parent (absolute);
  if (!g_hash_table_contains (targets->resolved_dirs, dir))
    g_hash_table_insert (targets->resolved_dirs, g_strdup (dir), stoker_mount_resolve_path (dir));
  g_autofree char *in_real_dir =
      stoker_path_join (g_hash_table_lookup (targets->resolved_dirs, dir), stoker_path_name (absolute));
  if (place (targets, in_real_dir))
    return TRUE;
  g_autofree char *real =
      g_file_test (absolute, G_FILE_TEST_IS_SYMLINK) ? stoker_mount_resolve_path (absolute) : NULL;
  return real && place (targets, real);
}

static void
add_from (StokerTargets *targets, const char *path, const char *base)
{
  if (!*path || !place_from (targets, path, base))
    json_array_append_new (targets->strays, json_pack ("{s:o, s:s}", "path", stoker_json_text (path), "cause",
                                                       "not on a Stoker mount or its source"));
}

void
stoker_targets_add (StokerTargets *targets, const char *path)
{
  add_from (targets, path, NULL);
}

static gboolean
exists_from (const char *path, const char *base)
{
  g_autofree char *absolute = g_canonicalize_filename (path, base);
  struct stat st;
  return lstat (absolute, &st) == 0;
}

static guint
count_existing (GStrv lines, const char *base)
{
  guint tried = 0, existing = 0;
  for (char **line = lines; *line && tried < LINES_TO_TRY; line++) {
    if (!**line || **line == '/')
      continue;
    tried++;
    existing += exists_from (*line, base);
  }
  return existing;
}

/* A list does not say where its relative paths start, so its first lines are tried from the mount that it is
 * for, from here, from beside the list, and from the root of any mount. The earliest wins a tie. */
static char *
find_base (StokerTargets *targets, GStrv lines, const char *list)
{
  g_autoptr (GPtrArray) bases = g_ptr_array_new_with_free_func (g_free);
  g_autofree char *list_path = g_canonicalize_filename (list, NULL);
  g_ptr_array_add (bases, g_get_current_dir ());
  g_ptr_array_add (bases, stoker_path_parent (list_path));
  for (guint i = 0; i < targets->all->len; i++) {
    const StokerTarget *target = targets->all->pdata[i];
    gboolean cwd_is_inside = stoker_path_below (bases->pdata[0], target->mount->mountpoint) != NULL;
    g_ptr_array_insert (bases, (is_preferred (target) || target->paths->len) && !cwd_is_inside ? 0 : -1,
                        g_strdup (target->mount->mountpoint));
  }

  guint best = 0, most = 0;
  for (guint i = 0; i < bases->len && most < LINES_TO_TRY; i++) {
    guint existing = count_existing (lines, bases->pdata[i]);
    best = existing > most ? i : best;
    most = MAX (most, existing);
  }
  return g_ptr_array_steal_index (bases, best);
}

/* Space or quotes around a path are dropped, unless a file really has that name. */
static void
tidy_line (char *line, const char *base)
{
  gsize length = strlen (line);
  gboolean is_padded = length && (strchr (" \t\"", line[0]) || strchr (" \t", line[length - 1]));
  if (!is_padded || (base && exists_from (line, base)))
    return;
  length = strlen (g_strstrip (line));
  if (length >= 2 && line[0] == '"' && line[length - 1] == '"') {
    memmove (line, line + 1, length - 2);
    line[length - 2] = '\0';
  }
}

gboolean
stoker_targets_add_list (StokerTargets *targets, const char *list, GError **error)
{
  g_auto (GStrv) lines = stoker_lines_read (list, LARGEST_LIST, error);
  if (!lines)
    return FALSE;

  g_autoptr (GStrvBuilder) builder = g_strv_builder_new ();
  for (guint i = 0, taken = 0; lines[i] && taken < LINES_TO_TRY; i++) {
    g_autofree char *line = g_strdup (lines[i]);
    tidy_line (line, NULL);
    if (*line && *line != '/' && ++taken)
      g_strv_builder_add (builder, line);
  }
  g_auto (GStrv) samples = g_strv_builder_end (builder);
  g_autofree char *base = find_base (targets, samples, list);

  for (char **line = lines; *line; line++) {
    tidy_line (*line, base);
    if (**line && (**line != '#' || exists_from (*line, base)))
      add_from (targets, *line, base);
  }
  return TRUE;
}
