#include "lib/mpi/echo.h"

#define LARGEST_NOTE (256 * STOKER_MIB)

/* For each file, and each directory under its path and a slash: 0 or a negative errno, and the contents or
 * the names, each ending in a NUL. */
#define NOTES_TYPE "a(ayiay)"

typedef struct {
  int result;
  GBytes *bytes;
} Note;

typedef struct {
  StokerIo io;
  StokerIo *files;
  gboolean records;
  pthread_mutex_t lock; /* guards notes */
  GHashTable *notes;    /* NULL once the opening is over */
} Echo;

typedef struct {
  GBytes *bytes; /* or else */
  void *real;
} File;

static void
free_note (void *data)
{
  g_autofree Note *note = data;
  g_bytes_unref (note->bytes);
}

static void
add_note (Echo *echo, const char *key, int result, GBytes *bytes)
{
  g_hash_table_insert (echo->notes, g_strdup (key), g_memdup2 (&(Note){ result, bytes }, sizeof (Note)));
}

static void
record_file (Echo *echo, const char *path)
{
  StokerIo *files = echo->files;
  void *file = NULL;
  int result = files->ops->open (files, path, STOKER_IO_READ, &file);
  if (result < 0) {
    add_note (echo, path, result, g_bytes_new (NULL, 0));
    return;
  }
  gint64 size = files->ops->size (files, file);
  if (size >= 0 && (guint64)size <= LARGEST_NOTE) {
    void *bytes = g_malloc (size);
    ssize_t got = files->ops->read (files, file, bytes, size, 0);
    add_note (echo, path, (int)MIN (got, 0), g_bytes_new_take (bytes, MAX (got, 0)));
  }
  files->ops->close (files, file);
}

static void
record_directory (Echo *echo, const char *path, const char *key)
{
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  int result = echo->files->ops->list (echo->files, path, names);
  GString *text = g_string_new (NULL);
  for (guint i = 0; i < names->len; i++)
    g_string_append_len (text, names->pdata[i], (gssize)strlen (names->pdata[i]) + 1);
  add_note (echo, key, MIN (result, 0), g_string_free_to_bytes (text));
}

/* Returns a reference to the noted bytes, or NULL if the real files must answer. */
static GBytes *
consult (Echo *echo, const char *path, gboolean lists, int *result)
{
  STOKER_LOCK_GUARD (&echo->lock);
  if (!echo->notes)
    return NULL;
  g_autofree char *key = g_strconcat (path, lists ? "/" : "", NULL);
  if (echo->records && lists)
    record_directory (echo, path, key);
  else if (echo->records)
    record_file (echo, path);
  const Note *note = g_hash_table_lookup (echo->notes, key);
  *result = note ? note->result : 0;
  return note ? g_bytes_ref (note->bytes) : NULL;
}

/* StokerIo */

static StokerIo *
files_of (StokerIo *io)
{
  return ((Echo *)io)->files;
}

#define FORWARD(call, ...) files_of (io)->ops->call (files_of (io), __VA_ARGS__)

static int
echo_open (StokerIo *io, const char *path, StokerIoMode mode, void **opened)
{
  int result = 0;
  File file = { .bytes = mode == STOKER_IO_READ ? consult ((Echo *)io, path, FALSE, &result) : NULL };
  if (!file.bytes)
    result = FORWARD (open, path, mode, &file.real);
  if (result < 0)
    g_bytes_unref (file.bytes);
  else
    *opened = g_memdup2 (&file, sizeof file);
  return result;
}

static gint64
echo_size (StokerIo *io, void *opened)
{
  const File *file = opened;
  return file->bytes ? (gint64)g_bytes_get_size (file->bytes) : FORWARD (size, file->real);
}

static ssize_t
echo_read (StokerIo *io, void *opened, void *buffer, gsize size, guint64 offset)
{
  const File *file = opened;
  if (!file->bytes)
    return FORWARD (read, file->real, buffer, size, offset);
  gsize length = 0;
  const guint8 *bytes = g_bytes_get_data (file->bytes, &length);
  size = MIN (size, length - MIN (offset, length));
  if (size)
    memcpy (buffer, bytes + offset, size);
  return (ssize_t)size;
}

static int
echo_close (StokerIo *io, void *opened)
{
  g_autofree File *file = opened;
  g_autoptr (GBytes) bytes = file->bytes;
  return bytes ? 0 : FORWARD (close, file->real);
}

