/* Lands the steps that have no data. */
#include "daemon/writes/filesystem.h"
#include "daemon/writes/flush/land.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/path.h"

static int
skip (const StokerLanding *landing, const char *path)
{
  stoker_landing_clash (landing, path, NULL);
  return 0;
}

/* Making */

/* Returns 0 if what is there is what the step would make. */
static int
adopt_existing (const StokerLanding *landing, const char *path, StokerAttr *attr)
{
  const StokerStep *step = landing->step;
  g_autofree char *target = NULL;
  int result = stoker_landing_look (landing, path, attr);
  if (result == 0 && (attr->mode ^ step->attrs.to.mode) & S_IFMT)
    return -EEXIST;
  if (result == 0 && S_ISLNK (attr->mode))
    result = stoker_source_readlink (landing->source, &(StokerCall){ .creds = step->creds }, path, &target);
  return target && !g_str_equal (target, g_bytes_get_data (step->bytes, NULL)) ? -EEXIST : result;
}

static int
make_at (const StokerLanding *landing, const char *path)
{
  const StokerStep *step = landing->step;
  const StokerAttr *wanted = &step->attrs.to;
  const char *target = S_ISLNK (wanted->mode) ? g_bytes_get_data (step->bytes, NULL) : NULL;
  StokerAttr attr;
  int result = stoker_apply_make (landing->vfs, step->creds, (StokerPlace){ 0, path }, wanted->mode,
                                  wanted->size, target, &attr);
  if (result == -ENOENT && (result = stoker_make_parents (landing->stage, step, path)) == 0)
    result = stoker_apply_make (landing->vfs, step->creds, (StokerPlace){ 0, path }, wanted->mode,
                                wanted->size, target, &attr);
  if (result == -EEXIST)
    result = adopt_existing (landing, path, &attr);
  if (result == 0)
    stoker_landing_record (landing, path, &attr);
  return result;
}

static int
land_make (const StokerLanding *landing)
{
  int result = make_at (landing, landing->to.path);
  g_autofree char *aside = result == -EEXIST ? stoker_conflict_path (landing->step, landing->to.path) : NULL;
  if (aside && (result = make_at (landing, aside)) == 0)
    stoker_landing_clash (landing, landing->to.path, aside);
  return result;
}

/* Links and renames */

/* Returns 1 if @path leads to the item, unchanged. */
static int
leads_to_item (const StokerLanding *landing, const char *path, StokerAttr *seen)
{
  int result = stoker_landing_look (landing, path, seen);
  return result < 0 ? (result == -ENOENT ? 0 : result) : stoker_is_unchanged (seen, &landing->item.on_share);
}

/* Returns 1 if @path, which was @seen, is as good as the item at its old name. */
static int
is_twin (const StokerLanding *landing, const char *path, const StokerAttr *seen)
{
  return stoker_has_bytes_of (landing->stage, landing->step, path, seen, landing->from.path,
                              &landing->item.on_share);
}

/* Succeeds also if that has been done. */
static int
link_to (const StokerLanding *landing, const char *path)
{
  const StokerStep *step = landing->step;
  StokerPlace to = { landing->to.parent, path };
  StokerAttr seen;
  int result = stoker_apply_link (landing->vfs, step->creds, landing->item.node, step->path, to);
  if (result == -ENOENT && (result = stoker_make_parents (landing->stage, step, path)) == 0)
    result = stoker_apply_link (landing->vfs, step->creds, landing->item.node, step->path, to);
  if (result != -EEXIST)
    return result;
  result = stoker_landing_look (landing, path, &seen);
  if (result == 0)
    result = is_twin (landing, path, &seen);
  return result ? MIN (result, 0) : -EEXIST;
}

static int
land_link (const StokerLanding *landing)
{
  StokerAttr before;
  int result = leads_to_item (landing, landing->from.path, &before);
  if (result <= 0)
    return result < 0 ? result : skip (landing, landing->from.path);
  result = link_to (landing, landing->to.path);
  g_autofree char *aside = result == -EEXIST ? stoker_conflict_path (landing->step, landing->to.path) : NULL;
  if (aside && (result = link_to (landing, aside)) == 0)
    stoker_landing_clash (landing, landing->to.path, aside);
  return result < 0 || aside ? result : stoker_landing_refresh (landing, landing->to.path, &before);
}

