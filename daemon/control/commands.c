#include "daemon/control/commands.h"

#include "cache/prefetch/prefetch.h"
#include "cache/prefetch/warm.h"
#include "daemon/control/callers.h"
#include "daemon/reads/refresh.h"
#include "daemon/vfs/notify.h"
#include "daemon/views/views.h"
#include "lib/base/path.h"

#define PROGRESS_INTERVAL (100 * STOKER_MS)
#define HEAD_SIZE 512

static const char *
explain (const StokerVfs *vfs, int errnum)
{
  if (errnum == EXDEV)
    return "a link that leaves the source; mount with --follow-symlinks to cache it";
  if (errnum == ENOENT && vfs->options->writes != STOKER_WRITES_THROUGH)
    return "No such file or directory on the source; one that is unflushed needs `stoker sync` first";
  return g_strerror (errnum);
}

static void
add_failure (const StokerCommand *command, json_t *answer, const char *path, int errnum)
{
  g_autofree char *shown = stoker_path_join (command->vfs->places->mountpoint, path);
  const char *cause = explain (command->vfs, errnum);
  json_array_append_new (json_object_get (answer, "failures"),
                         json_pack ("{s:o, s:s}", "path", stoker_json_text (shown), "cause", cause));
}

static void
add_failures (const StokerCommand *command, json_t *answer, const GArray *failures)
{
  for (guint i = 0; i < failures->len; i++)
    add_failure (command, answer, g_array_index (failures, StokerGatherFailure, i).path,
                 g_array_index (failures, StokerGatherFailure, i).errnum);
}

static StokerGathered *
gather (const StokerCommand *command, json_t **answer)
{
  StokerGathered *gathered = stoker_caller_gather (command->vfs->cache, command->creds, command->paths);
  g_autoptr (GPtrArray) expanded =
      stoker_views_expand (command->vfs, command->creds, command->paths, gathered->failures);
  if (expanded) {
    stoker_gathered_free (gathered);
    gathered = stoker_caller_gather (command->vfs->cache, command->creds, expanded);
  }
  *answer = json_pack ("{s:I, s:I, s:[]}", "files", (json_int_t)gathered->files->len, "bytes",
                       (json_int_t)gathered->bytes, "failures");
  add_failures (command, *answer, gathered->failures);
  return gathered;
}

static void
add_count (json_t *answer, const char *key, guint64 count)
{
  json_object_set_new (answer, key,
                       json_integer (json_integer_value (json_object_get (answer, key)) + (json_int_t)count));
}

static guint64
evict (StokerVfs *vfs, const StokerFileInfo *file)
{
  guint64 node = stoker_nodes_find (vfs->nodes, file);
  guint64 evicted = stoker_cache_discard (
      vfs->cache, &file->content, stoker_source_call (stoker_cache_source (vfs->cache), NULL).deadline);
  if (node)
    stoker_notify_pages (vfs->notifier, node);
  return evicted;
}

static void
evict_all (const StokerCommand *command)
{
  g_autoptr (StokerGathered) gathered =
      stoker_caller_gather (command->vfs->cache, command->creds, command->paths);
  for (guint i = 0; i < gathered->files->len; i++)
    evict (command->vfs, &g_array_index (gathered->files, StokerFileInfo, i));
}

/* A path that has gone from the source is no failure if the mount knew it: saying so is what refresh is for.
 * Where a path leads through a link, its target is refreshed too. */
json_t *
stoker_command_refresh (const StokerCommand *command)
{
  StokerVfs *vfs = command->vfs;
  const GPtrArray *paths = command->paths;
  json_t *answer = json_pack ("{s:[]}", "failures");
  g_autoptr (GPtrArray) targets = g_ptr_array_new_with_free_func (g_free);
  g_autofree gboolean *was_known = g_new0 (gboolean, paths->len + 1);
  StokerFound found;
  for (guint i = 0; i < paths->len; i++)
    was_known[i] = stoker_index_peek (stoker_cache_index (vfs->cache), paths->pdata[i], &found);

  int failure = stoker_refresh (vfs, paths);
  for (guint i = 0; !failure && i < paths->len; i++) {
    StokerCall call = stoker_source_call (stoker_cache_source (vfs->cache), NULL);
    g_autofree char *resolved = NULL;
    int result = stoker_resolver_resolve (stoker_cache_resolver (vfs->cache), &call, paths->pdata[i],
                                          &resolved, &found);
    if (result == 0 && !g_str_equal (resolved, paths->pdata[i]))
      g_ptr_array_add (targets, g_steal_pointer (&resolved));
    else if (result < 0 && result != -EXDEV && (result != -EACCES || !was_known[i])
             && (result != -ENOENT || !was_known[i]))
      add_failure (command, answer, paths->pdata[i], -result);
  }
  if (targets->len)
    failure = stoker_refresh (vfs, targets);
  if (failure)
    json_object_set_new (answer, "error",
                         json_sprintf ("cannot check the source: %s", g_strerror (-failure)));
  else if (stoker_cache_freshness (vfs->cache)->lacks_ctime) /* so no check can tell what has changed */
    evict_all (command);
  return answer;
}

