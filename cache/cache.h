/* The read path, put together: source, index, open files, chunks, fetcher and prefetcher.
 *
 * It knows files by path and version, and nothing of FUSE. It lasts as long as the process, because a
 * thread may be stuck in a call to a dead server. Any thread. */
#pragma once

#include "cache/index/walk-ahead.h"
#include "cache/peer/peers.h"
#include "cache/prefetch/prefetch.h"

typedef struct {
  const StokerCacheDisk *disks; /* none for memory only */
  guint disk_count;
  StokerCacheDir *dir; /* of the first of them, which has the journal; or NULL */
  guint64 disk_limit;  /* likewise */
  guint64 memory_limit, bandwidth;
  gint64 ttl, source_timeout, idle_timeout;
  guint fetchers, max_open_files;
  gboolean read_only, immutable, allow_other, prefetch;
  gboolean sees_opens;
  guint disabled;
  const GArray *class_rules;
  GStrv stable; /* paths in the source */
  StokerPageCache page_cache;
} StokerCacheSettings;

typedef struct StokerCache StokerCache;

StokerCache *stoker_cache_new (StokerSource *source, const StokerCacheSettings *settings);

/* Sets the freshness's trusted_until. */
void stoker_cache_trust_until (StokerCache *cache, gint64 until);

/* Its parts, which never change. */
const StokerCacheSettings *stoker_cache_settings (const StokerCache *cache);
const StokerFreshness *stoker_cache_freshness (const StokerCache *cache);
StokerStats *stoker_cache_stats (StokerCache *cache);
StokerSource *stoker_cache_source (const StokerCache *cache);
StokerChunks *stoker_cache_chunks (const StokerCache *cache);
StokerPeers *stoker_cache_peers (const StokerCache *cache);
StokerIndex *stoker_cache_index (const StokerCache *cache);
StokerResolver *stoker_cache_resolver (const StokerCache *cache);
StokerWalkAhead *stoker_cache_walk_ahead (const StokerCache *cache);
StokerGrants *stoker_cache_grants (const StokerCache *cache); /* NULL without allow_other */
StokerFiles *stoker_cache_files (const StokerCache *cache);
StokerThrottle *stoker_cache_throttle (const StokerCache *cache);
StokerFetcher *stoker_cache_fetcher (const StokerCache *cache);
StokerPrefetcher *stoker_cache_prefetcher (const StokerCache *cache);

/* Stores what is on its way and what has been learnt of the share, and closes the chunk store. */
void stoker_cache_close (StokerCache *cache);

/* Shows the read to the prefetcher, and serves it as stoker_fetch() does. The caller fills in its
 * file, call, offset, size and callbacks. @reader is a thread ID. */
void stoker_cache_read (StokerCache *cache, StokerRead *read, guint32 reader);
/* For the read's callback to call with the bytes that it passes on. */
void stoker_cache_note_served (StokerCache *cache, const StokerRead *read, const guint8 *bytes);
/* The file's class, given its first bytes too. */
StokerClass stoker_cache_class_by_head (const StokerCache *cache, const StokerFileInfo *file,
                                        const guint8 *head, gsize size);

/* Reads the file as it is now, past the cache, provided that it is the same file as @attr and no shorter.
 * Goes by @backing if there is one. Returns the bytes read, in a buffer that starts at the block of @offset,
 * or a negative errno. Blocks. */
gssize stoker_cache_read_through (StokerCache *cache, const StokerCall *call, const char *path,
                                  StokerSourceFile *backing, const StokerAttr *attr, guint64 offset,
                                  gsize size, guint8 **buffer);

/* This version has gone from the source. */
void stoker_cache_forget (StokerCache *cache, const StokerContent *content);
/* This version is to be fetched anew, so what is on its way is waited for first. Returns the bytes dropped.
 */
guint64 stoker_cache_discard (StokerCache *cache, const StokerContent *content, gint64 deadline);
