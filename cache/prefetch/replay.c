#include "cache/prefetch/replay.h"

#include "cache/index/environments.h"
#include "cache/prefetch/prefetch-private.h"
#include "lib/base/path.h"

#define BYTECODE_DIR "__pycache__"
#define LARGEST_MODULE (256 * STOKER_KIB)
#define MAX_MODULES 512    /* of a package */
#define MAX_SUBPACKAGES 64 /* a directory with more is no package, but where they are installed */

typedef enum {
  PIECE_CHECK,
  PIECE_LIST,
  PIECE_PACKAGE,    /* check its modules, and load their code */
  PIECE_SUBPACKAGE, /* list it, in case it is entered */
  PIECE_LOAD,
} PieceKind;

typedef struct {
  PieceKind kind;
  char *path;
  /* A check loads the file if that has at most @whole_below bytes, or else these units if it has @file_size.
   */
  guint64 whole_below, file_size;
  guint16 *units;
  guint chunks;
  StokerFile *file; /* of a load */
  StokerRange range;
  gboolean pushes;
} Piece;

struct StokerReplay {
  StokerTask task;
  StokerPrefetcher *prefetcher;
  StokerUserRecord *user;
  const StokerCreds *creds;
  gint64 since;
  atomic_bool has_ended;

  StokerHistoryCursor *cursor;
  GArray *hints;
  GHashTable *packages; /* that it has entered */
  GQueue pieces;
};

/* Pieces */

static void
add_piece (GQueue *pieces, Piece piece)
{
  g_queue_push_tail (pieces, g_memdup2 (&piece, sizeof piece));
}

/* What a piece gives rise to is needed sooner than the pieces after it. */
static void
put_first (StokerReplay *replay, GQueue *pieces)
{
  if (!pieces->length)
    return;
  {
    STOKER_LOCK_GUARD (&replay->user->lock);
    while (pieces->length)
      g_queue_push_head_link (&replay->pieces, g_queue_pop_tail_link (pieces));
  }
  stoker_task_wake (replay);
}

/* What an earlier mount cached would cost the process a wait for the disk at each read. This counts as a use,
 * so the answer is TRUE only once. */
static gboolean
is_only_on_disk (StokerPrefetcher *prefetcher, const StokerFileInfo *info, guint64 chunk)
{
  StokerEvictionHint hint = stoker_default_eviction_hint (info);
  return stoker_push_budget (prefetcher) >= info->content.size
         && stoker_chunks_touch (prefetcher->parts.chunks, &info->content, chunk, &hint)
                < prefetcher->started_at;
}

static void
add_loads (StokerReplay *replay, const Piece *piece, const StokerFileInfo *info, GQueue *more)
{
  g_autoptr (StokerFile) file = NULL;
  gboolean is_whole = info->content.size <= piece->whole_below;
  guint chunks = is_whole ? 1 : info->content.size == piece->file_size ? piece->chunks : 0;
  for (guint64 chunk = 0; chunk < chunks; chunk++) {
    guint32 wanted =
        stoker_unit_mask (0, is_whole ? stoker_div_up (info->content.size, STOKER_UNIT_SIZE) : 0);
    wanted = is_whole ? wanted : piece->units[chunk];
    guint32 cached = wanted
                     & stoker_chunks_present (replay->prefetcher->parts.chunks, &info->content,
                                              chunk * STOKER_CHUNK_UNITS, STOKER_CHUNK_UNITS);
    gboolean pushes = cached && is_only_on_disk (replay->prefetcher, info, chunk);
    wanted &= pushes ? wanted : ~cached;
    while (wanted) {
      guint first = g_bit_nth_lsf (wanted, -1), count = __builtin_ctz (~(wanted >> first));
      guint64 start = chunk * STOKER_CHUNK_SIZE + first * STOKER_UNIT_SIZE;
      file = file ? file : stoker_file_new (info);
      add_piece (more,
                 (Piece){ PIECE_LOAD, .file = stoker_file_ref (file), .pushes = pushes,
                          .range = { start, MIN (start + count * STOKER_UNIT_SIZE, info->content.size) } });
      wanted &= ~stoker_unit_mask (first, count);
    }
  }
}

static void
check (StokerReplay *replay, const StokerCall *call, const Piece *piece, GQueue *more)
{
  const StokerPrefetchParts *parts = &replay->prefetcher->parts;
  StokerFound found;
  if (stoker_index_lookup_as_of (parts->index, call, piece->path, replay->since, &found) < 0)
    return;
  StokerFileInfo info = stoker_file_info (piece->path, &found);
  g_autofree char *target = NULL;
  if (S_ISLNK (found.attr.mode))
    stoker_resolver_readlink (parts->resolver, call, piece->path, &info.content, &target);
  else if (S_ISREG (found.attr.mode) && !stoker_freshness_ends_at_open (parts->freshness, piece->path))
    add_loads (replay, piece, &info, more);
}

