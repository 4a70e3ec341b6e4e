/* Lays recovered steps over the source again: finds the nodes of their items, and gives out their names. */
#include "daemon/protocol/link.h"
#include "daemon/reads/recheck.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/journal/versions.h"
#include "daemon/writes/overlay/data-steps.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/shown.h"
#include "daemon/writes/overlay/staged.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

#define RETRY_PAUSE (200 * STOKER_MS)
#define RENAMES_IN_DOUBT 256 /* more than land at once, and few enough to ask the source about */

static _Thread_local gboolean is_replaying;

typedef struct {
  StokerOverlay *overlay;
  GHashTable *by_ino; /* the recovered items that are on the source */
  GHashTable
      *by_path; /* the same, for where numbers do not last: a path there -> GPtrArray, likeliest first */
  GPtrArray *dir_renames; /* of the steps so far */
  GHashTable *dirs;       /* path -> StokerItem, a reference */
  guint renames;
} Replay;

static void
attach_locked (StokerOverlay *overlay, StokerItem *item, guint64 node)
{
  gboolean covers = item->covers;
  item->covers = FALSE;
  stoker_item_attach_locked (overlay, item, node);
  if (covers) {
    stoker_nodes_bar_pushes (overlay->vfs->nodes, node, TRUE);
    stoker_item_cover_locked (overlay, item);
  }
}

