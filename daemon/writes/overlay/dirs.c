#include "daemon/writes/overlay/dirs.h"

#include "cache/model/acl.h"
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/through/open-inode.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/store/store.h"

#include <linux/limits.h>

#define LONGEST_GAP (20 * STOKER_MS) /* within a run */
#define RUN_LENGTH 8
#define RIGHTS_LIFE STOKER_SECOND
#define FACTS_LIFE (5 * STOKER_SECOND)
#define LARGEST_DIR STOKER_MIB /* by its own size; a larger one is not worth listing */

typedef struct {
  gint64 used_at;
  const StokerCreds *creds; /* who was last found to have the right to change it, */
  gint64 allowed_at, changed_at;
  guint changes;      /* and has done so this often in a row */
  StokerTime ctime;   /* at that check */
  gint64 acl_read_at; /* 0 once it has changed since */
  GBytes *default_acl;
  guint32 nfs4_hash;
  gint64 searched_at;
  gboolean is_store;
  GHashTable *names; /* the source's, and all that this node has given since */
  gint64 names_until;
  gboolean is_listing;
} Facts;

struct StokerDirs {
  pthread_mutex_t lock; /* innermost; guards the rest, and all Facts */
  GHashTable *by_node;
  atomic_int create_streak; /* a create adds two, and a guess takes one */
  gint64 created_at;
};

static void
free_facts (void *data)
{
  g_autofree Facts *facts = data;
  g_clear_pointer (&facts->default_acl, g_bytes_unref);
  g_clear_pointer (&facts->names, g_hash_table_unref);
}

StokerDirs *
stoker_dirs_new (void)
{
  StokerDirs *dirs = g_new0 (StokerDirs, 1);
  dirs->by_node = g_hash_table_new_full (NULL, NULL, NULL, free_facts);
  return dirs;
}

static Facts *
facts_locked (StokerDirs *dirs, guint64 node)
{
  Facts *facts = g_hash_table_lookup (dirs->by_node, GSIZE_TO_POINTER (node));
  if (!facts)
    g_hash_table_insert (dirs->by_node, GSIZE_TO_POINTER (node), facts = g_new0 (Facts, 1));
  facts->used_at = stoker_now ();
  return facts;
}

static gboolean
is_idle (void *node, void *data, void *now)
{
  const Facts *facts = data;
  return !facts->is_listing && *(gint64 *)now - facts->used_at > FACTS_LIFE;
}

void
stoker_dirs_expire (StokerDirs *dirs)
{
  STOKER_LOCK_GUARD (&dirs->lock);
  g_hash_table_foreach_remove (dirs->by_node, is_idle, &(gint64){ stoker_now () });
}

static void
forget (void *node, void *data, void *unused)
{
  Facts *facts = data;
  facts->allowed_at = facts->acl_read_at = facts->searched_at = 0;
}

void
stoker_dirs_forget_all (StokerDirs *dirs)
{
  STOKER_LOCK_GUARD (&dirs->lock);
  g_hash_table_foreach (dirs->by_node, forget, NULL);
}

/* Rights */

static gboolean
is_in_a_run (StokerDirs *dirs, guint64 node, const StokerCreds *creds)
{
  STOKER_LOCK_GUARD (&dirs->lock);
  Facts *facts = facts_locked (dirs, node);
  gint64 now = facts->used_at;
  if (facts->creds != creds || now - facts->changed_at > STOKER_SECOND / 4)
    facts->changes = 0;
  /* A run that goes on in another directory asks about that once. */
  gboolean goes_on =
      facts->changes && dirs->create_streak > 2 * RUN_LENGTH && now - dirs->created_at < LONGEST_GAP;
  gboolean is_valid =
      (facts->changes >= RUN_LENGTH || goes_on) && facts->allowed_at && now - facts->allowed_at < RIGHTS_LIFE;
  facts->changed_at = is_valid ? now : facts->changed_at;
  return is_valid;
}

static void
take_rights (StokerOverlay *overlay, StokerItem *dir, const StokerAttr *seen)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  if (dir->has_own_mode || !S_ISDIR (seen->mode))
    return;
  dir->attr.mode = dir->on_share.mode = seen->mode;
  dir->attr.uid = dir->on_share.uid = seen->uid;
  dir->attr.gid = dir->on_share.gid = seen->gid;
}

