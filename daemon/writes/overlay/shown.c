/* A file is found by its inode number on the source, where that lasts. Elsewhere it is found by its name and
 * the *lineage* of its directory: a hash of the path that this had before this node renamed anything on
 * it. */
#include "daemon/writes/overlay/shown.h"

#include "daemon/state/fdstore.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/hash.h"
#include "lib/base/parallel.h"
#include "lib/base/path.h"

#define STORED_AS "shown"
#define SPARE_NUMBERS ((guint64)3 << 61) /* apart from the source's, and from those of nodes */
#define MAX_DEPTH 2048
#define LOOKERS 16

typedef union {
  StokerDiskRecord record;
  struct {
    guint64 key;
    guint64 is_guard; /* another file shows the source's number, so this one must never do so */
    guint64 number;   /* 0 if there is none to show */
    guint64 ino;      /* on the source; of a directory that is found by its name, its lineage */
    guint64 stamp;    /* of the source's version, which had these two times, */
    StokerTime source_atime, source_mtime;
    StokerTime atime, mtime, ctime; /* and was shown with those */
    guint64 size;                   /* of a directory, which grows on the source as files land */
  };
} Entry;

G_STATIC_ASSERT (sizeof (Entry) == sizeof (StokerDiskRecord));

static guint64
most_bytes (const StokerOverlay *overlay)
{
  return stoker_cache_settings (overlay->vfs->cache)->disk_limit / 8;
}

void
stoker_shown_init (StokerOverlay *overlay)
{
  overlay->shown = stoker_disk_table_open ((int)stoker_fdstore_take_one (STORED_AS).fd, most_bytes (overlay));
  overlay->has_shown = overlay->shown.buckets > 0;
}

static gboolean
get_locked (const StokerOverlay *overlay, guint64 key, Entry *entry)
{
  *entry = (Entry){ .key = key };
  return key && stoker_disk_table_get (&overlay->shown, key, &entry->record);
}

static gboolean
put_locked (StokerOverlay *overlay, const Entry *entry)
{
  if (overlay->shown.fd < 0) {
    g_autofree char *path = g_build_filename (overlay->cache_dir, STOKER_STAGING_DIR, "shown-XXXXXX", NULL);
    int fd = open (overlay->cache_dir, O_TMPFILE | O_RDWR | O_CLOEXEC | O_NOATIME, 0600);
    if (fd < 0 && (fd = mkostemp (path, O_CLOEXEC)) >= 0)
      unlink (path);
    if (fd < 0)
      return FALSE;
    stoker_fdstore_put (STORED_AS, 0, fd, NULL, 0);
    overlay->shown = stoker_disk_table_open (fd, most_bytes (overlay));
  }
  overlay->has_shown = TRUE;
  return stoker_disk_table_put (&overlay->shown, &entry->record);
}

/* Keys */

static guint64
source_number (const StokerAttr *attr)
{
  struct stat st;
  stoker_attr_to_stat (attr, &st);
  return st.st_ino;
}

static guint64
key_of_number (guint64 number)
{
  return MAX (stoker_hash_pair (number, 0), 1);
}

static guint64
key_of_name (guint64 lineage, const char *name)
{
  return MAX (stoker_hash (name, strlen (name), lineage), 1);
}

static guint64
lineage_at_locked (const StokerOverlay *overlay, guint64 key)
{
  Entry entry;
  return get_locked (overlay, key, &entry) && entry.ino ? entry.ino : key;
}

/* An item knows its own, which is right even while the flusher is renaming it. */
static guint64
lineage_locked (StokerOverlay *overlay, guint64 dir)
{
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  guint64 lineage = 1;
  while (dir && dir != STOKER_ROOT_NODE && names->len < MAX_DEPTH) {
    const StokerItem *item = stoker_item_find_locked (overlay, dir);
    char *name = NULL;
    if (item && item->lineage) {
      lineage = item->lineage;
      break;
    }
    dir = stoker_nodes_parent (overlay->vfs->nodes, dir, &name);
    if (dir)
      g_ptr_array_add (names, name);
  }
  for (guint i = names->len; i-- > 0;)
    lineage = lineage_at_locked (overlay, key_of_name (lineage, names->pdata[i]));
  return lineage;
}

