/* The daemon's steps of `stoker-mpi warm`.
 *
 * Every daemon lists the files itself, so no list travels. A chunk travels under its content ID, and is kept
 * only by a daemon that has seen that very version on the source. Whatever is missing at the end, because the
 * nodes saw different versions, each fetches for itself. */
#include "cache/prefetch/warm.h"
#include "daemon/control/cluster/dialog.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#define STRIPE_CHUNKS 8 /* of one file, that one reader takes in a row */

/* Precedes each chunk in a slot. */
typedef struct {
  guint64 key, chunk, size;
  guint64 checksum; /* seeded with the other half of the content ID */
} Label;

typedef struct {
  StokerDialog *dialog;
  StokerCache *cache;
  gboolean pin;
  StokerGathered *files;
  GHashTable *by_key; /* -> StokerFileInfo */
  GArray *wanted;     /* StokerPiece: all that this node is to have */
  guint8 *slots;
  GArray *own;         /* StokerPiece: what this node reads for all */
  StokerWarm *reading; /* of those */
  guint given;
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
  gboolean cuts = files->len < parts;
  for (guint i = 0; i < files->len; i++) {
    StokerFileInfo *file = &g_array_index (files, StokerFileInfo, i);
    if ((!cuts && i % parts != part) || g_hash_table_contains (warm->by_key, &file->content.id.key))
      continue;
    g_hash_table_insert (warm->by_key, &file->content.id.key, file);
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

/* Relay */

static json_t *
start_relay (void *job, const json_t *request, GError **error)
{
  Warm *warm = job;
  if (warm->slots || !(warm->slots = stoker_slots_accept (warm->dialog->command->client)))
    return refuse (warm, "cannot share memory with the daemon", error);

  /* A chunk's reader follows from its path, so a file that only some nodes see shifts no other. */
  guint64 reader = stoker_json_count (request, "reader");
  guint64 readers = stoker_json_divisor (request, "readers");
  warm->own = g_array_new (FALSE, FALSE, sizeof (StokerPiece));
  for (guint i = 0; i < warm->wanted->len; i++) {
    StokerPiece piece = g_array_index (warm->wanted, StokerPiece, i);
    if ((hash_path (stoker_piece_file (warm->files, piece), 0) + piece.chunk / STRIPE_CHUNKS) % readers
        == reader)
      g_array_append_val (warm->own, piece);
  }
  warm->reading =
      stoker_warm_start (stoker_cache_prefetcher (warm->cache), NULL, warm->files, warm->own, warm->pin);
  return json_object ();
}

static guint8 *
find_slot (const Warm *warm, const json_t *request, GError **error)
{
  guint64 slot = stoker_json_count (request, "slot");
  if (!warm->slots || slot >= STOKER_SLOT_COUNT || stoker_json_count (request, "size") > STOKER_SLOT_SIZE)
    return refuse (warm, "no such slot", error);
  return warm->slots + slot * STOKER_SLOT_SIZE;
}

static guint64
checksum (const StokerContent *content, guint64 chunk, const guint8 *bytes)
{
  return stoker_hash (bytes, stoker_chunk_size (content, chunk), stoker_hash_pair (content->id.seed, chunk));
}

/* Returns the room taken, which is 0 if the chunk has left the cache again. */
static gsize
pack_piece (const Warm *warm, StokerPiece piece, guint8 *buffer, guint8 *place)
{
  const StokerFileInfo *file = stoker_piece_file (warm->files, piece);
  gsize size = piece_size (warm, piece);
  guint32 units = stoker_unit_mask (0, stoker_div_up (size, STOKER_UNIT_SIZE));
  StokerEvictionHint hint =
      stoker_warm_eviction_hint (stoker_cache_prefetcher (warm->cache), file, warm->pin);
  if (units
      & ~stoker_chunks_read (stoker_cache_chunks (warm->cache), &file->content,
                             (guint64)piece.chunk * STOKER_CHUNK_UNITS, units, buffer, &hint))
    return 0;
  Label label = { file->content.id.key, piece.chunk, size, checksum (&file->content, piece.chunk, buffer) };
  memcpy (place, &label, sizeof label);
  memcpy (place + sizeof label, buffer, size);
  return sizeof label + size;
}

/* Fills a slot with this node's next chunks. A size of 0 says that there are no more. */
static json_t *
give (void *job, const json_t *request, GError **error)
{
  Warm *warm = job;
  guint8 *slot = find_slot (warm, request, error);
  if (!slot)
    return NULL;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  gsize used = 0;
  for (; !warm->dialog->is_cut_off && warm->given < warm->own->len; warm->given++) {
    StokerPiece piece = g_array_index (warm->own, StokerPiece, warm->given);
    if (used + sizeof (Label) + piece_size (warm, piece) > STOKER_SLOT_SIZE)
      break;
    int result = stoker_warm_await (warm->reading, warm->given, stoker_now () + STOKER_FOREVER);
    if (result == -EIO) /* the source is down; other failures come up again at the end */
      return fail_at (warm, stoker_piece_file (warm->files, piece)->path, EIO, error);
    used += result == 0 ? pack_piece (warm, piece, buffer, slot + used) : 0;
    warm->dialog->progress = used;
  }
  return json_pack ("{s:I}", "size", (json_int_t)used);
}

static void
store_chunk (const Warm *warm, const Label *label, const guint8 *bytes)
{
  const StokerFileInfo *file = g_hash_table_lookup (warm->by_key, &label->key);
  if (!file || label->chunk >= stoker_div_up (file->content.size, STOKER_CHUNK_SIZE)
      || label->size != stoker_chunk_size (&file->content, label->chunk))
    return;
  guint64 base = label->chunk * STOKER_CHUNK_UNITS;
  guint32 absent =
      stoker_unit_mask (0, stoker_div_up (label->size, STOKER_UNIT_SIZE))
      & ~stoker_chunks_present (stoker_cache_chunks (warm->cache), &file->content, base, STOKER_CHUNK_UNITS);
  if (!absent || label->checksum != checksum (&file->content, label->chunk, bytes))
    return;

  StokerEvictionHint hint =
      stoker_warm_eviction_hint (stoker_cache_prefetcher (warm->cache), file, warm->pin);
  StokerAdmission admission =
      stoker_admission_for (stoker_cache_prefetcher (warm->cache), file->klass, &hint);
  admission.delivered = TRUE;
  stoker_chunks_put_units (stoker_cache_chunks (warm->cache), &file->content, label->chunk, absent, bytes,
                           &admission);
}

static json_t *
take (void *job, const json_t *request, GError **error)
{
  Warm *warm = job;
  const guint8 *slot = find_slot (warm, request, error);
  if (!slot)
    return NULL;
  for (gsize left = stoker_json_count (request, "size"); left;) {
    Label label = { .size = G_MAXUINT64 };
    memcpy (&label, slot, MIN (sizeof label, left));
    if (left < sizeof label || label.size > left - sizeof label)
      return refuse (warm, "damaged data came from another node", error);
    store_chunk (warm, &label, slot + sizeof label);
    slot += sizeof label + label.size;
    left -= sizeof label + label.size;
  }
  return json_object ();
}

/* The rest */

static json_t *
count (void *job, const json_t *request, GError **error)
{
  return report (job);
}

static json_t *
fetch_missing (void *job, const json_t *request, GError **error)
{
  Warm *warm = job;
  g_autoptr (StokerWarm) reading =
      stoker_warm_start (stoker_cache_prefetcher (warm->cache), NULL, warm->files, warm->wanted, warm->pin);
  for (guint i = 0; !warm->dialog->is_cut_off && i < warm->wanted->len; i++) {
    StokerPiece piece = g_array_index (warm->wanted, StokerPiece, i);
    int result = stoker_warm_await (reading, i, stoker_now () + STOKER_FOREVER);
    if (result < 0)
      return fail_at (warm, stoker_piece_file (warm->files, piece)->path, -result, error);
    warm->dialog->progress += piece_size (warm, piece);
  }
  g_autoptr (json_t) answer = report (warm);
  g_autofree char *trouble = stoker_json_count (answer, "missing")
                                 ? stoker_chunks_last_error (stoker_cache_chunks (warm->cache))
                                 : NULL;
  return trouble ? refuse (warm, trouble, error) : g_steal_pointer (&answer);
}

/* Bytes from a client are taken on trust, so they may come only from somebody who could write to the cache's
 * files anyway. */
static gboolean
may_feed_cache (int client)
{
  struct ucred peer = { 0 };
  return stoker_wire_peer (client, &peer) && (peer.uid == geteuid () || peer.uid == 0);
}

void
stoker_cluster_warm (StokerDialog *dialog, GError **error)
{
  static const StokerDialogStep steps[] = { { "survey", survey },
                                            { "relay", start_relay },
                                            { "give", give },
                                            { "take", take },
                                            { "fetch", fetch_missing },
                                            { "count", count },
                                            { 0 } };
  if (!may_feed_cache (dialog->command->client)) {
    g_set_error (error, STOKER_ERROR, STOKER_ERROR_FAILED,
                 "only the daemon's own user, or root, may pass data into its cache; use `stoker warm`");
    return;
  }
  StokerCache *cache = dialog->command->vfs->cache;
  Warm warm = { .dialog = dialog,
                .cache = cache,
                .pin = json_is_true (json_object_get (dialog->command->request, "pin")),
                .by_key = g_hash_table_new (g_int64_hash, g_int64_equal),
                .wanted = g_array_new (FALSE, FALSE, sizeof (StokerPiece)),
                .read_before = stoker_cache_stats (cache)->source_read };
  stoker_dialog_run (dialog, steps, &warm);
  g_clear_pointer (&warm.reading, stoker_warm_free);
  g_clear_pointer (&warm.own, g_array_unref);
  g_clear_pointer (&warm.slots, stoker_slots_unmap);
  g_array_unref (warm.wanted);
  g_hash_table_unref (warm.by_key);
  g_clear_pointer (&warm.files, stoker_gathered_free);
}
