/* Lookups, listings and links. */
#include "cache/source/posix/posix-private.h"

#include "lib/base/path.h"

#include <dirent.h>
#include <sys/resource.h>

/* Single names */

static int
readlink_at (int dir, const char *name, char **target)
{
  char text[PATH_MAX];
  int length = stoker_result (readlinkat (dir, name, text, sizeof text));
  if (length >= 0)
    *target = g_strndup (text, length);
  return MIN (length, 0);
}

/* With --follow-symlinks, a link that leaves the source is shown as what it leads to. */
static int
stat_entry (StokerSource *source, int dir, const char *path, int sync, StokerEntry *entry,
            const StokerHabits **habits)
{
  const char *name = stoker_path_name (path);
  int result =
      stoker_posix_stat_at (source, dir, name, path, sync | AT_SYMLINK_NOFOLLOW, &entry->attr, habits);
  entry->followed = FALSE;
  if (result < 0 || !stoker_posix (source)->follow_symlinks || !S_ISLNK (entry->attr.mode))
    return result;

  g_autofree char *target = NULL;
  result = readlink_at (dir, name, &target);
  if (result < 0)
    return result;
  gboolean leaves = FALSE;
  g_free (stoker_link_translate (&source->places, path, target, &leaves));
  result = leaves ? stoker_posix_stat_at (source, dir, name, path, sync, &entry->attr, habits) : -ENOENT;
  entry->followed = result == 0;
  return stoker_source_is_plain_answer (result) ? 0 : result; /* a dangling link stays a link */
}

/* Where the kernel cannot tell, it is too old to look a name up again for an exclusive create. Then only a
 * directory's is worth the risk of keeping. */
static gboolean
client_keeps_name (const StokerHabits *habits, int dir, const char *name, const StokerAttr *attr)
{
  StokerCachedName cached = habits->is_coherent ? STOKER_NAME_UNCACHED : stoker_posix_cached_name (dir, name);
  return cached == STOKER_NAME_UNTOLD ? S_ISDIR (attr->mode) : cached == STOKER_NAME_PRESENT;
}

gboolean
stoker_posix_keeps_name (StokerSource *source, const char *path)
{
  const StokerHabits *habits = stoker_posix_sole_habits (source);
  return habits && client_keeps_name (habits, stoker_posix (source)->root, path, &(StokerAttr){ 0 });
}

/* The "." has the client check the right to search the directory, which would otherwise hide whether it has
 * a name in it cached. */
static int
open_searched_parent (StokerSource *source, const char *path)
{
  g_autofree char *parent = stoker_path_parent (path);
  g_autofree char *inside = stoker_path_join (parent, ".");
  int fd = stoker_posix_open_path (source, inside, O_PATH | O_DIRECTORY);
  return fd == -ELOOP || fd == -ENOTDIR ? -ENOENT : fd;
}

/* Has the client look the name up if that is asked. Returns whether its attributes must be forced as well. */
static gboolean
prepare_name (const StokerHabits *habits, int dir, const char *name, StokerAsk ask, StokerCachedName *cached)
{
  if (!ask || (habits && habits->is_coherent))
    return (ask & STOKER_ASK_ATTRS) != 0;
  *cached = *name ? stoker_posix_cached_name (dir, name) : STOKER_NAME_UNTOLD;
  if (*cached == STOKER_NAME_PRESENT || *cached == STOKER_NAME_UNTOLD) {
    if (ask & STOKER_ASK_NAME && *name)
      stoker_posix_look_up_anew (dir, name);
    return *cached == STOKER_NAME_UNTOLD || !(ask & STOKER_ASK_NAME);
  }
  /* NFS may confirm a name by its directory alone, and keep the attributes. */
  return ask & STOKER_ASK_ATTRS && (!habits || habits->keeps_numbers);
}

/* Even for an exclusive create, NFS takes a name for absent until it sees that the directory has changed. */
static void
drop_absence (int dir, const char *name)
{
  struct statx st;
  statx (dir, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_CTIME | STATX_MTIME, &st);
  stoker_posix_look_up_anew (dir, name);
}

static int
stat_once (StokerSource *source, const char *path, StokerAsk ask, StokerEntry *entry)
{
  const char *name = stoker_path_name (path);
  const StokerHabits *habits = stoker_posix_sole_habits (source);
  stoker_autofd int dir = open_searched_parent (source, path);
  if (dir < 0)
    return dir;

  StokerCachedName cached = STOKER_NAME_UNCACHED;
  gboolean forces = prepare_name (habits, dir, name, ask, &cached);
  int result = stat_entry (source, dir, path, forces ? AT_STATX_FORCE_SYNC : 0, entry, &habits);
  /* What has gone may be an old file that the client still has under the name. */
  if (result == -ENOENT && forces && stoker_posix_cached_name (dir, name) == STOKER_NAME_PRESENT) {
    stoker_posix_look_up_anew (dir, name);
    result = stat_entry (source, dir, path, 0, entry, &habits);
  } else if (result == -ENOENT && ask & STOKER_ASK_ATTRS
             && (cached == STOKER_NAME_ABSENT || cached == STOKER_NAME_UNTOLD)) {
    drop_absence (dir, name);
    result = stat_entry (source, dir, path, AT_STATX_FORCE_SYNC, entry, &habits);
  }
  gboolean was_cached = cached == STOKER_NAME_PRESENT && !(ask & STOKER_ASK_NAME);
  /* Another thread's check of the directory can make the client drop a name just after it has used it. */
  entry->is_cached =
      result == 0 && (was_cached || client_keeps_name (habits, dir, *name ? name : ".", &entry->attr));
  if (entry->is_cached)
    stoker_posix_probe_attributes (source, habits, dir, *name ? name : ".");
  return result;
}

