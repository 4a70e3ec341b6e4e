#include "lib/store/commit-private.h"
#include "lib/store/dirty.h"

#include <sys/random.h>

StokerCommit *
stoker_commit_new (StokerDraft *draft)
{
  StokerCommit *commit = g_new0 (StokerCommit, 1);
  commit->draft = draft;
  commit->next = stoker_manifest_new (draft->generation);
  commit->changes = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  commit->appenders = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_appender_free);
  commit->slices = json_object ();
  return commit;
}

void
stoker_commit_free (StokerCommit *commit)
{
  if (!commit)
    return;
  StokerDraft *draft = commit->draft;
  g_ptr_array_unref (commit->appenders);
  if (draft->started && !commit->keeps_files)
    stoker_draft_discard (draft);
  /* The caller may have forgotten which rows were dirty. */
  if (draft->started && !commit->finished && !commit->joined)
    stoker_store_set_base (draft->store, 0);

  stoker_draft_free (draft);
  stoker_manifest_unref (commit->base);
  stoker_manifest_unref (commit->next);
  g_hash_table_unref (commit->changes);
  json_decref (commit->slices);
  g_free (commit);
}

/* Not GLib's generator, which a forked child would repeat. */
static guint64
random_token (void)
{
  guint64 token = (guint64)g_get_real_time () << 22 ^ getpid ();
  TEMP_FAILURE_RETRY (getrandom (&token, sizeof token, 0));
  return token;
}

static gboolean
load_base (StokerCommit *commit, guint64 generation, gboolean replace, GError **error)
{
  StokerStore *store = commit->draft->store;
  g_autoptr (GError) failure = NULL;
  g_autoptr (StokerManifest) known = stoker_store_known (store, generation);
  commit->base = stoker_store_manifest (store, generation, &failure);
  if (!commit->base) {
    if (replace && failure->code == STOKER_ERROR_DAMAGED)
      return TRUE;
    g_propagate_error (error, g_steal_pointer (&failure));
    return FALSE;
  }
  /* The store was made anew, and has reached the same number. */
  if (known && known->id != commit->base->id)
    commit->handle_base = 0;
  if (replace)
    return TRUE;

  for (guint i = 0; i < commit->base->entries->len; i++)
    stoker_manifest_put (commit->next, stoker_entry_ref (commit->base->entries->pdata[i]));
  stoker_manifest_take_over_extra (commit->next, commit->base);
  return TRUE;
}

StokerCommit *
stoker_commit_begin_in_turn (StokerStore *store, unsigned flags, GError **error)
{
  g_autoptr (StokerHistory) history = stoker_history_read (store->io, error);
  if (!history)
    return NULL;
  guint64 generation = MAX (history->newest, history->dropped) + 1;
  g_autoptr (StokerCommit) commit =
      stoker_commit_new (stoker_draft_new (store, generation, random_token (), 0, !history->newest));
  commit->handle_base = stoker_store_base (store);
  if (history->newest && !load_base (commit, history->newest, (flags & STOKER_PERSIST_REPLACE) != 0, error))
    return NULL;
  return g_steal_pointer (&commit);
}

StokerCommit *
stoker_commit_begin (StokerStore *store, unsigned flags, GError **error)
{
  stoker_store_wait_idle (store);
  return stoker_commit_begin_in_turn (store, flags, error);
}

gboolean
stoker_refuse_baseless (const char *name, GError **error)
{
  return stoker_fail (
      error, STOKER_ERROR_CONFLICT, name ? name : "tensor",
      "a delta has no base: this handle has restored or committed nothing, or its last persist "
      "failed; restore, or persist it whole");
}

gboolean
stoker_commit_check_base (StokerCommit *commit, const char *name, GError **error)
{
  const StokerManifest *newest = commit->base;
  if (!newest || !commit->handle_base)
    return stoker_refuse_baseless (name, error);
  return (commit->handle_base >= newest->same_since && commit->handle_base <= newest->generation)
         || stoker_fail (error, STOKER_ERROR_CONFLICT, name ? name : "tensor",
                         "the base of its delta, generation %" G_GUINT64_FORMAT
                         ", is stale: the newest is %" G_GUINT64_FORMAT "; restore, or persist it whole",
                         commit->handle_base, newest->generation);
}

gboolean
stoker_commit_claim (StokerCommit *commit, const char *name, StokerChange change, GError **error)
{
  StokerChange former = GPOINTER_TO_INT (g_hash_table_lookup (commit->changes, name));
  if (former && (former != change || change != STOKER_CHANGE_SLICES))
    return stoker_fail (error, STOKER_ERROR_USAGE, name, "is given twice");
  g_hash_table_insert (commit->changes, g_strdup (name), GINT_TO_POINTER (change));
  return TRUE;
}

/* A joined commit leaves staleness to the one that merges it. */
static gboolean
prepare_deltas (StokerCommit *commit, const char *name, GError **error)
{
  if (!commit->joined)
    return stoker_commit_check_base (commit, name, error);
  if (!commit->handle_base)
    return stoker_refuse_baseless (name, error);
  if (!commit->base)
    commit->base = stoker_store_manifest (commit->draft->store, commit->draft->generation - 1, error);
  return commit->base != NULL;
}

