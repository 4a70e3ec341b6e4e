#include "cache/chunks/area.h"

#include "lib/base/base.h"
#include "lib/base/hash.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#define SOURCE "source"
#define ACCOUNT "account"
#define ALIASES "aliases"
#define CATALOG "catalog.sqlite"
#define CATALOG_JOURNAL CATALOG "-journal"
#define SEGMENT_SUFFIX ".segment"
#define LARGEST_ALIASES (16 * STOKER_MIB)

typedef struct {
  StokerAreaAccount account;
  guint64 checksum;
} StoredAccount;

typedef struct {
  char text[sizeof "12345678" SEGMENT_SUFFIX];
} SegmentName;

/* NULL in a shortage. A folder that cannot be read is an empty one. */
static GPtrArray *
list_names (int dir, gboolean (*is_wanted) (const char *name))
{
  int fd = openat (dir, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR *stream = fd < 0 ? NULL : fdopendir (fd);
  if (!stream) {
    gboolean is_short = stoker_is_shortage (-errno);
    stoker_close (&fd);
    return is_short ? NULL : g_ptr_array_new ();
  }
  GPtrArray *names = g_ptr_array_new_with_free_func (g_free);
  for (const struct dirent *entry; (entry = readdir (stream));)
    if (is_wanted (entry->d_name))
      g_ptr_array_add (names, g_strdup (entry->d_name));
  closedir (stream);
  return names;
}

/* Returns NULL with a negative errno in @result. A NUL follows the bytes. */
static GBytes *
load_file (int area, const char *name, gsize largest, int *result)
{
  struct stat st = { 0 };
  stoker_autofd int fd = stoker_result (openat (area, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  *result = fd < 0 ? fd : stoker_result (fstat (fd, &st));
  if (*result == 0 && (guint64)st.st_size > largest)
    *result = -EFBIG;
  if (*result < 0)
    return NULL;
  g_autofree void *data = g_malloc0 (st.st_size + 1);
  gssize got = stoker_pread_full (fd, data, st.st_size, 0);
  *result = (int)MIN (got, 0);
  return got < 0 ? NULL : g_bytes_new_take (g_steal_pointer (&data), got);
}

/* In place, so that it works on a full disk, and unsynced: a torn file costs only time. */
static int
save_file (int area, const char *name, const void *data, gsize size)
{
  stoker_autofd int fd =
      stoker_result (openat (area, name, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  gssize result = fd < 0 ? fd : stoker_pwrite_full (fd, data, size, 0);
  return result < 0 ? (int)result : stoker_result (ftruncate (fd, (off_t)size));
}

static guint64
size_on_disk (int area, const char *name)
{
  struct stat st;
  return fstatat (area, name, &st, AT_SYMLINK_NOFOLLOW) == 0 ? (guint64)st.st_blocks * 512 : 0;
}

/* Areas */

char *
stoker_area_name (guint64 source_fingerprint, guint number)
{
  return g_strdup_printf ("%016" G_GINT64_MODIFIER "x-%u", source_fingerprint, number);
}

static gboolean
is_area_name (const char *name)
{
  char *end = NULL;
  guint64 fingerprint = g_ascii_strtoull (name, &end, 16);
  g_autofree char *expected =
      *end == '-' ? stoker_area_name (fingerprint, g_ascii_strtoull (end + 1, NULL, 10)) : NULL;
  return !g_strcmp0 (name, expected);
}

GPtrArray *
stoker_area_list (int top)
{
  return list_names (top, is_area_name);
}

int
stoker_area_open (int top, const char *name)
{
  return stoker_result (openat (top, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

/* Small files */

char *
stoker_area_load_source (int area, int *result)
{
  g_autoptr (GBytes) text = load_file (area, SOURCE, PATH_MAX, result);
  return text ? g_strdup (g_bytes_get_data (text, NULL)) : NULL;
}

int
stoker_area_save_source (int area, const char *source)
{
  return save_file (area, SOURCE, source, strlen (source));
}

gboolean
stoker_area_load_account (int area, StokerAreaAccount *account)
{
  int result = 0;
  g_autoptr (GBytes) bytes = load_file (area, ACCOUNT, sizeof (StoredAccount), &result);
  const StoredAccount *stored =
      bytes && g_bytes_get_size (bytes) == sizeof *stored ? g_bytes_get_data (bytes, NULL) : NULL;
  gboolean is_intact = stored && stored->checksum == stoker_hash (&stored->account, sizeof *account, 0);
  *account = is_intact ? stored->account : (StokerAreaAccount){ 0 };
  return is_intact;
}

void
stoker_area_save_account (int area, const StokerAreaAccount *account)
{
  StoredAccount stored = { *account, stoker_hash (account, sizeof *account, 0) };
  save_file (area, ACCOUNT, &stored, sizeof stored);
}

GBytes *
stoker_area_load_aliases (int area)
{
  int result = 0;
  return load_file (area, ALIASES, LARGEST_ALIASES, &result);
}

void
stoker_area_save_aliases (int area, GBytes *aliases)
{
  int result = save_file (area, ALIASES, g_bytes_get_data (aliases, NULL), g_bytes_get_size (aliases));
  if (result < 0 && !stoker_is_shortage (result))
    unlinkat (area, ALIASES, 0);
}

/* Segments */

static SegmentName
name_segment (guint32 segment)
{
  SegmentName name;
  g_snprintf (name.text, sizeof name.text, "%08x" SEGMENT_SUFFIX, segment);
  return name;
}

static gboolean
is_segment_name (const char *name)
{
  SegmentName expected = name_segment (g_ascii_strtoull (name, NULL, 16));
  return g_str_equal (name, expected.text);
}

int
stoker_area_open_segment (int area, guint32 segment, int flags)
{
  SegmentName name = name_segment (segment);
  flags |= O_CLOEXEC | O_NOFOLLOW | O_NOATIME;
  int fd = stoker_result (openat (area, name.text, flags | O_DIRECT, 0600));
  return fd != -EINVAL ? fd : stoker_result (openat (area, name.text, flags, 0600));
}

void
stoker_area_delete_segment (int area, guint32 segment)
{
  SegmentName name = name_segment (segment);
  unlinkat (area, name.text, 0);
}

static int
compare_numbers (const void *left, const void *right)
{
  guint32 a = *(const guint32 *)left, b = *(const guint32 *)right;
  return a < b ? -1 : a > b;
}

GArray *
stoker_area_list_segments (int area)
{
  g_autoptr (GPtrArray) names = list_names (area, is_segment_name);
  if (!names)
    return NULL;
  GArray *segments = g_array_sized_new (FALSE, FALSE, sizeof (guint32), names->len);
  for (guint i = 0; i < names->len; i++)
    g_array_append_vals (segments, &(guint32){ g_ascii_strtoull (names->pdata[i], NULL, 16) }, 1);
  g_array_sort (segments, compare_numbers);
  return segments;
}

guint64
stoker_area_segment_bytes (int area, guint32 segment)
{
  SegmentName name = name_segment (segment);
  return size_on_disk (area, name.text);
}

/* The whole */

char *
stoker_area_catalog_path (const char *area_path)
{
  return g_build_filename (area_path, CATALOG, NULL);
}

void
stoker_area_delete_catalog (int area)
{
  unlinkat (area, CATALOG, 0);
  unlinkat (area, CATALOG_JOURNAL, 0);
}

guint64
stoker_area_overhead (int area)
{
  /* The source's name and the account take a block each. */
  return size_on_disk (area, CATALOG) + size_on_disk (area, ALIASES) + size_on_disk (area, ".")
         + 2 * STOKER_BLOCK;
}

guint64
stoker_area_measure (int area)
{
  guint64 bytes = stoker_area_overhead (area);
  g_autoptr (GArray) segments = stoker_area_list_segments (area);
  for (guint i = 0; segments && i < segments->len; i++)
    bytes += stoker_area_segment_bytes (area, g_array_index (segments, guint32, i));
  return bytes;
}

gboolean
stoker_area_empty (int area)
{
  g_autoptr (GArray) segments = stoker_area_list_segments (area);
  if (!segments)
    return FALSE;
  stoker_area_delete_catalog (area);
  for (guint i = 0; i < segments->len; i++)
    stoker_area_delete_segment (area, g_array_index (segments, guint32, i));
  unlinkat (area, ALIASES, 0);
  unlinkat (area, ACCOUNT, 0);
  unlinkat (area, SOURCE, 0);
  return TRUE;
}