static StokerListing *
list (StokerReplay *replay, const StokerCall *call, const char *path)
{
  StokerListing *listing = NULL;
  stoker_index_list_as_of (replay->prefetcher->parts.index, call, path, replay->since, &listing);
  return listing;
}

/* Adds the files that Python has compiled the module @name to. Returns FALSE if there are none. */
static gboolean
add_bytecode (const char *dir, const StokerListing *compiled, const char *name, GQueue *more)
{
  g_autofree char *stem = g_strndup (name, strlen (name) - strlen ("py"));
  guint before = more->length;
  for (guint32 rank = stoker_listing_rank (compiled, stem); rank < compiled->count; rank++) {
    const char *other = stoker_listing_name (compiled, compiled->by_name[rank]);
    if (!g_str_has_prefix (other, stem))
      break;
    if (g_str_has_suffix (other, ".pyc") && !strstr (other, ".opt-") && !strstr (other, "-pytest-"))
      add_piece (more, (Piece){ PIECE_CHECK, stoker_path_join (dir, other), .whole_below = LARGEST_MODULE });
  }
  return more->length > before;
}

static gboolean
may_be_subpackage (const char *name)
{
  return !strpbrk (name, ".-") && !g_str_equal (name, BYTECODE_DIR) && !g_str_equal (name, "tests")
         && !g_str_equal (name, "test");
}

/* Python compares a module's time and size with its bytecode's record of them, and reads only the bytecode.
 */
static void
enter_package (StokerReplay *replay, const StokerCall *call, const char *path, GQueue *more)
{
  g_autofree char *bytecode_dir = stoker_path_join (path, BYTECODE_DIR);
  add_piece (more, (Piece){ PIECE_LIST, .path = g_strdup (bytecode_dir) });
  put_first (replay, more);
  g_autoptr (StokerListing) listing = list (replay, call, path);
  g_autoptr (StokerListing) compiled = listing ? list (replay, call, bytecode_dir) : NULL;

  for (guint32 rank = 0, modules = 0; listing && rank < listing->count && modules < MAX_MODULES; rank++) {
    guint32 position = listing->by_name[rank];
    const char *name = stoker_listing_name (listing, position);
    StokerFound found;
    if (g_str_has_suffix (name, ".py")) {
      gboolean is_compiled = compiled && add_bytecode (bytecode_dir, compiled, name, more);
      add_piece (more, (Piece){ PIECE_CHECK, stoker_path_join (path, name),
                                .whole_below = is_compiled ? 0 : LARGEST_MODULE });
      modules++;
    } else if (listing->subdirs <= MAX_SUBPACKAGES && may_be_subpackage (name)
               && stoker_index_entry (replay->prefetcher->parts.index, path, listing, position, &found)
               && S_ISDIR (found.attr.mode)) {
      add_piece (more, (Piece){ PIECE_SUBPACKAGE, .path = stoker_path_join (path, name) });
    }
  }
}

static void
list_subpackage (StokerReplay *replay, const StokerCall *call, const char *path, GQueue *more)
{
  g_autoptr (StokerListing) listing = list (replay, call, path);
  if (listing && stoker_listing_find (listing, BYTECODE_DIR))
    add_piece (more, (Piece){ PIECE_LIST, .path = stoker_path_join (path, BYTECODE_DIR) });
}

static void
load_range (StokerReplay *replay, const Piece *piece)
{
  StokerLoad load = { .creds = replay->creds,
                      .priority = STOKER_PRIORITY_AHEAD,
                      .eviction = stoker_default_eviction_hint (&piece->file->info),
                      .push = piece->pushes };
  if (piece->pushes)
    stoker_introduce (replay->prefetcher, &piece->file->info);
  stoker_load_range (replay->prefetcher, piece->file, &load, piece->range.start,
                     piece->range.end - piece->range.start);
}

static void
run_piece (StokerReplay *replay, const Piece *piece)
{
  const StokerCall call = { .creds = replay->creds };
  g_autoptr (StokerListing) listing = NULL;
  GQueue more = G_QUEUE_INIT;
  if (piece->kind == PIECE_CHECK)
    check (replay, &call, piece, &more);
  else if (piece->kind == PIECE_LIST)
    listing = list (replay, &call, piece->path);
  else if (piece->kind == PIECE_PACKAGE)
    enter_package (replay, &call, piece->path, &more);
  else if (piece->kind == PIECE_SUBPACKAGE)
    list_subpackage (replay, &call, piece->path, &more);
  else
    load_range (replay, piece);
  put_first (replay, &more);
}

/* The task */

