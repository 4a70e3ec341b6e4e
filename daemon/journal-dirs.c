#include "daemon/journal-dirs.h"

#include "daemon/protocol/wire.h"
#include "daemon/writes/journal/frames.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/overlay/overlay.h"
#include "lib/base/path.h"

#include <fcntl.h>
#include <sys/file.h>

#define ENDING_MOUNT_TIMEOUT (250 * STOKER_MS) /* for a mount that has just been killed or unmounted */

/* What a mount looks for, the most urgent first. */
typedef enum { OWN_WRITES, OWN_INCIDENTS, FREE } Wanted;

static int
open_dir (const char *path)
{
  return stoker_result (open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW));
}

static StokerDirUser
user_of (const char *path)
{
  stoker_autofd int dir = open_dir (path);
  return stoker_dir_user (dir);
}

static gboolean
has_data_files (const char *staging_path)
{
  g_autoptr (GDir) dir = g_dir_open (staging_path, 0, NULL);
  for (const char *name; dir && (name = g_dir_read_name (dir));)
    if (g_str_has_suffix (name, STOKER_DATA_SUFFIX))
      return TRUE;
  return FALSE;
}

gboolean
stoker_journal_dir_inspect (const char *path, StokerJournalDirState *state, GError **error)
{
  g_autofree char *staging_path = stoker_path_join (path, STOKER_STAGING_DIR);
  stoker_autofd int staging = open_dir (staging_path);
  *state = (StokerJournalDirState){ .exists = staging >= 0, .user = user_of (path) };
  if (staging == -ENOENT || staging == -ENOTDIR)
    return TRUE;

  g_auto (StokerJournalContent) content = { 0 };
  int result = staging < 0 ? staging : stoker_journal_read (staging, &content);
  if (result < 0)
    return stoker_fail_errno (error, staging_path, "cannot read the unflushed writes", result);
  if (content.format > STOKER_JOURNAL_FORMAT)
    return stoker_fail (error, STOKER_ERROR_FAILED, staging_path,
                        "holds unflushed writes in format %u, which needs a later Stoker", content.format);
  state->has_writes =
      content.is_damaged
      || (content.has_header ? stoker_journal_has_steps (&content) : has_data_files (staging_path));
  if (state->has_writes && content.has_header) {
    state->source = g_strdup (content.header.source);
  } else {
    g_autoptr (json_t) record =
        stoker_record_load (staging, state->has_writes ? STOKER_FILESYSTEM_RECORD : STOKER_INCIDENTS_RECORD);
    state->source = g_strdup (json_string_value (json_object_get (record, "source")));
  }
  return TRUE;
}

void
stoker_journal_dir_state_clear (StokerJournalDirState *state)
{
  g_clear_pointer (&state->source, g_free);
}

/* Writes whose source neither the journal nor a record names go to the first mount. */
static gboolean
matches (const StokerJournalDirState *state, const char *source, Wanted wanted)
{
  g_autoptr (json_t) as_recorded = stoker_json_text (source);
  gboolean is_own =
      state->source
      && (g_str_equal (state->source, source) || !g_strcmp0 (state->source, json_string_value (as_recorded)));
  switch (wanted) {
  case OWN_WRITES:
    return state->has_writes && (!state->source || is_own);
  case OWN_INCIDENTS:
    return !state->has_writes && is_own;
  default:
    return !state->has_writes && !state->source;
  }
}

guint
stoker_journal_dirs_count_waiting (const StokerOptions *options, const char *source)
{
  guint count = 0;
  for (guint disk = 0; disk < options->cache_dirs->len; disk++)
    for (guint number = stoker_journal_dir_count (options->cache_dirs->pdata[disk]); number > 0; number--) {
      g_autofree char *path = stoker_journal_dir_path (options->cache_dirs->pdata[disk], number);
      g_auto (StokerJournalDirState) state = { 0 };
      count += stoker_journal_dir_inspect (path, &state, NULL) && state.user == STOKER_DIR_NO_MOUNT
               && matches (&state, source, OWN_WRITES);
    }
  return count;
}

