#include "cache/cache.h"

#include "cache/prefetch/replay.h"
#include "cache/source/permits.h"
#include "lib/base/hash.h"
#include "lib/base/pools.h"

#define SAMPLE_SIZE 512
#define DRAIN_TIMEOUT (5 * STOKER_SECOND) /* for bytes that have come, but are not stored yet */
#define PROBED_MOUNT "probed mount"
#define PERMITS "permits 1"

/* Never changes once made. */
struct StokerCache {
  StokerCacheSettings settings;
  StokerFreshness freshness;
  StokerStats stats;
  StokerSource *source;
  StokerChunks *chunks;
  StokerPeers *peers;
  StokerIndex *index;
  StokerResolver *resolver;
  StokerWalkAhead *walk_ahead;
  StokerGrants *grants; /* NULL without allow_other */
  StokerFiles *files;
  StokerThrottle *throttle;
  StokerFetcher *fetcher;
  StokerPrefetcher *prefetcher;
};

const StokerCacheSettings *
stoker_cache_settings (const StokerCache *cache)
{
  return &cache->settings;
}

const StokerFreshness *
stoker_cache_freshness (const StokerCache *cache)
{
  return &cache->freshness;
}

void
stoker_cache_trust_until (StokerCache *cache, gint64 until)
{
  cache->freshness.trusted_until = until;
}

StokerStats *
stoker_cache_stats (StokerCache *cache)
{
  return &cache->stats;
}

StokerSource *
stoker_cache_source (const StokerCache *cache)
{
  return cache->source;
}

StokerChunks *
stoker_cache_chunks (const StokerCache *cache)
{
  return cache->chunks;
}

StokerPeers *
stoker_cache_peers (const StokerCache *cache)
{
  return cache->peers;
}

StokerIndex *
stoker_cache_index (const StokerCache *cache)
{
  return cache->index;
}

StokerResolver *
stoker_cache_resolver (const StokerCache *cache)
{
  return cache->resolver;
}

StokerWalkAhead *
stoker_cache_walk_ahead (const StokerCache *cache)
{
  return cache->walk_ahead;
}

StokerGrants *
stoker_cache_grants (const StokerCache *cache)
{
  return cache->grants;
}

StokerFiles *
stoker_cache_files (const StokerCache *cache)
{
  return cache->files;
}

StokerThrottle *
stoker_cache_throttle (const StokerCache *cache)
{
  return cache->throttle;
}

StokerFetcher *
stoker_cache_fetcher (const StokerCache *cache)
{
  return cache->fetcher;
}

StokerPrefetcher *
stoker_cache_prefetcher (const StokerCache *cache)
{
  return cache->prefetcher;
}

/* In the background, because the mount does not wait for the catalog. */
static void
load_habits (void *data)
{
  StokerCache *cache = data;
  g_autoptr (GBytes) note = stoker_chunks_load_note (cache->chunks, PROBED_MOUNT);
  g_autofree char *mount = note ? g_strndup (g_bytes_get_data (note, NULL), g_bytes_get_size (note)) : NULL;
  if (mount)
    stoker_source_skip_probe (cache->source, mount);

  /* The note is taken away, or after a crash it would bring back permits that a refusal has voided. */
  g_autoptr (GBytes) permits = stoker_chunks_load_note (cache->chunks, PERMITS);
  if (permits)
    stoker_chunks_save_note (cache->chunks, PERMITS, NULL);
  stoker_source_restore_permits (cache->source, permits);
}

void
stoker_cache_close (StokerCache *cache)
{
  stoker_fetcher_drain (cache->fetcher, stoker_now () + DRAIN_TIMEOUT);
  g_autofree char *mount = stoker_source_probed_mount (cache->source);
  g_autoptr (GBytes) note = mount ? g_bytes_new (mount, strlen (mount)) : NULL;
  if (note)
    stoker_chunks_save_note (cache->chunks, PROBED_MOUNT, note);
  g_autoptr (GBytes) permits = stoker_source_save_permits (cache->source);
  if (permits && g_bytes_get_size (permits))
    stoker_chunks_save_note (cache->chunks, PERMITS, permits);
  stoker_replay_save_histories (cache->prefetcher);
  stoker_chunks_close (cache->chunks);
}

