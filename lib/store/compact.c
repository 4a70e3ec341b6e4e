/* Compaction, and deleting what no generation needs.
 *
 * A name in blocks/ begins with the generation that it was written for. Once that number is taken, a name
 * that no manifest has can never get into one, so no clock is needed to tell a failed commit from one under
 * way. */
#include "lib/base/parallel.h"
#include "lib/store/commit-private.h"

typedef struct {
  StokerStore *store;
  StokerIo *io;
  guint64 generation, rewritten_bytes;
  json_t *dropped;
  atomic_uint removed;
} Compaction;

/* ---- The new generation ---- */

/* Those with deltas, and those in a shared block of which less than half is still in use. */
static GPtrArray *
choose_entries (const StokerManifest *manifest)
{
  g_autoptr (GHashTable) used = g_hash_table_new (NULL, NULL);
  for (guint i = 0; i < manifest->entries->len; i++) {
    const StokerEntry *entry = manifest->entries->pdata[i];
    gsize bytes = GPOINTER_TO_SIZE (g_hash_table_lookup (used, entry->base));
    if (!entry->delta_count)
      g_hash_table_insert (used, entry->base, GSIZE_TO_POINTER (bytes + entry->base_size));
  }
  GPtrArray *chosen = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_entry_unref);
  for (guint i = 0; i < manifest->entries->len; i++) {
    StokerEntry *entry = manifest->entries->pdata[i];
    gboolean sparse =
        entry->base
        && GPOINTER_TO_SIZE (g_hash_table_lookup (used, entry->base)) + STOKER_MIB < entry->base->size / 2;
    if (entry->delta_count || entry->base_size < stoker_tensor_bytes (&entry->tensor) || sparse)
      g_ptr_array_add (chosen, stoker_entry_ref (entry));
  }
  return chosen;
}

static gboolean
rewrite (Compaction *compaction, GError **error)
{
  g_autoptr (StokerCommit) commit = stoker_commit_begin_in_turn (compaction->store, 0, error);
  if (!commit)
    return FALSE;
  if (!commit->base)
    return stoker_io_fail (compaction->io, error, STOKER_ERROR_NOT_FOUND, "",
                           "the store has no generation yet");
  g_autoptr (GPtrArray) entries = choose_entries (commit->base);
  compaction->generation = commit->base->generation;
  if (!entries->len)
    return TRUE;

  for (guint i = 0; i < entries->len; i++)
    compaction->rewritten_bytes += stoker_tensor_bytes (&((StokerEntry *)entries->pdata[i])->tensor);
  commit->next->same_since = commit->base->same_since;
  return stoker_commit_rewrite (commit, entries, error)
         && (compaction->generation = stoker_commit_finish (commit, error)) != 0;
}

/* The handle's base says what the caller's memory holds, and a compaction does not change that. */
static gboolean
rewrite_in_turn (Compaction *compaction, GError **error)
{
  stoker_store_take_turn (compaction->store);
  guint64 base = stoker_store_base (compaction->store);
  g_autoptr (StokerManifest) known = stoker_store_known (compaction->store, base);
  gboolean rewritten = rewrite (compaction, error);
  if (known) /* its file may be about to go */
    stoker_store_adopt (compaction->store, known);
  stoker_store_set_base (compaction->store, base);
  stoker_store_end_turn (compaction->store);
  return rewritten;
}

/* ---- Dropping generations ---- */

static gboolean
check_whole (Compaction *compaction, GError **error)
{
  g_autoptr (json_t) report = stoker_store_check (compaction->store, compaction->generation, error);
  const json_t *problem = json_array_get (json_object_get (report, "problems"), 0);
  return report
         && (!problem
             || stoker_io_fail (compaction->io, error, STOKER_ERROR_DAMAGED, "",
                                "no generation is dropped, because the newest is damaged: %s",
                                json_string_value (json_object_get (problem, "message"))));
}

static gboolean
drop_generations (Compaction *compaction, guint64 keep, GError **error)
{
  StokerIo *io = compaction->io;
  g_autoptr (StokerHistory) history = stoker_history_read (io, error);
  if (!history || history->stored->len - history->first_kept <= keep)
    return history != NULL;

  StokerDrop drop = { .time_seconds = MAX (g_get_real_time () / STOKER_SECOND, 1) };
  for (guint i = history->first_kept; i < history->stored->len - keep; i++) {
    drop.generation = g_array_index (history->stored, guint64, i);
    json_array_append_new (compaction->dropped, json_integer ((json_int_t)drop.generation));
  }
  g_autofree char *path = stoker_drop_path (&drop);
  return check_whole (compaction, error) && stoker_io_save (io, path, NULL, 0, error)
         && stoker_io_check (io, io->ops->sync_dir (io, "manifests"), "manifests", "cannot sync", error);
}

/* ---- Deleting files ---- */

typedef struct {
  Compaction *compaction;
  GPtrArray *names;    /* to remove */
  GArray *generations; /* to read */
  pthread_mutex_t lock;
  GHashTable *needed; /* names in blocks/; guarded by lock */
} Sweep;