int
stoker_journal_dir_lock (const char *path)
{
  int dir = open_dir (path), result = dir < 0 ? dir : stoker_dir_lock (dir);
  if (result < 0)
    stoker_close (&dir);
  return result < 0 ? result : dir;
}

/* The threads of a killed daemon lock the staging folder for as long as they are stuck on the source. */
static gboolean
is_staging_locked (const char *path)
{
  g_autofree char *staging_path = stoker_path_join (path, STOKER_STAGING_DIR);
  stoker_autofd int staging = open_dir (staging_path);
  return staging >= 0 && flock (staging, LOCK_SH | LOCK_NB) != 0;
}

/* Returns TRUE with @lock negative if the directory is not what is @wanted, or is another mount's. */
static gboolean
try_dir (const char *path, const char *source, Wanted wanted, gboolean may_make, int *lock, GError **error)
{
  gint64 deadline = stoker_now () + ENDING_MOUNT_TIMEOUT;
  stoker_autofd int held = -1;
  for (;;) {
    g_auto (StokerJournalDirState) state = { 0 };
    g_autoptr (GError) failure = NULL;
    gboolean is_read = stoker_journal_dir_inspect (path, &state, &failure);
    if (!is_read && state.user == STOKER_DIR_NO_MOUNT) {
      g_propagate_error (error, g_steal_pointer (&failure));
      return FALSE;
    }
    if (!is_read || !matches (&state, source, wanted) || !(state.exists || may_make))
      return TRUE;
    if (held >= 0) { /* and it has not changed before it was locked */
      if (wanted == OWN_WRITES || !is_staging_locked (path)) {
        stoker_dir_mark (held);
        *lock = held;
        held = -1;
      }
      return TRUE;
    }

    if (may_make && g_mkdir_with_parents (path, 0700) != 0)
      return stoker_fail_errno (error, path, "cannot make the cache directory", errno);
    held = stoker_journal_dir_lock (path);
    if (held >= 0)
      continue;
    if (held != -EWOULDBLOCK)
      return stoker_fail_errno (error, path, "cannot lock the cache directory", held);
    /* One that is ending still sends its writes, which the new mount must see. */
    StokerDirUser user = user_of (path);
    gboolean is_late = stoker_now () > deadline;
    if (wanted == FREE || (is_late && user == STOKER_DIR_RUNNING_MOUNT))
      return TRUE;
    if (is_late && user == STOKER_DIR_NO_MOUNT && state.user == STOKER_DIR_NO_MOUNT)
      return wanted != OWN_WRITES
             || stoker_fail (
                 error, STOKER_ERROR_BUSY, path,
                 "the unflushed writes there are in use by a Stoker daemon that has not ended yet");
    g_usleep (10 * STOKER_MS);
  }
}

gboolean
stoker_journal_dir_take (const StokerOptions *options, const char *source, StokerJournalDir *taken,
                         GError **error)
{
  static const Wanted order[] = { OWN_WRITES, OWN_INCIDENTS, FREE };
  *taken = (StokerJournalDir){ .lock = -1 };
  for (const Wanted *wanted = order; wanted < order + G_N_ELEMENTS (order); wanted++)
    for (guint disk = 0;
         disk < (*wanted == FREE ? MIN (options->cache_dirs->len, 1) : options->cache_dirs->len); disk++) {
      gboolean may_make = *wanted == FREE && options->writes != STOKER_WRITES_THROUGH;
      guint count = may_make ? G_MAXUINT16 : stoker_journal_dir_count (options->cache_dirs->pdata[disk]);
      for (guint number = 1; number <= count; number++) {
        g_autofree char *path = stoker_journal_dir_path (options->cache_dirs->pdata[disk], number);
        if (!try_dir (path, source, *wanted, may_make, &taken->lock, error))
          return FALSE;
        if (taken->lock >= 0) {
          *taken = (StokerJournalDir){ disk, number, taken->lock };
          return TRUE;
        }
      }
    }
  return options->writes == STOKER_WRITES_THROUGH
         || stoker_fail (error, STOKER_ERROR_BUSY, options->cache_dir, "no journal directory is free");
}
