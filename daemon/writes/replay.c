/* Lays recovered steps over the source again: finds the nodes of their items, and gives out their names. */
#include "daemon/reads/recheck.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/writes.h"
#include "lib/base/path.h"

#define RETRY_PAUSE (200 * STOKER_MS)
#define RENAMES_IN_DOUBT 256 /* more than land at once, and few enough to ask the source about */

static _Thread_local gboolean is_laying;

typedef struct {
  StokerStage *stage;
  GHashTable *by_ino; /* the recovered items that are on the source */
  GHashTable
      *by_path; /* the same, for where numbers do not last: a path there -> GPtrArray, likeliest first */
  GPtrArray *dir_renames; /* of the steps so far */
  GHashTable *dirs;       /* path -> StokerItem, a reference */
  guint renames;
} Relay;

static void
attach_locked (StokerStage *stage, StokerItem *item, guint64 node)
{
  gboolean covers = item->covers;
  item->covers = FALSE;
  stoker_item_attach_locked (stage, item, node);
  if (covers) {
    stoker_nodes_bar_pushes (stage->vfs->nodes, node, TRUE);
    stoker_item_cover_locked (stage, item);
  }
}

/* The item of the journal that the source's @node stands for, or NULL. */
static StokerItem *
find_recovered_locked (const Relay *relay, guint64 node, const StokerAttr *seen)
{
  if (stoker_number_counts (seen)) {
    StokerItem *item = g_hash_table_lookup (relay->by_ino, GSIZE_TO_POINTER (seen->ino));
    return item && !item->node && stoker_may_be_same_file (seen, &item->on_share) ? item : NULL;
  }
  g_autofree char *path = stoker_nodes_path (relay->stage->vfs->nodes, node);
  const GPtrArray *items = path ? g_hash_table_lookup (relay->by_path, path) : NULL;
  for (guint i = 0; items && i < items->len; i++) {
    StokerItem *item = items->pdata[i];
    const StokerStep *first = g_queue_peek_head (&item->steps);
    gboolean may_be_written = first && stoker_step_is_layer (first);
    if (item->node
        || !(may_be_written ? stoker_may_be_same_file : stoker_is_unchanged) (seen, &item->on_share))
      continue;
    if (stoker_is_unchanged (seen, &item->on_share))
      item->on_share = *seen;
    item->on_share.ino = seen->ino;
    return item;
  }
  return NULL;
}

/* Sets @item to a reference, or to NULL if nothing has the name. Asks until the source answers. */
static void
find_child (Relay *relay, const StokerCreds *creds, guint64 dir, const char *name, StokerItem **item)
{
  StokerStage *stage = relay->stage;
  StokerVfs *vfs = stage->vfs;
  StokerFound found;
  StokerNode node = { 0 };
  int result = 0;
  do {
    StokerCall call = { creds, stoker_now () + STOKER_SECOND };
    result = stoker_stage_lookup (stage, &call, dir, name, &found, &node.id);
    if (result == STOKER_PASS)
      result = stoker_recheck_enter_bare (vfs, &call, dir, name, &found, &node.id);
    if (result == -EIO)
      g_usleep (RETRY_PAUSE);
  } while (result == -EIO);
  *item = NULL;
  if (result < 0 || !stoker_nodes_get (vfs->nodes, node.id, &node))
    return;

  STOKER_LOCK_GUARD (&stage->lock);
  *item = stoker_item_ref_locked (stoker_item_find_locked (stage, node.id));
  StokerItem *recovered = *item ? NULL : find_recovered_locked (relay, node.id, &found.attr);
  if (*item) {
    stoker_nodes_forget (vfs->nodes, node.id, 1);
  } else if (recovered) {
    attach_locked (stage, *item = stoker_item_ref_locked (recovered), node.id);
  } else {
    *item = stoker_item_adopt_locked (stage, node.id, &found.attr);
  }
}

