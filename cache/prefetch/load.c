#include "cache/prefetch/prefetch-private.h"
#include "cache/source/permits.h"
#include "lib/base/ram.h"

#define RAM_INTERVAL (2 * STOKER_SECOND)
#define BACKOFF_LIFE (10 * STOKER_SECOND)

StokerAdmission
stoker_admission_for (const StokerPrefetcher *prefetcher, StokerClass klass,
                      const StokerEvictionHint *eviction)
{
  const StokerClassTraits *traits = stoker_class_traits (klass);
  return (StokerAdmission){
    .hint = *eviction,
    .compress = traits->compressible && !(prefetcher->parts.disabled & STOKER_RESPONSE_COMPRESSION),
    .transient = !traits->on_disk && !eviction->forced,
  };
}

guint64
stoker_push_budget (StokerPrefetcher *prefetcher)
{
  long long measured_at = prefetcher->ram_measured_at, now = stoker_now ();
  if (now - measured_at > RAM_INTERVAL
      && atomic_compare_exchange_strong (&prefetcher->ram_measured_at, &measured_at, now))
    prefetcher->push_budget = stoker_ram_measure ().available / 2;
  return prefetcher->parts.disabled & STOKER_RESPONSE_PUSH ? 0 : prefetcher->push_budget;
}

/* Pushed bytes count neither way, so where all are pushed the backoff has to lapse. */
void
stoker_update_backoff (StokerPrefetcher *prefetcher, gint64 now)
{
  STOKER_LOCK_GUARD (&prefetcher->score_lock);
  guint64 unpushed = prefetcher->unpushed - prefetcher->scored_unpushed;
  guint64 unused = prefetcher->parts.stats->prefetch_unused - prefetcher->scored_unused;
  prefetcher->scored_unpushed += unpushed;
  prefetcher->scored_unused += unused;
  stoker_score_add (&prefetcher->score, unpushed - MIN (unused, unpushed), unused);
  if (unused || now - prefetcher->scored_at > BACKOFF_LIFE) {
    prefetcher->score.backoff -= !unused && prefetcher->score.backoff;
    prefetcher->scored_at = now;
  }
  prefetcher->backoff = prefetcher->score.backoff;
}

/* Ranges */

/* The units of the chunk at @offset that the range touches. */
static guint32
units_of (const StokerContent *content, guint64 offset, guint64 size)
{
  guint64 end =
      MIN (MIN (offset + size, content->size), (offset / STOKER_CHUNK_SIZE + 1) * STOKER_CHUNK_SIZE);
  guint64 first = offset / STOKER_UNIT_SIZE;
  return end > offset
             ? stoker_unit_mask (first % STOKER_CHUNK_UNITS, stoker_div_up (end, STOKER_UNIT_SIZE) - first)
             : 0;
}

static guint32
cached_units (StokerChunks *chunks, const StokerContent *content, guint64 chunk)
{
  return stoker_chunks_present (chunks, content, chunk * STOKER_CHUNK_UNITS, STOKER_CHUNK_UNITS);
}

gboolean
stoker_range_is_cached (StokerChunks *chunks, const StokerContent *content, guint64 offset, guint64 size)
{
  return !(units_of (content, offset, size) & ~cached_units (chunks, content, offset / STOKER_CHUNK_SIZE));
}

guint64
stoker_piece_size (const StokerPrefetcher *prefetcher)
{
  return stoker_throttle_call_size (prefetcher->parts.throttle, STOKER_PRIORITY_AHEAD);
}

gboolean
stoker_piece_is_cached (StokerPrefetcher *prefetcher, const StokerContent *content, guint64 offset,
                        guint64 size)
{
  guint64 end = MIN (offset + size, stoker_round_up (offset + 1, stoker_piece_size (prefetcher)));
  for (; offset < MIN (end, content->size); offset = stoker_round_up (offset + 1, STOKER_CHUNK_SIZE))
    if (!stoker_range_is_cached (prefetcher->parts.chunks, content, offset, end - offset))
      return FALSE;
  return TRUE;
}

guint64
stoker_load_cost (StokerPrefetcher *prefetcher, const StokerContent *content, StokerRange range,
                  StokerPriority priority)
{
  guint64 size = MIN (range.end, content->size) - range.start;
  if (stoker_piece_is_cached (prefetcher, content, range.start, size))
    return 0;
  return MIN (size, stoker_throttle_call_size (prefetcher->parts.throttle, priority));
}

typedef struct {
  StokerPrefetcher *prefetcher;
  const StokerLoad *load;
  StokerPrefetch prefetch;
  guint64 push_from;
  StokerLoaded loaded;
} Loading;

