#include "daemon/writes/flush/land.h"

#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/landing.h"
#include "daemon/writes/flush/upload.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/parallel.h"
#include "lib/base/path.h"

#define TIDIERS 16

/* Another node may have put a new directory in the place of one that the share's client remembers. */
static void
renew_dirs (const StokerWork *works, guint count)
{
  g_autoptr (GHashTable) renewed = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  for (const StokerWork *work = works; work < works + count; work++) {
    const char *const paths[] = { work->from.path, work->to.path };
    for (gsize i = 0; i < G_N_ELEMENTS (paths); i++)
      for (const char *slash = strchr (paths[i], '/'); slash; slash = strchr (slash + 1, '/')) {
        char *dir = g_strndup (paths[i], slash - paths[i]);
        if (g_hash_table_add (renewed, dir))
          stoker_renew_name (work, dir);
      }
  }
}

static int
land_one (StokerWork *work)
{
  StokerStepKind kind = work->step.kind;
  STOKER_LOCK_TREE (work->vfs, kind == STOKER_STEP_RENAME && S_ISDIR (work->item.attr.mode));
  if (kind == STOKER_STEP_PUT)
    return stoker_land_put (work);
  return kind == STOKER_STEP_ATTRS || kind == STOKER_STEP_XATTR ? stoker_land_attrs (work)
                                                                : stoker_land_name (work);
}

static gboolean
tidy (gsize index, void *data, GError **error)
{
  StokerWork *work = (StokerWork *)data + index;
  if (work->step.kind == STOKER_STEP_PUT)
    work->result = stoker_land_tidy_put (work);
  return TRUE;
}

typedef struct {
  StokerWork *work; /* the first that has changed it */
  char *path;
  int result;
} Dir;

static gboolean
sync_dir (gsize index, void *data, GError **error)
{
  Dir *dir = (Dir *)data + index;
  int result = stoker_source_sync_dir (dir->work->source, dir->work->step.creds, dir->path);
  dir->result = result == -ENOENT || result == -ENOTDIR || result == -ELOOP ? 0 : result;
  return TRUE;
}

/* The local copy of a file goes when its step ends, so its name must have reached the server's disk. */
static void
sync_dirs (StokerWork *works, guint count)
{
  g_autoptr (GHashTable) seen = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  g_autoptr (GArray) dirs = g_array_new (FALSE, FALSE, sizeof (Dir));
  for (StokerWork *work = works; work < works + count; work++) {
    StokerStepKind kind = work->step.kind;
    const char *const paths[] = { work->to.path, work->from.path };
    for (gsize i = 0; kind != STOKER_STEP_ATTRS && kind != STOKER_STEP_XATTR && i < G_N_ELEMENTS (paths);
         i++) {
      g_autofree char *path = stoker_path_parent (paths[i]);
      if (g_hash_table_contains (seen, path))
        continue;
      g_array_append_vals (dirs, &(Dir){ work, path, 0 }, 1);
      g_hash_table_add (seen, g_steal_pointer (&path));
    }
  }
  stoker_parallel (dirs->len, TIDIERS, sync_dir, dirs->data, NULL);
  for (const Dir *dir = (Dir *)dirs->data; dir < (Dir *)dirs->data + dirs->len; dir++)
    dir->work->result = MIN (dir->work->result, dir->result);
}

StokerResult
stoker_land_batch (StokerWork *works, guint count)
{
  StokerResult result = { 0 };
  renew_dirs (works, count);
  if (works->step.kind == STOKER_STEP_EDIT) {
    int error = stoker_land_edits (works, count);
    return (StokerResult){ error < 0 ? 0 : count, error };
  }

  while (result.done < count && (result.error = land_one (&works[result.done])) == 0)
    result.done++;
  stoker_parallel (result.done, TIDIERS, tidy, works, NULL);
  /* The temporary directories go before the step of their last file ends, so that a crash leaves somebody to
   * remove them. */
  for (guint i = 0; i < result.done; i++)
    if (stoker_work_is_last_in_temp_dirs (&works[i]))
      stoker_upload_remove_temp_dirs (&works[i]);
  sync_dirs (works, result.done);
  stoker_work_refresh_shown (works, result.done);
  for (guint i = 0; i < result.done; i++)
    if (works[i].result < 0)
      return (StokerResult){ i, works[i].result };
  return result;
}
