#include "power.h"

#include <limits.h>
#include <pthread.h>
#include <unistd.h>

#include "descriptors.h"
#include "state.h"

typedef struct {
  off_t old_size;
  off_t offset;
  off_t length;
  GByteArray *old_bytes; /* from offset up to the last that was not in a hole */
} DataChange;

typedef struct {
  int fd;
  GArray *changes; /* of DataChange, oldest first */
} DirtyFile;

typedef struct {
  const ShareNode *directories[2];
  char *from;
  char *to;
  int victim_fd;
  bool is_exchange;
} NameChange;

static int root_fd;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest; taken before those of nodes.c */
static _Thread_local bool is_tracking;                   /* and so holds lock */
static bool is_cut;
static bool has_failed;
static GHashTable *dirty_files; /* by ShareNode */
static GArray *name_changes;    /* oldest first */

static void
expect (bool succeeded)
{
  has_failed |= !succeeded;
}

static void
clear_data_change (gpointer data)
{
  g_byte_array_unref (((DataChange *)data)->old_bytes);
}

static void
free_dirty_file (gpointer data)
{
  DirtyFile *file = data;

  close (file->fd);
  g_array_unref (file->changes);
  g_free (file);
}

static void
clear_name_change (gpointer data)
{
  NameChange *change = data;

  g_free (change->from);
  g_free (change->to);
  if (change->victim_fd >= 0)
    close (change->victim_fd);
}

void
share_power_init (int backing_fd)
{
  root_fd = backing_fd;
  dirty_files = g_hash_table_new_full (NULL, NULL, NULL, free_dirty_file);
  name_changes = g_array_new (FALSE, FALSE, sizeof (NameChange));
  g_array_set_clear_func (name_changes, clear_name_change);
}

int
share_power_begin_change (void)
{
  if (!(is_tracking = share_settings[SHARE_TRACK_SYNCS]))
    return 0;
  pthread_mutex_lock (&lock);
  if (!is_cut)
    return 0;
  share_power_end_change ();
  return -EIO;
}

void
share_power_end_change (void)
{
  if (is_tracking)
    pthread_mutex_unlock (&lock);
  is_tracking = false;
}

static GByteArray *
read_range (int fd, off_t offset, off_t limit)
{
  GByteArray *bytes = g_byte_array_new ();
  off_t end = offset;

  for (off_t data; end < limit && (data = lseek (fd, end, SEEK_DATA)) >= 0 && data < limit;) {
    off_t hole = lseek (fd, data, SEEK_HOLE);

    end = hole > data ? MIN (hole, limit) : limit;
  }
  expect (end - offset <= G_MAXINT32);
  if (end > offset && !has_failed) {
    g_byte_array_set_size (bytes, end - offset);
    expect (pread (fd, bytes->data, bytes->len, offset) == bytes->len);
  }
  return bytes;
}

void
share_power_save_data (ShareNode *node, int fd, off_t offset, off_t length)
{
  DataChange change = { .offset = offset, .length = length };
  DirtyFile *file;

  if (!is_tracking)
    return;
  if ((file = g_hash_table_lookup (dirty_files, node)) == NULL) {
    file = g_new (DirtyFile, 1);
    file->fd = share_reopen (fd, O_RDWR);
    file->changes = g_array_new (FALSE, FALSE, sizeof (DataChange));
    g_array_set_clear_func (file->changes, clear_data_change);
    g_hash_table_insert (dirty_files, node, file);
  }
  change.old_size = lseek (file->fd, 0, SEEK_END);
  change.old_bytes = read_range (file->fd, offset, MIN (offset + length, change.old_size));
  expect (change.old_size >= 0);
  g_array_append_val (file->changes, change);
}

int
share_power_keep_victim (const SharePlace *place)
{
  return is_tracking ? openat (place->fd, place->name, O_PATH | O_NOFOLLOW) : -1;
}

void
share_power_note_name (const SharePlace *from, const SharePlace *to, int victim_fd, unsigned flags)
{
  NameChange change = { .victim_fd = victim_fd, .is_exchange = to != NULL && (flags & RENAME_EXCHANGE) };

  if (!is_tracking)
    return;
  if (from != NULL) {
    change.directories[0] = from->parent;
    change.from = share_node_path (from->parent, from->name);
  }
  if (to != NULL) {
    change.directories[1] = to->parent;
    change.to = share_node_path (to->parent, to->name);
  }
  g_array_append_val (name_changes, change);
}

void
share_power_sync_data (const ShareNode *node)
{
  if (is_tracking)
    g_hash_table_remove (dirty_files, node);
}

void
share_power_sync_names (const ShareNode *directory)
{
  for (guint n_synced = is_tracking ? name_changes->len : 0; n_synced > 0; n_synced--) {
    const NameChange *change = &g_array_index (name_changes, NameChange, n_synced - 1);

    if (change->directories[0] == directory || change->directories[1] == directory) {
      g_array_remove_range (name_changes, 0, n_synced);
      return;
    }
  }
}

