/* Stages the changes of attributes and xattrs. */
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/back.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-steps.h"
#include "daemon/writes/overlay/ends.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/through/through.h"

#include <sys/xattr.h>

#define RIGHTS (STOKER_SET_UID | STOKER_SET_GID | STOKER_SET_MODE)
#define TIMES (STOKER_SET_ATIME | STOKER_SET_MTIME | STOKER_SET_ATIME_NOW | STOKER_SET_MTIME_NOW)

static StokerStep *
add_step_locked (StokerOverlay *overlay, StokerItem *item, StokerStepKind kind, const StokerCreds *creds)
{
  char *path = item->attr.nlink ? stoker_mount_path_locked (overlay, item->node) : NULL;
  if (!path)
    return NULL;
  stoker_step_pin_locked (overlay, item->open_step);
  StokerStep *step = stoker_step_new_locked (overlay, overlay->next_id++, kind, item, creds, path);
  stoker_step_seal_locked (overlay, step);
  return step;
}

/* Attributes */

static gboolean
is_owner (const StokerAttr *attr, const StokerCreds *creds)
{
  return stoker_uid_of (creds) == 0 || stoker_uid_of (creds) == attr->uid;
}

/* With --allow-other the kernel has done this, but it does not know who the source takes the user for. */
static int
check_rights_locked (StokerOverlay *overlay, const StokerItem *item, const StokerCreds *caller,
                     const StokerAttrChange *change)
{
  const StokerCreds *creds = stoker_rights_creds (overlay, caller, item);
  const StokerAttr *attr = &item->attr;
  if (overlay->vfs->options->allow_other && creds == caller)
    return 0;
  guint32 which = change->which, now = STOKER_SET_ATIME_NOW | STOKER_SET_MTIME_NOW;
  gboolean gives_away = (which & STOKER_SET_UID && change->to.uid != attr->uid)
                        || (which & STOKER_SET_GID && change->to.gid != attr->gid
                            && !stoker_is_in_group (creds, change->to.gid));
  if (gives_away && stoker_uid_of (creds) != 0)
    return -EPERM;
  if (is_owner (attr, creds) || which & STOKER_SET_SIZE || !which)
    return 0;
  if (which & ~TIMES || (which & now) != now)
    return -EPERM;
  return stoker_item_permits_locked (overlay, item, caller, W_OK) ? 0 : -EACCES;
}

/* Returns what the source has to be told. The owner's "now" is this moment, not that of the flush. */
static StokerAttrChange
apply_locked (StokerItem *item, const StokerCreds *creds, const StokerAttrChange *change)
{
  StokerAttr *attr = &item->attr;
  guint32 which = change->which & ~STOKER_SET_SIZE;
  StokerTime now = attr->ctime = stoker_time_now ();
  gboolean was_owner = is_owner (attr, creds);
  if (which & STOKER_SET_UID)
    attr->uid = change->to.uid;
  if (which & STOKER_SET_GID)
    attr->gid = change->to.gid;
  if (which & STOKER_SET_MODE)
    attr->mode = (attr->mode & S_IFMT) | (change->to.mode & ALLPERMS);
  if (which & STOKER_SET_MODE && stoker_uid_of (creds) != 0 && !stoker_is_in_group (creds, attr->gid))
    attr->mode &= ~S_ISGID;
  if (which & STOKER_SET_ATIME)
    attr->atime = which & STOKER_SET_ATIME_NOW ? now : change->to.atime;
  if (which & STOKER_SET_MTIME)
    attr->mtime = which & STOKER_SET_MTIME_NOW ? now : change->to.mtime;
  item->has_own_mode |= (which & RIGHTS) != 0;

  if (was_owner)
    which &= ~(STOKER_SET_ATIME_NOW | STOKER_SET_MTIME_NOW);
  else /* the kernel drops set-ID bits in a writer's name, and so will the source at the write */
    which &= ~STOKER_SET_MODE;
  if (change->which & STOKER_SET_SIZE && (!was_owner || change->which & STOKER_SET_MTIME_NOW))
    which &= ~TIMES;
  return (StokerAttrChange){ which, *attr };
}

