/* Opening, reading and locking the source's files. */
#include "cache/source/posix/posix-private.h"

#include "cache/model/aliases.h"

#include <sys/file.h>

static int
open_once (StokerSource *source, const char *path, gboolean is_again, StokerAttr *attr)
{
  StokerPosix *posix = stoker_posix (source);
  const int flags = O_RDONLY | O_NONBLOCK | O_NOCTTY; /* the name may have become a FIFO's */
  /* NFSv4 gives no delegation to an open with O_DIRECT, and a delegation makes the next check free. */
  gboolean wants_delegation = source->freshness && stoker_freshness_is_strict (source->freshness, path);
  int fd = posix->refuses_direct_io || wants_delegation
               ? -EINVAL
               : stoker_posix_open_path (source, path, flags | O_DIRECT);
  gboolean buffered = fd == -EINVAL;
  if (buffered)
    fd = stoker_posix_open_path (source, path, flags);
  if (fd >= 0 && wants_delegation && !posix->refuses_direct_io)
    buffered = fcntl (fd, F_SETFL, O_NONBLOCK | O_DIRECT) != 0;
  if (fd < 0)
    return fd;

  const StokerHabits *habits = NULL;
  int result = stoker_posix_stat_at (source, fd, "", path, 0, attr, &habits);
  if (result == 0)
    result = stoker_posix_validate_open (source, fd, path, habits, attr);
  if (result < 0) {
    close (fd);
    return result;
  }
  if (!is_again && stoker_posix_has_opened_orphan (source, path, habits, attr)) {
    close (fd);
    return open_once (source, path, TRUE, attr);
  }
  if (buffered && S_ISREG (attr->mode))
    posix->refuses_direct_io = TRUE;
  if (stoker_content_is_written (stoker_attr_content (attr)))
    fcntl (fd, F_SETFL, O_NONBLOCK); /* drops O_DIRECT, so that the client's pages serve */
  return fd;
}

int
stoker_posix_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr,
                   void **handle)
{
  int fd = (int)STOKER_ATTEMPT (source, call, path, open_once (source, path, FALSE, attr));
  if (fd >= 0)
    *handle = stoker_descriptor_new (fd);
  return MIN (fd, 0);
}

static int
fd_of (const StokerSourceFile *file)
{
  return ((const StokerDescriptor *)file->handle)->fd;
}

static ssize_t
read_once (StokerSource *source, int fd, guint8 *buffer, gsize size, gsize room, guint64 offset)
{
  /* One call nearly always does it. A second one, to see the end of the file, would be a round trip. */
  ssize_t got = offset ? -EAGAIN : stoker_posix_read_and_probe (source, fd, buffer, room);
  if (got == -EAGAIN)
    got = stoker_result (pread (fd, buffer, room, (off_t)offset));
  if (got >= (ssize_t)size || (got < 0 && got != -EINVAL))
    return got;

  if (got < 0)
    stoker_posix (source)->refuses_direct_io = TRUE;
  fcntl (fd, F_SETFL, 0); /* drops O_DIRECT, which refused this read or could not go on from its middle */
  return stoker_pread_full (fd, buffer, room, offset);
}

gssize
stoker_posix_read (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size, gsize room,
                   guint64 offset)
{
  room = stoker_round_up (room, STOKER_BLOCK);
  return STOKER_ATTEMPT (file->source, call, file->path,
                         read_once (file->source, fd_of (file), buffer, size, room, offset));
}

int
stoker_posix_validate (StokerSourceFile *file, const StokerCall *call, gboolean asks_server, StokerAttr *attr)
{
  int flags = asks_server ? AT_STATX_FORCE_SYNC : 0;
  return (int)STOKER_ATTEMPT (file->source, call, file->path,
                              stoker_posix_stat_at (file->source, fd_of (file), "", NULL, flags, attr, NULL));
}

int
stoker_source_flock (int fd, int operation)
{
  return stoker_result (flock (fd, operation | LOCK_NB));
}

int
stoker_source_range_lock (int fd, int command, struct flock *range)
{
  range->l_pid = 0;
  return stoker_result (fcntl (fd, command, range));
}
