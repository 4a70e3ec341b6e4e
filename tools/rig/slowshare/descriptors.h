/* Reaching a file through a descriptor of any kind. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

typedef struct {
  char text[32];
} ShareFdPath;

static inline ShareFdPath
share_fd_path (int fd)
{
  ShareFdPath path;

  snprintf (path.text, sizeof path.text, "/proc/self/fd/%d", fd);
  return path;
}

/* Turns a system call's -1 into a negative errno. */
static inline int
share_result (long value)
{
  return value < 0 ? -errno : (int)value;
}

static inline int
share_reopen (int fd, int flags)
{
  return share_result (open (share_fd_path (fd).text, flags));
}
