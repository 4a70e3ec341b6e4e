#include "daemon/reads/bucket-open.h"

#include "cache/prefetch/prefetch.h"
#include "cache/source/permits.h"
#include "daemon/reads/reads-private.h"

#include <semaphore.h>

#define LARGEST_FETCHED (8 * STOKER_MIB) /* a larger file is in no large set, so its version is recent */

typedef struct {
  StokerRead read;
  sem_t ended;
  int result;
} FirstRead;

static void
will_wait (StokerRead *read)
{
}

static void
on_done (StokerRead *read, const guint8 *bytes, int result)
{
  FirstRead *first = (FirstRead *)read;
  first->result = result;
  sem_post (&first->ended);
}

/* Makes the request that the first read would. The kernel retries an open that finds the object replaced, but
 * never a read. */
static int
fetch_first_chunk (const StokerRequest *request, const StokerCall *call, StokerFile *file)
{
  StokerCache *cache = request->vfs->cache;
  FirstRead first = { .read = { .file = file,
                                .call = *call,
                                .size = MIN (file->info.content.size, STOKER_CHUNK_SIZE),
                                .will_wait = will_wait,
                                .done = on_done } };
  stoker_prefetcher_prepare_read (stoker_cache_prefetcher (cache), &first.read, request->caller);
  sem_init (&first.ended, 0, 0);
  stoker_fetch (stoker_cache_fetcher (cache), &first.read);
  while (sem_wait (&first.ended) != 0)
    continue;
  sem_destroy (&first.ended);
  return first.result;
}

static int
check_permit (StokerVfs *vfs, const StokerCall *call, const char *path)
{
  StokerSource *source = stoker_cache_source (vfs->cache);
  int result = stoker_source_permit (source, NULL, path);
  if (result != -EAGAIN || !call)
    return result;
  gint64 began_at = stoker_now ();
  result = stoker_source_permit (source, call, path);
  if (result == 0)
    stoker_check_costs_note (stoker_reads_of (vfs)->check_costs, path, stoker_now () - began_at);
  return result;
}

/* The bucket itself refuses what has to be fetched from it, so only other bytes need a permit. */
int
stoker_bucket_open_check (const StokerRequest *request, const StokerCall *call, const char *path,
                          const StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  StokerFetcher *fetcher = stoker_cache_fetcher (vfs->cache);
  stoker_index_renew_soon (stoker_cache_index (vfs->cache), path);
  gboolean is_cold = !node->has_pages && !stoker_fetcher_has_any (fetcher, &node->content);
  int result = 0;
  if (is_cold && node->content.size && node->content.size <= LARGEST_FETCHED) {
    g_autoptr (StokerFile) file = stoker_file_of (vfs, node);
    result = file->is_columnar ? 0 : call ? fetch_first_chunk (request, call, file) : -EAGAIN;
  }
  if (result == 0 && (!is_cold || stoker_fetcher_is_joined (fetcher)))
    result = check_permit (vfs, call, path);

  StokerFound found;
  if (result == 0 && stoker_index_peek (stoker_cache_index (vfs->cache), path, &found))
    stoker_backing_offer_attr (vfs, node->id, &found.attr);
  return result;
}
