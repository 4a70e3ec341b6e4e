#include "lib/base/parallel.h"
#include "lib/store/handle.h"
#include "lib/store/snapshot.h"

#define MAX_MARKER (64 * STOKER_KIB)

static const char marker[] =
    "{\"format\":\"stoker-store\",\"version\":" G_STRINGIFY (STOKER_STORE_VERSION) "}\n";

static gboolean
check_marker (StokerIo *io, const char *text, gsize size, GError **error)
{
  /* Its writer is still at it, or died. Manifests carry the version too. */
  if (!size)
    return TRUE;
  gsize skipped = g_str_has_prefix (text, "\xef\xbb\xbf") ? 3 : 0;
  g_autofree char *subject = g_build_filename (io->name, STOKER_STORE_MARKER, NULL);
  g_autoptr (json_t) root =
      stoker_json_parse (text + skipped, size - skipped, 16, STOKER_ERROR_DAMAGED, subject, error);
  if (!root || !stoker_check_version (root, subject, error))
    return FALSE;
  return !g_strcmp0 (stoker_json_c_string (json_object_get (root, "format")), "stoker-store")
         || stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "is not the marker of a tensor store");
}

static gboolean
check_room (StokerIo *io, GError **error)
{
  /* The store's own names may be those of a first commit that is under way. */
  static const char *const harmless[] = { STOKER_STORE_MARKER, "blocks", "manifests", "lost+found", NULL };
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  int result = io->ops->list (io, "", names);
  if (result != -ENOENT && !stoker_io_check (io, result, "", "cannot make a store here", error))
    return FALSE;
  for (guint i = 0; i < names->len; i++)
    if (*(char *)names->pdata[i] != '.' && !g_strv_contains (harmless, names->pdata[i]))
      return stoker_io_fail (io, error, STOKER_ERROR_FAILED, "",
                             "is not a tensor store, and is not empty: it holds '%s'",
                             (char *)names->pdata[i]);
  return TRUE;
}

static gboolean
check_store (StokerIo *io, unsigned flags, gboolean *marked, GError **error)
{
  g_autoptr (GError) failure = NULL;
  gsize size = 0;
  g_autofree char *text = stoker_io_load (io, STOKER_STORE_MARKER, MAX_MARKER, &size, &failure);
  *marked = text != NULL;
  if (text) {
    guint64 cost = stoker_json_cost ((StokerJsonText){ text, size });
    gboolean has_room = stoker_io_reserve (io, cost, STOKER_STORE_MARKER, error);
    gboolean is_sound = has_room && check_marker (io, text, size, error);
    stoker_io_unreserve (io, size + (has_room ? cost : 0));
    return is_sound;
  }
  if (failure->code != STOKER_ERROR_NOT_FOUND) {
    g_propagate_error (error, g_steal_pointer (&failure));
    return FALSE;
  }
  if (flags & STOKER_STORE_CREATE)
    return check_room (io, error);
  return stoker_io_fail (io, error, STOKER_ERROR_NOT_FOUND, "",
                         "not a tensor store: there is no " STOKER_STORE_MARKER);
}

StokerStore *
stoker_store_open_io (StokerIo *io, unsigned flags, GError **error)
{
  gboolean marked = FALSE;
  if (!check_store (io, flags, &marked, error))
    return NULL;
  StokerStore *store = g_new0 (StokerStore, 1);
  store->io = stoker_io_ref (io);
  store->lacks_marker = !marked;
  return store;
}

StokerStore *
stoker_store_open (const char *path, unsigned flags, GError **error)
{
  if (!path || !*path) {
    stoker_fail (error, STOKER_ERROR_USAGE, "store", "the path is empty");
    return NULL;
  }
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  return stoker_store_open_io (io, flags, error);
}

void
stoker_store_close (StokerStore *store)
{
  if (!store)
    return;
  stoker_store_wait_idle (store);
  stoker_manifest_unref (store->known);
  g_clear_pointer (&store->holdings, g_hash_table_unref);
  stoker_io_unref (store->io);
  g_free (store);
}

StokerIo *
stoker_store_io (StokerStore *store)
{
  return store->io;
}

static gboolean
make_directory (StokerIo *io, const char *path, GError **error)
{
  int result = io->ops->mkdir (io, path);
  return result == -EEXIST || stoker_io_check (io, result, path, "cannot create", error);
}

static gboolean
make_rest (gsize index, void *data, GError **error)
{
  const struct {
    StokerIo *io;
    void *marker;
  } *making = data;
  StokerIo *io = making->io;
  if (index > 0)
    return make_directory (io, index == 1 ? "blocks" : "manifests", error);
  ssize_t result = making->marker ? io->ops->write (io, making->marker, marker, sizeof marker - 1, 0) : 0;
  if (making->marker && result >= 0)
    result = io->ops->sync (io, making->marker);
  return stoker_io_check (io, result, STOKER_STORE_MARKER, "cannot write", error);
}