int
stoker_posix_stat (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask,
                   StokerEntry *entry)
{
  if (!strchr (path, '/')) /* every walk of a path on the mount begins here */
    stoker_posix_follow_root (source, ask & STOKER_ASK_NAME && !*path);
  return (int)STOKER_ATTEMPT (source, call, path, stat_once (source, path, ask, entry));
}

/* Listings */

static long
count_sleeps (void)
{
  struct rusage usage;
  return getrusage (RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

/* NFS sends attributes along with names. Where each stat is a round trip instead, this thread sleeps once
 * an entry, and a job that wants the names alone must not wait for that. */
static gboolean
attributes_are_slow (guint32 entries, long sleeps_before, gint64 began)
{
  return entries % 16 == 0 && stoker_now () - began > 20 * STOKER_MS
         && count_sleeps () - sleeps_before > entries * 3 / 4;
}

static int
read_entries (StokerSource *source, DIR *stream, const char *path, StokerListing *listing)
{
  gint64 began = stoker_now ();
  long sleeps_before = count_sleeps ();
  gboolean names_only = FALSE, is_cached = FALSE;
  g_autoptr (GString) child = g_string_new (path);
  gsize stem = *path ? g_string_append_c (child, '/')->len : 0;

  for (;;) {
    errno = 0;
    const struct dirent *found = readdir (stream);
    if (!found)
      return -errno;
    if (g_str_equal (found->d_name, ".") || g_str_equal (found->d_name, ".."))
      continue;

    StokerEntry seen = { .attr = { .ino = found->d_ino, .mode = DTTOIF (found->d_type) } };
    gboolean type_will_do =
        found->d_type != DT_UNKNOWN && !(found->d_type == DT_LNK && stoker_posix (source)->follow_symlinks);
    const StokerHabits *habits = NULL;
    g_string_append (g_string_truncate (child, stem), found->d_name);
    int result = names_only && type_will_do
                     ? -EACCES
                     : stat_entry (source, dirfd (stream), child->str, 0, &seen, &habits);
    if (result == 0 && !listing->count)
      is_cached = client_keeps_name (habits, dirfd (stream), found->d_name, &(StokerAttr){ 0 });
    if (result == 0 && is_cached)
      stoker_posix_probe_attributes (source, habits, dirfd (stream), found->d_name);
    if (result == -ENOENT || result == -ESTALE)
      continue;
    if (result < 0 && !stoker_source_is_plain_answer (result))
      return result;

    StokerEntry *entry = stoker_listing_add (listing, found->d_name);
    if (!entry)
      return -EOVERFLOW;
    entry->attr = seen.attr;
    entry->followed = seen.followed;
    entry->bare = result < 0;
    entry->is_cached = is_cached;
    names_only = names_only || attributes_are_slow (listing->count, sleeps_before, began);
  }
}

static int
list_once (StokerSource *source, const char *path, gboolean asks_server, StokerListing **out)
{
  stoker_autofd int fd = stoker_posix_open_path (source, path, O_RDONLY | O_DIRECTORY);
  StokerAttr version = { 0 };
  int result = fd < 0 ? fd : stoker_posix_stat_at (source, fd, "", path, 0, &version, NULL);
  if (result < 0)
    return result;
  if (asks_server) /* NFS then lists it anew, with new attributes */
    posix_fadvise (fd, 0, 0, POSIX_FADV_DONTNEED);
  DIR *stream = fdopendir (fd);
  if (!stream)
    return -errno;
  fd = -1;

  g_autoptr (StokerListing) listing = stoker_listing_new (&version);
  result = read_entries (source, stream, path, listing);
  closedir (stream);
  if (result < 0)
    return result;
  stoker_listing_seal (listing);
  *out = g_steal_pointer (&listing);
  return 0;
}

int
stoker_posix_list (StokerSource *source, const StokerCall *call, const char *path, gboolean asks_server,
                   StokerListing **listing)
{
  if (!*path && !asks_server)
    stoker_posix_follow_root (source, FALSE);
  return (int)STOKER_ATTEMPT (source, call, path, list_once (source, path, asks_server, listing));
}

/* Links */

static int
readlink_once (StokerSource *source, const char *path, char **target)
{
  stoker_autofd int dir = stoker_posix_open_parent (source, path);
  return dir < 0 ? dir : readlink_at (dir, stoker_path_name (path), target);
}

int
stoker_posix_readlink (StokerSource *source, const StokerCall *call, const char *path, char **target)
{
  return (int)STOKER_ATTEMPT (source, call, path, readlink_once (source, path, target));
}