/* Undoes @change but for its first @n_kept bytes. */
static void
undo_data (int fd, const DataChange *change, off_t n_kept)
{
  off_t start = change->offset + n_kept;
  off_t end = MIN (change->offset + change->length, change->old_size);
  off_t n_restored = (off_t)change->old_bytes->len - n_kept;

  expect (ftruncate (fd, n_kept > 0 ? MAX (change->old_size, start) : change->old_size) == 0);
  if (end > start)
    expect (fallocate (fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, end - start) == 0);
  if (n_restored > 0)
    expect (pwrite (fd, change->old_bytes->data + n_kept, n_restored, start) == n_restored);
}

static guint
choose_survivors (GRand *random, guint n_changes)
{
  return random != NULL ? g_rand_int_range (random, 0, (gint32)n_changes + 1) : 0;
}

static void
undo_file (const DirtyFile *file, GRand *random)
{
  guint n_survivors = choose_survivors (random, file->changes->len);
  off_t latest_size = lseek (file->fd, 0, SEEK_END);

  for (guint i = file->changes->len; i-- > n_survivors;) {
    const DataChange *change = &g_array_index (file->changes, DataChange, i);
    bool may_tear = i == n_survivors && change->length > 0 && change->length < G_MAXINT32;

    undo_data (file->fd, change, may_tear ? choose_survivors (random, change->length - 1) : 0);
  }
  if (choose_survivors (random, 2) == 2 && lseek (file->fd, 0, SEEK_END) < latest_size)
    expect (ftruncate (file->fd, latest_size) == 0);
}

static bool
copy_file (int victim_fd, const char *path, mode_t mode)
{
  int from = share_reopen (victim_fd, O_RDONLY);
  int to = openat (root_fd, path, O_WRONLY | O_CREAT | O_EXCL, mode);
  ssize_t copied;

  while ((copied = copy_file_range (from, NULL, to, NULL, G_MAXINT32, 0)) > 0)
    ;
  close (from);
  close (to);
  return copied == 0;
}

static bool
make_copy (int victim_fd, const char *path, const struct stat *st)
{
  char target[PATH_MAX + 1] = { 0 };

  if (S_ISREG (st->st_mode))
    return copy_file (victim_fd, path, st->st_mode);
  if (S_ISDIR (st->st_mode))
    return mkdirat (root_fd, path, st->st_mode) == 0;
  if (S_ISLNK (st->st_mode))
    return readlinkat (victim_fd, "", target, PATH_MAX) > 0 && symlinkat (target, root_fd, path) == 0;
  return mknodat (root_fd, path, st->st_mode, st->st_rdev) == 0;
}

static void
bring_back (int victim_fd, const char *path)
{
  struct stat st;

  if (linkat (AT_FDCWD, share_fd_path (victim_fd).text, root_fd, path, AT_SYMLINK_FOLLOW) == 0)
    return;
  expect (fstat (victim_fd, &st) == 0 && make_copy (victim_fd, path, &st)
          && fchownat (root_fd, path, st.st_uid, st.st_gid, AT_SYMLINK_NOFOLLOW) == 0
          && utimensat (root_fd, path, (struct timespec[]){ st.st_atim, st.st_mtim }, AT_SYMLINK_NOFOLLOW)
                 == 0);
}

static void
undo_name (const NameChange *change)
{
  if (change->from == NULL)
    expect (unlinkat (root_fd, change->to, 0) == 0 || unlinkat (root_fd, change->to, AT_REMOVEDIR) == 0);
  else if (change->to != NULL)
    expect (renameat2 (root_fd, change->to, root_fd, change->from, change->is_exchange ? RENAME_EXCHANGE : 0)
            == 0);
  if (change->victim_fd >= 0 && !change->is_exchange)
    bring_back (change->victim_fd, change->to != NULL ? change->to : change->from);
}

const char *
share_power_cut (bool loses_names, guint32 seed)
{
  g_autoptr (GRand) random = seed != 0 ? g_rand_new_with_seed (seed) : NULL;
  GHashTableIter iter;
  gpointer node;
  gpointer file;

  if (!share_settings[SHARE_TRACK_SYNCS] || share_power_begin_change () != 0)
    return "syncs are not tracked, or the power is off already";
  is_cut = true;
  share_settings[SHARE_CALL_ERRNO] = EIO;

  /* Each file has its own generator, because the table's order differs from run to run. */
  for (g_hash_table_iter_init (&iter, dirty_files); g_hash_table_iter_next (&iter, &node, &file);) {
    g_autofree char *path = share_node_path (node, NULL);
    g_autoptr (GRand) for_file = seed != 0 ? g_rand_new_with_seed (seed + g_str_hash (path)) : NULL;

    undo_file (file, for_file);
  }
  if (loses_names)
    for (guint i = name_changes->len, n_survivors = choose_survivors (random, i); i-- > n_survivors;)
      undo_name (&g_array_index (name_changes, NameChange, i));

  share_power_end_change ();
  return has_failed ? "some change could not be undone; was the backing directory changed directly?" : NULL;
}