/* First bytes count once they are cached; inspecting fetches nothing. */
static StokerClass
class_by_head (StokerCache *cache, const StokerFileInfo *file)
{
  g_autoptr (StokerBuffer) head = stoker_buffer_new (STOKER_UNIT_SIZE);
  if (!file->content.size
      || !stoker_chunks_read (stoker_cache_chunks (cache), &file->content, 0, 1, head,
                              &(StokerEvictionHint){ .prefetched = TRUE }))
    return file->klass;
  return stoker_cache_class_by_head (cache, file, head, MIN (file->content.size, HEAD_SIZE));
}

static StokerPattern
add_open_file (json_t *answer, StokerFile *file)
{
  add_count (answer, "hit_bytes", file->hit_bytes);
  add_count (answer, "miss_bytes", file->miss_bytes);
  add_count (answer, "prefetched_bytes", file->prefetched_bytes);
  return stoker_prefetcher_pattern_within (file);
}

/* A directory is described by its files together, and has the class of most of their bytes. */
json_t *
stoker_command_inspect (const StokerCommand *command)
{
  StokerCache *cache = command->vfs->cache;
  json_t *answer = NULL;
  g_autoptr (StokerGathered) gathered = gather (command, &answer);
  guint64 class_bytes[STOKER_CLASS_COUNT] = { 0 }, cached = 0;
  StokerPattern in_files = STOKER_PATTERN_NONE, in_tree = STOKER_PATTERN_NONE;
  StokerClass klass = STOKER_CLASS_UNKNOWN;
  json_object_update_new (answer, json_pack ("{s:i, s:i, s:i, s:i}", "hit_bytes", 0, "miss_bytes", 0,
                                             "prefetched_bytes", 0, "pinned_bytes", 0));

  for (guint i = 0; i < gathered->files->len; i++) {
    const StokerFileInfo *info = &g_array_index (gathered->files, StokerFileInfo, i);
    g_autoptr (StokerFile) file = stoker_files_find (stoker_cache_files (cache), info->content.id);
    StokerPattern pattern = file ? add_open_file (answer, file) : STOKER_PATTERN_NONE;
    StokerClass own = gathered->files->len == 1 ? class_by_head (cache, info) : info->klass;
    class_bytes[own] += info->content.size + 1;
    klass = class_bytes[own] > class_bytes[klass] ? own : klass;
    in_files = pattern ? pattern : in_files;
    in_tree = in_tree ? in_tree : stoker_prefetcher_pattern_at (stoker_cache_prefetcher (cache), info->path);
    cached += stoker_chunks_cached_bytes (stoker_cache_chunks (cache), &info->content);
    add_count (answer, "pinned_bytes",
               stoker_chunks_pinned_bytes (stoker_cache_chunks (cache), &info->content));
  }

  StokerPattern pattern = !in_tree || (in_files && gathered->files->len == 1) ? in_files : in_tree;
  json_object_update_new (answer,
                          json_pack ("{s:s, s:s, s:I, s:f}", "class", stoker_class_traits (klass)->name, //
                                     "pattern", stoker_pattern_name (pattern),                           //
                                     "cached_bytes", (json_int_t)cached,                                 //
                                     "cached_fraction",
                                     gathered->bytes ? (double)cached / (double)gathered->bytes : 1.0));
  return answer;
}

/* Adds the failures to @answer, and the bytes that arrive to @done. Returns FALSE if the user has stopped it.
 */
