#include "daemon/cache-lock.h"

#include "daemon/settings.h"
#include "daemon/state/fdstore.h"

#include <sys/file.h>

void
stoker_cache_lock_renew (const StokerCacheDir *dir)
{
  static ino_t kept;
  struct stat st;
  if (dir && fstat (stoker_cache_dir_lock (dir), &st) == 0 && st.st_ino != kept
      && stoker_fdstore_put (STOKER_STORED_CACHE_LOCK, 0, stoker_cache_dir_lock (dir), NULL, 0))
    kept = st.st_ino;
}

gboolean
stoker_cache_lock_take (StokerSetup *setup, StokerSource *source, StokerCacheSettings *settings,
                        GError **error)
{
  StokerOptions options = *setup->options;
  options.cache_dir = setup->cache_dir ? setup->cache_dir : options.cache_dir;
  stoker_autofd int lock = (int)stoker_fdstore_take_one (STOKER_STORED_CACHE_LOCK).fd;
  flock (lock, LOCK_UN);
  if (!stoker_settings_resolve (&options, source, settings, error)) {
    if (!stoker_is_successor () || options.writes != STOKER_WRITES_THROUGH)
      return FALSE;
    /* A cache disk that has failed costs time, and must not cost the mount. */
    g_warning ("%s; going on in memory", (*error)->message);
    g_clear_error (error);
    options.cache_size = (StokerSize){ .given = TRUE };
    return stoker_settings_resolve (&options, source, settings, error);
  }
  if (settings->dir && !setup->cache_dir)
    setup->cache_dir = g_strdup (stoker_cache_dir_path (settings->dir));
  stoker_cache_lock_renew (settings->dir);
  return TRUE;
}

void
stoker_cache_lock_hand_over (StokerCache *cache)
{
  stoker_cache_close (cache);
  if (cache->settings.dir)
    flock (stoker_cache_dir_lock (cache->settings.dir), LOCK_EX | LOCK_NB);
}
