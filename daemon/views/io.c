#include "daemon/views/io.h"

#include "daemon/views/budget.h"
#include "lib/base/path.h"

static _Thread_local StokerIoContext *current;

void
stoker_io_context_begin (StokerIoContext *context, StokerVfs *vfs, const StokerCall *call,
                         const StokerEvictionHint *hint, gboolean is_waiting)
{
  g_assert (!current);
  *context =
      (StokerIoContext){ .call = *call, .ranges = stoker_ranges_new (vfs->cache, call, hint, is_waiting) };
  current = context;
}

void
stoker_io_context_end (StokerIoContext *context)
{
  if (!context->ranges)
    return;
  g_clear_pointer (&context->ranges, stoker_ranges_free);
  current = NULL;
}

/* A commit must see the source as it is now. */
static void
begin_own_context (StokerCachedIo *self, StokerIoContext *context)
{
  if (!self->commits)
    return;
  StokerCall call = stoker_source_call (stoker_cache_source (self->vfs->cache), self->creds);
  stoker_io_context_begin (context, self->vfs, &call, &(StokerEvictionHint){ .set = STOKER_SET_GENERAL },
                           FALSE);
  context->since = stoker_now ();
}

static int
note (int result)
{
  if (result < 0)
    current->failure = result;
  return result;
}

/* Versions */

char *
stoker_cached_io_path (StokerCachedIo *io, const char *path)
{
  STOKER_LOCK_GUARD (&io->lock);
  char *now = stoker_nodes_path (io->vfs->nodes, io->dir);
  if (now) {
    g_free (io->dir_path);
    io->dir_path = now;
  }
  return g_build_path ("/", io->dir_path, io->below, path, NULL);
}

void
stoker_cached_io_set_version (StokerCachedIo *io, const char *path, const StokerFound *found)
{
  StokerFound *copy = g_memdup2 (found, sizeof *found);
  copy->checked_at = stoker_now ();
  STOKER_LOCK_GUARD (&io->lock);
  g_hash_table_insert (io->versions, g_strdup (path), copy);
}

void
stoker_cached_io_recheck (StokerCachedIo *io)
{
  io->recheck_since = stoker_now ();
}

gboolean
stoker_cached_io_version (StokerCachedIo *io, const char *path, StokerFound *found)
{
  STOKER_LOCK_GUARD (&io->lock);
  const StokerFound *known = g_hash_table_lookup (io->versions, path);
  if (known)
    *found = *known;
  return known != NULL;
}

/* A manifest may be newer than what the index knows of the files that it names. */
static int
look_up (StokerCachedIo *self, const char *path, gint64 since, StokerFound *found)
{
  StokerIndex *index = stoker_cache_index (self->vfs->cache);
  g_autofree char *on_source = stoker_cached_io_path (self, path);
  gint64 began = stoker_now ();
  int result = stoker_index_lookup (index, &current->call, on_source, since, found);
  if (result == -ENOENT && !since)
    result = stoker_index_lookup (index, &current->call, on_source, began, found);
  return result == 0 && !S_ISREG (found->attr.mode) ? -EINVAL : result;
}

static int
find_version (StokerCachedIo *self, const char *path, StokerFound *found)
{
  gboolean is_known = stoker_cached_io_version (self, path, found);
  if (self->has_fixed_versions || (is_known && found->checked_at > self->recheck_since))
    return is_known ? 0 : -ENOENT;

  StokerFound now;
  int result = look_up (self, path, is_known ? stoker_now () : current->since, &now);
  if (result == 0)
    *found = now;
  else if (!is_known)
    return result;
  stoker_cached_io_set_version (self, path, found);
  return 0;
}

int
stoker_cached_io_find (StokerCachedIo *io, const char *path, StokerFile **file)
{
  StokerFiles *files = stoker_cache_files (io->vfs->cache);
  StokerFound found;
  int result = find_version (io, path, &found);
  if (result < 0)
    return note (result);
  *file = stoker_files_find (files, stoker_attr_content (&found.attr));
  if (!*file) {
    g_autofree char *on_source = stoker_cached_io_path (io, path);
    StokerFileInfo info = stoker_file_info (on_source, &found);
    *file = stoker_files_add (files, &info);
  }
  return 0;
}

/* The library's calls */

/* NOLINTBEGIN(clang-analyzer-core.StackAddressEscape): it does not see the cleanup that ends an I/O context
 */

StokerCachedFile *
stoker_cached_file_new (const char *path, int fd)
{
  gsize size = strlen (path) + 1;
  StokerCachedFile *file = g_malloc (sizeof *file + size);
  file->fd = fd;
  memcpy (file->path, path, size);
  return file;
}