static char *
load_link (void *chunks, const StokerContent *link)
{
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (link->size);
  if (!stoker_chunks_read (chunks, link, 0, 1, buffer, &(StokerEvictionHint){ .set = STOKER_SET_FAVOURED }))
    return NULL;
  return g_strndup ((const char *)buffer, link->size);
}

static void
save_link (void *chunks, const StokerContent *link, const char *target)
{
  stoker_chunks_put (chunks, link, 0, (const guint8 *)target, link->size,
                     &(StokerAdmission){ .hint.set = STOKER_SET_FAVOURED, .delivered = TRUE });
}

static StokerPrefetcher *
new_prefetcher (StokerCache *cache)
{
  const StokerCacheSettings *settings = &cache->settings;
  return stoker_prefetcher_new (&(StokerPrefetchParts){ .enabled = settings->prefetch,
                                                        .disabled = settings->disabled,
                                                        .sees_opens = settings->sees_opens,
                                                        .threads = settings->fetchers,
                                                        .memory_limit = settings->memory_limit,
                                                        .idle_timeout = settings->idle_timeout,
                                                        .freshness = &cache->freshness,
                                                        .source = cache->source,
                                                        .index = cache->index,
                                                        .resolver = cache->resolver,
                                                        .grants = cache->grants,
                                                        .chunks = cache->chunks,
                                                        .files = cache->files,
                                                        .fetcher = cache->fetcher,
                                                        .throttle = cache->throttle,
                                                        .kernel = &settings->page_cache,
                                                        .stats = &cache->stats });
}

/* What is in flight takes memory, so where that is short, calls get smaller before they get few. */
static StokerThrottle *
new_throttle (const StokerSource *source, const StokerCacheSettings *settings)
{
  enum { FEWEST_CALLS = 8 };
  guint64 call = stoker_source_best_read_size (source), memory = settings->memory_limit;
  guint64 window = call > STOKER_CHUNK_SIZE ? MIN (memory / 4, settings->fetchers * call)
                                            : MIN (memory / 16, 64 * STOKER_MIB);
  StokerThrottle *throttle = stoker_throttle_new (settings->bandwidth, window);
  while (call > STOKER_CHUNK_SIZE && call > memory / 4 / FEWEST_CALLS)
    call /= 2;
  if (call > STOKER_CHUNK_SIZE)
    stoker_throttle_set_largest_call (throttle, call);
  return throttle;
}

static void
lend_to_index (void *chunks, gsize size)
{
  stoker_chunks_lend_memory (chunks, size);
}

StokerCache *
stoker_cache_new (StokerSource *source, const StokerCacheSettings *settings)
{
  StokerCache *cache = g_new0 (StokerCache, 1);
  cache->settings = *settings;
  cache->freshness = (StokerFreshness){ settings->ttl,
                                        settings->read_only,
                                        settings->immutable,
                                        (const char *const *)settings->stable,
                                        stoker_source_lacks_ctime (source),
                                        0 };
  cache->source = source;
  stoker_source_configure (source, &cache->freshness, settings->source_timeout);
  cache->chunks =
      stoker_chunks_new (settings->disks, settings->disk_count, settings->memory_limit, &cache->stats);
  cache->peers = stoker_peers_new ();
  cache->index =
      stoker_index_new (source, &cache->freshness, settings->class_rules,
                        (StokerIndexMemory){ settings->memory_limit / 2, lend_to_index, cache->chunks });
  cache->resolver =
      stoker_resolver_new (source, cache->index, (StokerLinkStore){ load_link, save_link, cache->chunks });
  cache->walk_ahead = stoker_walk_ahead_new (cache->index);
  cache->grants = settings->allow_other ? stoker_grants_new (cache->index) : NULL;
  cache->files = stoker_files_new (settings->max_open_files, settings->idle_timeout);
  cache->throttle = new_throttle (source, settings);
  cache->fetcher =
      stoker_fetcher_new (source, cache->chunks, cache->throttle, &cache->settings.page_cache, &cache->stats);
  stoker_fetcher_join (cache->fetcher, &(StokerFetcherPeers){ cache->peers, &cache->freshness, cache->index,
                                                              cache->files, settings->bandwidth != 0 });
  cache->prefetcher = new_prefetcher (cache);
  stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), load_habits, cache);
  return cache;
}

