#include "lib/store/io.h"

#include "lib/base/box.h"

void *
stoker_io_new (gsize size, const StokerIoOps *ops, const char *name, guint threads)
{
  StokerIo *io = stoker_box_alloc (size);
  *io = (StokerIo){ .ops = ops, .name = g_strdup (name), .threads = MAX (threads, 1) };
  return io;
}

StokerIo *
stoker_io_ref (StokerIo *io)
{
  return stoker_box_acquire (io);
}

static void
clear_io (void *data)
{
  StokerIo *io = data;
  if (io->ops->clear)
    io->ops->clear (io);
  g_free (io->name);
}

void
stoker_io_unref (StokerIo *io)
{
  if (io)
    stoker_box_release (io, clear_io);
}

gboolean
stoker_io_fail (StokerIo *io, GError **error, int code, const char *path, const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *message = g_strdup_vprintf (format, arguments);
  va_end (arguments);

  g_autofree char *subject = g_build_filename (io->name, path, NULL);
  return stoker_fail (error, code, subject, "%s", message);
}

gboolean
stoker_io_fail_for_memory (StokerIo *io, const char *path, GError **error)
{
  return stoker_io_fail (io, error, STOKER_ERROR_UNSUPPORTED, path,
                         "needs more memory than the mount has for views; raise --memory");
}

gboolean
stoker_io_reserve (StokerIo *io, guint64 bytes, const char *path, GError **error)
{
  return !io || !io->ops->reserve || io->ops->reserve (io, (gint64)bytes) == 0
         || stoker_io_fail_for_memory (io, path, error);
}

void
stoker_io_unreserve (StokerIo *io, guint64 bytes)
{
  if (io && io->ops->reserve)
    io->ops->reserve (io, -(gint64)bytes);
}

static char *
load_open_file (StokerIo *io, void *file, const char *path, gsize limit, gsize *size, GError **error)
{
  gint64 length = io->ops->size (io, file);
  if (!stoker_io_check (io, length, path, "cannot read", error))
    return NULL;
  if ((guint64)length > limit) {
    stoker_io_fail (io, error, STOKER_ERROR_UNSUPPORTED, path, "larger than the limit of %zu bytes", limit);
    return NULL;
  }
  if (!stoker_io_reserve (io, length, path, error))
    return NULL;
  g_autofree char *text = g_malloc (length + 1);
  ssize_t got = length ? io->ops->read (io, file, text, length, 0) : 0;
  stoker_io_unreserve (io, length - MAX (got, 0));
  if (!stoker_io_check (io, got, path, "cannot read", error))
    return NULL;
  text[got] = 0;
  *size = got;
  return g_steal_pointer (&text);
}

char *
stoker_io_load (StokerIo *io, const char *path, gsize limit, gsize *size, GError **error)
{
  void *file = NULL;
  int result = io->ops->open (io, path, STOKER_IO_READ, &file);
  if (result < 0) {
    int code = result == -ENOENT || result == -ENOTDIR ? STOKER_ERROR_NOT_FOUND : STOKER_ERROR_FAILED;
    stoker_io_fail (io, error, code, path, "cannot open: %s", g_strerror (-result));
    return NULL;
  }
  char *text = load_open_file (io, file, path, limit, size, error);
  io->ops->close (io, file);
  return text;
}

gboolean
stoker_io_finish (StokerIo *io, void **file, const char *path, GError **error)
{
  int synced = io->ops->sync (io, *file);
  int closed = io->ops->close (io, g_steal_pointer (file));
  return stoker_io_check (io, synced < 0 ? synced : closed, path, "cannot write", error);
}

gboolean
stoker_io_save (StokerIo *io, const char *path, const void *data, gsize size, GError **error)
{
  void *file = NULL;
  if (!stoker_io_check (io, io->ops->open (io, path, STOKER_IO_CREATE, &file), path, "cannot create", error))
    return FALSE;
  if (!size || stoker_io_check (io, io->ops->write (io, file, data, size, 0), path, "cannot write", error))
    return stoker_io_finish (io, &file, path, error);
  io->ops->close (io, file);
  return FALSE;
}