/* 0 if it has no name. */
static guint64
key_of_node_locked (StokerOverlay *overlay, guint64 node, const StokerAttr *attr)
{
  if (node == STOKER_ROOT_NODE)
    return key_of_name (0, "");
  if (!attr->place)
    return key_of_number (source_number (attr));
  g_autofree char *name = NULL;
  guint64 parent = stoker_nodes_parent (overlay->vfs->nodes, node, &name);
  return parent ? key_of_name (lineage_locked (overlay, parent), name) : 0;
}

/* Showing */

/* Stands in for the stamp of a version whose ctime has not been seen, until it is. */
static guint64
stamp_without_ctime (const StokerAttr *attr, guint32 links)
{
  const guint64 facts[] = { attr->size, attr->mtime, attr->mode, attr->uid, attr->gid, links };
  return stoker_hash (facts, sizeof facts, 0);
}

/* Returns the number that the source's file with @attr shows, or 0 for its own, and gives it its times. */
static guint64
recall_locked (StokerOverlay *overlay, guint64 key, StokerAttr *attr)
{
  Entry entry;
  gboolean is_found = get_locked (overlay, key, &entry) && entry.number;
  if (is_found && entry.stamp == stamp_without_ctime (attr, attr->nlink)) {
    entry.stamp = stoker_attr_stamp (attr);
    put_locked (overlay, &entry);
  }
  gboolean is_unchanged = is_found && entry.stamp == stoker_attr_stamp (attr);
  if (attr->place && !(is_found && (S_ISDIR (attr->mode) || is_unchanged || entry.ino == attr->ino)))
    return get_locked (overlay, key_of_number (source_number (attr)), &entry) ? entry.number : 0;
  if (!is_found || !entry.stamp)
    return entry.number;
  attr->atime = attr->atime == entry.source_atime ? entry.atime : attr->atime;
  attr->mtime = attr->mtime == entry.source_mtime ? entry.mtime : attr->mtime;
  attr->ctime = is_unchanged ? entry.ctime : attr->ctime;
  attr->size = is_unchanged && S_ISDIR (attr->mode) ? entry.size : attr->size;
  return entry.number;
}

/* Is it being changed on the source, or about to be, though its node is still the source's? */
static gboolean
hides_times (const StokerItem *item, const StokerAttr *seen)
{
  if (S_ISDIR (item->attr.mode))
    return item->steps.length || (item->children && g_hash_table_size (item->children));
  return item->steps.length && seen->mtime == item->on_share.mtime && seen->size == item->on_share.size;
}

static void
show_as (const StokerAttr *attr, guint64 number, struct stat *st)
{
  st->st_ino = number ? number : st->st_ino;
  st->st_size = S_ISDIR (attr->mode) ? (off_t)attr->size : st->st_size;
  st->st_atim = stoker_time_unpack (attr->atime);
  st->st_mtim = stoker_time_unpack (attr->mtime);
  st->st_ctim = stoker_time_unpack (attr->ctime);
}

void
stoker_overlay_show (StokerOverlay *overlay, guint64 node, const StokerAttr *found, struct stat *st)
{
  StokerVfs *vfs = overlay->vfs;
  StokerNode state;
  if (!(overlay->has_shown || overlay->item_count) || !stoker_nodes_get (vfs->nodes, node, &state)
      || state.layer == STOKER_LAYER_VIEW)
    return;
  STOKER_LOCK_GUARD (&overlay->lock);
  const StokerItem *item = stoker_item_find_locked (overlay, node);
  if (item && (item->covers || hides_times (item, found))) {
    show_as (&item->attr, item->number, st);
    return;
  }
  /* @found may be from an item that has gone since, and have the inode that was replaced. */
  StokerAttr attr = *found;
  if (!attr.place && stoker_nodes_get (vfs->nodes, node, &state) && node != STOKER_ROOT_NODE) {
    attr.ino = state.ino;
    attr.device = state.device;
  }
  guint64 number = recall_locked (overlay, key_of_node_locked (overlay, node, &attr), &attr);
  show_as (&attr, item ? item->number : number, st);
}

