#include "tests/unit/store/fixture.h"

#include <ftw.h>
#include <stdio.h>

typedef struct {
  void *plain;
  char *path;
} File;

#define PLAIN(io) (((FaultyIo *)(io))->plain)
#define CALL(io, call, ...)                                                                                  \
  (!fails (io)                     ? PLAIN (io)->ops->call (PLAIN (io), __VA_ARGS__)                         \
   : ((FaultyIo *)(io))->after_all ? (PLAIN (io)->ops->call (PLAIN (io), __VA_ARGS__), -EIO)                 \
                                   : -EIO)

static gboolean
fails (StokerIo *io)
{
  FaultyIo *faulty = (FaultyIo *)io;
  int call = ++faulty->calls;
  return faulty->failing_call
         && (call == faulty->failing_call || (faulty->lasting && call > faulty->failing_call));
}

static int
faulty_open (StokerIo *io, const char *path, StokerIoMode mode, void **file)
{
  void *plain = NULL;
  int result = CALL (io, open, path, mode, &plain);
  if (result >= 0)
    *file = g_memdup2 (&(File){ plain, g_strdup (path) }, sizeof (File));
  else if (plain)
    PLAIN (io)->ops->close (PLAIN (io), plain);
  return result;
}

static gint64
faulty_size (StokerIo *io, void *file)
{
  return CALL (io, size, ((File *)file)->plain);
}

static ssize_t
faulty_read (StokerIo *io, void *file, void *buffer, gsize size, guint64 offset)
{
  const FaultyIo *faulty = (FaultyIo *)io;
  g_assert_true (!faulty->watch_read || faulty->watch_read (((File *)file)->path, offset, size));
  return CALL (io, read, ((File *)file)->plain, buffer, size, offset);
}

static int
faulty_close (StokerIo *io, void *file)
{
  PLAIN (io)->ops->close (PLAIN (io), ((File *)file)->plain);
  g_free (((File *)file)->path);
  g_free (file);
  return fails (io) ? -EIO : 0;
}

static int
faulty_list (StokerIo *io, const char *path, GPtrArray *names)
{
  return CALL (io, list, path, names);
}

static void
faulty_clear (StokerIo *io)
{
  stoker_io_unref (PLAIN (io));
}

static ssize_t
faulty_write (StokerIo *io, void *file, const void *buffer, gsize size, guint64 offset)
{
  return CALL (io, write, ((File *)file)->plain, buffer, size, offset);
}

static int
faulty_sync (StokerIo *io, void *file)
{
  return fails (io) ? -EIO : 0;
}

static int
faulty_sync_dir (StokerIo *io, const char *path)
{
  return fails (io) ? -EIO : 0;
}

static int
faulty_mkdir (StokerIo *io, const char *path)
{
  return CALL (io, mkdir, path);
}

static int
faulty_link (StokerIo *io, const char *from, const char *to)
{
  return CALL (io, link, from, to);
}

static int
faulty_unlink (StokerIo *io, const char *path)
{
  return CALL (io, unlink, path);
}

static int
faulty_rmdir (StokerIo *io, const char *path)
{
  return CALL (io, rmdir, path);
}

FaultyIo *
faulty_io_new (const char *path)
{
  static const StokerIoOps ops = { faulty_open,          faulty_size,  faulty_read,  faulty_close,
                                   faulty_list,          faulty_clear, faulty_write, faulty_sync,
                                   faulty_sync_dir,      faulty_mkdir, faulty_link,  faulty_unlink,
                                   .rmdir = faulty_rmdir };
  FaultyIo *faulty = stoker_io_new (sizeof *faulty, &ops, path, 1);
  faulty->plain = stoker_io_new_plain (path);
  return faulty;
}

static char *scratch_root;

static int
remove_one (const char *path, const struct stat *status, int kind, struct FTW *place)
{
  return remove (path);
}

static void
remove_scratch (void)
{
  nftw (scratch_root, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

const char *
scratch_directory (void)
{
  if (!scratch_root) {
    scratch_root = g_dir_make_tmp ("stoker-test-XXXXXX", NULL);
    atexit (remove_scratch);
  }
  g_autofree char *path = g_build_filename (scratch_root, "XXXXXX", NULL);
  return g_intern_string (g_mkdtemp (path));
}

guint
count_names (const char *directory, const char *below)
{
  g_autoptr (StokerIo) io = stoker_io_new_plain (directory);
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  io->ops->list (io, below, names);
  return names->len;
}

const StokerTensor table_tensor = { "table", (const guint64[]){ TABLE_ROWS, TABLE_COLUMNS }, 2,
                                    STOKER_DTYPE_U32 };

Row *
table_new (guint32 seed)
{
  guint32 *items = g_new (guint32, TABLE_ROWS * TABLE_COLUMNS);
  for (guint i = 0; i < TABLE_ROWS * TABLE_COLUMNS; i++)
    items[i] = seed = seed * 1664525 + 1013904223;
  return (Row *)items;
}

guint64
persist_table (StokerStore *store, Row *table, GError **error)
{
  const StokerTensorWrite writes[] = {
    { table_tensor, table, .size = TABLE_ROWS * sizeof (Row) },
    { { "scalar", .dtype = STOKER_DTYPE_U8 }, "s", .size = 1 },
  };
  return stoker_store_persist (store, writes, G_N_ELEMENTS (writes), NULL, 0, error);
}

guint64
persist_some_rows (StokerStore *store, Row *table, GError **error)
{
  gint64 rows[TABLE_ROWS / 7];
  for (gsize i = 0; i < G_N_ELEMENTS (rows); i++)
    table[rows[i] = TABLE_ROWS - 1 - 7 * (gint64)i][2]++;
  StokerTensorWrite write = { table_tensor,      table, TABLE_ROWS * sizeof (Row), rows, G_N_ELEMENTS (rows),
                              STOKER_WRITE_DIRTY };
  return stoker_store_persist (store, &write, 1, NULL, 0, error);
}

void
assert_table (StokerSnapshot *snapshot, Row *table)
{
  g_autoptr (GError) error = NULL;
  g_autofree Row *read = g_new0 (Row, TABLE_ROWS);
  stoker_snapshot_read (
      snapshot, &(StokerTensorRead){ "table", 0, TABLE_ROWS, read, TABLE_ROWS * sizeof (Row) }, 1, &error);
  g_assert_no_error (error);
  g_assert_cmpmem (read, TABLE_ROWS * sizeof (Row), table, TABLE_ROWS * sizeof (Row));
}