static gboolean
push (void *data, StokerFile *file, guint64 offset, const guint8 *bytes, gsize size)
{
  Loading *loading = data;
  const StokerPrefetchParts *parts = &loading->prefetcher->parts;
  gsize skipped = MIN (loading->push_from - MIN (offset, loading->push_from), size);
  if (skipped == size
      || !parts->kernel->push (parts->kernel->data, &file->info, offset + skipped, bytes + skipped,
                               size - skipped))
    return FALSE;
  parts->stats->pushed += size - skipped;
  loading->loaded.pushed += size - skipped;
  return !skipped;
}

static void
push_cached (Loading *loading, guint64 chunk, guint32 wanted)
{
  StokerFile *file = loading->prefetch.file;
  const StokerContent *content = &file->info.content;
  guint64 start = chunk * STOKER_CHUNK_SIZE;
  gsize chunk_size = MIN (content->size - start, STOKER_CHUNK_SIZE);
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (chunk_size);

  guint32 found = wanted
                  & stoker_chunks_read (loading->prefetcher->parts.chunks, content,
                                        chunk * STOKER_CHUNK_UNITS, wanted, buffer, &loading->load->eviction);
  while (found) {
    guint first = g_bit_nth_lsf (found, -1), count = __builtin_ctz (~(found >> first));
    gsize from = first * STOKER_UNIT_SIZE;
    push (loading, file, start + from, buffer + from, MIN (count * STOKER_UNIT_SIZE, chunk_size - from));
    found &= ~stoker_unit_mask (first, count);
  }
}

static void
count_fetched (Loading *loading, gssize result)
{
  loading->loaded.error = (int)MIN (result, 0);
  loading->loaded.fetched += MAX (result, 0);
}

/* Returns FALSE if some of the units have to be fetched. */
static gboolean
load_cached (Loading *loading, guint64 chunk, guint32 wanted)
{
  const StokerPrefetchParts *parts = &loading->prefetcher->parts;
  const StokerFileInfo *info = &loading->prefetch.file->info;
  guint32 cached = wanted & cached_units (parts->chunks, &info->content, chunk);
  if (cached) {
    gint64 since = loading->load->pushed_since;
    gint64 read_at =
        stoker_chunks_touch (parts->chunks, &info->content, chunk, &loading->prefetch.admission.hint);
    if (loading->prefetch.offer && (!since || read_at < since)
        && parts->kernel->knows (parts->kernel->data, info))
      push_cached (loading, chunk, cached);
  }
  return wanted == cached;
}

static void
begin_loading (Loading *loading, StokerPrefetcher *prefetcher, StokerFile *file, const StokerLoad *load)
{
  *loading = (Loading){ .prefetcher = prefetcher, .load = load };
  loading->prefetch = (StokerPrefetch){
    .file = file,
    .call = load->retry ? stoker_source_call (prefetcher->parts.source, load->creds)
                        : (StokerCall){ load->creds, 0 },
    .priority = load->priority,
    .admission = stoker_admission_for (prefetcher, file->info.klass, &load->eviction),
    .offer = load->push && !(prefetcher->parts.disabled & STOKER_RESPONSE_PUSH) ? push : NULL,
    .data = loading,
  };
  loading->prefetch.admission.hint.prefetched = !load->eviction.forced;
  loading->prefetch.admission.delivered = load->eviction.forced;
}

static gboolean
load_all_cached (Loading *loading, guint64 offset, guint64 stop)
{
  const StokerContent *content = &loading->prefetch.file->info.content;
  gboolean is_cached = TRUE;
  for (guint64 at = offset; at < stop; at = stoker_round_up (at + 1, STOKER_CHUNK_SIZE))
    is_cached &= load_cached (loading, at / STOKER_CHUNK_SIZE, units_of (content, at, stop - at));
  return is_cached;
}

/* What is being fetched for a joined node is pushed by nobody else. */
static void
fetch_piece (Loading *loading, guint64 offset, guint64 stop)
{
  StokerFetcher *fetcher = loading->prefetcher->parts.fetcher;
  gssize fetched = stoker_fetch_range_ahead (fetcher, &loading->prefetch, offset, stop - offset);
  count_fetched (loading, fetched);
  if (fetched == 0 && loading->prefetch.offer && stoker_fetcher_is_joined (fetcher)
      && stoker_fetch_await (fetcher, &loading->prefetch.file->info.content, offset, stop - offset,
                             stoker_now () + STOKER_SECOND))
    load_all_cached (loading, offset, stop);
}