static int
rename_to (const StokerLanding *landing, const char *path, guint64 victim, unsigned flags)
{
  const StokerStep *step = landing->step;
  StokerPlace to = { landing->to.parent, path };
  int result =
      stoker_apply_rename (landing->vfs, step->creds, landing->item.node, landing->from, victim, to, flags);
  if (result == -ENOENT && (result = stoker_make_parents (landing->stage, step, path)) == 0)
    result =
        stoker_apply_rename (landing->vfs, step->creds, landing->item.node, landing->from, victim, to, flags);
  return result;
}

/* The name was free a moment ago. A file that this node has written must not lose a race for it, so where the
 * source cannot rename without replacing, that is linked and unlinked. */
static int
rename_to_free_name (const StokerLanding *landing, const char *path)
{
  int result = rename_to (landing, path, 0, RENAME_NOREPLACE);
  if (result != -EINVAL && result != -ENOSYS)
    return result;
  result = landing->item.is_ours ? link_to (landing, path) : -EPERM;
  if (stoker_is_unsupported (result))
    return rename_to (landing, path, 0, 0);
  return result < 0 ? result
                    : stoker_apply_remove (landing->vfs, landing->step->creds, landing->item.node,
                                           landing->from, FALSE);
}

/* Another node has saved the same bytes there, or an earlier try has linked the file and not yet unlinked it.
 */
static int
yield_to_twin (const StokerLanding *landing, const char *path, const StokerAttr *twin)
{
  StokerVfs *vfs = landing->vfs;
  stoker_landing_rescue (landing, landing->step->victim);
  int result = stoker_apply_remove (vfs, landing->step->creds, landing->item.node, landing->from, FALSE);
  if (result < 0)
    return result;
  stoker_index_forget (vfs->cache->index, path, TRUE);
  stoker_nodes_drop_name (vfs->nodes, landing->victim.node, landing->to.parent, stoker_path_name (path));
  stoker_landing_record (landing, path, twin);
  return 0;
}

/* Returns -EEXIST if what has the name is not what this node meant to replace. The item was @before. */
static int
take_name (const StokerLanding *landing, const char *path, gboolean may_replace, const StokerAttr *before)
{
  StokerAttr seen;
  int result = stoker_landing_look (landing, path, &seen);
  if (result == -ENOENT) {
    result = rename_to_free_name (landing, path);
  } else if (result == 0 && may_replace && stoker_is_unchanged (&seen, &landing->victim.on_share)) {
    stoker_landing_rescue (landing, landing->step->victim);
    result = rename_to (landing, path, landing->victim.node, 0);
    /* SFTP has no code for a directory that is not empty. */
    result = result == -ENOTEMPTY || (result == -EPERM && S_ISDIR (seen.mode)) ? -EEXIST : result;
  } else if (result == 0) {
    result = is_twin (landing, path, &seen);
    return result > 0 ? yield_to_twin (landing, path, &seen) : result < 0 ? result : -EEXIST;
  }
  return result < 0 ? result : stoker_landing_refresh (landing, path, before);
}

/* The old name does not lead to the item. An earlier try may be why. */
static int
find_renamed (const StokerLanding *landing, const char *aside)
{
  StokerAttr seen;
  const char *path = landing->to.path;
  int result = leads_to_item (landing, path, &seen);
  if (result == 0)
    result = leads_to_item (landing, path = aside, &seen);
  if (result <= 0)
    return result < 0 ? result : skip (landing, landing->from.path);
  StokerNodes *nodes = landing->vfs->nodes;
  stoker_index_forget (landing->vfs->cache->index, landing->from.path, TRUE);
  stoker_index_forget (landing->vfs->cache->index, path, TRUE);
  stoker_nodes_drop_name (nodes, landing->victim.node, landing->to.parent, stoker_path_name (path));
  stoker_landing_record (landing, path, &seen);
  stoker_nodes_drop_name (nodes, landing->item.node, landing->from.parent,
                          stoker_path_name (landing->from.path));
  if (path == aside)
    stoker_landing_clash (landing, landing->to.path, aside);
  return 0;
}