static int
echo_list (StokerIo *io, const char *path, GPtrArray *names)
{
  int result = 0;
  g_autoptr (GBytes) noted = consult ((Echo *)io, path, TRUE, &result);
  if (!noted)
    return FORWARD (list, path, names);
  gsize length = 0;
  const char *text = g_bytes_get_data (noted, &length);
  for (gsize at = 0; at < length; at += strlen (text + at) + 1)
    g_ptr_array_add (names, g_strdup (text + at));
  return result;
}

static void
echo_clear (StokerIo *io)
{
  stoker_io_unref (files_of (io));
}

static ssize_t
echo_write (StokerIo *io, void *file, const void *buffer, gsize size, guint64 offset)
{
  return FORWARD (write, ((File *)file)->real, buffer, size, offset);
}

static int
echo_sync (StokerIo *io, void *file)
{
  return FORWARD (sync, ((File *)file)->real);
}

static int
echo_truncate (StokerIo *io, void *file, guint64 size)
{
  return FORWARD (truncate, ((File *)file)->real, size);
}

static int
echo_sync_dir (StokerIo *io, const char *path)
{
  return FORWARD (sync_dir, path);
}

static int
echo_unlink (StokerIo *io, const char *path)
{
  return FORWARD (unlink, path);
}

static int
echo_rename (StokerIo *io, const char *from, const char *to)
{
  return FORWARD (rename, from, to);
}

/* Enough for a snapshot, and for a block that exists. */
static const StokerIoOps echo_ops = { .open = echo_open,
                                      .size = echo_size,
                                      .read = echo_read,
                                      .close = echo_close,
                                      .list = echo_list,
                                      .clear = echo_clear,
                                      .write = echo_write,
                                      .sync = echo_sync,
                                      .sync_dir = echo_sync_dir,
                                      .unlink = echo_unlink,
                                      .rename = echo_rename,
                                      .truncate = echo_truncate };

/* Passing the notes on */

static void
send_notes (StokerTeam *team, GHashTable *notes)
{
  GVariantBuilder builder;
  GHashTableIter each;
  void *key = NULL, *value = NULL;
  g_variant_builder_init (&builder, G_VARIANT_TYPE (NOTES_TYPE));
  g_hash_table_iter_init (&each, notes);
  while (g_hash_table_iter_next (&each, &key, &value)) {
    const Note *note = value;
    g_variant_builder_add (&builder, "(^ayi@ay)", key, note->result,
                           g_variant_new_from_bytes (G_VARIANT_TYPE_BYTESTRING, note->bytes, TRUE));
  }
  g_autoptr (GVariant) packed = g_variant_ref_sink (g_variant_builder_end (&builder));
  guint64 size = g_variant_get_size (packed);
  stoker_team_broadcast (team, 0, &size, sizeof size);
  stoker_team_broadcast (team, 0, (void *)g_variant_get_data (packed), size);
}

static void
receive_notes (StokerTeam *team, Echo *echo)
{
  guint64 size = 0;
  stoker_team_broadcast (team, 0, &size, sizeof size);
  void *bytes = g_malloc (size);
  stoker_team_broadcast (team, 0, bytes, size);
  g_autoptr (GVariant) packed = g_variant_ref_sink (
      g_variant_new_from_data (G_VARIANT_TYPE (NOTES_TYPE), bytes, size, TRUE, g_free, bytes));
  for (gsize i = 0; i < g_variant_n_children (packed); i++) {
    g_autofree char *key = NULL;
    g_autoptr (GVariant) contents = NULL;
    int result = 0;
    g_variant_get_child (packed, i, "(^ayi@ay)", &key, &result, &contents);
    add_note (echo, key, result, g_variant_get_data_as_bytes (contents));
  }
}

gboolean
stoker_echo_open (StokerTeam *team, StokerIo *files, StokerOpener opener, void *data, GError **error)
{
  Echo *echo = stoker_io_new (sizeof *echo, &echo_ops, files->name, files->threads);
  g_autoptr (StokerIo) io = &echo->io;
  echo->files = stoker_io_ref (files);
  echo->records = team->rank == 0;
  echo->notes = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, free_note);

  g_autoptr (GError) failure = NULL;
  if (echo->records) {
    opener (io, data, &failure);
    send_notes (team, echo->notes);
  } else {
    receive_notes (team, echo);
    opener (io, data, &failure);
  }
  g_clear_pointer (&echo->notes, g_hash_table_unref);
  return stoker_team_agree (team, failure, error);
}
