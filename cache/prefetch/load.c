#include "cache/prefetch/load.h"

#include "cache/prefetch/prefetch.h"

typedef struct {
  StokerCache *cache;
  const StokerLoad *load;
} Pusher;

StokerAdmission
stoker_keep_for (const StokerCache *cache, StokerClass klass, const StokerEvictionHint *claim)
{
  const StokerClassTraits *traits = stoker_class_traits (klass);
  return (StokerAdmission){
    .hint = *claim,
    .compress = traits->compressible && !(cache->settings.disabled & STOKER_RESPONSE_COMPRESSION),
    .transient = !traits->on_disk && !claim->forced,
  };
}

static gboolean
push (void *data, StokerFile *file, guint64 offset, const guint8 *bytes, gsize size)
{
  const Pusher *pusher = data;
  const StokerPageCache *kernel = &pusher->cache->settings.page_cache;
  if (!kernel->push (kernel->data, &file->info, offset, bytes, size))
    return FALSE;
  pusher->cache->stats.pushed += size;
  if (pusher->load->dataset && offset % STOKER_CHUNK_SIZE == 0)
    stoker_prefetcher_note_push (pusher->cache->prefetcher, pusher->load->dataset, &file->info,
                                 offset / STOKER_CHUNK_SIZE);
  return TRUE;
}

static gsize
push_cached (Pusher *pusher, StokerFile *file, guint64 chunk, guint32 wanted)
{
  const StokerContent *content = &file->info.content;
  guint64 start = chunk * STOKER_CHUNK_SIZE;
  gsize chunk_size = MIN (content->size - start, STOKER_CHUNK_SIZE), pushed = 0;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (chunk_size);
  StokerEvictionHint claim = pusher->load->claim;
  claim.prefetched = FALSE;

  guint32 found = wanted
                  & stoker_chunks_read (pusher->cache->chunks, content, chunk * STOKER_CHUNK_UNITS, wanted,
                                        buffer, &claim);
  while (found) {
    guint first = g_bit_nth_lsf (found, -1), count = __builtin_ctz (~(found >> first));
    gsize from = first * STOKER_UNIT_SIZE, size = MIN (count * STOKER_UNIT_SIZE, chunk_size - from);
    pushed += push (pusher, file, start + from, buffer + from, size) ? size : 0;
    found &= ~stoker_unit_mask (first, count);
  }
  return pushed;
}

static guint32
units_of_chunk (const StokerContent *content, guint64 chunk)
{
  guint64 left = content->size - MIN (chunk * STOKER_CHUNK_SIZE, content->size);
  return stoker_unit_mask (0, stoker_div_up (MIN (left, STOKER_CHUNK_SIZE), STOKER_UNIT_SIZE));
}

gboolean
stoker_load_is_cached (StokerCache *cache, const StokerContent *content, guint64 chunk)
{
  return stoker_chunks_present (cache->chunks, content, chunk * STOKER_CHUNK_UNITS, STOKER_CHUNK_UNITS)
         == units_of_chunk (content, chunk);
}

gssize
stoker_load_units (StokerCache *cache, StokerFile *file, const StokerLoad *load, guint64 chunk,
                   guint32 wanted)
{
  const StokerContent *content = &file->info.content;
  const StokerPageCache *kernel = &cache->settings.page_cache;
  Pusher pusher = { cache, load };
  StokerEvictionHint claim = load->claim;
  claim.prefetched = !claim.forced;
  gboolean may_push = load->push && !(cache->settings.disabled & STOKER_RESPONSE_PUSH);
  gsize pushed = 0;

  wanted &= units_of_chunk (content, chunk);
  guint32 cached =
      wanted & stoker_chunks_present (cache->chunks, content, chunk * STOKER_CHUNK_UNITS, STOKER_CHUNK_UNITS);
  if (cached) {
    gint64 read_at = stoker_chunks_touch (cache->chunks, content, chunk, &claim);
    if (may_push && (!load->pushed_since || read_at < load->pushed_since)
        && kernel->knows (kernel->data, &file->info))
      pushed = push_cached (&pusher, file, chunk, cached);
  }

  StokerCall call =
      load->retry ? stoker_source_call (cache->source, load->creds) : (StokerCall){ .creds = load->creds };
  StokerAdmission keep = stoker_keep_for (cache, file->info.klass, &claim);
  keep.delivered = claim.forced;
  gssize fetched =
      stoker_fetch_ahead (cache->fetcher, file, &call, chunk, wanted, &keep, may_push ? push : NULL, &pusher);
  if (fetched <= 0)
    return fetched < 0 ? fetched : (gssize)pushed;
  STOKER_LOCK_GUARD (&file->lock);
  file->prefetched_bytes += fetched;
  return fetched + (gssize)pushed;
}

void
stoker_load_introduce (StokerCache *cache, const StokerFileInfo *info)
{
  const StokerPageCache *kernel = &cache->settings.page_cache;
  if (!(cache->settings.disabled & STOKER_RESPONSE_PUSH) && !kernel->knows (kernel->data, info))
    kernel->introduce (kernel->data, info->path);
}

gssize
stoker_load_file (StokerCache *cache, const StokerFileInfo *info, const StokerLoad *load, guint64 limit)
{
  g_autoptr (StokerFile) file = stoker_file_new (info);
  gboolean earns_grant = cache->grants && load->creds && stoker_creds_can_assume ();
  guint64 token =
      earns_grant ? stoker_grants_token (cache->grants, load->creds, info->path, info->content.id) : 0;
  gssize moved = 0;
  if (load->push)
    stoker_load_introduce (cache, info);

  for (guint64 chunk = 0; chunk * STOKER_CHUNK_SIZE < MIN (info->content.size, limit); chunk++) {
    gssize result = stoker_load_units (cache, file, load, chunk, G_MAXUINT32);
    if (result < 0)
      return result;
    moved += result;
  }
  if (earns_grant && file->prefetched_bytes) /* so the source has let this user open it */
    stoker_grants_add (cache->grants, token);
  return moved;
}

guint
stoker_load_depth (const StokerCache *cache, gboolean cached)
{
  static atomic_uint processors;
  if (!processors)
    processors = g_get_num_processors ();
  return MIN (cache->settings.fetchers, cached ? CLAMP (2 * processors, 8, 32) : G_MAXUINT);
}
