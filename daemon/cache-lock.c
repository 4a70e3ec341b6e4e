#include "daemon/cache-lock.h"

#include "daemon/fuse/session.h"
#include "daemon/journal-dirs.h"
#include "daemon/settings.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/writes.h"

/* An area's lock is stored under the index of its --cache-dir. The journal's key has that in the bits above
 * these, counted from 1, and the journal directory's number in these. */
#define JOURNAL_NUMBER_BITS 32

typedef struct {
  StokerCacheDir *dir;
  guint index;  /* among the --cache-dir options */
  ino_t stored; /* the area whose lock the supervisor has */
} Disk;

static GArray *disks; /* Disk; the one with the journal is first */
static StokerJournalDir journal = { .lock = -1 };

static Disk *
disk_at (guint i)
{
  return &g_array_index (disks, Disk, i);
}

static guint64
journal_key (void)
{
  return (guint64)(journal.disk + 1) << JOURNAL_NUMBER_BITS | journal.number;
}

static gboolean
is_same_dir (const char *a, const char *b)
{
  struct stat first, second;
  return stat (a, &first) == 0 && stat (b, &second) == 0 && first.st_ino == second.st_ino
         && first.st_dev == second.st_dev;
}

/* Taking */

static gboolean
check_distinct (const GPtrArray *paths, GError **error)
{
  for (guint i = 0; i < paths->len; i++)
    for (guint earlier = 0; earlier < i; earlier++)
      if (is_same_dir (paths->pdata[i], paths->pdata[earlier]))
        return stoker_fail (error, STOKER_ERROR_USAGE, paths->pdata[i],
                            "is given twice as --cache-dir, under two names");
  return TRUE;
}

/* Can this release read the journal there, and is it of this very filesystem? */
static gboolean
check_journal_dir (const StokerOptions *options, StokerSource *source, GError **error)
{
  g_autofree char *path = stoker_journal_dir_path (options->cache_dirs->pdata[journal.disk], journal.number);
  return stoker_writes_check_journal (path, source, error);
}

static void
add_disk (StokerCacheDir *dir, guint index)
{
  gboolean has_journal = journal.number && journal.disk == index;
  if (has_journal)
    stoker_cache_dir_set_journal (dir, journal.number);
  g_array_insert_vals (disks, has_journal ? 0 : disks->len, &(Disk){ dir, index, 0 }, 1);
}

/* Takes the stored lock of the area on one disk out of @stored, which may be NULL. Returns -1 if there is
 * none. */
static int
take_stored (GArray *stored, guint index)
{
  for (guint i = 0; stored && i < stored->len; i++) {
    StokerStoredFd thing = g_array_index (stored, StokerStoredFd, i);
    if (thing.key == index) {
      g_array_remove_index_fast (stored, i);
      return (int)thing.fd;
    }
  }
  return -1;
}

static gboolean
open_disks (const StokerOptions *options, StokerSource *source, char **default_dir, GArray *stored,
            GError **error)
{
  const StokerPlaces *places = stoker_source_places (source);
  StokerCacheSource owner = { places->source, stoker_source_fingerprint (source) };
  guint64 most =
      stoker_size_resolve (&options->cache_size, G_MAXINT64, G_MAXUINT64) / STOKER_SMALLEST_DISK_TIER;
  disks = g_array_new (FALSE, FALSE, sizeof (Disk));

  if (!options->cache_dir && !*default_dir) {
    const char *const avoid[] = { places->source, places->mountpoint, NULL };
    StokerCacheDir *dir = most ? stoker_cache_dir_open_default (&owner, avoid) : NULL;
    if (dir) {
      add_disk (dir, 0);
      *default_dir = g_strdup (stoker_cache_dir_path (dir));
    }
    return TRUE;
  }

  for (guint i = 0; i < MAX (options->cache_dirs->len, 1); i++) {
    gboolean has_journal = journal.number && journal.disk == i;
    if (i >= most && !has_journal)
      continue;
    g_autoptr (GError) failure = NULL;
    stoker_autofd int held = take_stored (stored, i);
    StokerCacheDir *dir = stoker_cache_dir_open (
        options->cache_dir ? options->cache_dirs->pdata[i] : *default_dir, &owner, held, &failure);
    if (dir) {
      add_disk (dir, i);
    } else if (stored && stoker_is_successor () && !has_journal) {
      /* A cache disk that has failed costs time, and must not cost the mount. */
      g_warning ("%s; going on without it", failure->message);
    } else {
      g_propagate_error (error, g_steal_pointer (&failure));
      return FALSE;
    }
  }
  return TRUE;
}

