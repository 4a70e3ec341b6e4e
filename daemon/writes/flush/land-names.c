/* Lands the steps that have no data. */
#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/filesystem.h"
#include "daemon/writes/flush/landing.h"
#include "daemon/writes/flush/upload.h"
#include "daemon/writes/journal/versions.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

static int
skip (StokerWork *work, const char *path)
{
  stoker_landing_conflict (work, path, NULL);
  return 0;
}

/* Making */

/* Returns 0 if what is there is what the step would make. */
static int
adopt_existing (StokerWork *work, const char *path, StokerAttr *attr)
{
  g_autofree char *target = NULL;
  int result = stoker_look_on_server (work, path, attr);
  if (result == 0 && (attr->mode ^ work->attrs.to.mode) & S_IFMT)
    return -EEXIST;
  if (result == 0 && S_ISLNK (attr->mode))
    result = stoker_source_readlink (work->source, &(StokerCall){ .creds = work->step.creds }, path, &target);
  return target && !g_str_equal (target, g_bytes_get_data (work->step.bytes, NULL)) ? -EEXIST : result;
}

static int
make_at (StokerWork *work, const char *path)
{
  const StokerAttr *wanted = &work->attrs.to;
  const char *target = S_ISLNK (wanted->mode) ? g_bytes_get_data (work->step.bytes, NULL) : NULL;
  StokerAttr attr;
  int result = stoker_apply_make (work->vfs, work->step.creds, (StokerPlace){ 0, path }, wanted->mode,
                                  wanted->size, target, &attr);
  if (result == -ENOENT && (result = stoker_make_parents (work, path)) == 0)
    result = stoker_apply_make (work->vfs, work->step.creds, (StokerPlace){ 0, path }, wanted->mode,
                                wanted->size, target, &attr);
  if (result == -EEXIST)
    result = adopt_existing (work, path, &attr);
  if (result == 0)
    stoker_work_record (work, path, &attr);
  return result;
}

static int
land_make (StokerWork *work)
{
  int result = make_at (work, work->to.path);
  g_autofree char *aside = result == -EEXIST ? stoker_conflict_path (work->step.id, work->to.path) : NULL;
  if (aside && (result = make_at (work, aside)) == 0)
    stoker_landing_conflict (work, work->to.path, aside);
  return result;
}

/* Links and renames */

/* Returns 1 if @path leads to the item, unchanged. */
static int
leads_to_item (StokerWork *work, const char *path, StokerAttr *seen)
{
  int result = stoker_look_on_server (work, path, seen);
  return result < 0 ? (result == -ENOENT ? 0 : result) : stoker_is_unchanged (seen, &work->item.on_share);
}

/* Returns 1 if @path, which was @seen, is as good as the item at its old name. */
static int
is_duplicate (StokerWork *work, const char *path, const StokerAttr *seen)
{
  return stoker_has_bytes_of (work, path, seen, work->from.path, &work->item.on_share);
}

/* Succeeds also if that has been done. */
static int
link_to (StokerWork *work, const char *path)
{
  StokerPlace to = { work->to.parent, path };
  StokerAttr seen;
  int result = stoker_apply_link (work->vfs, work->step.creds, work->item.node, work->step.path, to);
  if (result == -ENOENT && (result = stoker_make_parents (work, path)) == 0)
    result = stoker_apply_link (work->vfs, work->step.creds, work->item.node, work->step.path, to);
  if (result != -EEXIST)
    return result;
  result = stoker_look_on_server (work, path, &seen);
  if (result == 0)
    result = is_duplicate (work, path, &seen);
  return result ? MIN (result, 0) : -EEXIST;
}

static int
land_link (StokerWork *work)
{
  StokerAttr before;
  int result = leads_to_item (work, work->from.path, &before);
  if (result <= 0)
    return result < 0 ? result : skip (work, work->from.path);
  result = link_to (work, work->to.path);
  g_autofree char *aside = result == -EEXIST ? stoker_conflict_path (work->step.id, work->to.path) : NULL;
  if (aside && (result = link_to (work, aside)) == 0)
    stoker_landing_conflict (work, work->to.path, aside);
  return result < 0 || aside ? result : stoker_landing_refresh (work, work->to.path, &before);
}