void
stoker_cache_read (StokerCache *cache, StokerRead *read, guint32 reader)
{
  stoker_prefetcher_note_read (cache->prefetcher, read, reader);
  stoker_fetch (cache->fetcher, read);
}

StokerClass
stoker_cache_class_by_head (const StokerCache *cache, const StokerFileInfo *file, const guint8 *head,
                            gsize size)
{
  if (file->klass == STOKER_CLASS_DATASET || file->klass == STOKER_CLASS_TENSOR
      || file->klass == STOKER_CLASS_ENVIRONMENT)
    return file->klass; /* its place among its siblings has decided */
  return stoker_classify (
      cache->settings.class_rules,
      &(StokerFileFacts){ .path = file->path, .size = file->content.size, .head = head, .head_size = size });
}

static void
learn_from_head_locked (StokerCache *cache, StokerFile *file, const guint8 *head, gsize size)
{
  StokerClass klass = stoker_cache_class_by_head (cache, &file->info, head, size);
  stoker_files_reclassify (cache->files, file->klass, klass);
  file->klass = klass;
  StokerFileFacts facts = { .path = file->info.path, .head = head, .head_size = size };
  if (file->info.content.size > STOKER_CHUNK_SIZE && stoker_is_columnar (&facts))
    file->is_columnar = TRUE;
  if (stoker_is_library (&facts))
    file->is_library = TRUE;
}

void
stoker_cache_note_served (StokerCache *cache, const StokerRead *read, const guint8 *bytes)
{
  StokerFile *file = read->file;
  gsize sampled = MIN (read->size, SAMPLE_SIZE), skipped = read->size - sampled;

  STOKER_LOCK_GUARD (&file->lock);
  *(read->waited ? &file->miss_bytes : &file->hit_bytes) += read->size;
  file->last_served =
      (StokerSample){ read->offset + skipped, sampled, stoker_hash (bytes + skipped, sampled, 0) };
  if (!file->first_served.size)
    file->first_served = (StokerSample){ read->offset, sampled, stoker_hash (bytes, sampled, 0) };
  if (read->offset == 0)
    learn_from_head_locked (cache, file, bytes, read->size);
}

gssize
stoker_cache_read_through (StokerCache *cache, const StokerCall *call, const char *path,
                           StokerSourceFile *backing, const StokerAttr *attr, guint64 offset, gsize size,
                           guint8 **buffer)
{
  g_autoptr (StokerSourceFile) opened = NULL;
  int result = backing ? 0 : stoker_source_open (cache->source, call, path, &opened);
  if (result < 0)
    return result == -ENOENT ? -ESTALE : result;
  StokerAttr now = backing ? *attr : stoker_source_file_version (opened)->attr;
  if (!stoker_attr_same_file (&now, attr) || now.size < attr->size)
    return -ESTALE;

  gsize lead = offset % STOKER_BLOCK;
  size = MIN (size, now.size - MIN (offset, now.size));
  *buffer = stoker_buffer_new (lead + size);
  gssize got = size ? stoker_source_file_read (backing ? backing : opened, call, *buffer, lead + size,
                                               lead + size, offset - lead)
                    : 0;
  if (got < 0)
    return got;
  cache->stats.source_read += got;
  return !size || (gsize)got >= lead + size ? (gssize)size : -ESTALE;
}

void
stoker_cache_forget (StokerCache *cache, const StokerContent *content)
{
  stoker_files_forget (cache->files, content->id);
  stoker_fetcher_drop (cache->fetcher, content);
}

guint64
stoker_cache_discard (StokerCache *cache, const StokerContent *content, gint64 deadline)
{
  stoker_files_forget (cache->files, content->id);
  stoker_fetch_await (cache->fetcher, content, 0, content->size, deadline);
  return stoker_fetcher_drop (cache->fetcher, content);
}