GArray *
stoker_cache_lock_take (const StokerOptions *options, StokerSource *source, char **default_dir,
                        GError **error)
{
  gboolean stages = options->writes != STOKER_WRITES_THROUGH;
  if (!check_distinct (options->cache_dirs, error)
      || (stages && !stoker_writes_check_disk (options->cache_dir, error))
      || !stoker_journal_dir_take (options, stoker_source_places (source)->source, &journal, error)
      || (journal.number && !check_journal_dir (options, source, error))
      || !open_disks (options, source, default_dir, NULL, error)
      || !check_distinct (options->cache_dirs, error))
    return NULL;

  GArray *locks = g_array_new (FALSE, FALSE, sizeof (StokerStoredFd));
  for (guint i = 0; i < disks->len; i++)
    g_array_append_vals (
        locks, &(StokerStoredFd){ .key = disk_at (i)->index, .fd = stoker_cache_dir_area (disk_at (i)->dir) },
        1);
  if (journal.number)
    g_array_append_vals (locks, &(StokerStoredFd){ .key = journal_key (), .fd = journal.lock }, 1);
  return locks;
}

const char *
stoker_cache_lock_journal_dir (void)
{
  return disks->len ? stoker_cache_dir_journal_path (disk_at (0)->dir) : NULL;
}

/* Serving */

static void
inherit_journal (GArray *stored)
{
  for (guint i = 0; i < stored->len; i++) {
    StokerStoredFd thing = g_array_index (stored, StokerStoredFd, i);
    if (thing.key >> JOURNAL_NUMBER_BITS) {
      journal =
          (StokerJournalDir){ (thing.key >> JOURNAL_NUMBER_BITS) - 1, (guint32)thing.key, (int)thing.fd };
      g_array_remove_index_fast (stored, i);
      return;
    }
  }
}

gboolean
stoker_cache_lock_inherit (StokerSetup *setup, StokerSource *source, StokerCacheSettings *settings,
                           GError **error)
{
  const StokerOptions *options = setup->options;
  g_autoptr (GArray) stored = stoker_fdstore_take (STOKER_STORED_CACHE_LOCK);
  inherit_journal (stored);
  if (options->writes != STOKER_WRITES_THROUGH && !check_journal_dir (options, source, error))
    return FALSE;
  if (!open_disks (options, source, &setup->cache_dir, stored, error))
    return FALSE;
  /* These are of disks that a reload has left out. */
  for (guint i = 0; i < stored->len; i++) {
    stoker_autofd int lock = (int)g_array_index (stored, StokerStoredFd, i).fd;
    stoker_dir_unlock (lock);
  }
  stoker_cache_lock_renew ();

  static GArray *limits;
  limits = g_array_new (FALSE, FALSE, sizeof (StokerCacheDisk));
  for (guint i = 0; i < disks->len; i++)
    g_array_append_vals (limits, &(StokerCacheDisk){ .dir = disk_at (i)->dir }, 1);
  stoker_settings_resolve (options, limits, settings);
  return TRUE;
}

static void
renew_journal_lock (const char *path)
{
  struct stat locked, now;
  if (fstat (journal.lock, &locked) != 0 || locked.st_nlink || stat (path, &now) != 0)
    return;
  int lock = stoker_journal_dir_lock (path);
  if (lock < 0)
    return;
  stoker_dir_mark (lock);
  stoker_close (&journal.lock);
  journal.lock = lock;
  stoker_fdstore_put (STOKER_STORED_CACHE_LOCK, journal_key (), lock, NULL, 0);
}

void
stoker_cache_lock_renew (void)
{
  for (guint i = 0; i < disks->len; i++) {
    Disk *disk = disk_at (i);
    int area = stoker_cache_dir_area (disk->dir);
    struct stat st;
    if (fstat (area, &st) == 0 && st.st_ino != disk->stored
        && stoker_fdstore_put (STOKER_STORED_CACHE_LOCK, disk->index, area, NULL, 0))
      disk->stored = st.st_ino;
    if (stoker_cache_dir_journal (disk->dir))
      renew_journal_lock (stoker_cache_dir_journal_path (disk->dir));
  }
  gint64 now = g_get_real_time ();
  if (journal.lock >= 0 && !stoker_session_has_ended ())
    stoker_journal_dir_confirm (journal.lock, now);
}

void
stoker_cache_lock_note_ending (void)
{
  for (guint i = 0; i < disks->len; i++)
    stoker_dir_mark_ending (stoker_cache_dir_area (disk_at (i)->dir));
  if (journal.lock >= 0)
    stoker_dir_mark_ending (journal.lock);
}

void
stoker_cache_lock_release (void)
{
  for (guint i = 0; i < disks->len; i++)
    stoker_cache_dir_release (disk_at (i)->dir);
  if (journal.lock >= 0)
    stoker_dir_unlock (journal.lock);
}