static int
rename_to (StokerWork *work, const char *path, guint64 victim, unsigned flags)
{
  StokerPlace to = { work->to.parent, path };
  int result =
      stoker_apply_rename (work->vfs, work->step.creds, work->item.node, work->from, victim, to, flags);
  if (result == -ENOENT && (result = stoker_make_parents (work, path)) == 0)
    result =
        stoker_apply_rename (work->vfs, work->step.creds, work->item.node, work->from, victim, to, flags);
  return result;
}

/* The name was free a moment ago. A file that this node has written must not lose a race for it, so where the
 * source cannot rename without replacing, that is linked and unlinked. */
static int
rename_to_free_name (StokerWork *work, const char *path)
{
  int result = rename_to (work, path, 0, RENAME_NOREPLACE);
  if (result != -EINVAL && result != -ENOSYS)
    return result;
  result = work->item.is_ours ? link_to (work, path) : -EPERM;
  if (stoker_is_unsupported (result))
    return rename_to (work, path, 0, 0);
  return result < 0 ? result
                    : stoker_apply_remove (work->vfs, work->step.creds, work->item.node, work->from, FALSE);
}

/* Another node has saved the same bytes there, or an earlier try has linked the file and not yet unlinked
 * it. */
static int
yield_to_duplicate (StokerWork *work, const char *path, const StokerAttr *duplicate)
{
  StokerVfs *vfs = work->vfs;
  stoker_work_rescue (work, &work->victim);
  int result = stoker_apply_remove (vfs, work->step.creds, work->item.node, work->from, FALSE);
  if (result < 0)
    return result;
  stoker_index_forget (stoker_cache_index (vfs->cache), path, TRUE);
  stoker_nodes_drop_name (vfs->nodes, work->victim.node, work->to.parent, stoker_path_name (path));
  stoker_work_record (work, path, duplicate);
  return 0;
}

/* Returns -EEXIST if what has the name is not what this node meant to replace. The item was @before. */
static int
take_name (StokerWork *work, const char *path, gboolean may_replace, const StokerAttr *before)
{
  StokerAttr seen;
  int result = stoker_look_on_server (work, path, &seen);
  if (result == -ENOENT) {
    result = rename_to_free_name (work, path);
  } else if (result == 0 && may_replace && stoker_is_unchanged (&seen, &work->victim.on_share)) {
    stoker_work_rescue (work, &work->victim);
    result = rename_to (work, path, work->victim.node, 0);
    /* SFTP has no code for a directory that is not empty. */
    result = result == -ENOTEMPTY || (result == -EPERM && S_ISDIR (seen.mode)) ? -EEXIST : result;
  } else if (result == 0) {
    result = is_duplicate (work, path, &seen);
    return result > 0 ? yield_to_duplicate (work, path, &seen) : result < 0 ? result : -EEXIST;
  }
  return result < 0 ? result : stoker_landing_refresh (work, path, before);
}

/* The old name does not lead to the item. An earlier try may be why. */
static int
find_renamed (StokerWork *work, const char *aside)
{
  StokerAttr seen;
  const char *path = work->to.path;
  int result = leads_to_item (work, path, &seen);
  if (result == 0)
    result = leads_to_item (work, path = aside, &seen);
  if (result <= 0)
    return result < 0 ? result : skip (work, work->from.path);
  StokerNodes *nodes = work->vfs->nodes;
  stoker_index_forget (stoker_cache_index (work->vfs->cache), work->from.path, TRUE);
  stoker_index_forget (stoker_cache_index (work->vfs->cache), path, TRUE);
  stoker_nodes_drop_name (nodes, work->victim.node, work->to.parent, stoker_path_name (path));
  stoker_work_record (work, path, &seen);
  stoker_nodes_drop_name (nodes, work->item.node, work->from.parent, stoker_path_name (work->from.path));
  if (path == aside)
    stoker_landing_conflict (work, work->to.path, aside);
  return 0;
}

