#include "daemon/journal-dirs.h"

#include "daemon/protocol/mounts.h"
#include "daemon/protocol/wire.h"
#include "daemon/writes/journal/frames.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/overlay/overlay.h"
#include "lib/base/path.h"

#include <fcntl.h>
#include <sys/file.h>

#define ENDING_MOUNT_TIMEOUT (250 * STOKER_MS) /* for a mount that has just been killed or unmounted */
#define CONFIRMED_FROM 16                      /* the first byte after the marks of cache-dir.c */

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

static void
note_age (const StokerStepRecord *step, const StokerItemRecord *item, const StokerItemRecord *victim,
          void *data)
{
  StokerJournalDirState *state = data;
  state->oldest = state->oldest ? MIN (state->oldest, step->made_at) : step->made_at;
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
    g_autoptr (GHashTable) ended = g_hash_table_new (NULL, NULL);
    stoker_journal_replay (&content, ended, note_age, state);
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

typedef struct {
  guint disk, number;
  gint64 oldest;
  StokerDirUser user;
} Written;

static int
by_age (const void *a, const void *b)
{
  gint64 first = ((const Written *)a)->oldest, second = ((const Written *)b)->oldest;
  return (first > second) - (first < second);
}

/* Those with unflushed writes of @source, the oldest first. */
static GArray *
list_written (const StokerOptions *options, const char *source)
{
  GArray *written = g_array_new (FALSE, FALSE, sizeof (Written));
  for (guint disk = 0; disk < options->cache_dirs->len; disk++)
    for (guint number = 1, count = stoker_journal_dir_count (options->cache_dirs->pdata[disk]);
         number <= count; number++) {
      g_autofree char *path = stoker_journal_dir_path (options->cache_dirs->pdata[disk], number);
      g_auto (StokerJournalDirState) state = { 0 };
      if (stoker_journal_dir_inspect (path, &state, NULL) && matches (&state, source, OWN_WRITES))
        g_array_append_vals (written, &(Written){ disk, number, state.oldest, state.user }, 1);
    }
  g_array_sort (written, by_age);
  return written;
}

guint
stoker_journal_dirs_count_waiting (const StokerOptions *options, const char *source)
{
  g_autoptr (GArray) written = list_written (options, source);
  guint count = 0;
  for (guint i = 0; i < written->len; i++)
    count += g_array_index (written, Written, i).user == STOKER_DIR_NO_MOUNT;
  return count;
}

/* Mounts that are ending. A daemon learns of a plain unmount only afterwards, and may be slow to. So one that
 * runs keeps saying until when it has been mounted, by the length of a read lock. */

void
stoker_journal_dir_confirm (int lock, gint64 time)
{
  fcntl (lock, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK, .l_start = CONFIRMED_FROM, .l_len = time });
}

/* A daemon of an earlier release confirms nothing, and is taken at its mark. */
static gboolean
is_confirmed (const char *path, gint64 time)
{
  stoker_autofd int dir = open_dir (path);
  struct flock probe = { .l_type = F_WRLCK, .l_start = CONFIRMED_FROM, .l_len = 1 };
  return fcntl (dir, F_OFD_GETLK, &probe) != 0 || probe.l_type == F_UNLCK || probe.l_len >= time;
}

/* Only those of this namespace can be seen. */
static gboolean
is_in_mount_table (const char *path)
{
  g_autoptr (GPtrArray) mounts = stoker_mounts_list ();
  for (guint i = 0; i < mounts->len; i++)
    if (!g_strcmp0 (((const StokerMount *)mounts->pdata[i])->journal_dir, path))
      return TRUE;
  return FALSE;
}

/* It still sends its writes, which the new mount must see. */
static void
await_ending (const char *path, gint64 began, gint64 deadline)
{
  gboolean is_listed = is_in_mount_table (path);
  for (StokerDirUser user; (user = user_of (path)) != STOKER_DIR_NO_MOUNT; g_usleep (10 * STOKER_MS)) {
    if (user == STOKER_DIR_ENDING_MOUNT)
      continue;
    if (is_listed || is_confirmed (path, began))
      return;
    if (stoker_now () > deadline) {
      g_warning ("%s holds unflushed writes of a daemon that stands still; this mount will not show them",
                 path);
      return;
    }
  }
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
        stoker_journal_dir_confirm (held, g_get_real_time ());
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

static char *
path_of (const StokerOptions *options, const Written *dir)
{
  return stoker_journal_dir_path (options->cache_dirs->pdata[dir->disk], dir->number);
}

static gboolean
take_oldest (const StokerOptions *options, const char *source, StokerJournalDir *taken, GError **error)
{
  gint64 began = g_get_real_time (),
         deadline = stoker_now () + MAX (options->drain_timeout, 5 * STOKER_SECOND);
  g_autoptr (GArray) written = list_written (options, source);
  for (guint i = 0; i < written->len; i++) {
    g_autofree char *path = path_of (options, &g_array_index (written, Written, i));
    await_ending (path, began, deadline);
  }
  for (guint i = 0; i < written->len && taken->lock < 0; i++) {
    const Written *dir = &g_array_index (written, Written, i);
    g_autofree char *path = path_of (options, dir);
    if (!try_dir (path, source, OWN_WRITES, FALSE, &taken->lock, error))
      return FALSE;
    if (taken->lock >= 0)
      *taken = (StokerJournalDir){ dir->disk, dir->number, taken->lock };
  }
  return TRUE;
}

gboolean
stoker_journal_dir_take (const StokerOptions *options, const char *source, StokerJournalDir *taken,
                         GError **error)
{
  static const Wanted order[] = { OWN_INCIDENTS, FREE };
  *taken = (StokerJournalDir){ .lock = -1 };
  if (!take_oldest (options, source, taken, error) || taken->lock >= 0)
    return taken->lock >= 0;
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
