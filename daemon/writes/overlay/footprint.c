/* Cuts @path to its directory's. FALSE at the root. */
#include "daemon/writes/overlay/footprint.h"

#include "lib/base/path.h"

static gboolean
go_up (char *path)
{
  char *slash = strrchr (path, '/');
  gboolean was_root = !*path;
  *(slash ? slash : path) = '\0';
  return !was_root;
}

/* Each table gives the sequence number of the first step that is about its key. */
static gboolean
has_before (GHashTable *table, const void *key, guint64 seq)
{
  guint64 first = GPOINTER_TO_SIZE (g_hash_table_lookup (table, key));
  return first && first < seq;
}

static void
add_path (StokerFootprint *footprint, const char *path, guint64 seq)
{
  g_autofree char *above = g_strdup (path);
  if (!g_hash_table_contains (footprint->paths, path))
    g_hash_table_insert (footprint->paths, g_strdup (path), GSIZE_TO_POINTER (seq));
  while (go_up (above) && !g_hash_table_contains (footprint->above, above))
    g_hash_table_insert (footprint->above, g_strdup (above), GSIZE_TO_POINTER (seq));
}

void
stoker_footprint_add (StokerFootprint *footprint, const StokerStep *step)
{
  g_assert (step->seq);
  if (!footprint->paths)
    *footprint = (StokerFootprint){ g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL),
                                    g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL),
                                    g_hash_table_new (NULL, NULL) };
  add_path (footprint, step->path, step->seq);
  add_path (footprint, stoker_step_target (step), step->seq);
  StokerItem *const items[] = { step->item, step->victim };
  for (gsize i = 0; i < G_N_ELEMENTS (items); i++)
    if (items[i] && !g_hash_table_contains (footprint->items, items[i]))
      g_hash_table_insert (footprint->items, items[i], GSIZE_TO_POINTER (step->seq));
}

static gboolean
is_above (const StokerFootprint *footprint, const char *path, guint64 seq)
{
  g_autofree char *above = g_strdup (path);
  while (go_up (above))
    if (has_before (footprint->paths, above, seq))
      return TRUE;
  return FALSE;
}

gboolean
stoker_footprint_is_above (const StokerFootprint *footprint, const char *path)
{
  return footprint->paths && is_above (footprint, path, G_MAXUINT64);
}

static gboolean
meets_path (const StokerFootprint *footprint, const char *path, guint64 seq)
{
  return has_before (footprint->paths, path, seq) || has_before (footprint->above, path, seq)
         || is_above (footprint, path, seq);
}

gboolean
stoker_footprint_meets (const StokerFootprint *footprint, const StokerStep *step)
{
  return footprint->paths
         && (has_before (footprint->items, step->item, step->seq)
             || has_before (footprint->items, step->victim, step->seq)
             || meets_path (footprint, step->path, step->seq)
             || meets_path (footprint, stoker_step_target (step), step->seq));
}

void
stoker_footprint_clear (StokerFootprint *footprint)
{
  g_clear_pointer (&footprint->paths, g_hash_table_unref);
  g_clear_pointer (&footprint->above, g_hash_table_unref);
  g_clear_pointer (&footprint->items, g_hash_table_unref);
}

gboolean
stoker_step_is_marker (const StokerStep *step, const char *const *markers)
{
  static const char *const usual[] = { ".metadata",
                                       "checkpoint",
                                       "latest",
                                       "_SUCCESS",
                                       "DONE",
                                       "commit_success.txt",
                                       "latest_checkpointed_iteration.txt",
                                       "model.safetensors.index.json",
                                       "pytorch_model.bin.index.json",
                                       NULL };
  return !S_ISDIR (step->item->attr.mode)
         && g_strv_contains (markers ? markers : usual, stoker_path_name (stoker_step_target (step)));
}

void
stoker_steps_mark_late_locked (StokerOverlay *overlay, const char *const *markers)
{
  g_auto (StokerFootprint) late = { 0 };
  for (GList *link = overlay->queue.head; link; link = link->next) {
    StokerStep *step = link->data;
    step->is_late = !stoker_step_is_early (step)
                    && (step->is_deferred || step->kind == STOKER_STEP_REMOVE
                        || (step->kind == STOKER_STEP_RENAME && S_ISDIR (step->item->attr.mode))
                        || stoker_step_is_marker (step, markers) || stoker_footprint_meets (&late, step));
    if (step->is_late)
      stoker_footprint_add (&late, step);
    if (step->is_late && step->flags & STOKER_STEP_WITHDRAWS) {
      g_autofree char *dir = stoker_path_parent (step->path);
      add_path (&late, dir, step->seq);
    }
  }
}