static int
land_rename (StokerWork *work)
{
  g_autofree char *aside = stoker_conflict_path (work->step.id, work->to.path);
  StokerAttr before;
  int result = leads_to_item (work, work->from.path, &before);
  if (result <= 0)
    return result < 0 ? result : find_renamed (work, aside);
  result = take_name (work, work->to.path, !work->is_cautious, &before);
  if (result != -EEXIST)
    return result;

  /* Under its old name, the next save would overwrite a file that this node has written. */
  if (!S_ISREG (before.mode))
    return skip (work, work->to.path);
  result = take_name (work, aside, FALSE, &before);
  if (result == 0)
    stoker_landing_conflict (work, work->to.path, aside);
  return result;
}

/* Removals */

static int
list (StokerWork *work, StokerListing **listing)
{
  return stoker_source_list (work->source, &(StokerCall){ .creds = work->step.creds }, work->from.path,
                             listing);
}

/* NFS and libfuse keep a file that is unlinked while open under another name, until its last close. */
static gboolean
is_about_to_empty (StokerWork *work)
{
  enum { MOST_TRIES = 6 };
  g_autoptr (StokerListing) listing = NULL;
  if (work->failures >= MOST_TRIES || list (work, &listing) < 0)
    return FALSE;
  for (guint32 i = 0; i < listing->count; i++) {
    const char *name = stoker_listing_name (listing, i);
    if (!g_str_has_prefix (name, ".nfs") && !g_str_has_prefix (name, ".fuse_hidden"))
      return FALSE;
  }
  return TRUE;
}

/* Another node, which could not see this removal, has saved a file under the name since. The two together are
 * a replacement. */
static gboolean
is_replaced_in_round (StokerWork *work, const StokerAttr *seen)
{
  StokerTime removed_at =
      stoker_time_pack (work->step.made_at / STOKER_SECOND, work->step.made_at % STOKER_SECOND * 1000);
  /* The mtime is by that node's clock, and the server's plays no part. */
  work->has_conflict = work->is_in_round && S_ISREG (seen->mode)
                       && (seen->mtime > removed_at || stoker_is_same_time (seen->mtime, removed_at));
  return work->has_conflict;
}

/* A directory is replaced in a round if all that is in it has been saved since. Every file is then where its
 * job has put it, so this fails no command. */
static gboolean
is_refilled_in_round (StokerWork *work)
{
  g_autoptr (StokerListing) listing = NULL;
  if (!(work->step.flags & STOKER_STEP_COLLECTIVE) || list (work, &listing) < 0)
    return FALSE;
  for (guint32 i = 0; i < listing->count; i++) {
    g_autofree char *path = stoker_path_join (work->from.path, stoker_listing_name (listing, i));
    StokerAttr seen;
    if (stoker_look_on_server (work, path, &seen) < 0
        || (!S_ISDIR (seen.mode) && !is_replaced_in_round (work, &seen)))
      return FALSE;
  }
  stoker_index_forget (stoker_cache_index (work->vfs->cache), work->from.path, TRUE);
  stoker_work_note_conflict (work);
  stoker_work_note (work, work->from.path, "stays, because another node has filled it again");
  return TRUE;
}

static int
land_remove (StokerWork *work)
{
  const char *path = work->from.path;
  StokerAttr seen;
  if (!work->item.on_share.mode)
    return 0;
  int result = stoker_look_on_server (work, path, &seen);
  if (result == 0 && !stoker_is_unchanged (&seen, &work->item.on_share)
      && is_replaced_in_round (work, &seen)) {
    stoker_index_forget (stoker_cache_index (work->vfs->cache), path, TRUE);
    return 0;
  }
  if (result == 0 && (work->is_cautious || !stoker_is_unchanged (&seen, &work->item.on_share)))
    return skip (work, path);
  if (result == 0) {
    stoker_work_rescue (work, &work->item);
    result =
        stoker_apply_remove (work->vfs, work->step.creds, work->item.node, work->from, S_ISDIR (seen.mode));
  }
  if (result == -ENOENT) {
    stoker_index_forget (stoker_cache_index (work->vfs->cache), path, TRUE);
    stoker_nodes_drop_name (work->vfs->nodes, work->item.node, work->from.parent, stoker_path_name (path));
    return 0;
  }
  if (result != -ENOTEMPTY && result != -EEXIST)
    return result;
  if (is_about_to_empty (work))
    return -ENOTEMPTY;
  return is_refilled_in_round (work) ? 0 : skip (work, path);
}

