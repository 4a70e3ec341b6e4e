/* The requests that change names, attributes or data, put into the providers' terms. */
#include "cache/model/acl.h"
#include "daemon/fuse/ops.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/stale-parents.h"
#include "daemon/vfs/change.h"

#include <sys/xattr.h>

#define USER_XATTRS "user."

static gboolean
must_walk_again (const StokerChangeRequest *change)
{
  const StokerRequest *request = &change->request;
  switch (change->verb) {
  case STOKER_VERB_OPEN:
    return stoker_opener_must_walk_again (request, request->node);
  case STOKER_VERB_LINK:
    return stoker_opener_must_walk_again (request, change->other)
           || stoker_mover_must_walk_again (request,
                                            stoker_nodes_parent (request->vfs->nodes, change->other, NULL));
  case STOKER_VERB_RENAME:
    return stoker_mover_must_walk_again (request, request->node)
           || stoker_remover_must_walk_again (request, change->other, change->new_name);
  case STOKER_VERB_REMOVE:
    return stoker_remover_must_walk_again (request, request->node, change->name);
  default:
    return FALSE;
  }
}

static int
find_refusal (const StokerChangeRequest *change)
{
  const StokerRequest *request = &change->request;
  gboolean took_detour =
      change->verb <= STOKER_VERB_RENAME
      && stoker_stale_parent_take (request->caller, request->node, change->new_name ? change->other : 0);
  if (must_walk_again (change) || took_detour)
    return -ESTALE;
  gboolean is_too_long = (change->name && strlen (change->name) > NAME_MAX)
                         || (change->new_name && strlen (change->new_name) > NAME_MAX);
  return is_too_long ? -ENAMETOOLONG : 0;
}

static void
run (fuse_req_t req, StokerVerb verb, StokerChangeRequest change)
{
  change.request = stoker_request_begin (req);
  unsigned opcode = change.request.opcode;
  change.verb = verb;
  change.unmasked_mode = change.mode;
  if (opcode == FUSE_CREATE || opcode == FUSE_MKDIR || opcode == FUSE_MKNOD)
    change.mode &= ~(fuse_req_ctx (req)->umask & ACCESSPERMS);
  if (verb == STOKER_VERB_REMOVE || verb == STOKER_VERB_RENAME)
    stoker_openers_note_path (stoker_openers_of (change.request.vfs), change.request.caller);
  int refusal = find_refusal (&change);
  if (refusal) {
    g_clear_pointer (&change.file, stoker_open_file_unref);
    stoker_request_finish (&change.request, refusal);
  } else {
    stoker_change_run (&change);
  }
}

static StokerOpenFile *
file_of (fuse_req_t req, fuse_ino_t node, const struct fuse_file_info *info)
{
  const StokerVfs *vfs = fuse_req_userdata (req);
  return info ? stoker_open_file_find (vfs->handles, node, info->fh) : NULL;
}

static StokerOpenFile *
new_writer (fuse_ino_t node, const struct fuse_file_info *info)
{
  StokerOpenFile *file = stoker_open_file_new (node, NULL, info->flags);
  file->is_writer = TRUE;
  return file;
}

/* Names */

static void
on_mknod (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, dev_t device)
{
  run (req, STOKER_VERB_MAKE, (StokerChangeRequest){ .name = name, .mode = mode, .device = device });
}

static void
on_mkdir (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode)
{
  run (req, STOKER_VERB_MAKE, (StokerChangeRequest){ .name = name, .mode = mode | S_IFDIR });
}

static void
on_symlink (fuse_req_t req, const char *target, fuse_ino_t parent, const char *name)
{
  g_autofree char *on_source =
      stoker_link_untranslate (((StokerVfs *)fuse_req_userdata (req))->places, target);
  run (req, STOKER_VERB_MAKE,
       (StokerChangeRequest){
           .name = name, .mode = S_IFLNK | ACCESSPERMS, .data = on_source, .size = strlen (on_source) + 1 });
}

static void
on_link (fuse_req_t req, fuse_ino_t node, fuse_ino_t parent, const char *name)
{
  run (req, STOKER_VERB_LINK, (StokerChangeRequest){ .name = name, .other = node });
}

static void
on_unlink (fuse_req_t req, fuse_ino_t parent, const char *name)
{
  run (req, STOKER_VERB_REMOVE, (StokerChangeRequest){ .name = name });
}

static void
on_rmdir (fuse_req_t req, fuse_ino_t parent, const char *name)
{
  run (req, STOKER_VERB_REMOVE, (StokerChangeRequest){ .name = name, .mode = S_IFDIR });
}

static void
on_rename (fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent, const char *new_name,
           unsigned flags)
{
  if (flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE))
    stoker_refuse (req, EINVAL);
  else
    run (req, STOKER_VERB_RENAME,
         (StokerChangeRequest){ .name = name, .other = new_parent, .new_name = new_name, .flags = flags });
}

/* Attributes */