static void
stage_attrs_locked (StokerOverlay *overlay, StokerItem *item, const StokerCreds *creds,
                    const StokerAttrChange *asked)
{
  StokerAttr before = item->attr;
  StokerAttrChange change = apply_locked (item, stoker_rights_creds (overlay, creds, item), asked);
  gboolean takes_rights =
      before.mode & ~item->attr.mode & (S_IWUSR | S_IXUSR) || before.uid != item->attr.uid;
  g_autofree char *shut =
      S_ISDIR (before.mode) && takes_rights ? stoker_mount_path_locked (overlay, item->node) : NULL;
  if (shut) /* files that are open in it must get there first */
    stoker_steps_pin_below_locked (overlay, shut);
  StokerStep *open = item->open_step, *last = g_queue_peek_tail (&item->steps);
  StokerStep *put = open && open->kind == STOKER_STEP_PUT ? open : last;
  gboolean folds = put && put->kind == STOKER_STEP_PUT && !put->is_busy && !stoker_step_has_upload (put)
                   && (put->creds == creds || !(change.which & (STOKER_SET_UID | STOKER_SET_GID)));
  stoker_touch_item_locked (overlay, item);
  if (folds) {
    guint64 size = put->attrs.to.size;
    put->attrs = (StokerAttrChange){ put->attrs.which | change.which, item->attr };
    put->attrs.to.size = size;
    stoker_touch_step_locked (overlay, put);
  }
  /* An open PUT goes on to take the file's attributes at its close, whoever has set them. */
  StokerStep *step =
      !folds && change.which ? add_step_locked (overlay, item, STOKER_STEP_ATTRS, creds) : NULL;
  if (step)
    step->attrs = change;
  step = folds ? put : step;
  if (step && item->acl && !step->bytes && !S_ISLNK (item->attr.mode))
    step->bytes = g_bytes_ref (item->acl);
}

int
stoker_back_set_attrs (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  const StokerCreds *creds = change->file ? change->file->creds : change->request.creds;
  gboolean resizes = (change->attrs.which & STOKER_SET_SIZE) != 0;
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  gint64 since = change->request.arrived_at - (resizes ? 0 : STOKER_SECOND);
  int result = stoker_item_get (overlay, call, change->request.node, since, &refs.item);
  if (result == 0 && resizes && !(change->file && change->file->is_writer))
    result = stoker_back_may_write (overlay, call, creds, refs.item, O_WRONLY);
  if (result == 0 && change->attrs.which & RIGHTS)
    result = stoker_rights_load_acl (overlay, call, refs.item);
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&overlay->lock);
  StokerItem *item = refs.item;
  if (stoker_rights_are_fixed (overlay, creds, item))
    change->attrs.which &= ~RIGHTS;
  result = check_rights_locked (overlay, item, creds, &change->attrs);
  if (result == 0 && resizes)
    result = stoker_item_truncate_locked (overlay, change, call, item, creds, change->attrs.to.size);
  else if (result == 0)
    result = stoker_back_prepare_locked (overlay, change, call, 0);
  if (result < 0)
    return result;
  stoker_item_cover_locked (overlay, item);
  stage_attrs_locked (overlay, item, creds, &change->attrs);
  if (!item->writers && item->open_step)
    stoker_step_finish_locked (overlay, item->open_step, FALSE);
  stoker_item_describe_locked (overlay, item, &change->found);
  return stoker_commit_locked (overlay);
}

/* Xattrs */

static GBytes *
merge_names_locked (const StokerItem *item, GBytes *on_share)
{
  GString *names = g_string_new (NULL);
  gsize size = 0;
  const char *all = on_share ? g_bytes_get_data (on_share, &size) : NULL;
  for (gsize at = 0; at < size; at += strlen (all + at) + 1)
    if (!item->xattrs || !g_hash_table_contains (item->xattrs, all + at))
      g_string_append_len (names, all + at, (gssize)strlen (all + at) + 1);
  g_autoptr (GList) staged = item->xattrs ? g_hash_table_get_keys (item->xattrs) : NULL;
  for (const GList *link = staged; link; link = link->next)
    if (g_hash_table_lookup (item->xattrs, link->data))
      g_string_append_len (names, link->data, (gssize)strlen (link->data) + 1);
  return g_string_free_to_bytes (names);
}

