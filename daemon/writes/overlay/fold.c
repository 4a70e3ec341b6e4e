#include "daemon/writes/overlay/fold.h"

#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/ends.h"
#include "daemon/writes/overlay/footprint.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/steps.h"
#include "lib/base/path.h"

typedef struct {
  StokerOverlay *overlay;
  const char *const *markers;
  GPtrArray *steps;     /* of the cut, in order; references, so some may have ended */
  GHashTable *below;    /* a directory's path -> the sequence number of the last file that is written anywhere
                           below it */
  GHashTable *refilled; /* the same, for a file in it that is no marker, or for its own making */
  GHashTable *named_in; /* a directory's item -> GPtrArray of the steps that have a name in it */
} Fold;

static gboolean
is_dir_step (const StokerStep *step)
{
  return S_ISDIR (step->item->attr.mode);
}

static gboolean
can_change (const StokerStep *step)
{
  return !stoker_step_has_ended (step) && !step->is_busy
         && (step->flags & (STOKER_STEP_COLLECTIVE | STOKER_STEP_CAUTIOUS)) == STOKER_STEP_COLLECTIVE;
}

static gboolean
comes_later (GHashTable *seqs, const char *path, const StokerStep *step)
{
  return GPOINTER_TO_SIZE (g_hash_table_lookup (seqs, path)) > step->seq;
}

static void
note_name (Fold *fold, StokerStep *step, StokerItem *dir)
{
  GPtrArray *steps = g_hash_table_lookup (fold->named_in, dir);
  if (!steps)
    g_hash_table_insert (fold->named_in, dir, steps = g_ptr_array_new ());
  g_ptr_array_add (steps, step);
}

static void
survey (Fold *fold, StokerStep *step)
{
  void *seq = GSIZE_TO_POINTER (step->seq);
  const char *path = stoker_step_target (step);
  for (guint which = 0; which < G_N_ELEMENTS (step->names); which++)
    if (step->names[which])
      note_name (fold, step, step->names[which]->dir);
  if (step->kind == STOKER_STEP_MAKE && is_dir_step (step))
    g_hash_table_insert (fold->refilled, g_strdup (path), seq);
  if (step->kind != STOKER_STEP_PUT || step->flags & STOKER_STEP_LOG)
    return;
  if (!stoker_step_is_marker (step, fold->markers))
    g_hash_table_insert (fold->refilled, stoker_path_parent (path), seq);
  for (const char *slash = path; (slash = strchr (slash + 1, '/'));)
    g_hash_table_insert (fold->below, g_strndup (path, slash - path), seq);
}

/* The name has then gone by other paths since @removal, and may have been given to something there. */
static gboolean
has_travelled (GHashTable *renames, const StokerStep *removal)
{
  for (const char *slash = removal->path; g_hash_table_size (renames) && (slash = strchr (slash + 1, '/'));) {
    g_autofree char *dir = g_strndup (removal->path, slash - removal->path);
    if (comes_later (renames, dir, removal))
      return TRUE;
  }
  return FALSE;
}

/* Calls @join for each removal and the next step that gives its name to something else. */
static void
join_pairs (Fold *fold, void (*join) (Fold *fold, StokerStep *removal, StokerStep *step))
{
  g_autoptr (GHashTable) removals = g_hash_table_new (g_str_hash, g_str_equal),
                         renames = g_hash_table_new (g_str_hash, g_str_equal);
  for (guint i = 0; i < fold->steps->len; i++) {
    StokerStep *step = fold->steps->pdata[i];
    if (stoker_step_has_ended (step))
      continue;
    const char *path = stoker_step_target (step);
    StokerStep *removal = g_hash_table_lookup (removals, path);
    const StokerStagedName *name = step->names[path != step->path];
    g_hash_table_remove (removals, path);
    if (step->kind == STOKER_STEP_RENAME && is_dir_step (step))
      g_hash_table_insert (renames, step->path, GSIZE_TO_POINTER (step->seq));
    if (step->kind == STOKER_STEP_REMOVE)
      g_hash_table_insert (removals, step->path, step);
    else if (removal && name && name == removal->names[0] && can_change (removal) && can_change (step)
             && removal->creds == step->creds && removal->item != step->item
             && !has_travelled (renames, removal))
      join (fold, removal, step);
  }
}