static gboolean
fetch_pieces (const StokerCommand *command, json_t *answer, const StokerGathered *files, const GArray *pieces,
              gboolean pin, guint64 *done)
{
  guint64 total = 0;
  for (guint i = 0; i < pieces->len; i++) {
    StokerPiece piece = g_array_index (pieces, StokerPiece, i);
    total += stoker_chunk_size (&stoker_piece_file (files, piece)->content, piece.chunk);
  }
  g_autoptr (StokerWarm) warm =
      stoker_warm_start (stoker_cache_prefetcher (command->vfs->cache), command->creds, files, pieces, pin);
  const StokerFileInfo *failed = NULL;
  gint64 report_at = stoker_now () + PROGRESS_INTERVAL;
  /* After EIO the source is down, and each file would wait out its own timeout. */
  int result = 0;
  for (guint i = 0; i < pieces->len && result != -EIO; i += result <= 0) {
    StokerPiece piece = g_array_index (pieces, StokerPiece, i);
    const StokerFileInfo *file = stoker_piece_file (files, piece);
    result = stoker_warm_await (warm, i, report_at);
    *done += result == 0 ? stoker_chunk_size (&file->content, piece.chunk) : 0;
    if (result < 0 && file != failed)
      add_failure (command, answer, file->path, -result);
    failed = result < 0 ? file : failed;
    if (stoker_now () < report_at)
      continue;
    g_autoptr (json_t) progress =
        json_pack ("{s:I, s:I}", "progress", (json_int_t)*done, "total", (json_int_t)total);
    if (!stoker_wire_send (command->client, progress))
      return FALSE;
    report_at = stoker_now () + PROGRESS_INTERVAL;
  }
  return TRUE;
}

json_t *
stoker_command_warm (const StokerCommand *command)
{
  StokerCache *cache = command->vfs->cache;
  json_t *answer = NULL;
  g_autoptr (StokerGathered) gathered = gather (command, &answer);
  guint64 needed = 0, available = 0, done = 0;
  stoker_warm_measure (stoker_cache_prefetcher (cache), gathered, &needed, &available);
  if (needed > available && !json_is_true (json_object_get (command->request, "partial"))) {
    g_autofree char *needed_text = stoker_size_format (needed);
    g_autofree char *available_text = stoker_size_format (available);
    json_object_set_new (answer, "error",
                         json_sprintf ("%s does not fit in the cache, which has room for %s; nothing was "
                                       "fetched. Raise --cache-size, or pass --partial",
                                       needed_text, available_text));
    return answer;
  }

  gboolean pins = json_is_true (json_object_get (command->request, "pin"));
  g_autoptr (GArray) pieces = stoker_warm_list_pieces (stoker_cache_prefetcher (cache), gathered,
                                                       needed > available ? available : G_MAXUINT64);
  stoker_warm_announce (stoker_cache_prefetcher (cache), gathered, pieces, pins);
  if (!fetch_pieces (command, answer, gathered, pieces, pins, &done))
    return answer;

  guint64 cached = 0;
  for (guint i = 0; i < gathered->files->len; i++)
    cached += stoker_chunks_cached_bytes (stoker_cache_chunks (cache),
                                          &g_array_index (gathered->files, StokerFileInfo, i).content);
  add_count (answer, "cached_bytes", cached);
  g_autofree char *trouble =
      cached < done && needed <= available ? stoker_chunks_last_error (stoker_cache_chunks (cache)) : NULL;
  if (trouble)
    json_object_set_new (answer, "error", json_string (trouble));
  return answer;
}

json_t *
stoker_command_evict (const StokerCommand *command)
{
  StokerVfs *vfs = command->vfs;
  json_t *answer = NULL;
  g_autoptr (StokerGathered) gathered = gather (command, &answer);
  guint64 evicted = 0;
  for (guint i = 0; i < gathered->files->len; i++) {
    const StokerFileInfo *file = &g_array_index (gathered->files, StokerFileInfo, i);
    /* Only who may pin may unpin. */
    if (!command->creds || !stoker_chunks_pinned_bytes (stoker_cache_chunks (vfs->cache), &file->content))
      evicted += evict (vfs, file);
  }
  add_count (answer, "evicted_bytes", evicted);
  return answer;
}

json_t *
stoker_command_plan (const StokerCommand *command)
{
  json_t *answer = NULL;
  stoker_prefetcher_plan (stoker_cache_prefetcher (command->vfs->cache), command->creds,
                          gather (command, &answer));
  return answer;
}
