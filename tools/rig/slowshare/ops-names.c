/* Finding, making, moving and removing names. Changes are made as the caller. */
#include "caller.h"
#include "hidden.h"
#include "ops.h"
#include "power.h"
#include "trace.h"

/* What a new name is to stand for. */
typedef struct {
  mode_t mode;
  dev_t device;
  const char *target;          /* of a symbolic link */
  const ShareFdPath *original; /* of a hard link */
  struct fuse_file_info *file; /* of a file that is opened too */
} Recipe;

/* Makes a round trip. Returns false after replying with the error; otherwise the caller closes the place. */
static bool
reach_place (fuse_req_t req, ShareCall call, fuse_ino_t parent, const char *name, SharePlace *place)
{
  struct stat st;

  *place = (SharePlace){ share_node_from_id (parent), share_ask_server (req, call, parent, name, &st), name };
  return place->fd >= 0;
}

static void
handle_lookup (fuse_req_t req, fuse_ino_t parent, const char *name)
{
  struct fuse_entry_param entry = share_new_entry ();
  SharePlace place;
  int result = 0;

  share_counters[SHARE_LOOKUPS]++;
  if (!reach_place (req, SHARE_CALL_QUERY, parent, name, &place))
    return;
  if (share_caller_is_squashed (req) && (result = share_caller_enter (req)) == 0)
    result = share_result (fstatat (place.fd, name, &entry.attr, AT_SYMLINK_NOFOLLOW));
  share_caller_leave (req);
  if (result == 0)
    result = share_fill_entry (&place, -1, &entry);
  close (place.fd);
  if (result == 0)
    fuse_reply_entry (req, &entry);
  else
    fuse_reply_err (req, -result);
}

static void
handle_forget (fuse_req_t req, fuse_ino_t id, uint64_t n_lookups)
{
  share_node_forget (share_node_from_id (id), n_lookups);
  fuse_reply_none (req);
}

/* Returns 0, the descriptor of an opened file, or a negative errno. */
static int
follow_recipe (const SharePlace *at, const Recipe *recipe)
{
  if (recipe->file != NULL)
    return share_result (
        openat (at->fd, at->name, (recipe->file->flags & O_ACCMODE) | O_CREAT | O_EXCL, recipe->mode));
  if (recipe->target != NULL)
    return share_result (symlinkat (recipe->target, at->fd, at->name));
  if (recipe->original != NULL)
    return share_result (linkat (AT_FDCWD, recipe->original->text, at->fd, at->name, AT_SYMLINK_FOLLOW));
  if (S_ISDIR (recipe->mode))
    return share_result (mkdirat (at->fd, at->name, recipe->mode));
  return share_result (mknodat (at->fd, at->name, recipe->mode, recipe->device));
}

static int
add_name (fuse_req_t req, ShareCall call, const SharePlace *place, const Recipe *recipe)
{
  int result = share_power_begin_change ();

  if (result != 0)
    return result;
  if ((result = share_caller_enter (req)) == 0)
    result = follow_recipe (place, recipe);
  share_caller_leave (req);
  if (result >= 0) {
    share_power_note_name (NULL, place, -1, 0);
    share_node_set_changed (place->parent, true);
    share_trace_add (call, place, NULL);
  }
  share_power_end_change ();
  return result;
}

/* Another client made the file after this one's lookup. */
static int
open_existing (fuse_req_t req, const SharePlace *at, int flags)
{
  int result = share_caller_enter (req);

  if (result == 0)
    result =
        share_result (openat (at->fd, at->name, (flags & (O_ACCMODE | O_TRUNC)) | O_NOFOLLOW | O_NONBLOCK));
  share_caller_leave (req);
  return result == -ENOENT || result == -ELOOP ? -ESTALE : result;
}

static void
make (fuse_req_t req, ShareCall call, fuse_ino_t parent, const char *name, const Recipe *recipe)
{
  struct fuse_entry_param entry = share_new_entry ();
  struct fuse_file_info *file = recipe->file;
  SharePlace place;
  int result;
  int fd;

  if (!reach_place (req, call, parent, name, &place))
    return;
  result = add_name (req, call, &place, recipe);
  if (result == -EEXIST && file != NULL && !(file->flags & O_EXCL))
    result = open_existing (req, &place, file->flags);
  fd = file != NULL && result >= 0 ? result : -1;
  if (result >= 0)
    result = share_fill_entry (&place, fd, &entry);
  close (place.fd);

  if (result != 0) {
    if (fd >= 0)
      close (fd);
    fuse_reply_err (req, -result);
  } else if (file == NULL)
    fuse_reply_entry (req, &entry);
  else {
    ShareHandle *handle = share_attach_handle (file, share_node_from_id (entry.ino), fd);

    share_node_doubt_pages (handle->node);
    if (fuse_reply_create (req, &entry, file) != 0)
      share_handle_free (handle);
  }
}