static gint64
size_of (StokerCachedIo *self, const char *path)
{
  g_auto (StokerIoContext) own = { 0 };
  begin_own_context (self, &own);
  StokerFound found = { 0 };
  int result = note (find_version (self, path, &found));
  return result < 0 ? result : (gint64)found.attr.size;
}

static int
open_file (StokerIo *io, const char *path, StokerIoMode mode, void **file)
{
  gint64 size = mode == STOKER_IO_READ ? size_of ((StokerCachedIo *)io, path) : -EROFS;
  if (size >= 0)
    *file = stoker_cached_file_new (path, -1);
  return (int)MIN (size, 0);
}

static gint64
measure_file (StokerIo *io, void *file)
{
  return size_of ((StokerCachedIo *)io, ((StokerCachedFile *)file)->path);
}

static ssize_t
read_version (StokerCachedIo *self, const char *path, void *buffer, gsize size, guint64 offset)
{
  g_autoptr (StokerFile) file = NULL;
  int result = stoker_cached_io_find (self, path, &file);
  if (result < 0)
    return result;
  const StokerContent *content = &file->info.content;
  size = MIN (size, content->size - MIN (offset, content->size));
  result = stoker_ranges_read (current->ranges, file, offset, size, buffer);
  if (result == -ESTALE)
    stoker_files_forget (stoker_cache_files (self->vfs->cache), content->id);
  return result < 0 ? result : (ssize_t)size;
}

/* Perhaps only its path or its ctime is another now. A store's checksums tell whether its bytes are too. */
static ssize_t
read_file (StokerIo *io, void *file, void *buffer, gsize size, guint64 offset)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  const char *path = ((StokerCachedFile *)file)->path;
  g_auto (StokerIoContext) own = { 0 };
  begin_own_context (self, &own);
  ssize_t got = read_version (self, path, buffer, size, offset);
  if (got == -ESTALE) {
    stoker_cached_io_recheck (self);
    got = read_version (self, path, buffer, size, offset);
  }
  return got < 0 ? note ((int)got) : got;
}

static int
close_file (StokerIo *io, void *file)
{
  g_autofree StokerCachedFile *own = file;
  return own->fd < 0 ? 0 : stoker_result (close (own->fd));
}

static int
list_names (StokerIo *io, const char *path, GPtrArray *names)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  g_auto (StokerIoContext) own = { 0 };
  begin_own_context (self, &own);
  g_autofree char *on_source = stoker_cached_io_path (self, path);
  g_autoptr (StokerListing) listing = NULL;
  int result = stoker_index_list (stoker_cache_index (self->vfs->cache), &current->call, on_source,
                                  current->since, STOKER_LIST_NAMES, &listing);
  for (guint32 i = 0; result == 0 && i < listing->count; i++)
    g_ptr_array_add (names, g_strdup (stoker_listing_name (listing, i)));
  return note (result);
}

/* NOLINTEND(clang-analyzer-core.StackAddressEscape) */

static int
reserve (StokerIo *io, gint64 bytes)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  if (!stoker_budget_reserve (stoker_views_of (self->vfs), bytes)) {
    self->was_refused = TRUE;
    return -ENOMEM;
  }
  self->reserved += bytes;
  return 0;
}

static void
clear_io (StokerIo *io)
{
  StokerCachedIo *self = (StokerCachedIo *)io;
  reserve (io, -self->reserved);
  g_hash_table_unref (self->versions);
  pthread_mutex_destroy (&self->lock);
  g_free (self->dir_path);
  g_free (self->below);
}

const StokerIoOps stoker_cached_io_reading = {
  .open = open_file,
  .size = measure_file,
  .read = read_file,
  .close = close_file,
  .list = list_names,
  .clear = clear_io,
  .reserve = reserve,
};

StokerCachedIo *
stoker_cached_io_new (StokerVfs *vfs, guint64 dir, const char *dir_path, const char *below,
                      const StokerIoOps *ops)
{
  g_autofree char *name = g_build_path ("/", vfs->places->mountpoint, dir_path, below, NULL);
  StokerCachedIo *self = stoker_io_new (sizeof *self, ops ? ops : &stoker_cached_io_reading, name, 1);
  *self = (StokerCachedIo){ .io = self->io,
                            .vfs = vfs,
                            .dir = dir,
                            .below = g_strdup (below),
                            .dir_path = g_strdup (dir_path),
                            .versions = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free) };
  return self;
}

void
stoker_cached_io_unref (StokerCachedIo *io)
{
  stoker_io_unref (&io->io);
}