/* Directories */

static void
move_source_name (StokerNodes *nodes, const StokerItem *item, const StokerStagedName *name, guint64 to)
{
  if (!item || !item->node
      || stoker_nodes_named (nodes, name->dir->node, name->text, &item->on_share) != item->node)
    return;
  stoker_nodes_add_name (nodes, item->node, to, name->text);
  stoker_nodes_drop_name (nodes, item->node, name->dir->node, name->text);
}

/* What was removed from @old is still on the source, and must stay hidden in @new. */
static void
move_names (Fold *fold, StokerItem *old, StokerItem *new)
{
  StokerOverlay *overlay = fold->overlay;
  const GPtrArray *steps = g_hash_table_lookup (fold->named_in, old);
  for (guint i = 0; steps && i < steps->len; i++) {
    StokerStep *step = steps->pdata[i];
    for (guint which = 0; which < G_N_ELEMENTS (step->names); which++) {
      const StokerStagedName *name = step->names[which];
      if (!name || name->dir != old)
        continue;
      const StokerStagedName *taken = stoker_name_find_locked (overlay, new->node, name->text);
      move_source_name (overlay->vfs->nodes, step->item, name, new->node);
      move_source_name (overlay->vfs->nodes, step->victim, name, new->node);
      stoker_name_bind_locked (overlay, step, which, new, name->text, taken ? taken->item : NULL);
      note_name (fold, step, new);
    }
  }
}

/* The new directory takes the old one's place, as if its step had landed and found that there. An empty one
 * is left alone: another node may remove it too, and then only this step would bring it back. */
static void
reuse_directory (Fold *fold, StokerStep *removal, StokerStep *step)
{
  StokerOverlay *overlay = fold->overlay;
  StokerNodes *nodes = overlay->vfs->nodes;
  StokerItem *old = removal->item, *new = step->item;
  if (step->kind != STOKER_STEP_MAKE || !is_dir_step (step) || old->steps.length > 1 || old->aside
      || stoker_item_is_on_share (new) || old->on_share.mode != step->attrs.to.mode
      || old->on_share.uid != step->attrs.to.uid || old->on_share.gid != step->attrs.to.gid
      || !comes_later (fold->below, step->path, step))
    return;
  const StokerStagedName *name = step->names[0];
  new->on_share = old->on_share;
  stoker_nodes_rebind (nodes, new->node, &(StokerFound){ .attr = new->on_share, .checked_at = stoker_now () },
                       STOKER_LAYER_STAGED);
  stoker_nodes_add_name (nodes, new->node, name->dir->node, name->text);
  move_names (fold, old, new);
  stoker_nodes_drop_name (nodes, old->node, name->dir->node, name->text);
  /* The kernel holds the old node for dead, so no lookup may find it by its inode. */
  old->on_share = (StokerAttr){ 0 };
  stoker_nodes_rebind (nodes, old->node, &(StokerFound){ .attr.mode = S_IFDIR }, STOKER_LAYER_STAGED);
  stoker_step_end_locked (overlay, removal);
  stoker_step_end_locked (overlay, step);
}

/* Markers */

static gboolean
can_forget (const Fold *fold, const StokerItem *item)
{
  if (stoker_item_is_on_share (item) || item->attr.nlink || item->writers
      || stoker_handles_count (fold->overlay->vfs->handles, item->node))
    return FALSE;
  for (const GList *link = item->steps.head; link; link = link->next) {
    const StokerStep *step = link->data;
    if (!can_change (step) || step->victim || stoker_step_has_upload (step))
      return FALSE;
  }
  return TRUE;
}

/* Has something outside @dir been removed while the marker that step @index removes was there? */
static gboolean
was_relied_on (const Fold *fold, guint index, const char *dir)
{
  const StokerItem *marker = ((const StokerStep *)fold->steps->pdata[index])->item;
  for (const StokerStep *step; index && (step = fold->steps->pdata[--index]) != marker->steps.head->data;)
    if (!stoker_step_has_ended (step) && step->kind == STOKER_STEP_REMOVE
        && !stoker_path_below (step->path, dir))
      return TRUE;
  return FALSE;
}

