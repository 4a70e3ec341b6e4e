/* A source file as the owner of a read-ahead, and the way from one shard of a model to the next. */
#include "cache/prefetch/readahead-private.h"

static gboolean
is_cached (StokerPrefetcher *prefetcher, void *owner, guint64 offset, guint64 size)
{
  const StokerFile *file = owner;
  return stoker_piece_is_cached (prefetcher, &file->info.content, offset, size);
}

static StokerLoaded
load_range (StokerPrefetcher *prefetcher, void *owner, const StokerLoad *load, guint64 offset, guint64 size)
{
  return stoker_load_range (prefetcher, owner, load, offset, size);
}

static void *
ref_file (void *file)
{
  return stoker_file_ref (file);
}

static void
unref_file (void *file)
{
  stoker_file_unref (file);
}

StokerReadahead *
stoker_readahead_of (StokerPrefetcher *prefetcher, StokerFile *file)
{
  static const StokerTargetOps ops = { ref_file, unref_file, is_cached, load_range };
  void *known = file->readahead;
  if (known)
    return known;
  g_autofree StokerReadahead *self = stoker_readahead_new (prefetcher, &ops, file, file->info.content.size);
  self->info = &file->info;
  self->piece_size = stoker_piece_size (prefetcher);
  return atomic_compare_exchange_strong (&file->readahead, &known, self) ? g_steal_pointer (&self) : known;
}

/* Where a shard stands in the chain that began with the one that is being read. */
typedef struct {
  StokerSequel sequel;
  StokerPrefetcher *prefetcher;
  char *first_name;
  guint step;
  guint64 cache_left, ram_left;
} Chain;

static void
free_chain (StokerSequel *sequel)
{
  g_autofree Chain *chain = (Chain *)sequel;
  g_free (chain->first_name);
}

/* The chain that goes on after a shard of @size. */
static StokerSequel *
link_after (Chain chain, guint64 size)
{
  chain.first_name = g_strdup (chain.first_name);
  chain.cache_left -= MIN (size, chain.cache_left);
  chain.ram_left -= MIN (size, chain.ram_left);
  return g_memdup2 (&chain, sizeof chain);
}

/* Returns FALSE for a shard that has been fetched already. */
static gboolean
start_shard (const Chain *chain, const StokerFileInfo *info, StokerPrefetchJob *job, StokerLoad load)
{
  g_autoptr (StokerFile) file = stoker_files_add (chain->prefetcher->parts.files, info);
  StokerReadahead *self = stoker_readahead_of (chain->prefetcher, file);
  stoker_introduce (chain->prefetcher, info);
  STOKER_LOCK_GUARD (&self->lock);
  if (self->wholes)
    return FALSE;
  load.push = info->content.size <= chain->ram_left;
  stoker_whole_start_locked (self, job, &load, TRUE, link_after (*chain, info->content.size));
  return TRUE;
}

static void
start_next_shard (StokerSequel *sequel, StokerPrefetchJob *job, const StokerLoad *load)
{
  Chain *chain = (Chain *)sequel;
  for (gboolean is_over = FALSE; !is_over;) {
    StokerWalked shard = { .path = stoker_shard_sibling (chain->first_name, ++chain->step),
                           .found.bare = TRUE };
    StokerFileInfo info;
    is_over = !shard.path || !stoker_walked_resolve (chain->prefetcher, &shard, load->creds, &info)
              || info.content.size > chain->cache_left || start_shard (chain, &info, job, *load);
    stoker_walked_clear (&shard);
  }
}

StokerSequel *
stoker_other_shards (StokerPrefetcher *prefetcher, const StokerFileInfo *file,
                     const StokerEvictionHint *eviction)
{
  g_autofree char *name = stoker_listed_shard_name (prefetcher->listed, file->path);
  /* Each rank of a distributed checkpoint reads its own shard alone. */
  if (!strstr (name, "-of-") || g_str_has_suffix (name, ".distcp"))
    return NULL;
  return link_after ((Chain){ .sequel = { start_next_shard, free_chain },
                              .prefetcher = prefetcher,
                              .first_name = name,
                              .cache_left = stoker_chunks_room (prefetcher->parts.chunks, eviction).reach,
                              .ram_left = stoker_push_budget (prefetcher) },
                     file->content.size);
}