static gboolean
remove_in_manifests (gsize index, void *data, GError **error)
{
  const Sweep *sweep = data;
  StokerIo *io = sweep->compaction->io;
  const char *path = sweep->names->pdata[index];
  int result = io->ops->unlink (io, path);
  sweep->compaction->removed += result >= 0;
  return result == -ENOENT || stoker_io_check (io, result, path, "cannot remove", error);
}

static gboolean
note_needs (gsize index, void *data, GError **error)
{
  Sweep *sweep = data;
  g_autoptr (StokerManifest) manifest =
      stoker_manifest_load (sweep->compaction->io, g_array_index (sweep->generations, guint64, index), error);
  STOKER_LOCK_GUARD (&sweep->lock);
  for (guint i = 0; manifest && i < manifest->entries->len; i++) {
    const StokerEntry *entry = manifest->entries->pdata[i];
    if (entry->base)
      g_hash_table_add (sweep->needed, g_strdup (entry->base->name));
    for (guint d = 0; d < entry->delta_count; d++)
      g_hash_table_add (sweep->needed, g_strdup (entry->deltas[d].file->name));
  }
  return manifest != NULL;
}

static gboolean
remove_in_blocks (gsize index, void *data, GError **error)
{
  const Sweep *sweep = data;
  StokerIo *io = sweep->compaction->io;
  g_autofree char *path = g_strconcat ("blocks/", sweep->names->pdata[index], NULL);
  return stoker_io_check (io,
                          stoker_remove_piece (io, sweep->names->pdata[index], &sweep->compaction->removed),
                          path, "cannot remove", error);
}

static gboolean
is_of_past_generation (const char *name, const StokerHistory *history)
{
  guint64 generation = stoker_name_generation (name);
  return generation && generation <= history->newest;
}

/* Sorts the names in manifests/ into those to remove and the generations that stay. */
static void
plan_sweep (Sweep *sweep, const StokerHistory *history, guint64 grace_seconds)
{
  guint64 now = g_get_real_time () / STOKER_SECOND, expired = 0;
  const StokerDrop *drops = (StokerDrop *)history->drops->data;
  for (guint i = 0; i < history->drops->len; i++)
    if (now - MIN (drops[i].time_seconds, now) >= grace_seconds)
      expired = MAX (expired, drops[i].generation);

  for (guint i = 0; i < history->stored->len; i++) {
    guint64 generation = g_array_index (history->stored, guint64, i);
    if (generation <= expired && i < history->first_kept)
      g_ptr_array_add (sweep->names, stoker_manifest_path (generation));
    else
      g_array_append_val (sweep->generations, generation);
  }
  /* The last marker stays, to refuse a slow committer of a number that is free again. */
  for (guint i = 0; i < history->drops->len; i++)
    if (drops[i].generation < expired)
      g_ptr_array_add (sweep->names, stoker_drop_path (&drops[i]));
  for (guint i = 0; i < history->names->len; i++)
    if (is_of_past_generation (history->names->pdata[i], history))
      g_ptr_array_add (sweep->names, g_strconcat ("manifests/", history->names->pdata[i], NULL));
}

static gboolean
delete_unneeded (Compaction *compaction, guint64 grace_seconds, GError **error)
{
  StokerIo *io = compaction->io;
  g_autoptr (StokerHistory) history = stoker_history_read (io, error);
  if (!history)
    return FALSE;
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  g_autoptr (GArray) generations = g_array_new (FALSE, FALSE, sizeof (guint64));
  g_autoptr (GHashTable) needed = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  Sweep sweep = { compaction, names, generations, .needed = needed };
  /* A listing may miss what was committed while it ran. */
  history->newest = MIN (history->newest, compaction->generation);
  plan_sweep (&sweep, history, grace_seconds);
  if (!stoker_parallel (generations->len, MIN (io->threads, 4), note_needs, &sweep, error)
      || !stoker_parallel (names->len, io->threads, remove_in_manifests, &sweep, error))
    return FALSE;

  g_ptr_array_set_size (names, 0);
  if (!stoker_io_check (io, io->ops->list (io, "blocks", names), "blocks", "cannot list", error))
    return FALSE;
  for (guint i = names->len; i-- > 0;)
    if (!is_of_past_generation (names->pdata[i], history) || g_hash_table_contains (needed, names->pdata[i]))
      g_ptr_array_remove_index_fast (names, i);
  return stoker_parallel (names->len, io->threads, remove_in_blocks, &sweep, error);
}

char *
stoker_store_compact (StokerStore *store, uint64_t keep, uint64_t grace_seconds, GError **error)
{
  g_autoptr (json_t) dropped = json_array ();
  Compaction compaction = { store, store->io, .dropped = dropped };
  if (!rewrite_in_turn (&compaction, error) || (keep && !drop_generations (&compaction, keep, error))
      || !delete_unneeded (&compaction, grace_seconds, error))
    return NULL;
  g_autoptr (json_t) report =
      json_pack ("{sIsIsOsI}", "generation", (json_int_t)compaction.generation, "rewritten_bytes",
                 (json_int_t)compaction.rewritten_bytes, "dropped_generations", dropped, "removed_files",
                 (json_int_t)compaction.removed);
  return stoker_json_dump (report);
}
