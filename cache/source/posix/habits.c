/* What kind of filesystem the source is, and so which of its answers can be believed. */
#include "cache/source/posix/posix-private.h"

#include "lib/base/hash.h"

#include <linux/openat2.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#ifndef STATX_MNT_ID_UNIQUE
#define STATX_MNT_ID_UNIQUE 0x4000U
#endif
#ifndef RESOLVE_CACHED
#define RESOLVE_CACHED 0x20
#endif

/* After so many second round trips, a probe is worth a page of traffic of its own. */
#define OPENS_WORTH_A_PROBE 256

/* Any other may renumber inodes and cache names, as all FUSE filesystems are taken to. */
static const struct {
  unsigned type;
  gboolean is_coherent;
} known_types[] = {
  { 0x00006969, FALSE }, /* NFS */
  { 0x19830326, FALSE }, /* BeeGFS */
  { 0x18031977, FALSE }, /* WekaFS */
  { 0xaad7aaea, FALSE }, /* PanFS */
  { 0x0bd00bd0, TRUE },  /* Lustre */
  { 0x47504653, TRUE },  /* GPFS */
  { 0x00c36400, TRUE },  /* CephFS */
  { 0x01161970, TRUE },  /* GFS2 */
  { 0x7461636f, TRUE },  /* OCFS2 */
  { 0x0000ef53, TRUE },  /* ext4 */
  { 0x58465342, TRUE },  /* XFS */
  { 0x9123683e, TRUE },  /* Btrfs */
  { 0x2fc12fc1, TRUE },  /* ZFS */
  { 0xf2f52010, TRUE },  /* F2FS */
  { 0xca451a4e, TRUE },  /* bcachefs */
  { 0x01021994, TRUE },  /* tmpfs */
};

/* These show the mtime as the ctime. So does any file that has not changed since it was written, and only the
 * type tells the two apart. */
static const char *const types_without_ctime[] = {
  "fuse.sshfs", "fuse.rclone", "fuse.gcsfuse", "fuse.mountpoint-s3", "fuse.blobfuse2", "fuse.goofys", NULL,
};

/* Labels
 *
 * A filesystem below the source is labelled by where it is mounted, because the label goes into content IDs
 * and a device number does not outlast a remount. No two that are mounted at once have the same label. */

static GStrv
read_mount_table (void)
{
  g_autofree char *table = NULL;
  return g_strsplit (g_file_get_contents ("/proc/self/mountinfo", &table, NULL, NULL) ? table : "", "\n", -1);
}

/* A hash of the root and the mountpoint of the device's first mount; 0 if it has none. */
static guint64
find_place (char **mounts, guint64 device)
{
  g_autofree char *wanted = g_strdup_printf (" %u:%u ", major (device), minor (device));
  for (; mounts && *mounts; mounts++) {
    g_auto (GStrv) fields = strstr (*mounts, wanted) ? g_strsplit (*mounts, " ", 6) : NULL;
    if (fields && g_strv_length (fields) == 6)
      return stoker_hash (fields[4], strlen (fields[4]), stoker_hash (fields[3], strlen (fields[3]), 0)) | 1;
  }
  return 0;
}

/* Takes the label over from any filesystem that has been unmounted. */
static gboolean
take_label_locked (StokerPosix *posix, char **mounts, const StokerHabits *habits)
{
  GHashTableIter iterator;
  void *each = NULL;
  g_hash_table_iter_init (&iterator, posix->habits);
  while (g_hash_table_iter_next (&iterator, &each, NULL)) {
    StokerHabits *other = each;
    if (other->label != habits->label || other->device == habits->device || other->has_left)
      continue;
    if (!habits->is_mount || !other->is_mount || find_place (mounts, other->device))
      return FALSE;
    other->has_left = TRUE;
  }
  return TRUE;
}

static StokerHabits
learn_habits (guint64 device, char **mounts, int dir, const char *name, int flags)
{
  int no_links = flags & AT_SYMLINK_NOFOLLOW ? O_NOFOLLOW : 0;
  stoker_autofd int fd = *name ? openat (dir, name, O_PATH | O_CLOEXEC | no_links) : -1;
  struct statfs fs = { 0 };
  fstatfs (fd >= 0 ? fd : dir, &fs);
  guint64 fsid = 0, place = find_place (mounts, device);
  memcpy (&fsid, &fs.f_fsid, sizeof fsid);
  StokerHabits habits = { .device = device,
                          .label =
                              (place ? place : stoker_hash_pair (fsid ? fsid : device, 0)) % G_MAXUINT16 + 1,
                          .is_mount = place != 0 };
  for (gsize i = 0; i < G_N_ELEMENTS (known_types); i++)
    if (known_types[i].type == (unsigned)fs.f_type) {
      habits.keeps_numbers = TRUE;
      habits.opens_validate = TRUE;
      habits.is_coherent = known_types[i].is_coherent;
    }
  return habits;
}