static gboolean
is_impossible (StokerWork *work, int result)
{
  enum { MOST_TRIES = 3 };
  if (work->step.kind == STOKER_STEP_RENAME || S_ISDIR (work->item.attr.mode))
    return result == -EXDEV || result == -EMLINK;
  /* That is all that rclone says to a symbolic link. */
  return result == -EXDEV || result == -EMLINK || stoker_is_unsupported (result)
         || (result == -EIO && work->failures >= MOST_TRIES && stoker_filesystem_is_rclone (work->source));
}

/* A file stays whole under its old name, but nothing may be destroyed in the trust that it has the new
 * one. */
static int
give_up_if_impossible (StokerWork *work, int result)
{
  if (!is_impossible (work, result))
    return result;
  if (work->step.kind == STOKER_STEP_MAKE)
    stoker_work_incident (work, work->step.path, "could not be made: %s; write a plain file instead",
                          g_strerror (-result));
  else
    stoker_work_incident (work, work->to.path, "could not be made from %s: %s; copy it instead",
                          work->from.path, g_strerror (-result));
  stoker_work_note_loss (work);
  return 0;
}

int
stoker_land_name (StokerWork *work)
{
  switch (work->step.kind) {
  case STOKER_STEP_MAKE:
    return give_up_if_impossible (work, land_make (work));
  case STOKER_STEP_LINK:
    return give_up_if_impossible (work, land_link (work));
  case STOKER_STEP_RENAME:
    return give_up_if_impossible (work, land_rename (work));
  default:
    return land_remove (work);
  }
}

/* Attributes */

static int
change_inode (StokerWork *work, int fd)
{
  gsize size = 0;
  const char *value = work->step.bytes ? g_bytes_get_data (work->step.bytes, &size) : NULL;
  if (work->step.kind == STOKER_STEP_ATTRS)
    return stoker_source_set_attrs (work->step.creds, fd, &work->attrs);
  if (!(work->step.flags & STOKER_STEP_REMOVES_XATTR))
    return stoker_source_set_xattr (work->step.creds, fd, work->step.new_path, size ? value : "", size, 0);
  int result = stoker_source_set_xattr (work->step.creds, fd, work->step.new_path, NULL, 0, 0);
  return result == -ENODATA ? 0 : result;
}

/* What the source will never do must not hold back the data behind it. */
int
stoker_land_attrs (StokerWork *work)
{
  const char *path = work->item.aside ? work->item.aside : work->step.path;
  StokerAttr before;
  int result = stoker_look_on_server (work, path, &before);
  const StokerAttr *known = &work->item.on_share;
  gboolean was_done = result == 0 && work->attrs.which & STOKER_SET_MTIME && before.size == known->size
                      && stoker_is_same_time (before.mtime, work->attrs.to.mtime);
  gboolean is_as_known = result == 0 && (was_done || stoker_is_unchanged (&before, known));
  if (result == -ENOENT
      || (result == 0
          && !(stoker_may_be_same_file (&before, known) && (is_as_known || stoker_number_counts (&before)))))
    return skip (work, path);
  stoker_autofd int fd =
      result < 0 ? result
                 : stoker_source_open_as (work->source, work->step.creds, path, O_PATH | O_NOFOLLOW, 0, NULL);
  if (fd < 0)
    return fd;

  result = change_inode (work, fd);
  stoker_index_forget (stoker_cache_index (work->vfs->cache), path, FALSE);
  if (stoker_is_unsupported (result) || result == -E2BIG || result == -ERANGE
      || (result == -EACCES && !(before.mode & S_IWUSR))) {
    stoker_work_incident (work, path, STOKER_ATTRS_REFUSED, g_strerror (-result));
    return 0;
  }
  return result < 0 || !is_as_known ? result : stoker_landing_refresh (work, path, &before);
}
