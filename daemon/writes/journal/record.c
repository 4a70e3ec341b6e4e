#include "daemon/writes/journal/record.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define LARGEST_RECORD (64 * STOKER_MIB)

json_t *
stoker_record_load (int dir, const char *name)
{
  struct stat st;
  stoker_autofd int fd = openat (dir, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (fd < 0 || fstat (fd, &st) != 0 || (guint64)st.st_size > LARGEST_RECORD)
    return NULL;
  g_autofree char *text = g_malloc (st.st_size + 1);
  gssize size = stoker_pread_full (fd, text, st.st_size, 0);
  return size > 0 ? json_loadb (text, size, 0, NULL) : NULL;
}

static int
replace (int dir, const char *name, const char *text)
{
  g_autofree char *draft = g_strconcat (name, ".new", NULL);
  stoker_autofd int fd =
      stoker_result (openat (dir, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600));
  gssize wrote = fd < 0 ? fd : stoker_pwrite_full (fd, text, strlen (text), 0);
  int result = (int)MIN (wrote, 0);
  if (result == 0 && (fsync (fd) != 0 || renameat (dir, draft, dir, name) != 0))
    result = -errno;
  if (result < 0)
    unlinkat (dir, draft, 0);
  return result;
}

int
stoker_record_save (int dir, const char *name, const json_t *record)
{
  g_autofree char *text = record ? json_dumps (record, JSON_COMPACT) : NULL;
  int result = text ? replace (dir, name, text) : stoker_result (unlinkat (dir, name, 0));
  if (result == -ENOENT && !record)
    return 0;
  return result < 0 ? result : stoker_result (fsync (dir));
}
