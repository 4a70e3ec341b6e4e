/* The daemon's steps of `stoker-mpi warm`.
 *
 * Every daemon lists the files itself, so no list travels. It fetches as it would for `stoker warm`, and so
 * from the nodes that it is joined to. */
#include "cache/prefetch/warm.h"
#include "daemon/control/cluster/dialog.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

typedef struct {
  StokerDialog *dialog;
  StokerCache *cache;
  gboolean pin;
  StokerGathered *files;
  GArray *wanted; /* StokerPiece: all that this node is to have */
  guint64 read_before;
} Warm;

static void *
fail_at (const Warm *warm, const char *path, int errnum, GError **error)
{
  g_autofree char *shown = stoker_path_join (warm->dialog->command->vfs->places->mountpoint, path);
  stoker_fail (error, STOKER_ERROR_FAILED, shown, "%s",
               errnum == EXDEV    ? "a link that leaves the source; mount with --follow-symlinks to cache it"
               : errnum == ESTALE ? "it changed while it was read"
                                  : g_strerror (errnum));
  return NULL;
}

static void *
refuse (const Warm *warm, const char *why, GError **error)
{
  stoker_fail (error, STOKER_ERROR_FAILED, warm->dialog->command->vfs->places->mountpoint, "%s", why);
  return NULL;
}

static gsize
piece_size (const Warm *warm, StokerPiece piece)
{
  return stoker_chunk_size (&stoker_piece_file (warm->files, piece)->content, piece.chunk);
}

static gboolean
is_cached (const Warm *warm, StokerPiece piece)
{
  return stoker_range_is_cached (stoker_cache_chunks (warm->cache),
                                 &stoker_piece_file (warm->files, piece)->content,
                                 piece.chunk * STOKER_CHUNK_SIZE, STOKER_CHUNK_SIZE);
}

static json_t *
report (const Warm *warm)
{
  guint64 bytes = 0, missing = 0;
  for (guint i = 0; i < warm->wanted->len; i++) {
    StokerPiece piece = g_array_index (warm->wanted, StokerPiece, i);
    bytes += piece_size (warm, piece);
    missing += is_cached (warm, piece) ? 0 : piece_size (warm, piece);
  }
  return json_pack ("{s:I, s:I, s:I}", "wanted", (json_int_t)bytes, "missing", (json_int_t)missing, "read",
                    (json_int_t)(stoker_cache_stats (warm->cache)->source_read - warm->read_before));
}

/* Survey */

/* Files are dealt out in turn. Too few to go round are each cut into ranges. */
static void
choose_pieces (Warm *warm, guint64 part, guint64 parts)
{
  GArray *files = warm->files->files;
  g_autoptr (GHashTable) chosen = g_hash_table_new (g_int64_hash, g_int64_equal);
  gboolean cuts = files->len < parts;
  for (guint i = 0; i < files->len; i++) {
    StokerFileInfo *file = &g_array_index (files, StokerFileInfo, i);
    if ((!cuts && i % parts != part) || !g_hash_table_add (chosen, &file->content.id.key))
      continue;
    guint64 size = file->content.size;
    guint64 from = cuts ? size / parts * part : 0;
    guint64 to = cuts && part + 1 < parts ? size / parts * (part + 1) : size;
    for (guint64 chunk = from / STOKER_CHUNK_SIZE; chunk * STOKER_CHUNK_SIZE < to; chunk++)
      g_array_append_vals (warm->wanted, &(StokerPiece){ i, chunk }, 1);
  }
}

static gboolean
check_room (const Warm *warm, GError **error)
{
  guint64 needed = 0, for_all = 0, available = 0;
  stoker_warm_measure (stoker_cache_prefetcher (warm->cache), warm->files, &for_all, &available);
  for (guint i = 0; i < warm->wanted->len; i++)
    needed += stoker_chunks_room_for (stoker_cache_chunks (warm->cache),
                                      piece_size (warm, g_array_index (warm->wanted, StokerPiece, i)));
  if (needed <= available)
    return TRUE;
  g_autofree char *needed_text = stoker_size_format (needed);
  g_autofree char *available_text = stoker_size_format (available);
  return stoker_fail (error, STOKER_ERROR_FAILED, warm->dialog->command->vfs->places->mountpoint,
                      "%s does not fit in the cache, which has room for %s; nothing was fetched. Raise "
                      "--cache-size, or give each node a part with --shard",
                      needed_text, available_text);
}