/* The directory that @path is in, or NULL. The relay holds the reference. */
static StokerItem *
find_dir (Relay *relay, const StokerCreds *creds, const char *path)
{
  StokerItem *dir = g_hash_table_lookup (relay->dirs, "");
  for (const char *start = path, *slash; dir && (slash = strchr (start, '/')); start = slash + 1) {
    g_autofree char *so_far = g_strndup (path, slash - path);
    StokerItem *next = g_hash_table_lookup (relay->dirs, so_far);
    if (!next)
      find_child (relay, creds, dir->node, stoker_path_name (so_far), &next);
    if (next && !g_hash_table_contains (relay->dirs, so_far))
      g_hash_table_insert (relay->dirs, g_steal_pointer (&so_far), next);
    dir = next && S_ISDIR (next->attr.mode) ? next : NULL;
  }
  return dir;
}

static gboolean
let_go (void *path, void *item, void *stage)
{
  if (*(char *)path)
    stoker_item_unref_locked (stage, item);
  return *(char *)path != '\0';
}

/* Looking it up attaches it, if it is there. */
static void
seek_item (Relay *relay, const StokerStep *step, const StokerItem *item, const StokerItem *dir,
           const char *path)
{
  g_auto (StokerCast) cast = { .stage = relay->stage };
  if (item && !item->node && dir && stoker_item_is_on_share (item))
    find_child (relay, step->creds, dir->node, stoker_path_name (path), &cast.item);
}

/* The process before may have died between a rename on the source and telling the node. Whatever is below a
 * directory would then be sought at its old path. */
static void
catch_up_with_rename (Relay *relay, const StokerStep *step, const StokerItem *new_dir)
{
  StokerVfs *vfs = relay->stage->vfs;
  if (!stoker_is_successor () || !new_dir || !step->item->node || !stoker_item_is_on_share (step->item)
      || ++relay->renames > RENAMES_IN_DOUBT)
    return;
  const char *name = stoker_path_name (step->new_path);
  g_autofree char *dir = stoker_nodes_path (vfs->nodes, new_dir->node);
  g_autofree char *path = dir ? stoker_path_join (dir, name) : NULL;
  StokerAttr seen;
  if (!path || stoker_source_look_at (vfs->cache->source, step->creds, path, FALSE, &seen) < 0
      || !stoker_may_be_same_file (&seen, &step->item->on_share))
    return;
  g_autofree char *old = stoker_nodes_path (vfs->nodes, step->item->node);
  if (stoker_number_counts (&seen)
      || (stoker_is_unchanged (&seen, &step->item->on_share)
          && (!old || stoker_source_look_at (vfs->cache->source, step->creds, old, FALSE, &seen) == -ENOENT)))
    stoker_nodes_add_name (vfs->nodes, step->item->node, new_dir->node, name);
}

static void
lay_data_locked (StokerItem *item, StokerStep *step)
{
  if (stoker_step_is_layer (step)) {
    stoker_item_stack_locked (item, step);
    item->attr.size = step->attrs.to.size;
  }
  if (step->kind == STOKER_STEP_PUT)
    item->is_replaceable = TRUE;
  if (step->kind == STOKER_STEP_MAKE && S_ISLNK (item->attr.mode))
    item->target = g_bytes_ref (step->bytes);
  if (step->kind == STOKER_STEP_XATTR)
    stoker_item_set_xattr_locked (item, step->new_path,
                                  step->flags & STOKER_STEP_REMOVES_XATTR ? NULL : step->bytes);
  item->is_appended |= (step->flags & STOKER_STEP_STREAM) != 0;
}