static void
on_setattr (fuse_req_t req, fuse_ino_t node, struct stat *to, int which, struct fuse_file_info *info)
{
  static const struct {
    int fuse;
    guint32 ours;
  } fields[] = {
    { FUSE_SET_ATTR_MODE, STOKER_SET_MODE },
    { FUSE_SET_ATTR_UID, STOKER_SET_UID },
    { FUSE_SET_ATTR_GID, STOKER_SET_GID },
    { FUSE_SET_ATTR_SIZE, STOKER_SET_SIZE },
    { FUSE_SET_ATTR_ATIME, STOKER_SET_ATIME },
    { FUSE_SET_ATTR_MTIME, STOKER_SET_MTIME },
    { FUSE_SET_ATTR_ATIME_NOW, STOKER_SET_ATIME_NOW },
    { FUSE_SET_ATTR_MTIME_NOW, STOKER_SET_MTIME_NOW },
  };
  StokerAttrChange attrs = { .to = { .mode = to->st_mode,
                                     .uid = to->st_uid,
                                     .gid = to->st_gid,
                                     .size = to->st_size,
                                     .atime = stoker_time_pack (to->st_atim.tv_sec, to->st_atim.tv_nsec),
                                     .mtime = stoker_time_pack (to->st_mtim.tv_sec, to->st_mtim.tv_nsec) } };
  for (gsize i = 0; i < G_N_ELEMENTS (fields); i++)
    attrs.which |= which & fields[i].fuse ? fields[i].ours : 0;
  /* Only a truncation surely comes with a file's handle, and not a directory's. */
  run (req, STOKER_VERB_SET_ATTRS,
       (StokerChangeRequest){ .attrs = attrs,
                              .file = which & FUSE_SET_ATTR_SIZE ? file_of (req, node, info) : NULL });
}

/* A program that has set an ACL takes the mode to be set too, which a staged one would not do. */
static gboolean
is_passed_on (const StokerOptions *options, const char *name)
{
  return g_str_has_prefix (name, USER_XATTRS)
         || (options->writes == STOKER_WRITES_THROUGH && stoker_is_acl_xattr (name));
}

/* The kernel asks for security.capability before each write, so the other namespaces must cost nothing. */
static void
on_getxattr (fuse_req_t req, fuse_ino_t node, const char *name, size_t size)
{
  const StokerOptions *options = ((StokerVfs *)fuse_req_userdata (req))->options;
  /* A read-only mount answers ENOSYS, which ends all such questions: those for ACLs too. */
  if (options->allow_other && !g_strcmp0 (name, STOKER_ACCESS_ACL))
    stoker_op_get_acl (req, size);
  else if (options->allow_other && !g_strcmp0 (name, STOKER_DEFAULT_ACL)
           && (options->read_only || !is_passed_on (options, name)))
    stoker_refuse (req, ENODATA); /* the source applies it, and `cp -a` would fail on any other error */
  else if (name && (options->read_only ? options->allow_other : !is_passed_on (options, name)))
    stoker_refuse (req, EOPNOTSUPP);
  else
    run (req, STOKER_VERB_GET_XATTR, (StokerChangeRequest){ .name = name, .room = size });
}

static void
on_listxattr (fuse_req_t req, fuse_ino_t node, size_t size)
{
  on_getxattr (req, node, NULL, size);
}

static void
on_setxattr (fuse_req_t req, fuse_ino_t node, const char *name, const char *value, size_t size, int flags)
{
  if (!is_passed_on (((StokerVfs *)fuse_req_userdata (req))->options, name))
    stoker_refuse (req, EOPNOTSUPP);
  else
    run (req, STOKER_VERB_SET_XATTR,
         (StokerChangeRequest){ .name = name, .data = value, .size = size, .flags = flags });
}

static void
on_removexattr (fuse_req_t req, fuse_ino_t node, const char *name)
{
  on_setxattr (req, node, name, NULL, 0, XATTR_REPLACE);
}

/* Data */

static void
on_create (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, struct fuse_file_info *info)
{
  run (req, STOKER_VERB_CREATE,
       (StokerChangeRequest){ .name = name, .mode = mode | S_IFREG, .file = new_writer (0, info) });
}

void
stoker_op_open_to_write (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  run (req, STOKER_VERB_OPEN, (StokerChangeRequest){ .file = new_writer (node, info) });
}

static void
run_on_file (fuse_req_t req, fuse_ino_t node, const struct fuse_file_info *info, StokerVerb verb,
             StokerChangeRequest change)
{
  change.file = file_of (req, node, info);
  if (change.file)
    run (req, verb, change);
  else
    stoker_refuse (req, EBADF);
}

/* A mapping's pages go through any handle, and never to the end of the file. */
static void
on_write (fuse_req_t req, fuse_ino_t node, const char *data, size_t size, off_t offset,
          struct fuse_file_info *info)
{
  run_on_file (
      req, node, info, STOKER_VERB_WRITE,
      (StokerChangeRequest){
          .data = data, .size = size, .offset = offset, .flags = info->writepage ? 0 : info->flags });
}

static void
on_fallocate (fuse_req_t req, fuse_ino_t node, int mode, off_t offset, off_t size,
              struct fuse_file_info *info)
{
  run_on_file (req, node, info, STOKER_VERB_ALLOCATE,
               (StokerChangeRequest){ .flags = mode, .offset = offset, .size = size });
}

static void
on_fsync (fuse_req_t req, fuse_ino_t node, int data_only, struct fuse_file_info *info)
{
  run (req, STOKER_VERB_SYNC,
       (StokerChangeRequest){ .flags = data_only != 0, .file = file_of (req, node, info) });
}

static void
on_fsyncdir (fuse_req_t req, fuse_ino_t node, int data_only, struct fuse_file_info *info)
{
  run (req, STOKER_VERB_SYNC, (StokerChangeRequest){ .mode = S_IFDIR });
}

void
stoker_ops_add_changes (struct fuse_lowlevel_ops *ops)
{
  ops->mknod = on_mknod;
  ops->mkdir = on_mkdir;
  ops->symlink = on_symlink;
  ops->link = on_link;
  ops->unlink = on_unlink;
  ops->rmdir = on_rmdir;
  ops->rename = on_rename;
  ops->setattr = on_setattr;
  ops->getxattr = on_getxattr;
  ops->listxattr = on_listxattr;
  ops->setxattr = on_setxattr;
  ops->removexattr = on_removexattr;
  ops->create = on_create;
  ops->write = on_write;
  ops->fallocate = on_fallocate;
  ops->fsync = on_fsync;
  ops->fsyncdir = on_fsyncdir;
}