static void
load_range (Loading *loading, guint64 offset, guint64 size)
{
  const StokerContent *content = &loading->prefetch.file->info.content;
  guint64 end = MIN (offset + size, content->size);
  for (guint64 stop = 0; offset < end && !loading->loaded.error; offset = stop) {
    stop = MIN (stoker_round_up (offset + 1, stoker_piece_size (loading->prefetcher)), end);
    if (!load_all_cached (loading, offset, stop))
      fetch_piece (loading, offset, stop);
  }
}

static StokerLoaded
end_loading (Loading *loading)
{
  StokerFile *file = loading->prefetch.file;
  file->prefetched_bytes += loading->loaded.fetched;
  if (loading->loaded.fetched > loading->loaded.pushed && !loading->load->eviction.forced) {
    loading->prefetcher->unpushed += loading->loaded.fetched - loading->loaded.pushed;
    stoker_update_backoff (loading->prefetcher, stoker_now ());
  }
  return loading->loaded;
}

StokerLoaded
stoker_load_range (StokerPrefetcher *prefetcher, StokerFile *file, const StokerLoad *load, guint64 offset,
                   guint64 size)
{
  Loading loading;
  begin_loading (&loading, prefetcher, file, load);
  loading.push_from = load->unpushed ? offset + load->unpushed : 0;
  load_range (&loading, offset, size);
  return end_loading (&loading);
}

/* Files */

void
stoker_introduce (StokerPrefetcher *prefetcher, const StokerFileInfo *info)
{
  const StokerPageCache *kernel = prefetcher->parts.kernel;
  if (!(prefetcher->parts.disabled & STOKER_RESPONSE_PUSH) && !kernel->knows (kernel->data, info))
    kernel->introduce (kernel->data, info->path);
}

StokerLoaded
stoker_load_file (StokerPrefetcher *prefetcher, const StokerFileInfo *info, const StokerLoad *load,
                  const StokerRangeSet *ranges, gboolean as_slices, guint64 limit)
{
  if (stoker_freshness_ends_at_open (prefetcher->parts.freshness, info->path))
    return (StokerLoaded){ 0 };
  StokerGrants *grants = load->creds && stoker_creds_can_assume () ? prefetcher->parts.grants : NULL;
  guint64 token = grants ? stoker_grants_token (grants, load->creds, info->path, info->content.id) : 0;
  g_autoptr (StokerFile) file = stoker_file_new (info);
  Loading loading;
  begin_loading (&loading, prefetcher, file, load);
  if (load->push)
    stoker_introduce (prefetcher, info);

  for (guint i = 0; i < ranges->count && limit && !loading.loaded.error; i++) {
    guint64 start = ranges->ranges[i].start, size = MIN (ranges->ranges[i].end - start, limit);
    /* Only at the head is it known which very request the kernel will make. */
    if (!as_slices)
      load_range (&loading, start, size);
    else if (start == 0)
      count_fetched (&loading, stoker_fetch_head_ahead (prefetcher->parts.fetcher, &loading.prefetch, size));
    limit -= size;
  }
  if (grants && loading.loaded.fetched && !loading.loaded.error) /* so the source has let this user open it */
    stoker_grants_add (grants, token);
  if (stoker_source_is_bucket (prefetcher->parts.source)
      && stoker_range_is_cached (prefetcher->parts.chunks, &info->content, 0, 1))
    stoker_source_permit_ahead (prefetcher->parts.source, info->path);
  return end_loading (&loading);
}

/* Walks */

void
stoker_walked_clear (StokerWalked *walked)
{
  g_clear_pointer (&walked->path, g_free);
  g_clear_pointer (&walked->resolved, g_free);
}

static gboolean
is_known_file (const StokerWalked *walked)
{
  return !walked->found.bare && S_ISREG (walked->found.attr.mode);
}

guint64
stoker_walked_cost (StokerPrefetcher *prefetcher, const StokerWalked *walked, StokerPriority priority)
{
  if (!is_known_file (walked))
    return STOKER_UNIT_SIZE;
  StokerContent content = stoker_file_info (walked->path, &walked->found).content;
  return stoker_load_cost (prefetcher, &content, (StokerRange){ 0, content.size }, priority);
}

gboolean
stoker_walked_resolve (StokerPrefetcher *prefetcher, StokerWalked *walked, const StokerCreds *creds,
                       StokerFileInfo *info)
{
  if (!is_known_file (walked)
      && stoker_resolver_resolve (prefetcher->parts.resolver, &(StokerCall){ .creds = creds }, walked->path,
                                  &walked->resolved, &walked->found)
             < 0)
    return FALSE;
  if (walked->resolved && g_str_equal (walked->resolved, walked->path))
    g_clear_pointer (&walked->resolved, g_free);
  *info = stoker_file_info (walked->resolved ? walked->resolved : walked->path, &walked->found);
  return S_ISREG (walked->found.attr.mode) && info->content.size;
}