static gboolean
has_any_left (const GPtrArray *steps)
{
  guint i = steps->len;
  while (i && stoker_step_has_ended (steps->pdata[i - 1]))
    i--;
  return i > 0;
}

/* A job that deletes a marker before it writes beside it must not leave the old marker on the new shards. So
 * that removal is early, and a marker that has come and gone within the cut is never shown. But one that
 * follows a new marker waits for it, since the job may count on having a whole checkpoint at all times. */
static void
withdraw_markers (Fold *fold)
{
  g_auto (StokerFootprint) earlier = { 0 };
  g_autoptr (GPtrArray) new_markers = g_ptr_array_new ();
  gboolean has_waited = FALSE;
  for (guint i = 0; i < fold->steps->len; i++) {
    StokerStep *step = fold->steps->pdata[i];
    if (stoker_step_has_ended (step))
      continue;
    gboolean is_marker = stoker_step_is_marker (step, fold->markers);
    g_autofree char *dir =
        is_marker && step->kind == STOKER_STEP_REMOVE ? stoker_path_parent (step->path) : NULL;
    gboolean is_stale = dir && can_change (step)
                        && (step->flags & STOKER_STEP_WITHDRAWS || comes_later (fold->refilled, dir, step));
    if (is_stale && !has_waited && can_forget (fold, step->item) && !was_relied_on (fold, i, dir)) {
      while (!stoker_step_has_ended (step))
        stoker_step_end_locked (fold->overlay, g_queue_peek_head (&step->item->steps));
      continue;
    }
    if (is_stale) {
      gboolean waits = has_any_left (new_markers) || stoker_footprint_meets (&earlier, step);
      has_waited |= waits;
      step->flags |= STOKER_STEP_WITHDRAWS | (waits ? 0 : STOKER_STEP_EARLY);
      stoker_touch_step_locked (fold->overlay, step);
    }
    if (is_marker && !dir)
      g_ptr_array_add (new_markers, step);
    if (!stoker_step_is_early (step))
      stoker_footprint_add (&earlier, step);
  }
}

/* Files */

static void
replace_file (Fold *fold, StokerStep *removal, StokerStep *step)
{
  gboolean is_new = step->kind == STOKER_STEP_PUT && step->item->steps.head == &step->in_item
                    && !stoker_item_is_on_share (step->item);
  if ((!is_new && step->kind != STOKER_STEP_RENAME) || step->victim || removal->flags & STOKER_STEP_WITHDRAWS
      || is_dir_step (removal) || is_dir_step (step))
    return;
  step->victim = stoker_item_ref_locked (removal->item);
  stoker_touch_step_locked (fold->overlay, step);
  stoker_step_end_locked (fold->overlay, removal);
}

static gboolean
has_removal (const StokerOverlay *overlay)
{
  const GList *link = overlay->queue.head;
  while (link && ((const StokerStep *)link->data)->kind != STOKER_STEP_REMOVE)
    link = link->next;
  return link != NULL;
}

void
stoker_fold_locked (StokerOverlay *overlay, guint64 seq, const char *const *markers)
{
  if (!has_removal (overlay))
    return;
  g_autoptr (GPtrArray) steps = g_ptr_array_new ();
  g_autoptr (GHashTable) below = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL),
                         refilled = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL),
                         named_in =
                             g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)g_ptr_array_unref);
  Fold fold = { overlay, markers, steps, below, refilled, named_in };
  for (GList *link = overlay->queue.head; link && ((StokerStep *)link->data)->seq <= seq; link = link->next) {
    g_ptr_array_add (steps, stoker_step_ref_locked (link->data));
    survey (&fold, link->data);
  }
  join_pairs (&fold, reuse_directory);
  withdraw_markers (&fold);
  join_pairs (&fold, replace_file);
  for (guint i = 0; i < steps->len; i++)
    stoker_step_unref_locked (overlay, steps->pdata[i]);
  stoker_commit_locked (overlay);
}
