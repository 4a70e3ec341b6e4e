#include "daemon/config/source-wait.h"

#include "daemon/protocol/mounts.h"
#include "daemon/protocol/systemd.h"
#include "lib/base/base.h"
#include "lib/base/path.h"

#include <fcntl.h>
#include <mntent.h>
#include <poll.h>

#define PAUSE_MS 100

static gboolean
is_mounted (const char *directory)
{
  g_autoptr (StokerMount) mount = stoker_mount_find (directory);
  return mount && g_str_equal (mount->mountpoint, directory) && !mount->is_trigger;
}

static char *
missing_from_fstab (const char *source)
{
  FILE *table = setmntent (_PATH_MNTTAB, "re");
  char *missing = NULL;
  for (const struct mntent *entry; table && !missing && (entry = getmntent (table));) {
    if (*entry->mnt_dir != '/' || g_str_has_suffix (entry->mnt_type, "stoker"))
      continue;
    g_autofree char *directory = g_canonicalize_filename (entry->mnt_dir, "/");
    if (directory[1] && stoker_path_below (source, directory) && !is_mounted (directory))
      missing = g_steal_pointer (&directory);
  }
  if (table)
    endmntent (table);
  return missing;
}

/* The mountpoint that is still bare, or NULL. */
static char *
find_missing (const char *source, const StokerOptions *options)
{
  stoker_autofd int opened = open (source, O_PATH | O_DIRECTORY | O_CLOEXEC); /* wakes an automounter */
  g_autofree char *resolved = stoker_path_resolve (options->source_mount ? options->source_mount : source);
  if (!options->source_mount)
    return missing_from_fstab (resolved);
  return !resolved[1] || is_mounted (resolved) ? NULL : g_steal_pointer (&resolved);
}

/* Any other failure than its absence is for the mount to report. */
static gboolean
is_there (const char *source, const StokerOptions *options)
{
  if (options->is_bucket)
    return !stoker_s3_is_away (source, &options->bucket);
  return access (source, F_OK) == 0 || errno != ENOENT;
}

gboolean
stoker_source_await (const char *source, const StokerOptions *options, int caller, GError **error)
{
  gint64 deadline = stoker_now () + options->wait_for_source;
  for (;;) {
    g_autofree char *missing = options->is_bucket ? NULL : find_missing (source, options);
    gboolean is_late = stoker_now () >= deadline;
    if (!missing && (is_late || is_there (source, options)))
      return TRUE;
    if (is_late)
      return stoker_fail (
          error, STOKER_ERROR_FAILED, source,
          "the source is not mounted yet: nothing is at %s; mount it, or see --wait-for-source", missing);
    stoker_systemd_notify ("STATUS=Waiting for the source to be mounted\nEXTEND_TIMEOUT_USEC=60000000");
    if (poll (&(struct pollfd){ .fd = caller }, 1, PAUSE_MS) > 0)
      return stoker_fail (error, STOKER_ERROR_FAILED, source, "the command that waited for it has ended");
  }
}