static guint64
hash_path (const StokerFileInfo *file, guint64 seed)
{
  return stoker_hash (file->path, strlen (file->path), seed);
}

static json_t *
survey (void *job, const json_t *request, GError **error)
{
  Warm *warm = job;
  if (warm->files)
    return refuse (warm, "surveyed twice", error);
  warm->files = stoker_gather (stoker_cache_resolver (warm->cache), NULL, warm->dialog->command->paths);
  if (warm->files->failures->len) {
    const StokerGatherFailure *first = &g_array_index (warm->files->failures, StokerGatherFailure, 0);
    return fail_at (warm, first->path, first->errnum, error);
  }
  guint64 parts = stoker_json_divisor (request, "parts");
  choose_pieces (warm, stoker_json_count (request, "part") % parts, parts);
  if (!check_room (warm, error))
    return NULL;
  stoker_warm_announce (stoker_cache_prefetcher (warm->cache), warm->files, warm->wanted, warm->pin);

  guint64 digest = 0;
  for (guint i = 0; i < warm->files->files->len; i++)
    digest = hash_path (&g_array_index (warm->files->files, StokerFileInfo, i), digest);
  json_t *answer = report (warm);
  json_object_update_new (answer, json_pack ("{s:I, s:I, s:I}", "files", (json_int_t)warm->files->files->len,
                                             "bytes", (json_int_t)warm->files->bytes, //
                                             "digest", (json_int_t)(digest >> 1)));
  return answer;
}

/* Fetching */

static json_t *
count (void *job, const json_t *request, GError **error)
{
  return report (job);
}

/* Those of the wanted pieces that are for this node to read from the source. */
static GArray *
list_own (const Warm *warm)
{
  GArray *own = g_array_new (FALSE, FALSE, sizeof (StokerPiece));
  for (guint i = 0; i < warm->wanted->len; i++) {
    StokerPiece piece = g_array_index (warm->wanted, StokerPiece, i);
    if (stoker_fetcher_fills (stoker_cache_fetcher (warm->cache),
                              stoker_piece_file (warm->files, piece)->path, piece.chunk * STOKER_CHUNK_SIZE,
                              1))
      g_array_append_val (own, piece);
  }
  return own;
}

static json_t *
fetch_missing (void *job, const json_t *request, GError **error)
{
  Warm *warm = job;
  if (!warm->files)
    return refuse (warm, "not surveyed", error);
  gboolean takes_only_own = json_is_true (json_object_get (request, "own"));
  g_autoptr (GArray) pieces = takes_only_own ? list_own (warm) : g_array_ref (warm->wanted);
  g_autoptr (StokerWarm) reading =
      stoker_warm_start (stoker_cache_prefetcher (warm->cache), NULL, warm->files, pieces, warm->pin);
  for (guint i = 0; !warm->dialog->is_cut_off && i < pieces->len; i++) {
    StokerPiece piece = g_array_index (pieces, StokerPiece, i);
    int result = stoker_warm_await (reading, i, stoker_now () + STOKER_FOREVER);
    if (result < 0)
      return fail_at (warm, stoker_piece_file (warm->files, piece)->path, -result, error);
    warm->dialog->progress += piece_size (warm, piece);
  }
  g_autoptr (json_t) answer = report (warm);
  g_autofree char *trouble = !takes_only_own && stoker_json_count (answer, "missing")
                                 ? stoker_chunks_last_error (stoker_cache_chunks (warm->cache))
                                 : NULL;
  return trouble ? refuse (warm, trouble, error) : g_steal_pointer (&answer);
}

void
stoker_cluster_warm (StokerDialog *dialog, GError **error)
{
  static const StokerDialogStep steps[] = {
    { "survey", survey }, { "fetch", fetch_missing }, { "count", count }, { 0 }
  };
  StokerCache *cache = dialog->command->vfs->cache;
  Warm warm = { .dialog = dialog,
                .cache = cache,
                .pin = json_is_true (json_object_get (dialog->command->request, "pin")),
                .wanted = g_array_new (FALSE, FALSE, sizeof (StokerPiece)),
                .read_before = stoker_cache_stats (cache)->source_read };
  stoker_dialog_run (dialog, steps, &warm);
  g_array_unref (warm.wanted);
  g_clear_pointer (&warm.files, stoker_gathered_free);
}