int
stoker_back_get_xattr (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  gboolean asks_source = FALSE;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    StokerItem *item = refs.item =
        stoker_item_ref_locked (stoker_item_find_locked (overlay, change->request.node));
    void *value = NULL;
    if (!item)
      return STOKER_PASS;
    if (change->name && item->xattrs
        && g_hash_table_lookup_extended (item->xattrs, change->name, NULL, &value)) {
      change->bytes = value ? g_bytes_new (g_bytes_get_data (value, NULL), g_bytes_get_size (value)) : NULL;
      return value ? 0 : -ENODATA;
    }
    asks_source = stoker_item_is_on_share (item) && item->attr.nlink;
    if (!asks_source && item->acl && !g_strcmp0 (change->name, STOKER_ACCESS_ACL)) {
      change->bytes = g_bytes_ref (item->acl);
      return 0;
    }
  }
  int result = asks_source ? stoker_through_change (change, call) : -ENODATA;
  if (result == -ESTALE) { /* the flusher has just replaced it */
    g_usleep (50 * STOKER_MS);
    result = stoker_through_change (change, call);
  }
  if (change->name || (result < 0 && result != -ENODATA))
    return result;
  STOKER_LOCK_GUARD (&overlay->lock);
  g_autoptr (GBytes) on_share = change->bytes;
  change->bytes = merge_names_locked (refs.item, on_share);
  return 0;
}

/* The root is asked, because the file may not be there yet. */
static int
check_support (StokerOverlay *overlay, const StokerCall *call)
{
  if (overlay->has_xattrs || !call)
    return overlay->has_xattrs ? 0 : -EAGAIN;
  stoker_autofd int root =
      stoker_source_open_as (stoker_cache_source (overlay->vfs->cache), NULL, "", O_PATH, 0, NULL);
  gssize result = root < 0 ? root : stoker_source_get_xattr (NULL, root, "user.stoker", NULL, 0);
  overlay->has_xattrs = result >= 0 || result == -ENODATA;
  return result == -EOPNOTSUPP ? -EOPNOTSUPP : 0;
}

int
stoker_back_set_xattr (StokerChangeRequest *change, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  const StokerCreds *creds = change->request.creds;
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  int result = check_support (overlay, call);
  if (result == 0)
    result = stoker_item_get (overlay, call, change->request.node, change->request.arrived_at - STOKER_SECOND,
                              &refs.item);
  if (result == 0 && change->flags) {
    StokerChangeRequest asked = { .request = change->request,
                                  .verb = STOKER_VERB_GET_XATTR,
                                  .name = change->name };
    result = stoker_back_get_xattr (&asked, call);
    g_autoptr (GBytes) old = asked.bytes;
    if (change->flags & XATTR_CREATE && (result == 0 || result == -ENODATA))
      result = result == 0 ? -EEXIST : 0;
  }
  if (result < 0)
    return result;

  STOKER_LOCK_GUARD (&overlay->lock);
  StokerItem *item = refs.item;
  result = stoker_item_permits_locked (overlay, item, creds, W_OK)
               ? stoker_back_prepare_locked (overlay, change, call, 0)
               : -EACCES;
  if (result < 0)
    return result;
  g_autoptr (GBytes) value = change->data ? g_bytes_new (change->data, change->size) : NULL;
  stoker_item_cover_locked (overlay, item);
  stoker_item_set_xattr_locked (item, change->name, value);
  item->attr.ctime = stoker_time_now ();
  StokerStep *step = add_step_locked (overlay, item, STOKER_STEP_XATTR, creds);
  if (step) {
    step->new_path = g_strdup (change->name);
    step->flags |= value ? 0 : STOKER_STEP_REMOVES_XATTR;
    step->bytes = g_steal_pointer (&value);
  }
  return stoker_commit_locked (overlay);
}