static gboolean
write_delta (StokerCommit *commit, const StokerTensorWrite *write, GError **error)
{
  if (!stoker_draft_start (commit->draft, error))
    return FALSE;
  StokerEntry *entry = stoker_write_delta (write, stoker_manifest_find (commit->base, write->tensor.name),
                                           stoker_draft_deltas (commit->draft), error);
  if (entry)
    stoker_manifest_put (commit->next, entry);
  return entry != NULL;
}

gboolean
stoker_commit_write (StokerCommit *commit, const StokerTensorWrite *writes, gsize count, GError **error)
{
  const StokerTensorWrite *delta = stoker_writes_first_delta (writes, count);
  if ((delta && !prepare_deltas (commit, delta->tensor.name, error))
      || !stoker_writes_check (writes, count, commit->base, error))
    return FALSE;

  g_autofree StokerTensor *tensors = g_new (StokerTensor, count);
  g_autofree const void **memory = g_new (const void *, count);
  gsize wholes = 0;
  for (const StokerTensorWrite *write = writes; count && write < writes + count; write++) {
    StokerChange change = stoker_write_is_delta (write)       ? STOKER_CHANGE_DELTA
                          : write->mode == STOKER_WRITE_WHOLE ? STOKER_CHANGE_WHOLE
                                                              : STOKER_CHANGE_REMOVE;
    if (!stoker_commit_claim (commit, write->tensor.name, change, error)
        || (change == STOKER_CHANGE_DELTA && !write_delta (commit, write, error)))
      return FALSE;
    if (change == STOKER_CHANGE_WHOLE) {
      tensors[wholes] = write->tensor;
      memory[wholes++] = write->data;
    }
  }
  return !wholes
         || stoker_write_wholes (commit->draft, tensors, wholes, &(StokerSupply){ .memory = memory },
                                 commit->next, error);
}

gboolean
stoker_commit_pull (StokerCommit *commit, const StokerTensor *tensors, gsize count, StokerPull pull,
                    void *data, GError **error)
{
  for (gsize i = 0; i < count; i++)
    if (!stoker_tensor_check (&tensors[i], STOKER_ERROR_USAGE, error)
        || !stoker_commit_claim (commit, tensors[i].name, STOKER_CHANGE_WHOLE, error))
      return FALSE;
  return stoker_write_wholes (commit->draft, tensors, count, &(StokerSupply){ NULL, pull, data },
                              commit->next, error);
}

void
stoker_commit_set_member (StokerCommit *commit, const char *key, json_t *value)
{
  g_assert (!commit->next->extra_text);
  if (value)
    json_object_set_new (commit->next->extra, key, value);
  else
    json_object_del (commit->next->extra, key);
}

json_t *
stoker_parse_extra (const char *extra, GError **error)
{
  if (extra && strlen (extra) > STOKER_MAX_MANIFEST / 2) {
    stoker_fail (error, STOKER_ERROR_USAGE, "extra", "larger than %d MiB",
                 (int)(STOKER_MAX_MANIFEST / 2 / STOKER_MIB));
    return NULL;
  }
  return extra ? stoker_json_parse (extra, strlen (extra), STOKER_MAX_EXTRA_DEPTH, STOKER_ERROR_USAGE,
                                    "extra", error)
               : json_object ();
}

gboolean
stoker_commit_set_extra (StokerCommit *commit, const char *extra, GError **error)
{
  g_autoptr (json_t) members = stoker_parse_extra (extra, error);
  const char *key = NULL;
  json_t *value = NULL;
  json_object_foreach (members, key, value)
    stoker_commit_set_member (commit, key, json_is_null (value) ? NULL : json_incref (value));
  return members != NULL;
}

static gboolean
is_removal (void *name, void *change, void *data)
{
  return GPOINTER_TO_INT (change) == STOKER_CHANGE_REMOVE;
}

static void
apply_removals (StokerCommit *commit)
{
  if (!g_hash_table_find (commit->changes, is_removal, NULL))
    return;
  g_autoptr (StokerManifest) all = commit->next;
  commit->next = stoker_manifest_new (all->generation);
  stoker_manifest_take_over_extra (commit->next, all);
  for (guint i = 0; i < all->entries->len; i++) {
    StokerEntry *entry = all->entries->pdata[i];
    if (!is_removal (NULL, g_hash_table_lookup (commit->changes, entry->tensor.name), NULL))
      stoker_manifest_put (commit->next, stoker_entry_ref (entry));
  }
}

guint64
stoker_commit_finish (StokerCommit *commit, GError **error)
{
  g_assert (!commit->joined && !commit->finished);
  if (!stoker_commit_end_appenders (commit, error) || !stoker_commit_join_slices (commit, error)
      || !stoker_commit_shorten_chains (commit, error))
    return 0;
  apply_removals (commit);
  commit->next->time = g_get_real_time ();
  if (!stoker_draft_publish (commit->draft, commit->next, &commit->keeps_files, error))
    return 0;
  commit->finished = TRUE;
  stoker_store_adopt (commit->draft->store, commit->next);
  return commit->next->generation;
}
