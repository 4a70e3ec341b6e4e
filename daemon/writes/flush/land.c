/* A batch of steps: each in order, then what can be done side by side. */
#include "daemon/writes/flush/land.h"

#include "cache/model/aliases.h"
#include "daemon/writes/flush/crew.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/path.h"

#define TIDIERS 16

char *
stoker_conflict_path (const StokerStep *step, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  g_autofree char *suffix = g_strdup_printf (".stoker-conflict-%" G_GINT64_MODIFIER "x", step->id);
  const char *old = stoker_path_name (path);
  gsize length = MIN (strlen (old), NAME_MAX - strlen (suffix));
  while (length && (old[length] & 0xc0) == 0x80) /* not in the middle of a letter */
    length--;
  g_autofree char *name = g_strdup_printf ("%.*s%s", (int)length, old, suffix);
  return stoker_path_join (dir, name);
}

char *
stoker_landing_aside (const StokerLanding *landing)
{
  STOKER_LOCK_GUARD (&landing->stage->lock);
  return g_strdup (landing->step->item->aside);
}

int
stoker_landing_look (const StokerLanding *landing, const char *path, StokerAttr *seen)
{
  return stoker_look_on_server (landing->stage, landing->step, path, seen);
}

void
stoker_landing_rescue (const StokerLanding *landing, StokerItem *item)
{
  const StokerItem *copy = item == landing->step->item ? &landing->item : &landing->victim;
  g_autoptr (StokerSourceFile) base = NULL;
  if (!item || !copy->covers || !S_ISREG (copy->attr.mode))
    return;
  gboolean is_open = stoker_handles_count (landing->vfs->handles, copy->node) > 0;
  if (is_open)
    stoker_item_open_base (landing->stage, &(StokerCall){ .creds = landing->step->creds }, item, &base);
  STOKER_LOCK_GUARD (&landing->stage->lock);
  if (is_open)
    stoker_item_keep_base_locked (item);
  else
    base = stoker_item_steal_base_locked (item); /* or NFS would keep it under another name */
}

void
stoker_landing_record (const StokerLanding *landing, const char *path, const StokerAttr *version)
{
  StokerVfs *vfs = landing->vfs;
  StokerItem *item = landing->step->item;
  StokerNode before = { 0 };
  g_autoptr (StokerSourceFile) old_base = NULL;
  gboolean is_aside = !g_str_equal (path, landing->to.path);
  stoker_nodes_get (vfs->nodes, landing->item.node, &before);
  {
    STOKER_LOCK_GUARD (&landing->stage->lock);
    if (item->on_share.ino != version->ino
        || (!stoker_number_counts (version) && stoker_step_is_layer (landing->step)))
      old_base = stoker_item_steal_base_locked (item);
    item->on_share = *version;
    g_autofree char *old_aside = item->aside; /* @path may be that */
    item->aside = is_aside ? g_strdup (path) : NULL;
    stoker_touch_item_locked (landing->stage, item);
    if (item->covers)
      stoker_nodes_rebind (vfs->nodes, item->node,
                           &(StokerFound){ .attr = *version, .checked_at = stoker_now () },
                           STOKER_LAYER_STAGED);
    stoker_nodes_add_name (vfs->nodes, item->node, landing->to.parent, stoker_path_name (path));
    if (is_aside)
      stoker_nodes_drop_name (vfs->nodes, item->node, landing->to.parent,
                              stoker_path_name (landing->to.path));
  }
  if (landing->item.covers && !is_aside && S_ISREG (before.type)
      && !stoker_content_equal (before.content.id, stoker_attr_content (version)))
    stoker_cache_forget (vfs->cache, &before.content);
}

int
stoker_landing_refresh (const StokerLanding *landing, const char *path, const StokerAttr *before)
{
  StokerAttr after;
  int result = stoker_source_look_at (landing->source, landing->step->creds, path, FALSE, &after);
  if (result < 0 || !stoker_may_be_same_file (&after, before))
    return result == -ENOENT ? 0 : result;
  /* A bucket's rename is a copy, which may get a new mtime. */
  gboolean is_as_set = landing->step->kind == STOKER_STEP_ATTRS || after.mtime == before->mtime;
  if (!S_ISDIR (after.mode) && (after.size != before->size || (!is_as_set && stoker_number_counts (&after))))
    return 0; /* another node has been at it, which later steps must see */
  if (S_ISREG (after.mode) && after.size && is_as_set
      && stoker_attr_same_version (before, &landing->item.on_share))
    stoker_alias_add (&after, stoker_attr_content (before));
  stoker_landing_record (landing, path, &after);
  return 0;
}

void
stoker_landing_clash (const StokerLanding *landing, const char *path, const char *aside)
{
  StokerStage *stage = landing->stage;
  StokerStep *step = landing->step;
  const char *why =
      landing->is_cautious ? "is left alone after a crash or a loss" : "has changed on the share";
  stoker_index_forget (landing->vfs->cache->index, landing->from.path, TRUE);
  stoker_index_forget (landing->vfs->cache->index, landing->to.path, TRUE);

  STOKER_LOCK_GUARD (&stage->lock);
  stage->conflicts++;
  step->has_clashed = TRUE;
  if (aside)
    stoker_stage_incident_locked (
        stage, step->creds, path,
        "%s, so this node's version is beside it, as %s; compare the two, and rename or remove that", why,
        stoker_path_name (aside));
  else
    stoker_stage_incident_locked (stage, step->creds, path,
                                  "%s, so this node's %s was skipped; repeat it if it is still right", why,
                                  stoker_step_noun (step));
}

/* Batches */

