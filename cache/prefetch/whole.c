#include "cache/prefetch/prefetch.h"
#include "cache/prefetch/responses.h"
#include "cache/prefetch/task.h"
#include "lib/base/path.h"

#define MAX_REMEMBERED_LINKS 4096

struct StokerWholes {
  StokerCache *cache;
  pthread_mutex_t lock;   /* guards these, and the changing part of each Whole */
  GHashTable *under_way;  /* content key -> Whole */
  GHashTable *link_names; /* a blob's path -> the path of a link to it that names a shard */
};

/* Where a shard stands in the chain that began with the one that is being read. */
typedef struct {
  char *first_name; /* NULL if there is no chain */
  guint step;
  guint64 cache_left, ram_left;
} Chain;

typedef struct {
  StokerTask task;
  StokerWholes *wholes;
  StokerFile *file;
  StokerLoad load;
  gboolean is_model;
  Chain chain;
  guint64 chunks;

  guint8 *taken;                /* a byte for each chunk */
  guint64 left, cursor, lowest; /* all below lowest are taken */
  StokerReader reader;
  gboolean ended;
} Whole;

StokerWholes *
stoker_wholes_new (StokerCache *cache)
{
  StokerWholes *wholes = g_new0 (StokerWholes, 1);
  wholes->cache = cache;
  wholes->under_way = g_hash_table_new (g_int64_hash, g_int64_equal);
  wholes->link_names = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);
  return wholes;
}

static void
free_whole (StokerTask *task)
{
  g_autofree Whole *whole = (Whole *)task;
  {
    STOKER_LOCK_GUARD (&whole->wholes->lock);
    g_hash_table_remove (whole->wholes->under_way, &whole->file->info.content.id.key);
  }
  stoker_file_unref (whole->file);
  g_free (whole->chain.first_name);
  g_free (whole->taken);
}

static gboolean step (StokerTask *task);

/* Takes over the name in @chain. */
static void
start (StokerWholes *wholes, StokerFile *file, const StokerLoad *load, gboolean is_model, Chain chain,
       guint64 offset, guint32 reader)
{
  guint64 size = file->info.content.size;
  Whole *whole = NULL;
  {
    STOKER_LOCK_GUARD (&wholes->lock);
    if (g_hash_table_contains (wholes->under_way, &file->info.content.id.key)) {
      g_free (chain.first_name);
      return;
    }
    whole = g_new (Whole, 1);
    *whole = (Whole){ .wholes = wholes,
                      .file = stoker_file_ref (file),
                      .load = *load,
                      .is_model = is_model,
                      .chain = chain,
                      .cursor = offset / STOKER_CHUNK_SIZE,
                      .reader = { reader, stoker_now () } };
    whole->chunks = whole->left = stoker_div_up (size, STOKER_CHUNK_SIZE);
    whole->taken = g_malloc0 (whole->chunks);
    whole->load.push = size <= chain.ram_left;
    whole->chain.cache_left -= MIN (size, chain.cache_left);
    whole->chain.ram_left -= MIN (size, chain.ram_left);
    stoker_task_init (&whole->task, wholes->cache->background, step, free_whole);
    g_hash_table_insert (wholes->under_way, &file->info.content.id.key, whole);
  }
  stoker_task_wake (&whole->task);
  stoker_task_unref (&whole->task);
}

/* A shard that has been read already is passed over, but the chain goes on. */
static void
start_next_shard (const Whole *whole)
{
  StokerCache *cache = whole->wholes->cache;
  StokerCall call = { .creds = whole->load.creds };
  Chain chain = whole->chain;

  for (;;) {
    g_autofree char *name = stoker_shard_sibling (chain.first_name, ++chain.step);
    g_autofree char *path = NULL;
    StokerFound found;
    if (!name || stoker_resolver_resolve (cache->resolver, &call, name, &path, &found) < 0
        || !S_ISREG (found.attr.mode) || found.attr.size > chain.cache_left)
      return;
    StokerFileInfo info = stoker_file_info (path, &found);
    g_autoptr (StokerFile) file = stoker_files_find (cache->files, info.content.id);
    if (file && stoker_load_is_cached (cache, &info.content, info.content.size / 2 / STOKER_CHUNK_SIZE))
      continue;
    g_autoptr (StokerFile) own = stoker_file_new (&info);
    stoker_load_introduce (cache, &info);
    chain.first_name = g_strdup (chain.first_name);
    start (whole->wholes, own, &whole->load, TRUE, chain, 0, 0);
    return;
  }
}

