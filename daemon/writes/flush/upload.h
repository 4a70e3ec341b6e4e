/* A PUT's way to a temporary file beside its place, and into the chunk cache.
 *
 * The kernel makes the files of one directory one at a time, at two round trips each. So a long run of them
 * is spread over temporary directories in that one, which go with the run's last file.
 *
 * All but stoker_upload_path() block on the source, and fail with a negative errno. */
#pragma once

#include "daemon/writes/overlay/work.h"

#define STOKER_ATTRS_REFUSED                                                                                 \
  "its attributes could not be set: %s; check its owner, mode and times on the share"

/* Where a PUT is uploaded to. */
char *stoker_upload_path (const StokerWork *work);
/* Makes sure that the temporary file is whole and synced, or that it has been published. */
int stoker_upload (StokerWork *work);
/* Waits for the link's turn, writes as the work's user, and counts the bytes. */
int stoker_upload_send (const StokerWork *work, int fd, const guint8 *data, gsize size, guint64 offset);
/* Removes those of the temporary directories beside the work's file that are empty. */
void stoker_upload_remove_temp_dirs (const StokerWork *work);
/* Removes its temporary file, and those directories too. */
void stoker_upload_discard (const StokerWork *work);
/* Makes the directories above @path, which another node has removed. */
int stoker_make_parents (const StokerWork *work, const char *path);

/* The ways in which sources say that they never do such a thing. */
static inline gboolean
stoker_is_unsupported (int result)
{
  return result == -EPERM || result == -EINVAL || result == -EOPNOTSUPP || result == -ENOSYS
         || result == -ESPIPE;
}

/* Closes a file on the source, and returns what that says of its writes. */
static inline int
stoker_close_written (int *fd)
{
  int result = stoker_result (close (*fd));
  *fd = -1;
  return result;
}
