#include "daemon/settings.h"

#include "cache/chunks/survey.h"
#include "daemon/vfs/vfs.h"
#include "lib/base/ram.h"

#include <sys/resource.h>
#include <sys/statvfs.h>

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

typedef struct {
  dev_t device;
  guint64 total, free;
} Filesystem;

/* Directories that lie on one filesystem each get an equal part of it. */
static Filesystem *
measure_filesystems (const GArray *disks)
{
  Filesystem *all = g_new0 (Filesystem, disks->len);
  for (guint i = 0; i < disks->len; i++) {
    const char *path = stoker_cache_dir_path (g_array_index (disks, StokerCacheDisk, i).dir);
    struct statvfs fs = { 0 };
    struct stat st = { 0 };
    if (stat (path, &st) == 0 && statvfs (path, &fs) == 0)
      all[i] =
          (Filesystem){ st.st_dev, (guint64)fs.f_blocks * fs.f_frsize, (guint64)fs.f_bavail * fs.f_frsize };
  }
  for (guint i = 0; i < disks->len; i++) {
    guint sharers = 1;
    for (guint other = 0; other < disks->len; other++)
      sharers += other != i && all[other].device == all[i].device;
    all[i].total /= sharers;
    all[i].free /= sharers;
  }
  return all;
}

/* Equally, but for disks that have less room than that. Each comes with its room as its limit. */
static void
divide (GArray *disks, guint64 size)
{
  StokerCacheDisk *all = (StokerCacheDisk *)disks->data;
  guint64 low = 0, high = size, sum = 0;
  while (low < high) {
    guint64 level = high - (high - low) / 2;
    sum = 0;
    for (guint i = 0; i < disks->len; i++)
      sum += MIN (all[i].limit, level);
    if (sum <= size)
      low = level;
    else
      high = level - 1;
  }
  sum = 0;
  for (guint i = 0; i < disks->len; i++)
    sum += all[i].limit = MIN (all[i].limit, low);
  for (guint i = 0; i < disks->len; i++)
    all[i].limit += (size - sum) / disks->len + (i < (size - sum) % disks->len);
}

static void
set_limits (GArray *disks, const StokerSize *size)
{
  StokerCacheDisk *all = (StokerCacheDisk *)disks->data;
  g_autofree Filesystem *filesystems = measure_filesystems (disks);
  gboolean is_absolute = size->given && !size->relative;
  gboolean needs_room = !size->given || (is_absolute && disks->len > 1);
  for (guint i = 0; i < disks->len; i++) {
    guint64 room =
        needs_room ? filesystems[i].free + stoker_survey_total (stoker_cache_dir_path (all[i].dir)) : 0;
    all[i].limit = is_absolute ? room : stoker_size_resolve (size, filesystems[i].total, room / 2);
  }
  if (is_absolute)
    divide (disks, size->bytes);
  for (guint i = 0; i < disks->len; i++)
    all[i].limit = MAX (all[i].limit, STOKER_SMALLEST_DISK_TIER);
}

void
stoker_settings_resolve (const StokerOptions *options, GArray *disks, StokerCacheSettings *settings)
{
  /* Half of the descriptors are for open files, and the rest for a few in each thread of several pools. */
  guint64 descriptors = raise_descriptor_limit ();
  *settings = (StokerCacheSettings){
    .disks = (const StokerCacheDisk *)disks->data,
    .disk_count = disks->len,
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
  if (disks->len) {
    set_limits (disks, &options->cache_size);
    settings->dir = g_array_index (disks, StokerCacheDisk, 0).dir;
    settings->disk_limit = g_array_index (disks, StokerCacheDisk, 0).limit;
  }

  /* With a disk tier the daemon's memory is only a buffer; without one it is the cache. */
  guint64 ram = stoker_ram_measure ().total;
  settings->memory_limit = stoker_size_resolve (
      &options->memory, ram, settings->dir ? MIN (ram / 16, LARGEST_DEFAULT_BUFFER) : ram / 4);
}
