#include "daemon/settings.h"

#include "daemon/vfs/vfs.h"
#include "daemon/writes/writes.h"
#include "lib/base/ram.h"

#include <sys/resource.h>

#define DEFAULT_OPEN_FILES 4096
#define LARGEST_DEFAULT_BUFFER (2 * STOKER_GIB)

static guint64
raise_descriptor_limit (void)
{
  struct rlimit limit = { 1024, 1024 };
  getrlimit (RLIMIT_NOFILE, &limit);
  struct rlimit raised = { limit.rlim_max, limit.rlim_max };
  return setrlimit (RLIMIT_NOFILE, &raised) == 0 ? limit.rlim_max : limit.rlim_cur;
}

/* The threads of a killed daemon hold the directory until the last of them has left the kernel. */
static StokerCacheDir *
await_cache_dir (const char *path, guint64 fingerprint, GError **error)
{
  for (gint64 deadline = stoker_now () + STOKER_SECOND; stoker_now () < deadline; g_usleep (10 * STOKER_MS)) {
    g_autoptr (GError) failure = NULL;
    StokerCacheDir *dir = stoker_cache_dir_open (path, fingerprint, &failure);
    if (dir)
      return dir;
    if (!g_error_matches (failure, STOKER_ERROR, STOKER_ERROR_BUSY))
      break;
  }
  return stoker_cache_dir_open (path, fingerprint, error);
}

static gboolean
take_disk (const StokerOptions *options, StokerSource *source, StokerCacheSettings *settings, GError **error)
{
  gboolean has_staging = FALSE;
  if (!stoker_writes_check_dir (options, source, &has_staging, error))
    return FALSE;
  if (stoker_size_resolve (&options->cache_size, G_MAXINT64, G_MAXUINT64) < STOKER_SMALLEST_DISK_TIER
      && !has_staging)
    return TRUE;
  const StokerPlaces *places = stoker_source_places (source);
  const char *const avoid[] = { places->source, places->mountpoint, NULL };
  guint64 fingerprint = stoker_source_fingerprint (source);
  settings->dir = options->cache_dir ? await_cache_dir (options->cache_dir, fingerprint, error)
                                     : stoker_cache_dir_open_default (fingerprint, avoid);
  if (!settings->dir)
    return !options->cache_dir;

  guint64 total = 0, usable = 0;
  stoker_cache_dir_space (settings->dir, &total, &usable);
  settings->disk_limit =
      MAX (stoker_size_resolve (&options->cache_size, total, usable / 2), STOKER_SMALLEST_DISK_TIER);
  return TRUE;
}

gboolean
stoker_settings_resolve (const StokerOptions *options, StokerSource *source, StokerCacheSettings *settings,
                         GError **error)
{
  /* Half of the descriptors are for open files, and the rest for a few in each thread of several pools. */
  guint64 descriptors = raise_descriptor_limit ();
  *settings = (StokerCacheSettings){
    .bandwidth = options->bandwidth.bytes,
    .ttl = options->ttl,
    .source_timeout = options->source_timeout,
    .idle_timeout = options->idle_timeout,
    .fetchers = CLAMP (descriptors / 12, 1, options->fetchers),
    .max_open_files =
        CLAMP (descriptors / 2, 1, options->max_open_files ? options->max_open_files : DEFAULT_OPEN_FILES),
    .read_only = options->read_only,
    .immutable = options->immutable,
    .allow_other = options->allow_other,
    .prefetch = !options->no_prefetch,
    .sees_opens = stoker_sees_opens (options),
    .disabled = options->disabled,
    .class_rules = options->class_rules,
    .stable = options->stable_in_source,
  };
  if (!take_disk (options, source, settings, error))
    return FALSE;

  /* With a disk tier the daemon's memory is only a buffer; without one it is the cache. */
  guint64 ram = stoker_ram_measure ().total;
  settings->memory_limit = stoker_size_resolve (
      &options->memory, ram, settings->dir ? MIN (ram / 16, LARGEST_DEFAULT_BUFFER) : ram / 4);
  return TRUE;
}