void
stoker_overlay_show_name (StokerOverlay *overlay, guint64 dir, const char *name, const StokerAttr *found,
                          struct stat *st)
{
  if (!overlay->has_shown)
    return;
  STOKER_LOCK_GUARD (&overlay->lock);
  StokerAttr attr = *found;
  guint64 key =
      attr.place ? key_of_name (lineage_locked (overlay, dir), name) : key_of_number (source_number (&attr));
  guint64 number = recall_locked (overlay, key, &attr);
  show_as (&attr, number, st);
}

/* Items */

void
stoker_shown_recall_locked (StokerOverlay *overlay, StokerItem *item)
{
  StokerAttr attr = item->on_share;
  guint64 number = 0;
  if (stoker_item_is_on_share (item)) {
    /* The journal does not say whether the source keeps inode numbers. */
    Entry by_name;
    if (item->former_node && !attr.place
        && get_locked (overlay, key_of_node_locked (overlay, item->node, &(StokerAttr){ .place = 1 }),
                       &by_name))
      attr.place = 1;
    item->key = key_of_node_locked (overlay, item->node, &attr);
    item->keyed_number = source_number (&attr);
    if (attr.place && S_ISDIR (attr.mode) && item->node != STOKER_ROOT_NODE && item->key)
      item->lineage = lineage_at_locked (overlay, item->key);
    number = recall_locked (overlay, item->key, &attr);
  }
  number = number ? number : stoker_nodes_number (overlay->vfs->nodes, item->node);
  item->number = item->number ? item->number : number ? number : source_number (&attr);
  if (item->steps.length || !stoker_item_is_on_share (item)) /* the journal has its times */
    return;

  /* The process before may have been changing the directory since it last took note of it. */
  Entry entry;
  if (!overlay->is_ready && S_ISDIR (attr.mode) && get_locked (overlay, item->key, &entry) && entry.stamp) {
    attr.mtime = entry.mtime;
    attr.ctime = entry.ctime;
    attr.size = entry.size;
  }
  item->attr.size = S_ISDIR (attr.mode) ? attr.size : item->attr.size;
  item->attr.atime = attr.atime;
  item->attr.mtime = attr.mtime;
  item->attr.ctime = attr.ctime;
}

static guint64
spare_number_locked (StokerOverlay *overlay)
{
  return SPARE_NUMBERS | overlay->next_id++;
}

/* Unless that has been done, nothing that comes to have @number on the source will show as the item does. */
static gboolean
guard_number_locked (StokerOverlay *overlay, const StokerItem *item, guint64 number)
{
  Entry entry;
  gboolean is_found = get_locked (overlay, key_of_number (number), &entry);
  if ((is_found ? entry.number : number) != item->number)
    return TRUE;
  gboolean is_guard = entry.is_guard || number == item->number;
  return put_locked (
      overlay, &(Entry){ .key = entry.key, .is_guard = is_guard, .number = spare_number_locked (overlay) });
}

void
stoker_shown_reserve_number_locked (StokerOverlay *overlay, StokerItem *item)
{
  if (stoker_item_is_on_share (item) && !guard_number_locked (overlay, item, source_number (&item->on_share)))
    item->number = spare_number_locked (overlay);
}

