/* Patterns are told in the view, where the reader makes them, and not in the files that it is made of: there
 * a stream is scattered over blocks and deltas, and a shard would be taken for the start of a whole tensor.
 * What is fetched ahead is put together and pushed into the kernel, as a real file's bytes are. */
#include "daemon/vfs/notify.h"
#include "daemon/views/read.h"

typedef struct {
  StokerCachedIo *io;
  StokerRanges *ranges;
  StokerPriority priority;
  StokerLoaded loaded;
} Loader;

static void
load_need (const char *path, guint64 offset, guint64 size, void *data)
{
  Loader *loader = data;
  g_autoptr (StokerFile) file = NULL;
  if (!loader->loaded.error)
    loader->loaded.error = stoker_cached_io_find (loader->io, path, &file);
  if (loader->loaded.error)
    return;
  StokerLoaded loaded = stoker_ranges_load (loader->ranges, file, offset, size, loader->priority);
  loader->loaded.error = loaded.error;
  loader->loaded.fetched += loaded.fetched;
}

/* Failures are left for the reader to meet. */
static StokerLoaded
load_range (StokerPrefetcher *prefetcher, void *owner, const StokerLoad *load, guint64 offset, guint64 size)
{
  StokerViewFile *file = owner;
  StokerViewVersion *version = file->place.version;
  StokerVfs *vfs = version->io->vfs;
  g_auto (StokerIoContext) context = { 0 };
  stoker_io_context_begin (&context, vfs, &(StokerCall){ .creds = load->creds }, &load->eviction, FALSE);
  version->used_at = stoker_now ();
  Loader loader = { version->io, context.ranges, load->priority, { 0 } };
  if (!stoker_view_needs (file->view, offset, size, load_need, &loader, NULL))
    return (StokerLoaded){ .error = -EIO };
  file->seems_cached = !loader.loaded.fetched;
  if (loader.loaded.error || !load->push || size <= load->unpushed)
    return loader.loaded;

  offset += load->unpushed;
  size -= load->unpushed;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (size);
  if (!stoker_view_read (file->view, offset, size, buffer, NULL))
    return (StokerLoaded){ .error = -EIO };
  loader.loaded.pushed = stoker_notify_store (vfs->notifier, file->node, offset, buffer, size) ? size : 0;
  stoker_cache_stats (vfs->cache)->pushed += loader.loaded.pushed;
  return loader.loaded;
}

/* Whether a range is cached shows only in loading it, so it is taken to be like the last. */
static gboolean
is_cached (StokerPrefetcher *prefetcher, void *owner, guint64 offset, guint64 size)
{
  return ((const StokerViewFile *)owner)->seems_cached;
}

static void *
ref_file (void *file)
{
  return stoker_view_file_ref (file);
}

static void
unref_file (void *file)
{
  stoker_view_file_unref (file);
}

static StokerReadahead *
readahead_of (StokerViewFile *file, StokerPrefetcher *prefetcher)
{
  static const StokerTargetOps ops = { ref_file, unref_file, is_cached, load_range };
  STOKER_LOCK_GUARD (&file->lock);
  if (!file->readahead)
    file->readahead = stoker_readahead_new (prefetcher, &ops, file, file->size);
  return file->readahead;
}

void
stoker_view_look_ahead (StokerViewFile *file, const StokerRequest *request, guint64 offset, gsize size)
{
  /* A push would overwrite what a writer has put in the kernel's pages. */
  StokerAccess access = { .offset = offset,
                          .size = size,
                          .reader = request->caller,
                          .creds = request->creds,
                          .klass = file->is_model ? STOKER_CLASS_MODEL : STOKER_CLASS_TENSOR,
                          .may_push = !file->draft };
  StokerEvictionHint eviction = stoker_view_file_hint (file);
  stoker_readahead_note (readahead_of (file, stoker_cache_prefetcher (request->vfs->cache)), &access,
                         &eviction);
}