int
stoker_dirs_may_change (StokerOverlay *overlay, const StokerCall *call, const StokerCreds *creds,
                        StokerItem *dir)
{
  StokerVfs *vfs = overlay->vfs;
  gboolean by_mode = FALSE;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    by_mode = stoker_item_permits_locked (overlay, dir, creds, W_OK | X_OK);
    if (!stoker_item_is_on_share (dir) || dir->has_own_mode)
      return by_mode ? 0 : -EACCES;
  }
  if (is_in_a_run (overlay->dirs, dir->node, creds))
    return 0;
  if (!call)
    return -EAGAIN;

  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = stoker_nodes_path (vfs->nodes, dir->node);
  StokerAttr attr = { 0 };
  /* Without this, the share's client would answer from what it remembers. */
  if (path && stoker_source_look_at (stoker_cache_source (vfs->cache), creds, path, TRUE, &attr) == 0)
    take_rights (overlay, dir, &attr);
  int result = path ? stoker_source_access (stoker_cache_source (vfs->cache), &(StokerCall){ .creds = creds },
                                            path, W_OK | X_OK)
                    : -ENOENT;
  if (result == -EIO) /* a source that fails must not stop a save */
    return by_mode ? 0 : -EACCES;
  STOKER_LOCK_GUARD (&overlay->dirs->lock);
  Facts *facts = facts_locked (overlay->dirs, dir->node);
  facts->creds = creds;
  facts->changed_at = facts->used_at;
  facts->allowed_at = result == 0 ? facts->used_at : 0;
  facts->changes++;
  facts->acl_read_at = facts->ctime == attr.ctime ? facts->acl_read_at : 0;
  facts->ctime = attr.ctime;
  return result;
}

static int
read_default_acl (StokerVfs *vfs, const StokerCreds *creds, guint64 dir, GBytes **acl, guint32 *nfs4_hash)
{
  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = stoker_nodes_path (vfs->nodes, dir);
  g_autofree char *bytes = g_malloc (XATTR_SIZE_MAX);
  stoker_autofd int fd =
      path ? stoker_source_open_as (stoker_cache_source (vfs->cache), creds, path, O_PATH, 0, NULL) : -ENOENT;
  gssize size = fd < 0 ? fd : stoker_source_get_xattr (creds, fd, STOKER_DEFAULT_ACL, bytes, XATTR_SIZE_MAX);
  if (size > 0)
    *acl = g_bytes_new (bytes, size);
  if (size == -EOPNOTSUPP) {
    size = stoker_source_get_xattr (creds, fd, STOKER_NFS4_ACL, bytes, XATTR_SIZE_MAX);
    *nfs4_hash = size > 0 && stoker_nfs4_acl_is_inherited (bytes, size)
                     ? (guint32)stoker_hash (bytes, size, 0) | 1
                     : 0;
  }
  return size == -ENODATA || size == -EOPNOTSUPP ? 0 : (int)MIN (size, 0);
}

int
stoker_dirs_default_acl (StokerOverlay *overlay, const StokerCall *call, StokerItem *dir, GBytes **acl,
                         guint32 *nfs4_hash)
{
  *acl = NULL;
  *nfs4_hash = 0;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    if (!stoker_item_is_on_share (dir)) {
      *acl = dir->acl ? g_bytes_ref (dir->acl) : NULL;
      return 0;
    }
  }
  g_autoptr (GBytes) read = NULL;
  for (int result = -EAGAIN;;
       result = read_default_acl (overlay->vfs, call->creds, dir->node, &read, nfs4_hash)) {
    STOKER_LOCK_GUARD (&overlay->dirs->lock);
    Facts *facts = facts_locked (overlay->dirs, dir->node);
    if (result == 0) {
      g_clear_pointer (&facts->default_acl, g_bytes_unref);
      facts->default_acl = g_steal_pointer (&read);
      facts->nfs4_hash = *nfs4_hash;
      facts->acl_read_at = facts->used_at;
    }
    /* A source that fails must not stop a save, which then goes by what was last heard. */
    if (result != -EAGAIN || (facts->acl_read_at && facts->used_at - facts->acl_read_at < RIGHTS_LIFE)) {
      *acl = facts->default_acl ? g_bytes_ref (facts->default_acl) : NULL;
      *nfs4_hash = facts->nfs4_hash;
      return 0;
    }
    if (!call)
      return -EAGAIN;
  }
}

/* Stores */

static int
is_store (StokerOverlay *overlay, const StokerCall *call, guint64 dir)
{
  StokerVfs *vfs = overlay->vfs;
  {
    STOKER_LOCK_GUARD (&overlay->dirs->lock);
    const Facts *facts = facts_locked (overlay->dirs, dir);
    if (facts->searched_at && facts->used_at - facts->searched_at < FACTS_LIFE)
      return facts->is_store;
  }
  g_autofree char *path = stoker_nodes_path (vfs->nodes, dir);
  g_autofree char *marker = path ? stoker_path_join (path, STOKER_STORE_MARKER) : NULL;
  StokerAttr attr;
  if (!call || !marker)
    return marker ? -EAGAIN : 0;
  gboolean has_marker =
      stoker_source_look_at (stoker_cache_source (vfs->cache), call->creds, marker, FALSE, &attr) == 0;

  STOKER_LOCK_GUARD (&overlay->dirs->lock);
  Facts *facts = facts_locked (overlay->dirs, dir);
  facts->searched_at = facts->used_at;
  facts->is_store = has_marker;
  return has_marker;
}