/* It has left its inode, or the name by which it was found. */
static void
retire_key_locked (StokerOverlay *overlay, const StokerItem *item, guint64 key)
{
  Entry entry;
  if (item->keyed_number != source_number (&item->on_share) && !S_ISDIR (item->attr.mode))
    guard_number_locked (overlay, item, item->keyed_number);
  if (item->key == key || item->key == key_of_number (item->keyed_number))
    return;
  gboolean is_found = get_locked (overlay, item->key, &entry);
  if (item->lineage
      && (!is_found || entry.ino == item->lineage)) /* the next directory there begins its own */
    put_locked (overlay, &(Entry){ .key = item->key, .ino = spare_number_locked (overlay) });
  else if (is_found && entry.number == item->number && item->attr.nlink <= 1)
    put_locked (overlay, &(Entry){ .key = item->key });
}

static void
record_under_locked (StokerOverlay *overlay, StokerItem *item, guint64 key)
{
  const StokerAttr *source = &item->on_share;
  Entry old;
  get_locked (overlay, key, &old);
  if (source->place && S_ISDIR (source->mode) && !item->lineage && item->node != STOKER_ROOT_NODE)
    item->lineage = old.ino ? old.ino : key;
  guint64 stamp =
      item->has_unseen_ctime ? stamp_without_ctime (source, item->attr.nlink) : stoker_attr_stamp (source);
  Entry entry = { .key = key,
                  .is_guard = old.is_guard,
                  .number = item->number,
                  .ino = item->lineage ? item->lineage : source->ino,
                  .stamp = item->is_outdated ? 0 : stamp,
                  .source_atime = source->atime,
                  .source_mtime = source->mtime,
                  .atime = item->attr.atime,
                  .mtime = item->attr.mtime,
                  .ctime = item->attr.ctime,
                  .size = item->attr.size };
  if (memcmp (&old.record, &entry.record, sizeof entry.record) != 0)
    put_locked (overlay, &entry);
}

void
stoker_shown_record_locked (StokerOverlay *overlay, StokerItem *item)
{
  if (!item || !item->node || !item->number || !stoker_item_is_on_share (item) || item->is_lost)
    return;
  guint64 key = item->attr.nlink ? key_of_node_locked (overlay, item->node, &item->on_share) : 0;
  if (item->key)
    retire_key_locked (overlay, item, key);
  item->key = key;
  item->keyed_number = source_number (&item->on_share);
  if (key)
    record_under_locked (overlay, item, key);
  if (!item->on_share.place || item->attr.nlink < 2 || S_ISDIR (item->attr.mode))
    return;
  g_autoptr (GArray) names = stoker_nodes_names (overlay->vfs->nodes, item->node);
  for (guint i = 1; i < names->len; i++) {
    const StokerNodeName *name = &g_array_index (names, StokerNodeName, i);
    record_under_locked (overlay, item,
                         key_of_name (lineage_locked (overlay, name->parent), stoker_path_name (name->path)));
  }
}

void
stoker_shown_follow_locked (StokerOverlay *overlay, StokerItem *item)
{
  Entry entry;
  if (item->lineage || get_locked (overlay, item->key, &entry))
    stoker_shown_record_locked (overlay, item);
}

/* Directories. One whose times hid another node's new file would keep it from a program that lists it only
 * when those change, as Python's importer does. So if it has been listed with the times that it shows, they
 * last only if its names do. */

static guint64
hash_name (const char *name)
{
  return stoker_hash (name, strlen (name), 0);
}

static guint64
hash_names (const StokerListing *listing, const GArray *staged)
{
  g_autoptr (GHashTable) overlaid = g_hash_table_new (g_str_hash, g_str_equal);
  guint64 sum = 1;
  for (guint i = 0; i < staged->len; i++) {
    const StokerOverlayName *name = &g_array_index (staged, StokerOverlayName, i);
    sum += g_hash_table_add (overlaid, name->name) && name->type ? hash_name (name->name) : 0;
  }
  for (guint32 i = 0; i < listing->count; i++) {
    const char *name = stoker_listing_name (listing, i);
    gboolean is_hidden = g_str_has_prefix (name, STOKER_UPLOAD_PREFIX) || g_str_has_prefix (name, ".nfs");
    sum += is_hidden || g_hash_table_contains (overlaid, name) ? 0 : hash_name (name);
  }
  return sum;
}

