#include "cache/source/posix/posix-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"

static int
get_statfs (StokerSource *source, const StokerCall *call, struct statvfs *result)
{
  return (int)STOKER_ATTEMPT (source, call, "",
                              stoker_result (fstatvfs (stoker_posix (source)->root, result)));
}

static const StokerSourceOps ops = {
  .stat = stoker_posix_stat,
  .list = stoker_posix_list,
  .open = stoker_posix_open,
  .read = stoker_posix_read,
  .validate = stoker_posix_validate,
  .close = (GDestroyNotify)stoker_descriptor_unref,
  .posix =
      &(const StokerPosixOps){
          .readlink = stoker_posix_readlink,
          .may_read = stoker_posix_may_read,
          .read_acl = stoker_posix_read_acl,
          .access = stoker_posix_access,
          .is_public = stoker_posix_is_public,
          .keeps_name = stoker_posix_keeps_name,
          .lacks_ctime = stoker_posix_lacks_ctime,
          .statfs = get_statfs,
          .probed_mount = stoker_posix_probed_mount,
          .skip_probe = stoker_posix_skip_probe,
      },
  .best_read_size = STOKER_MIB,
};

StokerSource *
stoker_posix_source_new (const char *path, const char *mountpoint, gboolean follow_symlinks, GError **error)
{
  struct stat st;
  int root = open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  /* A squashed root has only to hold the directory: each call below it is made as the user who asks. */
  if (root < 0 && errno == EACCES && stoker_creds_can_assume ()) {
    root = open (path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (root < 0 && errno == EACCES) {
      stoker_fail (error, STOKER_ERROR_FAILED, path,
                   "cannot open the source: root is squashed, and may not pass a directory above it; "
                   "mount that directory, with --allow-other");
      return NULL;
    }
  }
  if (root < 0 || fstat (root, &st) != 0) {
    stoker_fail_errno (error, path, "cannot open the source", errno);
    stoker_close (&root);
    return NULL;
  }

  StokerPlaces places = { stoker_path_resolve (path), g_canonicalize_filename (path, NULL),
                          g_strdup (mountpoint), NULL };
  if (!stoker_path_below (places.source, mountpoint))
    places.filesystem = stoker_posix_describe_filesystem (places.source);
  return stoker_posix_source_adopt (
      root, &places, stoker_hash (places.source, strlen (places.source), st.st_ino), follow_symlinks);
}

StokerSource *
stoker_posix_source_adopt (int root, const StokerPlaces *places, guint64 fingerprint,
                           gboolean follow_symlinks)
{
  StokerPosix *posix = g_new0 (StokerPosix, 1);
  stoker_source_init (&posix->base, &ops, places, fingerprint);
  posix->root = root;
  posix->follow_symlinks = follow_symlinks;
  posix->habits = g_hash_table_new (g_int64_hash, g_int64_equal);
  stoker_posix_note_root (&posix->base);
  return &posix->base;
}

int
stoker_source_root (const StokerSource *source)
{
  return source->ops == &ops ? stoker_posix (source)->root : -1;
}

StokerSourceFile *
stoker_posix_file_new (StokerSource *source, StokerDescriptor *descriptor)
{
  g_assert (source->ops == &ops);
  return stoker_source_file_new (source, "", stoker_descriptor_ref (descriptor));
}

int
stoker_posix_file_fd (const StokerSourceFile *file)
{
  return file->source->ops == &ops ? ((const StokerDescriptor *)file->handle)->fd : -EBADF;
}

gboolean
stoker_source_is_renumbered (StokerSource *source)
{
  int root = stoker_source_root (source);
  const StokerHabits *habits = root < 0 ? NULL : stoker_posix (source)->usual_habits;
  return root >= 0 && !(habits ? habits->keeps_numbers : stoker_posix_has_lasting_inodes (root));
}