static StokerLanding
describe_locked (StokerStage *stage, StokerStep *step)
{
  StokerPlace from = { step->names[0] ? step->names[0]->dir->node : 0, step->path };
  StokerPlace to = { step->names[1] ? step->names[1]->dir->node : 0, step->new_path };
  return (StokerLanding){ .stage = stage,
                          .vfs = stage->vfs,
                          .source = stage->vfs->cache->source,
                          .step = step,
                          .from = from,
                          .to = stoker_step_target (step) == step->path ? from : to,
                          .item = *step->item,
                          .victim = step->victim ? *step->victim : (StokerItem){ 0 },
                          .is_cautious = (step->flags & STOKER_STEP_CAUTIOUS) != 0 };
}

/* Another node may have put a new directory in the place of one that the share's client remembers. */
static void
renew_dirs (const StokerLanding *landings, guint count)
{
  g_autoptr (GHashTable) renewed = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  for (const StokerLanding *landing = landings; landing < landings + count; landing++) {
    const char *const paths[] = { landing->from.path, landing->to.path };
    for (gsize i = 0; i < G_N_ELEMENTS (paths); i++)
      for (const char *slash = strchr (paths[i], '/'); slash; slash = strchr (slash + 1, '/')) {
        char *dir = g_strndup (paths[i], slash - paths[i]);
        if (g_hash_table_add (renewed, dir))
          stoker_renew_name (landing->stage, landing->step, dir);
      }
  }
}

static int
land_one (StokerLanding *landing)
{
  StokerStepKind kind = landing->step->kind;
  STOKER_LOCK_TREE (landing->vfs, kind == STOKER_STEP_RENAME && S_ISDIR (landing->item.attr.mode));
  if (kind == STOKER_STEP_PUT)
    return stoker_land_put (landing);
  return kind == STOKER_STEP_ATTRS || kind == STOKER_STEP_XATTR ? stoker_land_attrs (landing)
                                                                : stoker_land_name (landing);
}

static void
tidy (guint index, void *data)
{
  StokerLanding *landing = (StokerLanding *)data + index;
  if (landing->step->kind == STOKER_STEP_PUT)
    landing->result = stoker_land_tidy_put (landing);
}

typedef struct {
  StokerLanding *landing; /* the first that has changed it */
  char *path;
  int result;
} Dir;

static void
sync_dir (guint index, void *data)
{
  Dir *dir = (Dir *)data + index;
  int result = stoker_source_sync_dir (dir->landing->source, dir->landing->step->creds, dir->path);
  dir->result = result == -ENOENT || result == -ENOTDIR || result == -ELOOP ? 0 : result;
}

/* The local copy of a file goes when its step ends, so its name must have reached the server's disk. */
static void
sync_dirs (StokerLanding *landings, guint count)
{
  g_autoptr (GHashTable) seen = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  g_autoptr (GArray) dirs = g_array_new (FALSE, FALSE, sizeof (Dir));
  for (StokerLanding *landing = landings; landing < landings + count; landing++) {
    StokerStepKind kind = landing->step->kind;
    const char *const paths[] = { landing->to.path, landing->from.path };
    for (gsize i = 0; kind != STOKER_STEP_ATTRS && kind != STOKER_STEP_XATTR && i < G_N_ELEMENTS (paths);
         i++) {
      g_autofree char *path = stoker_path_parent (paths[i]);
      if (g_hash_table_contains (seen, path))
        continue;
      g_array_append_vals (dirs, &(Dir){ landing, path, 0 }, 1);
      g_hash_table_add (seen, g_steal_pointer (&path));
    }
  }
  stoker_crew_run (landings->stage->crew, TIDIERS, dirs->len, sync_dir, dirs->data);
  for (const Dir *dir = (Dir *)dirs->data; dir < (Dir *)dirs->data + dirs->len; dir++)
    dir->landing->result = MIN (dir->landing->result, dir->result);
}

/* They go with the last file of a run, before its step ends, so that a crash leaves somebody to remove them.
 */
static void
remove_bays (const StokerLanding *landing)
{
  const StokerStep *step = landing->step;
  {
    STOKER_LOCK_GUARD (&landing->stage->lock);
    const StokerStep *next = step->in_queue.next ? step->in_queue.next->data : NULL;
    if (!(step->flags & STOKER_STEP_IN_BAY)
        || (next && next->flags & STOKER_STEP_IN_BAY && next->creds == step->creds && next->names[0]
            && step->names[0] && next->names[0]->dir == step->names[0]->dir))
      return;
  }
  stoker_upload_remove_bays (landing->stage, step);
}

guint
stoker_land_batch (StokerStage *stage, StokerStep *const *steps, guint count, int *error)
{
  g_autofree StokerLanding *landings = g_new (StokerLanding, count);
  {
    STOKER_LOCK_GUARD (&stage->lock);
    for (guint i = 0; i < count; i++)
      landings[i] = describe_locked (stage, steps[i]);
  }
  renew_dirs (landings, count);
  if (steps[0]->kind == STOKER_STEP_EDIT) {
    *error = stoker_land_edits (landings, count);
    return *error < 0 ? 0 : count;
  }

  guint landed = 0;
  while (landed < count && (*error = land_one (&landings[landed])) == 0)
    landed++;
  stoker_crew_run (stage->crew, TIDIERS, landed, tidy, landings);
  for (guint i = 0; i < landed; i++)
    remove_bays (&landings[i]);
  sync_dirs (landings, landed);
  stoker_shown_refresh (stage, steps, landed);
  for (guint i = 0; i < landed; i++)
    if (landings[i].result < 0) {
      *error = landings[i].result;
      return i;
    }
  return landed;
}
