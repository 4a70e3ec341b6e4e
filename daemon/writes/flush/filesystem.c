#include "daemon/writes/flush/filesystem.h"

#include "cache/source/posix/change.h"
#include "cache/source/posix/posix.h"
#include "daemon/protocol/wire.h"
#include "lib/base/base.h"
#include "lib/base/hash.h"

#include <dirent.h>
#include <sys/vfs.h>

#define MOST_NAMES 32

typedef struct {
  char *type;
  char *origin; /* the device, or the server and its directory */
} Mount;

static void
clear_mount (Mount *mount)
{
  g_free (mount->type);
  g_free (mount->origin);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Mount, clear_mount)

/* By the descriptor, since Stoker's own mount may cover the path. */
static Mount
find_mount (int fd)
{
  g_autofree char *path = g_strdup_printf ("/proc/self/fdinfo/%d", fd);
  g_autofree char *info = NULL;
  g_autofree char *table = NULL;
  const char *id = g_file_get_contents (path, &info, NULL, NULL) ? strstr (info, "mnt_id:") : NULL;
  g_auto (GStrv) lines = id && g_file_get_contents ("/proc/self/mountinfo", &table, NULL, NULL)
                             ? g_strsplit (table, "\n", -1)
                             : NULL;
  for (char **line = lines; line && *line; line++) {
    const char *dash = strstr (*line, " - ");
    if (!dash || g_ascii_strtoull (*line, NULL, 10) != g_ascii_strtoull (id + strlen ("mnt_id:"), NULL, 10))
      continue;
    g_auto (GStrv) words = g_strsplit (dash + 3, " ", 3);
    if (g_strv_length (words) == 3)
      return (Mount){ g_strdup (g_str_equal (words[0], "nfs4") ? "nfs" : words[0]),
                      g_strcompress (words[1]) };
  }
  return (Mount){ g_strdup (""), g_strdup ("") };
}

const char *
stoker_filesystem_type (StokerSource *source)
{
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static char *type;
  STOKER_LOCK_GUARD (&lock);
  if (!type) {
    g_auto (Mount) mount = find_mount (stoker_source_root (source));
    type = g_steal_pointer (&mount.type);
  }
  return type;
}

gboolean
stoker_filesystem_is_fuse (StokerSource *source)
{
  return g_str_has_prefix (stoker_filesystem_type (source), "fuse");
}

gboolean
stoker_filesystem_is_rclone (StokerSource *source)
{
  return g_str_equal (stoker_filesystem_type (source), "fuse.rclone");
}

/* Describing */

/* What the filesystem itself says of who it is, or 0. */
static guint64
find_id (int root, const char *type)
{
  static const char *const with_uuid[] = { "ext2", "ext3", "ext4", "btrfs", "zfs", "tmpfs", NULL };
  struct statfs fs;
  if (g_strv_contains (with_uuid, type) && fstatfs (root, &fs) == 0)
    return stoker_hash (&fs.f_fsid, sizeof fs.f_fsid, 0);

  union {
    struct file_handle head;
    char bytes[sizeof (struct file_handle) + MAX_HANDLE_SZ];
  } handle = { .head.handle_bytes = MAX_HANDLE_SZ };
  int mount_id = 0;
  if (g_str_equal (type, "nfs") && name_to_handle_at (root, "", &handle.head, &mount_id, AT_EMPTY_PATH) == 0)
    return stoker_hash (handle.bytes, sizeof handle.head + handle.head.handle_bytes, 0);

  /* XFS makes its ID from the device number, but knows when the directory was made. */
  struct statx st;
  if (g_str_equal (type, "xfs") && statx (root, "", AT_EMPTY_PATH, STATX_BTIME, &st) == 0
      && st.stx_mask & STATX_BTIME)
    return stoker_hash_pair (st.stx_btime.tv_sec, st.stx_btime.tv_nsec);
  return 0;
}

/* A device's name changes between boots, and many FUSE filesystems give only their own. */
static gboolean
names_a_place (const char *origin)
{
  return strpbrk (origin, ":/") && !g_str_has_prefix (origin, "/dev/");
}

static json_t *
sample_names (StokerSource *source)
{
  json_t *names = json_array ();
  int fd = stoker_source_open_as (source, NULL, "", O_RDONLY | O_DIRECTORY, 0, NULL);
  DIR *stream = fd < 0 ? NULL : fdopendir (fd);
  if (!stream) {
    stoker_close (&fd);
    return names;
  }
  for (const struct dirent *entry; json_array_size (names) < MOST_NAMES && (entry = readdir (stream));)
    if (*entry->d_name != '.' && !g_str_equal (entry->d_name, "lost+found")
        && g_utf8_validate (entry->d_name, -1, NULL))
      json_array_append_new (names, json_string (entry->d_name));
  closedir (stream);
  return names;
}

static json_t *
describe_mount (StokerSource *source)
{
  int root = stoker_source_root (source);
  g_auto (Mount) mount = find_mount (root);
  return json_pack ("{s:o, s:o, s:I}", "type", stoker_json_text (mount.type), "origin",
                    stoker_json_text (names_a_place (mount.origin) ? mount.origin : ""), "id",
                    (json_int_t)(find_id (root, mount.type) >> 1));
}

static const char *
text_of (const json_t *description, const char *key)
{
  const char *text = json_string_value (json_object_get (description, key));
  return text ? text : "";
}

static json_int_t
number_of (const json_t *description, const char *key)
{
  return json_integer_value (json_object_get (description, key));
}

gboolean
stoker_filesystem_is_anonymous (const json_t *description)
{
  return !*text_of (description, "origin") && !number_of (description, "id");
}

json_t *
stoker_filesystem_describe (StokerSource *source)
{
  json_t *description = describe_mount (source);
  /* This tells whose the writes are once the journal has lost its header. */
  json_object_set_new (description, "source", stoker_json_text (stoker_source_places (source)->source));
  if (stoker_filesystem_is_anonymous (description))
    json_object_set_new (description, "names", sample_names (source));
  return description;
}

/* Comparing */

/* Jobs remove names meanwhile, and unrelated shares have some in common, such as "data". */
static gboolean
has_enough_of (StokerSource *source, const json_t *names)
{
  gsize missing = 0;
  for (gsize i = 0; i < json_array_size (names); i++) {
    const char *name = json_string_value (json_array_get (names, i));
    StokerAttr attr;
    missing += name && stoker_source_look_at (source, NULL, name, FALSE, &attr) == -ENOENT;
  }
  return 4 * missing <= 3 * json_array_size (names);
}

char *
stoker_filesystem_compare (StokerSource *source, const json_t *recorded)
{
  g_autoptr (json_t) now = describe_mount (source);
  const char *type = text_of (recorded, "type"), *origin = text_of (recorded, "origin");
  if (!g_str_equal (type, text_of (now, "type")))
    return g_strdup_printf ("it was on %s, and is now on %s", type, text_of (now, "type"));

  /* An NFS server may go by several names, and hand out other handles after an upgrade. */
  gboolean has_ids = number_of (recorded, "id") && number_of (now, "id");
  if (has_ids && number_of (recorded, "id") == number_of (now, "id"))
    return NULL;
  if (!g_str_equal (origin, text_of (now, "origin")))
    return g_strdup_printf ("it was on '%s', and is now on '%s'", origin, text_of (now, "origin"));
  if (has_ids && !g_str_equal (type, "nfs"))
    return g_strdup ("it is now on another filesystem");
  return has_enough_of (source, json_object_get (recorded, "names"))
             ? NULL
             : g_strdup ("it now lacks the names that it had");
}
