#include "lib/base/private-dir.h"

#include "lib/base/base.h"

#include <fcntl.h>
#include <sys/stat.h>

int
stoker_private_dir_open (const char *path, mode_t mode, GError **error)
{
  if (mkdir (path, mode) != 0 && errno != EEXIST) {
    stoker_fail_errno (error, path, "cannot make the directory", errno);
    return -1;
  }

  struct stat st;
  int fd = open (path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (fd < 0 || fstat (fd, &st) != 0)
    stoker_fail_errno (error, path, "cannot open the directory", errno);
  else if (st.st_uid != geteuid ())
    stoker_fail (error, STOKER_ERROR_FAILED, path, "the directory belongs to another user");
  else if ((st.st_mode & 0777) != mode && fchmod (fd, mode) != 0)
    stoker_fail_errno (error, path, "cannot make the directory private", errno);
  else
    return fd;
  stoker_close (&fd);
  return -1;
}
