/* A commit in one call, in the foreground or the background. */
#include "lib/base/box.h"
#include "lib/base/thread.h"
#include "lib/store/commit-private.h"
#include "lib/store/dirty.h"

#include <signal.h>

static guint64
persist_in_turn (StokerStore *store, const StokerTensorWrite *writes, gsize count, const char *extra,
                 unsigned flags, GError **error)
{
  g_autoptr (GError) failure = NULL;
  g_autoptr (StokerCommit) commit = stoker_commit_begin_in_turn (store, flags, &failure);
  guint64 generation = 0;
  if (commit && stoker_commit_set_extra (commit, extra, &failure)
      && stoker_commit_write (commit, writes, count, &failure))
    generation = stoker_commit_finish (commit, &failure);
  if (generation)
    return generation;

  /* The caller may have forgotten which rows were dirty. A stale base needs no such guard. */
  if (failure->code != STOKER_ERROR_USAGE && failure->code != STOKER_ERROR_CONFLICT)
    stoker_store_set_base (store, 0);
  g_propagate_error (error, g_steal_pointer (&failure));
  return 0;
}

uint64_t
stoker_store_persist (StokerStore *store, const StokerTensorWrite *writes, size_t count, const char *extra,
                      unsigned flags, GError **error)
{
  stoker_store_take_turn (store);
  guint64 generation = persist_in_turn (store, writes, count, extra, flags, error);
  stoker_store_end_turn (store);
  return generation;
}

/* The caller and the thread each hold a reference. */
struct StokerPending {
  StokerStore *store; /* the thread holds its turn, which keeps it open */
  StokerTensorWrite *writes;
  gsize count;
  GPtrArray *owners; /* the writes that own their memory; a tied one borrows its twin's */
  char *extra;
  unsigned flags;

  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t changed;
  gboolean ended;
  guint64 generation;
  GError *error;
};

static void
free_copies (StokerPending *pending)
{
  g_clear_pointer (&pending->owners, g_ptr_array_unref);
  for (gsize i = 0; i < pending->count; i++)
    stoker_tensor_clear (&pending->writes[i].tensor);
  pending->count = 0;
  g_clear_pointer (&pending->writes, g_free);
  g_clear_pointer (&pending->extra, g_free);
}

static void
clear_pending (void *data)
{
  StokerPending *pending = data;
  free_copies (pending);
  g_clear_error (&pending->error);
}

void
stoker_pending_free (StokerPending *pending)
{
  if (pending)
    stoker_box_release (pending, clear_pending);
}

static gboolean
copy_writes (StokerPending *pending, const StokerTensorWrite *writes, gsize count, GError **error)
{
  const StokerTensorWrite *delta = stoker_writes_first_delta (writes, count);
  guint64 generation = stoker_store_base (pending->store);
  if (delta && !generation)
    return stoker_refuse_baseless (delta->tensor.name, error);
  g_autoptr (StokerManifest) base = stoker_store_known (pending->store, generation);
  if (delta && !base && !(base = stoker_manifest_load (pending->store->io, generation, error)))
    return FALSE;
  if (!stoker_writes_check (writes, count, base, error))
    return FALSE;

  g_autoptr (GHashTable) by_address = g_hash_table_new (NULL, NULL);
  pending->writes = g_new0 (StokerTensorWrite, count);
  pending->count = count;
  for (gsize i = 0; i < count; i++) {
    const StokerTensorWrite *write = &writes[i], *twin = g_hash_table_lookup (by_address, write->data);
    StokerTensorWrite *copy = &pending->writes[i];
    if (write->mode == STOKER_WRITE_WHOLE && twin && twin->size == write->size) {
      *copy = (StokerTensorWrite){ stoker_tensor_copy (&write->tensor), twin->data, .size = twin->size };
      continue;
    }
    g_ptr_array_add (pending->owners, copy);
    if (!stoker_write_copy (write, base ? stoker_manifest_find (base, write->tensor.name) : NULL, copy,
                            error))
      return FALSE;
    if (write->mode == STOKER_WRITE_WHOLE)
      g_hash_table_insert (by_address, (void *)write->data, copy);
  }
  return TRUE;
}

static void *
run_pending (void *data)
{
  StokerPending *pending = data;
  GError *error = NULL;
  guint64 generation = persist_in_turn (pending->store, pending->writes, pending->count, pending->extra,
                                        pending->flags, &error);
  free_copies (pending);
  {
    STOKER_LOCK_GUARD (&pending->lock);
    pending->generation = generation;
    pending->error = error;
    pending->ended = TRUE;
    pthread_cond_broadcast (&pending->changed);
  }
  stoker_store_end_turn (pending->store);
  stoker_pending_free (pending);
  return NULL;
}

/* The thread blocks every signal, which leaves them to the program's own threads. */
static gboolean
start_thread (StokerPending *pending, GError **error)
{
  sigset_t all, former;
  pthread_t thread;
  sigfillset (&all);
  pthread_sigmask (SIG_SETMASK, &all, &former);
  int failure = stoker_thread_try_start (&thread, NULL, run_pending, stoker_box_acquire (pending));
  pthread_sigmask (SIG_SETMASK, &former, NULL);
  if (!failure) {
    pthread_detach (thread);
    return TRUE;
  }
  stoker_pending_free (pending);
  return stoker_fail_errno (error, pending->store->io->name, "cannot start a thread", failure);
}

StokerPending *
stoker_store_persist_start (StokerStore *store, const StokerTensorWrite *writes, size_t count,
                            const char *extra, unsigned flags, GError **error)
{
  g_autoptr (json_t) members = stoker_parse_extra (extra, error);
  if (!members)
    return NULL;
  StokerPending *pending = stoker_box_new (StokerPending);
  pending->store = store;
  pending->owners = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_write_clear);
  pending->extra = g_strdup (extra);
  pending->flags = flags;

  stoker_store_take_turn (store);
  if (copy_writes (pending, writes, count, error) && start_thread (pending, error))
    return pending;
  stoker_store_end_turn (store);
  stoker_pending_free (pending);
  return NULL;
}

bool
stoker_pending_wait (StokerPending *pending, int64_t timeout_ms)
{
  gboolean limited = timeout_ms >= 0 && timeout_ms < STOKER_FOREVER / STOKER_MS;
  gint64 deadline = limited ? stoker_now () + timeout_ms * STOKER_MS : STOKER_FOREVER;
  STOKER_LOCK_GUARD (&pending->lock);
  while (!pending->ended && stoker_wait_until (&pending->changed, &pending->lock, deadline))
    continue;
  return pending->ended;
}

uint64_t
stoker_pending_result (StokerPending *pending, GError **error)
{
  stoker_pending_wait (pending, -1);
  if (pending->error)
    g_propagate_error (error, g_error_copy (pending->error));
  return pending->generation;
}