void
stoker_overlay_note_listing (StokerOverlay *overlay, guint64 dir, const StokerListing *listing,
                             const GArray *staged)
{
  if (!staged->len)
    return;
  guint64 names = hash_names (listing, staged);
  STOKER_LOCK_GUARD (&overlay->lock);
  StokerItem *item = stoker_item_find_locked (overlay, dir);
  if (item && !item->listed_names)
    item->listed_names = names;
}

typedef struct {
  StokerOverlay *overlay;
  StokerItem *item; /* a step keeps it */
  const StokerCreds *creds;
  guint64 listed_names;
} Look;

static gboolean
has_other_names (const Look *look, const char *path)
{
  StokerVfs *vfs = look->overlay->vfs;
  StokerCall call = { .creds = look->creds };
  g_autoptr (GArray) staged = NULL;
  g_autoptr (StokerListing) listing = NULL;
  return stoker_list_overlays (vfs, &call, look->item->node, &staged) != 0
         || stoker_source_list (stoker_cache_source (vfs->cache), &call, path, &listing) < 0
         || hash_names (listing, staged) != look->listed_names;
}

static void
look_again (const Look *look)
{
  StokerVfs *vfs = look->overlay->vfs;
  StokerItem *item = look->item;
  StokerAttr seen;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, item->node);
  if (!path
      || stoker_source_look_at (stoker_cache_source (vfs->cache), look->creds, path, FALSE, &seen) < 0) {
    STOKER_LOCK_GUARD (&look->overlay->lock);
    item->has_unseen_ctime = !S_ISDIR (item->attr.mode);
    return;
  }
  gboolean has_changed = look->listed_names && has_other_names (look, path);
  if (S_ISDIR (seen.mode))
    stoker_index_forget (stoker_cache_index (vfs->cache), path, FALSE);
  STOKER_LOCK_GUARD (&look->overlay->lock);
  if (S_ISDIR (seen.mode) ? !stoker_attr_same_file (&seen, &item->on_share)
                          : !stoker_attr_same_bytes (&seen, &item->on_share))
    return;
  item->on_share = seen;
  item->has_unseen_ctime = FALSE;
  item->is_outdated |= has_changed && item->listed_names == look->listed_names;
  stoker_shown_record_locked (look->overlay, item);
}

static gboolean
look_in_turn (gsize index, void *looks, GError **error)
{
  look_again ((Look *)looks + index);
  return TRUE;
}

static void
add_look_locked (GArray *looks, StokerOverlay *overlay, const StokerStep *step, StokerItem *item, guint batch)
{
  for (guint i = 0; i < looks->len; i++)
    if (g_array_index (looks, Look, i).item == item)
      return;
  gboolean may_be_last = item->children && g_hash_table_size (item->children) <= 2 * batch;
  Look look = { overlay, item, step->creds, may_be_last ? item->listed_names : 0 };
  g_array_append_val (looks, look);
}

void
stoker_shown_refresh (StokerOverlay *overlay, StokerStep *const *steps, guint count)
{
  g_autoptr (GArray) looks = g_array_new (FALSE, FALSE, sizeof (Look));
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    for (guint i = 0; i < count; i++) {
      StokerStep *step = steps[i];
      StokerItem *unlinked = step->kind == STOKER_STEP_REMOVE ? step->item : step->victim;
      for (gsize which = 0; which < G_N_ELEMENTS (step->names); which++)
        if (step->names[which])
          add_look_locked (looks, overlay, step, step->names[which]->dir, count);
      if (unlinked && unlinked->attr.nlink)
        add_look_locked (looks, overlay, step, unlinked, count);
    }
  }
  stoker_parallel (looks->len, LOOKERS, look_in_turn, looks->data, NULL);
}