/* A step whose item or directory is not as it was is not shown. Its landing will find out what to do. */
static void
lay_step (Relay *relay, StokerStep *step)
{
  StokerStage *stage = relay->stage;
  StokerItem *item = step->item;
  const char *target = stoker_step_target (step);
  gboolean has_place = *step->path && step->state != STOKER_STEP_NAMELESS;
  StokerItem *dir = has_place ? find_dir (relay, step->creds, step->path) : NULL;
  StokerItem *new_dir = target == step->path ? dir : find_dir (relay, step->creds, target);
  seek_item (relay, step, item, dir, step->path);
  if (step->kind == STOKER_STEP_RENAME) { /* it may have landed */
    seek_item (relay, step, item, new_dir, target);
    catch_up_with_rename (relay, step, new_dir);
  }
  seek_item (relay, step, step->victim, new_dir, target);

  STOKER_LOCK_GUARD (&stage->lock);
  if (!item->node && dir && (step->kind == STOKER_STEP_PUT || step->kind == STOKER_STEP_MAKE)) {
    item->covers = TRUE;
    attach_locked (stage, item,
                   stoker_nodes_add (stage->vfs->nodes, STOKER_LAYER_STAGED, item->id, item->attr.mode));
  }
  lay_data_locked (item, step);
  if (step->kind == STOKER_STEP_PUT && item->node)
    stoker_shown_keep_number_locked (stage, item);
  gboolean takes_name = step->kind == STOKER_STEP_REMOVE || step->kind == STOKER_STEP_RENAME;
  if (item->node && dir && (takes_name || step->kind == STOKER_STEP_PUT || step->kind == STOKER_STEP_MAKE))
    stoker_name_bind_locked (stage, step, 0, dir, stoker_path_name (step->path), takes_name ? NULL : item);
  if (item->node && new_dir && target != step->path)
    stoker_name_bind_locked (stage, step, 1, new_dir, stoker_path_name (target), item);
  if (S_ISDIR (item->attr.mode))
    g_hash_table_foreach_remove (relay->dirs, let_go, stage);
}

/* @path is as a step has it. The renames before that step may have landed, or not. */
static void
offer_at (Relay *relay, StokerItem *item, const char *path)
{
  g_autofree char *earlier = g_strdup (path);
  for (guint left = relay->dir_renames->len;; left--) {
    GPtrArray *items = g_hash_table_lookup (relay->by_path, earlier);
    if (!items)
      g_hash_table_insert (relay->by_path, g_strdup (earlier), items = g_ptr_array_new ());
    g_ptr_array_add (items, item);

    const StokerStep *rename = NULL;
    const char *rest = NULL;
    while (left
           && !(rest = stoker_path_below (earlier, (rename = relay->dir_renames->pdata[left - 1])->new_path)))
      left--;
    if (!rest)
      return;
    g_autofree char *later = earlier;
    earlier = *rest ? stoker_path_join (rename->path, rest) : g_strdup (rename->path);
  }
}

static void
offer_item_locked (Relay *relay, StokerItem *item, const char *path)
{
  StokerStage *stage = relay->stage;
  if (!item || item->node)
    return;
  if (stoker_is_successor () && !stoker_item_find_locked (stage, item->former_node)
      && stoker_nodes_keep (stage->vfs->nodes, item->former_node)) {
    attach_locked (stage, item, item->former_node);
  } else if (stoker_item_is_on_share (item)) {
    g_hash_table_insert (relay->by_ino, GSIZE_TO_POINTER (item->on_share.ino), item);
    offer_at (relay, item, path);
  }
}

static void
offer_step_locked (Relay *relay, StokerStep *step)
{
  gboolean is_first = step->item->steps.head == &step->in_item;
  if (is_first)
    offer_item_locked (relay, step->item, step->path);
  offer_item_locked (relay, step->victim, stoker_step_target (step));
  if (is_first && step->kind == STOKER_STEP_RENAME) /* it may have landed */
    offer_item_locked (relay, step->item, step->new_path);
  if (step->kind == STOKER_STEP_RENAME && S_ISDIR (step->item->attr.mode))
    g_ptr_array_add (relay->dir_renames, step);
}

/* Those whose steps had all landed. Their version may be an older one, which the next check puts right. */
static void
uncover_the_rest_locked (StokerStage *stage)
{
  StokerNodes *nodes = stage->vfs->nodes;
  StokerNode node;
  for (guint32 cursor = 0; stoker_nodes_next (nodes, &cursor, &node);) {
    const StokerItem *item =
        node.layer == STOKER_LAYER_STAGED ? stoker_item_find_locked (stage, node.id) : NULL;
    if (node.layer == STOKER_LAYER_STAGED && !(item && item->covers))
      stoker_nodes_cover (nodes, node.id, STOKER_LAYER_SOURCE);
  }
}