static gboolean
next (StokerTask *task, void *data, guint64 *cost)
{
  StokerReplay *replay = (StokerReplay *)task;
  STOKER_LOCK_GUARD (&replay->user->lock);
  g_autofree Piece *piece = g_queue_pop_head (&replay->pieces);
  if (!piece)
    return FALSE;
  *(Piece *)data = *piece;
  *cost = MAX (piece->range.end - piece->range.start, 1);
  return TRUE;
}

static void
load (StokerTask *task, void *data)
{
  StokerReplay *replay = (StokerReplay *)task;
  Piece *piece = data;
  if (!replay->has_ended)
    run_piece (replay, piece);
  g_clear_pointer (&piece->file, stoker_file_unref);
  g_free (piece->path);
  g_free (piece->units);
}

/* No piece is left, because the task is awake for as long as it has any. */
static void
clear (StokerTask *task)
{
  StokerReplay *replay = (StokerReplay *)task;
  stoker_history_cursor_free (replay->cursor);
  g_array_unref (replay->hints);
  g_hash_table_unref (replay->packages);
  replay->user->holders--;
}

static const StokerTaskOps ops = { sizeof (Piece), next, load, clear };

StokerReplay *
stoker_replay_new (StokerPrefetcher *prefetcher, guint32 reader, const StokerCreds *creds, gint64 since)
{
  if (!prefetcher->parts.enabled)
    return NULL;
  g_autoptr (StokerPrefetchJob) job = stoker_jobs_find (prefetcher->jobs, reader, creds);
  StokerReplay *replay = stoker_task_new (sizeof *replay, &ops, job->queue, STOKER_URGENCY_SOON);
  replay->prefetcher = prefetcher;
  replay->user = stoker_histories_acquire (prefetcher->histories, creds ? creds->uid : geteuid ());
  replay->creds = creds;
  replay->since = since;
  replay->cursor = stoker_history_cursor_new (replay->user->history);
  replay->hints = g_array_new (FALSE, FALSE, sizeof (StokerHistoryHint));
  replay->packages = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  return replay;
}

void
stoker_replay_end (StokerReplay *replay)
{
  replay->has_ended = TRUE;
  stoker_task_unref (replay);
}

void
stoker_replay_save_histories (StokerPrefetcher *prefetcher)
{
  stoker_histories_save (prefetcher->histories);
}

/* Events */

static void
take_hints_locked (StokerReplay *replay)
{
  for (guint i = 0; i < replay->hints->len; i++) {
    const StokerHistoryHint *hint = &g_array_index (replay->hints, StokerHistoryHint, i);
    gboolean was_small = hint->chunks && hint->file_size <= LARGEST_MODULE;
    add_piece (&replay->pieces,
               (Piece){ hint->kind == STOKER_HISTORY_LIST ? PIECE_LIST : PIECE_CHECK, g_strdup (hint->path),
                        .whole_below = was_small ? LARGEST_MODULE : 0, .file_size = hint->file_size,
                        .units = g_memdup2 (hint->units, hint->chunks * sizeof (guint16)),
                        .chunks = hint->chunks });
  }
  g_array_set_size (replay->hints, 0);
}

/* Python begins to look for a package's __init__ by the names of extension modules, which no other program
 * asks for. */
static gboolean
is_probe_for_package (const StokerHistoryEvent *event)
{
  const char *name = stoker_path_name (event->path);
  return event->is_routine && !event->size && g_str_has_prefix (name, "__init__.")
         && g_str_has_suffix (name, ".so");
}

/* The package whose module is being read, or NULL. */
static char *
package_read_by (const StokerHistoryEvent *event)
{
  if (!event->is_routine || !event->size
      || !(g_str_has_suffix (event->path, ".py") || g_str_has_suffix (event->path, ".pyc")))
    return NULL;
  g_autofree char *dir = stoker_path_parent (event->path);
  return g_str_equal (stoker_path_name (dir), BYTECODE_DIR) ? stoker_path_parent (dir)
                                                            : g_steal_pointer (&dir);
}

void
stoker_replay_note (StokerReplay *replay, const StokerHistoryEvent *event)
{
  g_autofree char *probed = is_probe_for_package (event) ? stoker_path_parent (event->path) : NULL;
  const StokerHistoryEvent listing = { STOKER_HISTORY_LIST, probed,
                                       .is_routine = TRUE }; /* which answers all probes */
  {
    STOKER_LOCK_GUARD (&replay->user->lock);
    replay->user->used_at = stoker_now ();
    gboolean is_new = stoker_history_observe (replay->cursor, probed ? &listing : event, replay->hints);
    char *package = !is_new ? NULL : probed ? g_strdup (probed) : package_read_by (event);
    if (package && g_hash_table_add (replay->packages, package))
      g_queue_push_head (&replay->pieces,
                         g_memdup2 (&(Piece){ PIECE_PACKAGE, .path = g_strdup (package) }, sizeof (Piece)));
    take_hints_locked (replay);
    if (!replay->pieces.length)
      return;
  }
  stoker_task_wake (replay);
}