/* The item of the journal that the source's @node stands for, or NULL. */
static StokerItem *
find_recovered_locked (const Replay *replay, guint64 node, const StokerAttr *seen)
{
  if (stoker_number_counts (seen)) {
    StokerItem *item = g_hash_table_lookup (replay->by_ino, GSIZE_TO_POINTER (seen->ino));
    return item && !item->node && stoker_may_be_same_file (seen, &item->on_share) ? item : NULL;
  }
  g_autofree char *path = stoker_nodes_path (replay->overlay->vfs->nodes, node);
  const GPtrArray *items = path ? g_hash_table_lookup (replay->by_path, path) : NULL;
  for (guint i = 0; items && i < items->len; i++) {
    StokerItem *item = items->pdata[i];
    const StokerStep *first = g_queue_peek_head (&item->steps);
    gboolean may_be_written = first && stoker_step_has_data (first);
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
find_child (Replay *replay, const StokerCreds *creds, guint64 dir, const char *name, StokerItem **item)
{
  StokerOverlay *overlay = replay->overlay;
  StokerVfs *vfs = overlay->vfs;
  StokerFound found;
  StokerNode node = { 0 };
  int result = 0;
  do {
    StokerCall call = { creds, stoker_now () + STOKER_SECOND };
    result = stoker_overlay_lookup (overlay, &call, dir, name, &found, &node.id);
    if (result == STOKER_PASS)
      result = stoker_recheck_enter_bare (vfs, &call, dir, name, &found, &node.id);
    if (result == -EIO)
      g_usleep (RETRY_PAUSE);
  } while (result == -EIO);
  *item = NULL;
  if (result < 0 || !stoker_nodes_get (vfs->nodes, node.id, &node))
    return;

  STOKER_LOCK_GUARD (&overlay->lock);
  *item = stoker_item_ref_locked (stoker_item_find_locked (overlay, node.id));
  StokerItem *recovered = *item ? NULL : find_recovered_locked (replay, node.id, &found.attr);
  if (*item) {
    stoker_nodes_forget (vfs->nodes, node.id, 1);
  } else if (recovered) {
    attach_locked (overlay, *item = stoker_item_ref_locked (recovered), node.id);
  } else {
    *item = stoker_item_adopt_locked (overlay, node.id, &found.attr);
  }
}

/* The directory that @path is in, or NULL. The replay holds the reference. */
static StokerItem *
find_dir (Replay *replay, const StokerCreds *creds, const char *path)
{
  StokerItem *dir = g_hash_table_lookup (replay->dirs, "");
  for (const char *start = path, *slash; dir && (slash = strchr (start, '/')); start = slash + 1) {
    g_autofree char *so_far = g_strndup (path, slash - path);
    StokerItem *next = g_hash_table_lookup (replay->dirs, so_far);
    if (!next)
      find_child (replay, creds, dir->node, stoker_path_name (so_far), &next);
    if (next && !g_hash_table_contains (replay->dirs, so_far))
      g_hash_table_insert (replay->dirs, g_steal_pointer (&so_far), next);
    dir = next && S_ISDIR (next->attr.mode) ? next : NULL;
  }
  return dir;
}

static gboolean
unref_dir (void *path, void *item, void *overlay)
{
  if (*(char *)path)
    stoker_item_unref_locked (overlay, item);
  return *(char *)path != '\0';
}

/* Looking it up attaches it, if it is there. */
static void
seek_item (Replay *replay, const StokerStep *step, const StokerItem *item, const StokerItem *dir,
           const char *path)
{
  g_auto (StokerItemRefs) refs = { .overlay = replay->overlay };
  if (item && !item->node && dir && stoker_item_is_on_share (item))
    find_child (replay, step->creds, dir->node, stoker_path_name (path), &refs.item);
}

/* The process before may have died between a rename on the source and telling the node. Whatever is below a
 * directory would then be sought at its old path. */
static void
catch_up_with_rename (Replay *replay, const StokerStep *step, const StokerItem *new_dir)
{
  StokerVfs *vfs = replay->overlay->vfs;
  if (!stoker_is_successor () || !new_dir || !step->item->node || !stoker_item_is_on_share (step->item)
      || ++replay->renames > RENAMES_IN_DOUBT)
    return;
  const char *name = stoker_path_name (step->new_path);
  g_autofree char *dir = stoker_nodes_path (vfs->nodes, new_dir->node);
  g_autofree char *path = dir ? stoker_path_join (dir, name) : NULL;
  StokerAttr seen;
  if (!path || stoker_source_look_at (stoker_cache_source (vfs->cache), step->creds, path, FALSE, &seen) < 0
      || !stoker_may_be_same_file (&seen, &step->item->on_share))
    return;
  g_autofree char *old = stoker_nodes_path (vfs->nodes, step->item->node);
  if (stoker_number_counts (&seen)
      || (stoker_is_unchanged (&seen, &step->item->on_share)
          && (!old
              || stoker_source_look_at (stoker_cache_source (vfs->cache), step->creds, old, FALSE, &seen)
                     == -ENOENT)))
    stoker_nodes_add_name (vfs->nodes, step->item->node, new_dir->node, name);
}

static void
replay_data_locked (StokerItem *item, StokerStep *step)
{
  if (stoker_step_has_data (step)) {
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
replay_step (Replay *replay, StokerStep *step)
{
  StokerOverlay *overlay = replay->overlay;
  StokerItem *item = step->item;
  const char *target = stoker_step_target (step);
  gboolean has_place = *step->path && step->state != STOKER_STEP_NAMELESS;
  StokerItem *dir = has_place ? find_dir (replay, step->creds, step->path) : NULL;
  StokerItem *new_dir = target == step->path ? dir : find_dir (replay, step->creds, target);
  seek_item (replay, step, item, dir, step->path);
  if (step->kind == STOKER_STEP_RENAME) { /* it may have landed */
    seek_item (replay, step, item, new_dir, target);
    catch_up_with_rename (replay, step, new_dir);
  }
  seek_item (replay, step, step->victim, new_dir, target);

  STOKER_LOCK_GUARD (&overlay->lock);
  if (!item->node && dir && (step->kind == STOKER_STEP_PUT || step->kind == STOKER_STEP_MAKE)) {
    item->covers = TRUE;
    attach_locked (overlay, item,
                   stoker_nodes_add (overlay->vfs->nodes, STOKER_LAYER_STAGED, item->id, item->attr.mode));
  }
  replay_data_locked (item, step);
  if (step->kind == STOKER_STEP_PUT && item->node)
    stoker_shown_reserve_number_locked (overlay, item);
  gboolean takes_name = step->kind == STOKER_STEP_REMOVE || step->kind == STOKER_STEP_RENAME;
  if (item->node && dir && (takes_name || step->kind == STOKER_STEP_PUT || step->kind == STOKER_STEP_MAKE))
    stoker_name_bind_locked (overlay, step, 0, dir, stoker_path_name (step->path), takes_name ? NULL : item);
  if (item->node && new_dir && target != step->path)
    stoker_name_bind_locked (overlay, step, 1, new_dir, stoker_path_name (target), item);
  if (S_ISDIR (item->attr.mode))
    g_hash_table_foreach_remove (replay->dirs, unref_dir, overlay);
}

/* @path is as a step has it. The renames before that step may have landed, or not. */
static void
offer_at (Replay *replay, StokerItem *item, const char *path)
{
  g_autofree char *earlier = g_strdup (path);
  for (guint left = replay->dir_renames->len;; left--) {
    GPtrArray *items = g_hash_table_lookup (replay->by_path, earlier);
    if (!items)
      g_hash_table_insert (replay->by_path, g_strdup (earlier), items = g_ptr_array_new ());
    g_ptr_array_add (items, item);

    const StokerStep *rename = NULL;
    const char *rest = NULL;
    while (
        left
        && !(rest = stoker_path_below (earlier, (rename = replay->dir_renames->pdata[left - 1])->new_path)))
      left--;
    if (!rest)
      return;
    g_autofree char *later = earlier;
    earlier = *rest ? stoker_path_join (rename->path, rest) : g_strdup (rename->path);
  }
}

static void
offer_item_locked (Replay *replay, StokerItem *item, const char *path)
{
  StokerOverlay *overlay = replay->overlay;
  if (!item || item->node)
    return;
  if (stoker_is_successor () && !stoker_item_find_locked (overlay, item->former_node)
      && stoker_nodes_add_lookup (overlay->vfs->nodes, item->former_node)) {
    attach_locked (overlay, item, item->former_node);
  } else if (stoker_item_is_on_share (item)) {
    g_hash_table_insert (replay->by_ino, GSIZE_TO_POINTER (item->on_share.ino), item);
    offer_at (replay, item, path);
  }
}

static void
offer_step_locked (Replay *replay, StokerStep *step)
{
  gboolean is_first = step->item->steps.head == &step->in_item;
  if (is_first)
    offer_item_locked (replay, step->item, step->path);
  offer_item_locked (replay, step->victim, stoker_step_target (step));
  if (is_first && step->kind == STOKER_STEP_RENAME) /* it may have landed */
    offer_item_locked (replay, step->item, step->new_path);
  if (step->kind == STOKER_STEP_RENAME && S_ISDIR (step->item->attr.mode))
    g_ptr_array_add (replay->dir_renames, step);
}

/* Those whose steps had all landed. Their version may be an older one, which the next check puts right. */
static void
uncover_the_rest_locked (StokerOverlay *overlay)
{
  StokerNodes *nodes = overlay->vfs->nodes;
  StokerNode node;
  for (guint32 cursor = 0; stoker_nodes_next (nodes, &cursor, &node);) {
    const StokerItem *item =
        node.layer == STOKER_LAYER_STAGED ? stoker_item_find_locked (overlay, node.id) : NULL;
    if (node.layer == STOKER_LAYER_STAGED && !(item && item->covers))
      stoker_nodes_cover (nodes, node.id, STOKER_LAYER_SOURCE);
  }
}

/* The journal knows nothing of a file whose removal has landed. */
static StokerItem *
revive_locked (StokerOverlay *overlay, guint64 node, StokerAttr attr)
{
  StokerNodes *nodes = overlay->vfs->nodes;
  if (stoker_nodes_parent (nodes, node, NULL) || !stoker_nodes_add_lookup (nodes, node))
    return NULL;
  attr.nlink = 0;
  StokerItem *item = stoker_item_adopt_locked (overlay, node, &attr);
  stoker_item_cover_locked (overlay, item);
  return item;
}

/* Call once the recovered items have their nodes. */
static void
inherit_bases (StokerOverlay *overlay)
{
  g_autoptr (GArray) inherited = stoker_fdstore_take (STOKER_STORED_BASE);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *stored = &g_array_index (inherited, StokerStoredFd, i);
    g_autoptr (StokerDescriptor) base = stoker_descriptor_new ((int)stored->fd);
    StokerAttr attr = { 0 };
    gboolean is_there =
        stoker_source_look (stoker_cache_source (overlay->vfs->cache), base->fd, FALSE, &attr) == 0;

    STOKER_LOCK_GUARD (&overlay->lock);
    StokerItem *item = stoker_item_ref_locked (stoker_item_find_locked (overlay, stored->facts[0]));
    item = item || !is_there ? item : revive_locked (overlay, stored->facts[0], attr);
    if (item && !item->base && is_there && item->on_share.ino == attr.ino) {
      item->base = stoker_posix_file_new (stoker_cache_source (overlay->vfs->cache), base);
      item->base_key = stored->key;
    } else {
      stoker_fdstore_drop (STOKER_STORED_BASE, stored->key);
    }
    stoker_item_unref_locked (overlay, item);
  }
}

static void
inherit_writers (StokerOverlay *overlay, const GPtrArray *writers)
{
  for (guint i = 0; i < writers->len; i++) {
    StokerOpenFile *file = writers->pdata[i];
    g_auto (StokerItemRefs) refs = { .overlay = overlay };
    StokerCall call = stoker_source_call (stoker_cache_source (overlay->vfs->cache), file->creds);
    if (stoker_item_get (overlay, &call, file->node, 0, &refs.item) == 0) {
      STOKER_LOCK_GUARD (&overlay->lock);
      g_autofree char *path = stoker_mount_path_locked (overlay, file->node);
      stoker_item_classify_locked (overlay, refs.item, path ? path : "", file->flags);
      stoker_item_ref_locked (refs.item)->writers++;
    }
    stoker_open_file_unref (file);
  }
}

static void
replay_all (StokerOverlay *overlay)
{
  g_autoptr (GHashTable) by_ino = g_hash_table_new (NULL, NULL);
  g_autoptr (GHashTable) dirs = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  g_autoptr (GPtrArray) steps = g_ptr_array_new ();
  g_autoptr (GHashTable) by_path =
      g_hash_table_new_full (g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_ptr_array_unref);
  g_autoptr (GPtrArray) dir_renames = g_ptr_array_new ();
  Replay replay = { overlay, by_ino, by_path, dir_renames, dirs, 0 };
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    for (const GList *link = overlay->queue.head; link; link = link->next)
      g_ptr_array_add (steps, link->data);
    for (const GList *link = overlay->open_steps.head; link; link = link->next)
      if (!((StokerStep *)link->data)->seq)
        g_ptr_array_add (steps, link->data);
    for (guint i = 0; i < steps->len; i++) {
      StokerStep *step = steps->pdata[i];
      step->item->base_size = step->item->on_share.size;
      step->item->attr.size =
          S_ISREG (step->item->attr.mode) ? step->item->on_share.size : step->item->attr.size;
      if (!*step->path && step->kind != STOKER_STEP_EDIT && step->kind != STOKER_STEP_PUT
          && !step->item->node)
        attach_locked (overlay, step->item, STOKER_ROOT_NODE);
      offer_step_locked (&replay, step);
    }
  }
  if (stoker_is_successor ()) {
    inherit_bases (overlay);
    STOKER_LOCK_GUARD (&overlay->lock);
    uncover_the_rest_locked (overlay);
  }

  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  while (steps->len && stoker_item_get (overlay, &(StokerCall){ 0 }, STOKER_ROOT_NODE, 0, &refs.dir) == -EIO)
    g_usleep (RETRY_PAUSE);
  g_hash_table_insert (dirs, g_strdup (""), refs.dir);
  for (guint i = 0; i < steps->len; i++)
    replay_step (&replay, steps->pdata[i]);
  STOKER_LOCK_GUARD (&overlay->lock);
  g_hash_table_foreach_remove (dirs, unref_dir, overlay);
}

int
stoker_overlay_await_names (StokerVfs *vfs, const StokerCall *call)
{
  return is_replaying || !stoker_overlay_of (vfs) ? 0 : stoker_overlay_await (stoker_overlay_of (vfs), call);
}

void
stoker_overlay_replay (StokerOverlay *overlay)
{
  g_autoptr (GPtrArray) writers = g_steal_pointer (&overlay->inherited_writers);
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    stoker_uploads_claim (overlay->next_id);
  }
  is_replaying = TRUE;
  if (!overlay->is_ready) {
    replay_all (overlay);
    inherit_writers (overlay, writers);
  }
  is_replaying = FALSE;
  STOKER_LOCK_GUARD (&overlay->lock);
  overlay->is_ready = TRUE;
  pthread_cond_broadcast (&overlay->changed);
}