static void
handle_create (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, struct fuse_file_info *file)
{
  make (req, SHARE_CALL_CREATE, parent, name, &(Recipe){ .mode = mode, .file = file });
}

static void
handle_mknod (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, dev_t device)
{
  make (req, SHARE_CALL_CREATE, parent, name, &(Recipe){ .mode = mode, .device = device });
}

static void
handle_mkdir (fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode)
{
  make (req, SHARE_CALL_MKDIR, parent, name, &(Recipe){ .mode = mode | S_IFDIR });
}

static void
handle_symlink (fuse_req_t req, const char *target, fuse_ino_t parent, const char *name)
{
  make (req, SHARE_CALL_LINK, parent, name, &(Recipe){ .target = target });
}

static void
handle_link (fuse_req_t req, fuse_ino_t id, fuse_ino_t parent, const char *name)
{
  struct stat st;
  int fd = share_node_locate (share_node_from_id (id), &st);
  ShareFdPath original = share_fd_path (fd);

  if (fd < 0) {
    fuse_reply_err (req, -fd);
    return;
  }
  make (req, SHARE_CALL_LINK, parent, name, &(Recipe){ .original = &original });
  close (fd);
}

/* Moves the name @from to @to, or removes it if that is NULL. @flags are renameat2()'s or unlinkat()'s. */
static int
move_or_remove (const SharePlace *from, const SharePlace *to, unsigned flags)
{
  int hidden = 0;

  if (share_settings[SHARE_SILLY_RENAME] && flags == 0)
    hidden = share_hide_if_open (to != NULL ? to : from);
  if (hidden < 0)
    return hidden;
  if (to != NULL)
    return share_node_rename (from, to, flags);
  return hidden ? 0 : share_node_remove (from, (int)flags);
}

static int
take_name (fuse_req_t req, const SharePlace *from, const SharePlace *to, unsigned flags)
{
  int result = share_power_begin_change ();
  int victim_fd;

  if (result != 0)
    return result;
  victim_fd = share_power_keep_victim (to != NULL ? to : from);
  if ((result = share_caller_enter (req)) == 0)
    result = move_or_remove (from, to, flags);
  share_caller_leave (req);

  if (result == 0) {
    share_power_note_name (from, to, victim_fd, flags);
    share_node_set_changed (from->parent, true);
    share_node_set_changed ((to != NULL ? to : from)->parent, true);
    share_trace_add (to != NULL ? SHARE_CALL_RENAME : SHARE_CALL_REMOVE, from, to);
  } else if (victim_fd >= 0)
    close (victim_fd);
  share_power_end_change ();
  return result;
}

static void
remove_name (fuse_req_t req, fuse_ino_t parent, const char *name, unsigned flags)
{
  SharePlace place;
  int result;

  if (!reach_place (req, SHARE_CALL_REMOVE, parent, name, &place))
    return;
  result = take_name (req, &place, NULL, flags);
  close (place.fd);
  fuse_reply_err (req, -result);
}

static void
handle_unlink (fuse_req_t req, fuse_ino_t parent, const char *name)
{
  remove_name (req, parent, name, 0);
}

static void
handle_rmdir (fuse_req_t req, fuse_ino_t parent, const char *name)
{
  share_hidden_await ();
  remove_name (req, parent, name, AT_REMOVEDIR);
}

static void
handle_rename (fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
               const char *new_name, unsigned flags)
{
  SharePlace from = { .parent = share_node_from_id (parent), .name = name };
  SharePlace to;
  struct stat st;
  int result;

  if (flags != 0 && share_settings[SHARE_NFS3]) {
    fuse_reply_err (req, EINVAL);
    return;
  }
  if (!reach_place (req, SHARE_CALL_RENAME, new_parent, new_name, &to))
    return;
  if ((result = from.fd = share_node_locate (from.parent, &st)) >= 0) {
    result = take_name (req, &from, &to, flags);
    close (from.fd);
  }
  close (to.fd);
  fuse_reply_err (req, -result);
}

void
share_add_name_handlers (struct fuse_lowlevel_ops *handlers)
{
  handlers->lookup = handle_lookup;
  handlers->forget = handle_forget;
  handlers->create = handle_create;
  handlers->mknod = handle_mknod;
  handlers->mkdir = handle_mkdir;
  handlers->symlink = handle_symlink;
  handlers->link = handle_link;
  handlers->unlink = handle_unlink;
  handlers->rmdir = handle_rmdir;
  handlers->rename = handle_rename;
}