gboolean
stoker_posix_has_lasting_inodes (int dir)
{
  return learn_habits (0, NULL, dir, "", 0).keeps_numbers;
}

gboolean
stoker_posix_lacks_ctime (StokerSource *source)
{
  guint64 device = stoker_posix (source)->device;
  g_autofree char *wanted = g_strdup_printf (" %u:%u ", major (device), minor (device));
  g_auto (GStrv) mounts = read_mount_table ();
  for (char **mount = mounts; *mount; mount++) {
    const char *tail = strstr (*mount, wanted) ? strstr (*mount, " - ") : NULL;
    g_auto (GStrv) fields = tail ? g_strsplit (tail + strlen (" - "), " ", 2) : NULL;
    if (fields && fields[0])
      return g_strv_contains (types_without_ctime, fields[0]);
  }
  return FALSE;
}

const StokerHabits *
stoker_posix_habits (StokerSource *source, const struct statx *st, int dir, const char *name, int flags)
{
  StokerPosix *posix = stoker_posix (source);
  guint64 device = makedev (st->stx_dev_major, st->stx_dev_minor);
  guint64 key = stoker_hash_pair (device, source->epoch);
  StokerHabits *habits = posix->usual_habits;
  if (habits && habits->key == key)
    return habits;
  {
    STOKER_LOCK_GUARD (&posix->lock);
    habits = g_hash_table_lookup (posix->habits, &key);
  }
  if (habits && !habits->has_left)
    return habits;

  /* The number of one that has left is another's by now, unless a file that is still open has led here. */
  gboolean is_root = device == posix->device;
  g_auto (GStrv) mounts = is_root ? NULL : read_mount_table ();
  StokerHabits learnt = learn_habits (device, mounts, dir, name, flags);
  if (habits && !learnt.is_mount && !is_root)
    return habits;
  learnt.key = key;
  learnt.label = is_root ? 0 : learnt.label;

  STOKER_LOCK_GUARD (&posix->lock);
  habits = g_hash_table_lookup (posix->habits, &key);
  if (!habits || habits->has_left) {
    if (habits)
      posix->former_habits = g_slist_prepend (posix->former_habits, habits);
    for (guint tries = 0; !is_root && tries < G_MAXUINT16 && !take_label_locked (posix, mounts, &learnt);
         tries++)
      learnt.label = learnt.label % G_MAXUINT16 + 1;
    habits = g_memdup2 (&learnt, sizeof learnt);
    g_hash_table_add (posix->habits, habits);
  }
  if (is_root)
    posix->usual_habits = habits;
  else
    posix->has_other_filesystems = TRUE;
  return habits;
}

const StokerHabits *
stoker_posix_sole_habits (const StokerSource *source)
{
  return stoker_posix (source)->has_other_filesystems ? NULL : stoker_posix (source)->usual_habits;
}

StokerCachedName
stoker_posix_cached_name (int dir, const char *name)
{
  struct open_how how = { .flags = O_PATH | O_NOFOLLOW | O_CLOEXEC, .resolve = RESOLVE_CACHED };
  stoker_autofd int fd = stoker_result (syscall (SYS_openat2, dir, name, &how, sizeof how));
  return fd >= 0         ? STOKER_NAME_PRESENT
         : fd == -ENOENT ? STOKER_NAME_ABSENT
         : fd == -EAGAIN ? STOKER_NAME_UNCACHED
                         : STOKER_NAME_UNTOLD;
}