static void
inherit_writers (StokerStage *stage, const GPtrArray *writers)
{
  for (guint i = 0; i < writers->len; i++) {
    StokerOpenFile *file = writers->pdata[i];
    g_auto (StokerCast) cast = { .stage = stage };
    StokerCall call = stoker_source_call (stage->vfs->cache->source, file->creds);
    if (stoker_item_get (stage, &call, file->node, 0, &cast.item) == 0) {
      STOKER_LOCK_GUARD (&stage->lock);
      g_autofree char *path = stoker_mount_path_locked (stage, file->node);
      stoker_item_classify_locked (stage, cast.item, path ? path : "", file->flags);
      stoker_item_ref_locked (cast.item)->writers++;
    }
    stoker_open_file_unref (file);
  }
}

static void
lay_all (StokerStage *stage)
{
  g_autoptr (GHashTable) by_ino = g_hash_table_new (NULL, NULL);
  g_autoptr (GHashTable) dirs = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  g_autoptr (GPtrArray) steps = g_ptr_array_new ();
  g_autoptr (GHashTable) by_path =
      g_hash_table_new_full (g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_ptr_array_unref);
  g_autoptr (GPtrArray) dir_renames = g_ptr_array_new ();
  Relay relay = { stage, by_ino, by_path, dir_renames, dirs, 0 };
  {
    STOKER_LOCK_GUARD (&stage->lock);
    for (const GList *link = stage->queue.head; link; link = link->next)
      g_ptr_array_add (steps, link->data);
    for (const GList *link = stage->open_layers.head; link; link = link->next)
      if (!((StokerStep *)link->data)->rank)
        g_ptr_array_add (steps, link->data);
    for (guint i = 0; i < steps->len; i++) {
      StokerStep *step = steps->pdata[i];
      step->item->base_size = step->item->on_share.size;
      step->item->attr.size =
          S_ISREG (step->item->attr.mode) ? step->item->on_share.size : step->item->attr.size;
      if (!*step->path && step->kind != STOKER_STEP_EDIT && step->kind != STOKER_STEP_PUT
          && !step->item->node)
        attach_locked (stage, step->item, STOKER_ROOT_NODE);
      offer_step_locked (&relay, step);
    }
  }
  if (stoker_is_successor ()) {
    stoker_stage_inherit_bases (stage);
    STOKER_LOCK_GUARD (&stage->lock);
    uncover_the_rest_locked (stage);
  }

  g_auto (StokerCast) cast = { .stage = stage };
  while (steps->len && stoker_item_get (stage, &(StokerCall){ 0 }, STOKER_ROOT_NODE, 0, &cast.dir) == -EIO)
    g_usleep (RETRY_PAUSE);
  g_hash_table_insert (dirs, g_strdup (""), cast.dir);
  for (guint i = 0; i < steps->len; i++)
    lay_step (&relay, steps->pdata[i]);
  STOKER_LOCK_GUARD (&stage->lock);
  g_hash_table_foreach_remove (dirs, let_go, stage);
}

int
stoker_writes_await_names (StokerVfs *vfs, const StokerCall *call)
{
  return stoker_stage_of (vfs) && !is_laying ? stoker_stage_await (stoker_stage_of (vfs), call) : 0;
}

void
stoker_stage_lay_over (StokerStage *stage)
{
  is_laying = TRUE;
  if (!stage->is_ready) {
    lay_all (stage);
    inherit_writers (stage, stage->heirs);
  }
  {
    STOKER_LOCK_GUARD (&stage->lock);
    stage->is_ready = TRUE;
    pthread_cond_broadcast (&stage->changed);
  }
  for (guint i = 0; i < stage->litter->len; i++) {
    stoker_upload_discard (stage, stage->litter->pdata[i]);
    STOKER_LOCK_GUARD (&stage->lock);
    stoker_step_unref_locked (stage, stage->litter->pdata[i]);
  }
  g_clear_pointer (&stage->litter, g_ptr_array_unref);
  g_clear_pointer (&stage->heirs, g_ptr_array_unref);
}
