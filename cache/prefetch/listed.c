/* A job that reads a subset of a tree looks like one that reads all of it. But a list of its files, or the
 * links that lead to them, tell the two apart. Their paths are in a Bloom filter, with all bits of one in the
 * same word. */
#include "cache/prefetch/prefetch-private.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define WORDS ((gsize)1 << 18)
#define CAPACITY (8 * WORDS)
#define READER_SLOTS 256
#define MAX_SHARD_LINKS 4096

typedef struct {
  guint32 reader;
  char *path, *target;
} LastLink;

struct StokerListed {
  atomic_ullong *words; /* takes no memory until it is written */
  atomic_uint count, generation;
  atomic_bool has_links;

  pthread_mutex_t lock; /* innermost; guards the rest */
  LastLink last_links[READER_SLOTS];
  GHashTable *shard_links; /* a blob's path -> the path of a link to it that names a shard */
};

StokerListed *
stoker_listed_new (void)
{
  StokerListed *listed = g_new0 (StokerListed, 1);
  listed->words = g_new0 (atomic_ullong, WORDS);
  listed->shard_links = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);
  return listed;
}

static atomic_ullong *
locate (const StokerListed *listed, StokerListedBy by, const char *path, guint64 *bits)
{
  guint64 hash = stoker_hash (path, strlen (path), by);
  *bits = 1ULL << (hash >> 58) | 1ULL << (hash >> 52 & 63) | 1ULL << (hash >> 46 & 63)
          | 1ULL << (hash >> 40 & 63);
  return &listed->words[hash % WORDS];
}

static void
add (StokerListed *listed, StokerListedBy by, const char *path)
{
  guint64 bits = 0;
  atomic_ullong *word = locate (listed, by, path, &bits);
  if ((atomic_fetch_or (word, bits) & bits) == bits || ++listed->count % CAPACITY)
    return;
  for (gsize i = 0; i < WORDS; i++)
    listed->words[i] = 0;
}

gboolean
stoker_listed_has (const StokerListed *listed, StokerListedBy by, const char *path)
{
  guint64 bits = 0;
  if (!listed->count)
    return FALSE;
  const atomic_ullong *word = locate (listed, by, path, &bits);
  return (*word & bits) == bits;
}

guint
stoker_listed_generation (const StokerListed *listed)
{
  return listed->generation;
}

void
stoker_listed_add_files (StokerListed *listed, const StokerGathered *files)
{
  for (guint i = 0; i < files->files->len; i++)
    add (listed, STOKER_LISTED_BY_USER, g_array_index (files->files, StokerFileInfo, i).path);
  listed->generation++;
}

void
stoker_listed_add_link (StokerListed *listed, const char *path, const char *target, guint32 reader)
{
  add (listed, STOKER_LISTED_BY_LINK, target);
  if (!reader)
    return;
  listed->has_links = TRUE;
  STOKER_LOCK_GUARD (&listed->lock);
  LastLink *last = &listed->last_links[reader % READER_SLOTS];
  g_free (last->path);
  g_free (last->target);
  *last = (LastLink){ reader, g_strdup (path), g_strdup (target) };

  if (!strstr (stoker_path_name (path), "-of-"))
    return;
  if (g_hash_table_size (listed->shard_links) >= MAX_SHARD_LINKS)
    g_hash_table_remove_all (listed->shard_links);
  g_hash_table_insert (listed->shard_links, g_strdup (target), g_strdup (path));
}

char *
stoker_listed_link_to (StokerListed *listed, const char *path, guint32 reader)
{
  if (!listed->has_links)
    return NULL;
  STOKER_LOCK_GUARD (&listed->lock);
  const LastLink *last = &listed->last_links[reader % READER_SLOTS];
  return last->target && last->reader == reader && g_str_equal (last->target, path) ? g_strdup (last->path)
                                                                                    : NULL;
}

char *
stoker_listed_shard_name (StokerListed *listed, const char *path)
{
  STOKER_LOCK_GUARD (&listed->lock);
  const char *link = g_hash_table_lookup (listed->shard_links, path);
  return g_strdup (link ? link : path);
}