/* A call that has to ask anybody gives up the processor. So may any other, so a trial has several tries. */
static long
count_switches (void)
{
  struct rusage usage = { 0 };
  getrusage (RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw + usage.ru_nivcsw;
}

void
stoker_posix_probe_attributes (StokerSource *source, const StokerHabits *habits, int dir, const char *name)
{
  enum { MISSES_ALLOWED = 8 };
  StokerPosix *posix = stoker_posix (source);
  while (!source->keeps_attributes && posix->attribute_misses < MISSES_ALLOWED) {
    struct statx st;
    long before = count_switches ();
    if (!habits->keeps_numbers && statx (dir, name, AT_SYMLINK_NOFOLLOW, STATX_SIZE | STATX_MTIME, &st) != 0)
      return;
    if (habits->keeps_numbers || count_switches () == before)
      source->keeps_attributes = TRUE;
    else
      posix->attribute_misses++;
  }
}

/* Opens
 *
 * Some clients, such as sshfs, give new bytes after each open but go on showing old attributes, so their
 * server has to be asked a second time. One that keeps a file's pages across an open has judged by itself
 * that the file is unchanged, and the second round trip would add nothing. Only a trial tells which it is. */

static gboolean
keeps_pages_across_opens (int fd)
{
  enum { HITS_NEEDED = 2, MISSES_ALLOWED = 3 };
  g_autofree char *path = g_strdup_printf ("/proc/self/fd/%d", fd);
  guint hits = 0;
  for (guint misses = 0; hits < HITS_NEEDED && misses < MISSES_ALLOWED;) {
    stoker_autofd int again = open (path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    char byte = 0;
    posix_fadvise (again, 0, 0, POSIX_FADV_RANDOM);
    long before = count_switches ();
    gboolean is_hit = pread (again, &byte, 1, 0) == 1 && count_switches () == before;
    hits += is_hit;
    misses += !is_hit;
  }
  return hits == HITS_NEEDED;
}

ssize_t
stoker_posix_read_and_probe (StokerSource *source, int fd, guint8 *buffer, gsize size)
{
  StokerPosix *posix = stoker_posix (source);
  struct statx st;
  if (!posix->doubted_opens || posix->is_probed
      || statx (fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &st) != 0
      || makedev (st.stx_dev_major, st.stx_dev_minor) != posix->device
      || atomic_exchange (&posix->is_probed, TRUE))
    return -EAGAIN;

  /* Other threads' reads of @fd are buffered meanwhile too, and the kernel must never read ahead for them. */
  int flags = fcntl (fd, F_GETFL);
  posix_fadvise (fd, 0, 0, POSIX_FADV_RANDOM);
  fcntl (fd, F_SETFL, flags & ~O_DIRECT);
  ssize_t got = stoker_result (pread (fd, buffer, size, 0));
  if (got > 0)
    posix->usual_habits->opens_validate = keeps_pages_across_opens (fd);
  else
    posix->is_probed = FALSE;
  posix_fadvise (fd, 0, (off_t)size, POSIX_FADV_DONTNEED);
  if (flags & O_DIRECT)
    fcntl (fd, F_SETFL, flags);
  else
    posix_fadvise (fd, 0, 0, POSIX_FADV_NORMAL);
  return got;
}

gboolean
stoker_posix_doubts_open (StokerSource *source, int fd, const StokerHabits *habits)
{
  StokerPosix *posix = stoker_posix (source);
  gboolean is_spared = habits == posix->usual_habits && posix->skips_probe && !source->epoch;
  if (habits->opens_validate || is_spared)
    return FALSE;
  guint8 byte = 0;
  if (habits == posix->usual_habits && !posix->is_probed && ++posix->doubted_opens > OPENS_WORTH_A_PROBE)
    stoker_posix_read_and_probe (source, fd, &byte, 1);
  return TRUE;
}

/* NULL before Linux 6.8, where the next mount may get the same number. */
static char *
name_mount (const StokerSource *source)
{
  enum { MOUNT_ID_OFFSET = 0x90 }; /* older headers have no name for the field */
  struct statx st = { 0 };
  g_autofree char *boot = NULL;
  guint64 id = 0;
  if (statx (stoker_posix (source)->root, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_MNT_ID_UNIQUE, &st)
          != 0
      || !(st.stx_mask & STATX_MNT_ID_UNIQUE)
      || !g_file_get_contents ("/proc/sys/kernel/random/boot_id", &boot, NULL, NULL))
    return NULL;
  memcpy (&id, (const char *)&st + MOUNT_ID_OFFSET, sizeof id);
  return g_strdup_printf ("%s %" G_GUINT64_FORMAT, g_strstrip (boot), id);
}

char *
stoker_posix_probed_mount (StokerSource *source)
{
  const StokerHabits *habits = stoker_posix (source)->usual_habits;
  return stoker_posix (source)->is_probed && habits && habits->opens_validate ? name_mount (source) : NULL;
}

void
stoker_posix_skip_probe (StokerSource *source, const char *mount)
{
  g_autofree char *now = name_mount (source);
  stoker_posix (source)->skips_probe = now && g_str_equal (now, mount);
}