static int
land_rename (const StokerLanding *landing)
{
  g_autofree char *aside = stoker_conflict_path (landing->step, landing->to.path);
  StokerAttr before;
  int result = leads_to_item (landing, landing->from.path, &before);
  if (result <= 0)
    return result < 0 ? result : find_renamed (landing, aside);
  result = take_name (landing, landing->to.path, !landing->is_cautious, &before);
  if (result != -EEXIST)
    return result;

  /* Under its old name, the next save would overwrite a file that this node has written. */
  if (!S_ISREG (before.mode))
    return skip (landing, landing->to.path);
  result = take_name (landing, aside, FALSE, &before);
  if (result == 0)
    stoker_landing_clash (landing, landing->to.path, aside);
  return result;
}

/* Removals */

static int
list (const StokerLanding *landing, StokerListing **listing)
{
  return stoker_source_list (landing->source, &(StokerCall){ .creds = landing->step->creds },
                             landing->from.path, listing);
}

/* NFS and libfuse keep a file that is unlinked while open under another name, until its last close. */
static gboolean
is_about_to_empty (const StokerLanding *landing)
{
  enum { MOST_TRIES = 6 };
  g_autoptr (StokerListing) listing = NULL;
  if (landing->step->failures >= MOST_TRIES || list (landing, &listing) < 0)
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
is_replaced_in_round (const StokerLanding *landing, const StokerAttr *seen)
{
  StokerStep *step = landing->step;
  STOKER_LOCK_GUARD (&landing->stage->lock);
  StokerTime removed_at =
      stoker_time_pack (step->made_at / STOKER_SECOND, step->made_at % STOKER_SECOND * 1000);
  /* The mtime is by that node's clock, and the server's plays no part. */
  step->has_clashed = stoker_flusher_gate_locked (landing->stage)->is_in_round && S_ISREG (seen->mode)
                      && (seen->mtime > removed_at || stoker_is_same_time (seen->mtime, removed_at));
  return step->has_clashed;
}

/* The same for a directory, if all that is in it has been saved since. Every file is then where its job has
 * put it, so this fails no command. */
static gboolean
is_refilled_in_round (const StokerLanding *landing)
{
  g_autoptr (StokerListing) listing = NULL;
  if (!(landing->step->flags & STOKER_STEP_COLLECTIVE) || list (landing, &listing) < 0)
    return FALSE;
  for (guint32 i = 0; i < listing->count; i++) {
    g_autofree char *path = stoker_path_join (landing->from.path, stoker_listing_name (listing, i));
    StokerAttr seen;
    if (stoker_landing_look (landing, path, &seen) < 0
        || (!S_ISDIR (seen.mode) && !is_replaced_in_round (landing, &seen)))
      return FALSE;
  }
  stoker_index_forget (landing->vfs->cache->index, landing->from.path, TRUE);
  STOKER_LOCK_GUARD (&landing->stage->lock);
  landing->step->has_clashed = TRUE;
  landing->stage->conflicts++;
  stoker_stage_note_locked (landing->stage, landing->from.path,
                            "stays, because another node has filled it again");
  return TRUE;
}

static int
land_remove (const StokerLanding *landing)
{
  const char *path = landing->from.path;
  StokerAttr seen;
  if (!stoker_item_is_on_share (&landing->item))
    return 0;
  int result = stoker_landing_look (landing, path, &seen);
  if (result == 0 && !stoker_is_unchanged (&seen, &landing->item.on_share)
      && is_replaced_in_round (landing, &seen)) {
    stoker_index_forget (landing->vfs->cache->index, path, TRUE);
    return 0;
  }
  if (result == 0 && (landing->is_cautious || !stoker_is_unchanged (&seen, &landing->item.on_share)))
    return skip (landing, path);
  if (result == 0) {
    stoker_landing_rescue (landing, landing->step->item);
    result = stoker_apply_remove (landing->vfs, landing->step->creds, landing->item.node, landing->from,
                                  S_ISDIR (seen.mode));
  }
  if (result == -ENOENT) {
    stoker_index_forget (landing->vfs->cache->index, path, TRUE);
    stoker_nodes_drop_name (landing->vfs->nodes, landing->item.node, landing->from.parent,
                            stoker_path_name (path));
    return 0;
  }
  if (result != -ENOTEMPTY && result != -EEXIST)
    return result;
  if (is_about_to_empty (landing))
    return -ENOTEMPTY;
  return is_refilled_in_round (landing) ? 0 : skip (landing, path);
}

static gboolean
is_impossible (const StokerLanding *landing, int result)
{
  enum { MOST_TRIES = 3 };
  const StokerStep *step = landing->step;
  if (step->kind == STOKER_STEP_RENAME || S_ISDIR (landing->item.attr.mode))
    return result == -EXDEV || result == -EMLINK;
  /* That is all that rclone says to a symbolic link. */
  return result == -EXDEV || result == -EMLINK || stoker_is_unsupported (result)
         || (result == -EIO && step->failures >= MOST_TRIES && stoker_filesystem_is_rclone (landing->source));
}

/* A file stays whole under its old name, but nothing may be destroyed in the trust that it has the new one.
 */
static int
give_up_if_impossible (const StokerLanding *landing, int result)
{
  StokerStep *step = landing->step;
  if (!is_impossible (landing, result))
    return result;
  STOKER_LOCK_GUARD (&landing->stage->lock);
  if (step->kind == STOKER_STEP_MAKE)
    stoker_stage_incident_locked (landing->stage, step->creds, step->path,
                                  "could not be made: %s; write a plain file instead", g_strerror (-result));
  else
    stoker_stage_incident_locked (landing->stage, step->creds, landing->to.path,
                                  "could not be made from %s: %s; copy it instead", landing->from.path,
                                  g_strerror (-result));
  step->has_clashed = TRUE;
  stoker_stage_note_loss_locked (landing->stage, step);
  return 0;
}

int
stoker_land_name (const StokerLanding *landing)
{
  switch (landing->step->kind) {
  case STOKER_STEP_MAKE:
    return give_up_if_impossible (landing, land_make (landing));
  case STOKER_STEP_LINK:
    return give_up_if_impossible (landing, land_link (landing));
  case STOKER_STEP_RENAME:
    return give_up_if_impossible (landing, land_rename (landing));
  default:
    return land_remove (landing);
  }
}

/* Attributes */

static int
change_inode (const StokerStep *step, int fd)
{
  gsize size = 0;
  const char *value = step->bytes ? g_bytes_get_data (step->bytes, &size) : NULL;
  if (step->kind == STOKER_STEP_ATTRS)
    return stoker_source_set_attrs (step->creds, fd, &step->attrs);
  if (!(step->flags & STOKER_STEP_REMOVES_XATTR))
    return stoker_source_set_xattr (step->creds, fd, step->new_path, size ? value : "", size, 0);
  int result = stoker_source_set_xattr (step->creds, fd, step->new_path, NULL, 0, 0);
  return result == -ENODATA ? 0 : result;
}

/* What the source will never do must not hold back the data behind it. */
int
stoker_land_attrs (const StokerLanding *landing)
{
  const StokerStep *step = landing->step;
  g_autofree char *aside = stoker_landing_aside (landing);
  const char *path = aside ? aside : step->path;
  StokerAttr before;
  int result = stoker_landing_look (landing, path, &before);
  const StokerAttr *known = &landing->item.on_share;
  gboolean was_done = result == 0 && step->attrs.which & STOKER_SET_MTIME && before.size == known->size
                      && stoker_is_same_time (before.mtime, step->attrs.to.mtime);
  gboolean is_as_known = result == 0 && (was_done || stoker_is_unchanged (&before, known));
  if (result == -ENOENT
      || (result == 0
          && !(stoker_may_be_same_file (&before, known) && (is_as_known || stoker_number_counts (&before)))))
    return skip (landing, path);
  stoker_autofd int fd =
      result < 0 ? result
                 : stoker_source_open_as (landing->source, step->creds, path, O_PATH | O_NOFOLLOW, 0, NULL);
  if (fd < 0)
    return fd;

  result = change_inode (step, fd);
  stoker_index_forget (landing->vfs->cache->index, path, FALSE);
  if (stoker_is_unsupported (result) || result == -E2BIG || result == -ERANGE
      || (result == -EACCES && !(before.mode & S_IWUSR))) {
    STOKER_LOCK_GUARD (&landing->stage->lock);
    stoker_stage_incident_locked (landing->stage, step->creds, path, STOKER_ATTRS_REFUSED,
                                  g_strerror (-result));
    return 0;
  }
  return result < 0 || !is_as_known ? result : stoker_landing_refresh (landing, path, &before);
}
