#include "lib/store/commit-private.h"
#include "lib/store/input.h"

/* What several imports tell of their files adds up. */
static void
add_extra (StokerCommit *commit, json_t *extra)
{
  const char *key = NULL;
  json_t *value = NULL;
  json_object_foreach (extra, key, value) {
    json_t *former = json_object_get (commit->next->extra, key), *sum = json_deep_copy (value);
    if (g_str_equal (key, "metadata") || g_str_equal (key, "bigfile"))
      json_object_update_missing (sum, former);
    stoker_commit_set_member (commit, key, sum);
  }
}

uint64_t
stoker_store_import (StokerStore *store, const char *const *paths, GError **error)
{
  g_autoptr (StokerInput) input = stoker_input_open (paths, error);
  if (!input)
    return 0;
  gsize count = 0;
  const StokerTensor *tensors = stoker_input_tensors (input, &count);
  guint64 generation = 0;

  stoker_store_take_turn (store);
  StokerCommit *commit = stoker_commit_begin_in_turn (store, 0, error);
  if (commit && stoker_commit_pull (commit, tensors, count, stoker_input_pull, input, error)) {
    add_extra (commit, stoker_input_extra (input));
    generation = stoker_commit_finish (commit, error);
  }
  stoker_commit_free (commit);
  /* The caller's memory does not hold what was imported. */
  if (generation)
    stoker_store_set_base (store, 0);
  stoker_store_end_turn (store);
  return generation;
}
