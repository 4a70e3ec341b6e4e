#include "habits.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

#include "descriptors.h"
#include "state.h"

#define FROZEN_TIME_S 946684800

/* Takes @fd, which may be negative. */
static off_t
sum_sizes (int fd) /* NOLINT(misc-no-recursion) */
{
  DIR *stream = fd >= 0 ? fdopendir (fd) : NULL;
  off_t sum = 0;
  struct stat st;

  if (stream == NULL)
    return 0;
  for (const struct dirent *entry; (entry = readdir (stream)) != NULL;) {
    if (strcmp (entry->d_name, ".") == 0 || strcmp (entry->d_name, "..") == 0
        || fstatat (fd, entry->d_name, &st, AT_SYMLINK_NOFOLLOW) != 0)
      continue;
    sum += S_ISDIR (st.st_mode) ? sum_sizes (openat (fd, entry->d_name, O_RDONLY | O_DIRECTORY)) : st.st_size;
  }
  closedir (stream);
  return sum;
}

static void
show_directory (ShareNode *node, struct stat *st)
{
  struct stat opened;

  if (share_settings[SHARE_FROZEN_DIRECTORIES]) {
    st->st_atim = st->st_mtim = st->st_ctim = (struct timespec){ .tv_sec = FROZEN_TIME_S };
    st->st_size = 0;
    st->st_nlink = 1;
  }
  if (share_settings[SHARE_DIRECTORY_SUMS])
    st->st_size = sum_sizes (share_node_open (node, O_RDONLY, &opened));
}

void
share_show_attributes (ShareNode *node, struct stat *st)
{
  struct timespec *times[] = { &st->st_atim, &st->st_mtim, &st->st_ctim };

  if (share_settings[SHARE_NO_CTIME])
    st->st_ctim = st->st_mtim;
  for (size_t i = 0; i < G_N_ELEMENTS (times); i++) {
    times[i]->tv_sec += share_settings[SHARE_SKEW_S];
    if (share_settings[SHARE_WHOLE_SECONDS])
      times[i]->tv_nsec = 0;
  }
  if (share_settings[SHARE_OWN_INODES])
    st->st_ino = share_node_number (node);
  if (S_ISDIR (st->st_mode))
    show_directory (node, st);
}

struct timespec
share_stored_time (struct timespec shown)
{
  shown.tv_sec -= share_settings[SHARE_SKEW_S];
  return shown;
}