static gboolean
take_chunk (Whole *whole, guint64 *chunk, gboolean *is_last)
{
  STOKER_LOCK_GUARD (&whole->wholes->lock);
  /* Weights are worth having for the next job too. */
  whole->ended |= !whole->left || (!whole->is_model && stoker_reader_is_gone (whole->reader));
  if (whole->ended)
    return FALSE;

  const guint8 *next = memchr (whole->taken + whole->cursor, 0, whole->chunks - whole->cursor);
  if (!next) {
    next = memchr (whole->taken + whole->lowest, 0, whole->chunks - whole->lowest);
    whole->lowest = next - whole->taken;
  }
  *chunk = whole->cursor = next - whole->taken;
  whole->taken[*chunk] = TRUE;
  *is_last = --whole->left == 0;
  return TRUE;
}

static gboolean
step (StokerTask *task)
{
  Whole *whole = (Whole *)task;
  StokerCache *cache = whole->wholes->cache;
  guint64 chunk = 0;
  gboolean is_last = FALSE;
  if (!take_chunk (whole, &chunk, &is_last))
    return FALSE;

  gboolean cached = stoker_load_is_cached (cache, &whole->file->info.content, chunk);
  gboolean fits = cached || whole->is_model
                  || stoker_chunks_has_room (cache->chunks, &whole->load.claim, STOKER_CHUNK_SIZE);
  if (fits)
    stoker_task_spread (task, stoker_load_depth (cache, cached));
  if (is_last && whole->chain.first_name)
    start_next_shard (whole);
  if (fits && stoker_load_units (cache, whole->file, &whole->load, chunk, G_MAXUINT32) >= 0)
    return TRUE;
  STOKER_LOCK_GUARD (&whole->wholes->lock);
  whole->ended = TRUE;
  return FALSE;
}

gboolean
stoker_wholes_steer (StokerWholes *wholes, const StokerFile *file, guint64 offset, guint32 reader)
{
  STOKER_LOCK_GUARD (&wholes->lock);
  Whole *whole = g_hash_table_lookup (wholes->under_way, &file->info.content.id.key);
  if (!whole)
    return FALSE;
  whole->reader = (StokerReader){ reader, stoker_now () };
  whole->cursor = MIN (offset / STOKER_CHUNK_SIZE, whole->chunks - 1);
  return TRUE;
}

static char *
name_as_shard (StokerWholes *wholes, const char *path)
{
  STOKER_LOCK_GUARD (&wholes->lock);
  const char *link = g_hash_table_lookup (wholes->link_names, path);
  path = link ? link : path;
  /* Each rank of a distributed checkpoint reads its own shard alone. */
  return strstr (path, "-of-") && !g_str_has_suffix (path, ".distcp") ? g_strdup (path) : NULL;
}

void
stoker_wholes_start (StokerWholes *wholes, StokerFile *file, const StokerLoad *load, gboolean is_model,
                     guint64 offset, guint32 reader)
{
  StokerCache *cache = wholes->cache;
  Chain chain = {
    .first_name = is_model ? name_as_shard (wholes, file->info.path) : NULL,
    .cache_left = stoker_chunks_reach (cache->chunks, &load->claim),
    .ram_left = stoker_prefetcher_push_budget (cache->prefetcher),
  };
  start (wholes, file, load, is_model, chain, offset, reader);
}

void
stoker_wholes_note_link (StokerWholes *wholes, const char *path, const char *target)
{
  if (*target == '/' || !strstr (stoker_path_name (path), "-of-"))
    return;
  g_autofree char *parent = stoker_path_parent (path);
  g_autofree char *dir = g_strconcat ("/", parent, NULL);
  g_autofree char *blob = g_canonicalize_filename (target, dir);

  STOKER_LOCK_GUARD (&wholes->lock);
  if (g_hash_table_size (wholes->link_names) >= MAX_REMEMBERED_LINKS)
    g_hash_table_remove_all (wholes->link_names);
  g_hash_table_insert (wholes->link_names, g_strdup (blob + 1), g_strdup (path));
}
