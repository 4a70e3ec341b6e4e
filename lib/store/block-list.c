/* Finding the blocks of a dataset as upstream does: past dot-names, and never inside a block. */
#include "lib/base/path.h"
#include "lib/store/io.h"

#include <sys/stat.h>

typedef struct {
  const char *root;
  StokerIo *io;
  GPtrArray *found;
} Search;

/* The directories above the one that is searched, to which a link may lead back. */
typedef struct Trail {
  const struct Trail *up;
  dev_t device;
  ino_t inode;
} Trail;

static gboolean
search_directory (Search *search, const char *path, const Trail *up, GError **error)
{
  g_autofree char *full = g_build_filename (search->root, path, NULL);
  g_autofree char *header = g_build_filename (full, "header", NULL);
  struct stat status = { 0 };
  if ((stat (full, &status) < 0 || !S_ISDIR (status.st_mode)) && up)
    return TRUE;
  for (const Trail *above = up; above; above = above->up)
    if (above->device == status.st_dev && above->inode == status.st_ino)
      return TRUE;
  if (up && g_file_test (header, G_FILE_TEST_IS_REGULAR)) {
    g_ptr_array_add (search->found, g_strdup (path));
    return TRUE;
  }

  Trail trail = { up, status.st_dev, status.st_ino };
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  if (!stoker_io_check (search->io, search->io->ops->list (search->io, path, names), path, "cannot list",
                        error))
    return FALSE;
  for (guint i = 0; i < names->len; i++) {
    g_autofree char *child = stoker_path_join (path, names->pdata[i]);
    if (*(char *)names->pdata[i] != '.' && !search_directory (search, child, &trail, error))
      return FALSE;
  }
  return TRUE;
}

char **
stoker_block_list (const char *path, GError **error)
{
  g_autoptr (StokerIo) io = stoker_io_new_plain (path);
  g_autoptr (GPtrArray) found = g_ptr_array_new_with_free_func (g_free);
  if (!search_directory (&(Search){ path, io, found }, "", NULL, error))
    return NULL;
  g_ptr_array_sort (found, stoker_compare_names);
  g_ptr_array_add (found, NULL);
  return (char **)g_ptr_array_steal (found, NULL);
}

void
stoker_block_list_free (char **names)
{
  g_strfreev (names);
}