int
stoker_dirs_in_store (StokerOverlay *overlay, const StokerCall *call, guint64 dir)
{
  int result = 0;
  for (; dir && result == 0; dir = stoker_nodes_parent (overlay->vfs->nodes, dir, NULL))
    result = is_store (overlay, call, dir);
  return result;
}

/* Names */

static GHashTable *
new_names (void)
{
  return g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
}

void
stoker_dirs_note_name (StokerDirs *dirs, guint64 dir, const char *name, gboolean creates)
{
  STOKER_LOCK_GUARD (&dirs->lock);
  Facts *facts = facts_locked (dirs, dir);
  if (facts->names && !facts->is_listing && facts->used_at > facts->names_until)
    g_clear_pointer (&facts->names, g_hash_table_unref);
  if (facts->names)
    g_hash_table_add (facts->names, g_strdup (name));
  if (creates) {
    if (facts->used_at - dirs->created_at > STOKER_SECOND / 4)
      dirs->create_streak = 0;
    dirs->create_streak = MIN (dirs->create_streak + 2, 3 * RUN_LENGTH);
    dirs->created_at = facts->used_at;
  }
}

void
stoker_dirs_note_new (StokerDirs *dirs, guint64 dir)
{
  STOKER_LOCK_GUARD (&dirs->lock);
  Facts *facts = facts_locked (dirs, dir);
  facts->searched_at = facts->used_at;
  if (!facts->names) {
    facts->names = new_names ();
    facts->names_until = facts->used_at + FACTS_LIFE;
  }
}

/* The staged names come first: one that leaves the overlay meanwhile is in the listing. */
static void
learn_names (StokerOverlay *overlay, const StokerCall *call, guint64 dir)
{
  StokerVfs *vfs = overlay->vfs;
  g_autoptr (GArray) staged = NULL;
  g_autoptr (StokerListing) listing = NULL;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, dir);
  gint64 began = stoker_now ();
  gboolean is_listed = path && stoker_list_overlays (vfs, call, dir, &staged) == 0
                       && stoker_source_list (stoker_cache_source (vfs->cache),
                                              &(StokerCall){ .creds = call->creds }, path, &listing)
                              == 0;

  STOKER_LOCK_GUARD (&overlay->dirs->lock);
  Facts *facts = facts_locked (overlay->dirs, dir);
  for (guint i = 0; is_listed && i < staged->len; i++)
    g_hash_table_add (facts->names, g_strdup (g_array_index (staged, StokerOverlayName, i).name));
  for (guint32 i = 0; is_listed && i < listing->count; i++)
    g_hash_table_add (facts->names, g_strdup (stoker_listing_name (listing, i)));
  if (!is_listed)
    g_clear_pointer (&facts->names, g_hash_table_unref);
  facts->names_until = facts->used_at + MAX (FACTS_LIFE, 10 * (facts->used_at - began));
  facts->is_listing = FALSE;
}

static gboolean
is_written_to (StokerOverlay *overlay, guint64 dir)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  const StokerItem *item = stoker_item_find_locked (overlay, dir);
  return item && item->covers && item->on_share.size <= LARGEST_DIR;
}

int
stoker_dirs_guess_absent (StokerOverlay *overlay, const StokerCall *call, guint64 dir, const char *name)
{
  StokerDirs *dirs = overlay->dirs;
  if (dirs->create_streak <= 2 * RUN_LENGTH)
    return STOKER_PASS;
  gboolean is_worth_listing = is_written_to (overlay, dir);
  {
    STOKER_LOCK_GUARD (&dirs->lock);
    if (stoker_now () - dirs->created_at > LONGEST_GAP) {
      dirs->create_streak = 0;
      return STOKER_PASS;
    }
    Facts *facts = facts_locked (dirs, dir);
    gboolean is_known = facts->names && !facts->is_listing && facts->used_at < facts->names_until;
    if (is_known && !g_hash_table_contains (facts->names, name)) {
      dirs->create_streak--;
      return -ENOENT;
    }
    if (is_known || !is_worth_listing || facts->is_listing || facts->used_at < facts->names_until)
      return STOKER_PASS;
    if (!call)
      return -EAGAIN;
    g_clear_pointer (&facts->names, g_hash_table_unref);
    facts->names = new_names ();
    facts->is_listing = TRUE;
  }
  learn_names (overlay, call, dir);
  return STOKER_PASS;
}