gboolean
stoker_store_make (StokerStore *store, GError **error)
{
  StokerIo *io = store->io;
  struct {
    StokerIo *io;
    void *marker;
  } making = { io, NULL };
  if (!make_directory (io, "", error))
    return FALSE;
  /* The marker comes first, because a mount tells by it that these writes must not be held back. */
  int result = io->ops->open (io, STOKER_STORE_MARKER, STOKER_IO_CREATE, &making.marker);
  if (result != -EEXIST && !stoker_io_check (io, result, STOKER_STORE_MARKER, "cannot create", error))
    return FALSE;
  gboolean made = stoker_parallel (3, io->threads, make_rest, &making, error);
  if (making.marker)
    io->ops->close (io, making.marker);
  if (made)
    store->lacks_marker = FALSE;
  return made;
}

/* ---- Turns and the base ---- */

static void
wait_idle_locked (StokerStore *store)
{
  while (store->persisting == getpid ())
    pthread_cond_wait (&store->idle, &store->lock);
}

void
stoker_store_wait_idle (StokerStore *store)
{
  STOKER_LOCK_GUARD (&store->lock);
  wait_idle_locked (store);
}

void
stoker_store_take_turn (StokerStore *store)
{
  STOKER_LOCK_GUARD (&store->lock);
  wait_idle_locked (store);
  store->persisting = getpid ();
}

void
stoker_store_end_turn (StokerStore *store)
{
  STOKER_LOCK_GUARD (&store->lock);
  store->persisting = 0;
  pthread_cond_broadcast (&store->idle);
}

uint64_t
stoker_store_base (StokerStore *store)
{
  STOKER_LOCK_GUARD (&store->lock);
  return store->base;
}

void
stoker_store_set_base (StokerStore *store, uint64_t generation)
{
  STOKER_LOCK_GUARD (&store->lock);
  store->base = generation;
}

void
stoker_store_adopt (StokerStore *store, StokerManifest *manifest)
{
  g_autoptr (StokerManifest) former = NULL;
  STOKER_LOCK_GUARD (&store->lock);
  former = store->known;
  store->known = stoker_manifest_ref (manifest);
  store->base = manifest->generation;
}

StokerManifest *
stoker_store_known (StokerStore *store, guint64 generation)
{
  STOKER_LOCK_GUARD (&store->lock);
  return store->known && store->known->generation == generation ? stoker_manifest_ref (store->known) : NULL;
}

StokerManifest *
stoker_store_manifest (StokerStore *store, guint64 generation, GError **error)
{
  g_autoptr (StokerManifest) known = stoker_store_known (store, generation);
  if (known && !known->is_abridged && stoker_manifest_is_stored (store->io, known) > 0)
    return g_steal_pointer (&known);
  return stoker_manifest_load (store->io, generation, error);
}

void
stoker_store_set_progress (StokerStore *store, StokerProgress progress, void *data)
{
  STOKER_LOCK_GUARD (&store->lock);
  wait_idle_locked (store);
  store->progress = progress;
  store->progress_data = data;
}

void
stoker_meter_add (StokerMeter *meter, guint64 bytes)
{
  STOKER_LOCK_GUARD (&meter->lock);
  meter->done += bytes;
  if (meter->store->progress)
    meter->store->progress (meter->done, meter->total, meter->store->progress_data);
}

/* ---- Reading ---- */

bool
stoker_store_generations (StokerStore *store, uint64_t **generations, size_t *count, GError **error)
{
  g_autoptr (StokerHistory) history = stoker_history_read (store->io, error);
  if (!history)
    return false;
  g_array_remove_range (history->stored, 0, history->first_kept);
  *generations = g_array_steal (history->stored, count);
  return true;
}

static gboolean
choose_generation (StokerIo *io, guint64 *generation, GError **error)
{
  g_autoptr (StokerHistory) history = stoker_history_read (io, error);
  if (!history)
    return FALSE;
  if (!history->newest)
    return stoker_io_fail (io, error, STOKER_ERROR_NOT_FOUND, "", "the store has no generation yet");
  if (!*generation)
    *generation = history->newest;
  for (guint i = history->first_kept; i < history->stored->len; i++)
    if (g_array_index (history->stored, guint64, i) == *generation)
      return TRUE;
  return stoker_io_fail (io, error, STOKER_ERROR_NOT_FOUND, "",
                         "no generation %" G_GUINT64_FORMAT "; the oldest is %" G_GUINT64_FORMAT
                         " and the newest %" G_GUINT64_FORMAT,
                         *generation, g_array_index (history->stored, guint64, history->first_kept),
                         history->newest);
}

StokerSnapshot *
stoker_snapshot_open (StokerStore *store, uint64_t generation, GError **error)
{
  if (!generation)
    stoker_store_wait_idle (store);
  if (!choose_generation (store->io, &generation, error))
    return NULL;
  g_autoptr (StokerManifest) manifest = stoker_store_manifest (store, generation, error);
  return manifest ? stoker_snapshot_new (store->io, manifest) : NULL;
}

bool
stoker_store_restore (StokerStore *store, StokerSnapshot *snapshot, const StokerTensorRead *reads,
                      size_t count, GError **error)
{
  if (!stoker_snapshot_read (snapshot, reads, count, error))
    return false;
  /* Or a persist that is still running would make itself the base afterwards. */
  stoker_store_wait_idle (store);
  stoker_store_adopt (store, snapshot->manifest);
  return true;
}
