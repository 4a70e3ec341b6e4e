/* Which inode, version and layer each node stands for, and the passing from one to the next. */
#include "daemon/state/nodes-private.h"

#include "cache/model/aliases.h"

#define NO_DEVICE G_MAXUINT16 /* of a node that the source does not have; its top bits keep it apart */
#define OWN_NUMBERS ((guint64)1 << 62)

static void
take_version (Record *record, const StokerFound *found, StokerContentId content)
{
  /* Half of a change must pass for neither version. */
  if (!stoker_content_equal (record->content, content))
    record->content.key = 0;
  STOKER_IN_ORDER ();
  if (record->type != DT_DIR)
    record->size = found->attr.size;
  STOKER_IN_ORDER ();
  record->stamp = stoker_attr_stamp (&found->attr);
  record->content = content;
  record->incarnation = found->attr.incarnation;
  record->mtime_hash = stoker_mtime_hash (&found->attr);
  record->klass = found->klass;
  record->checked_at = MAX ((gint64)record->checked_at, found->checked_at);
}

static void
take_number_locked (StokerNodes *nodes, guint32 slot, const StokerAttr *attr)
{
  Record *record = record_at (nodes, slot);
  record->incarnation = attr->incarnation;
  if (slot == STOKER_ROOT_NODE) { /* which is in no chain */
    record->ino = attr->ino;
  } else if (record->ino != attr->ino || record->device != attr->device) {
    stoker_table_unlink (&nodes->table, slot);
    record->ino = attr->ino;
    record->device = attr->device;
    stoker_table_link (&nodes->table, slot);
  }
}

/* Layers */

guint64
stoker_nodes_add (StokerNodes *nodes, StokerLayer layer, guint64 key, mode_t type)
{
  guint64 ino = key << 2 >> 2 | (guint64)layer << 62;
  STOKER_LOCK_GUARD (&nodes->lock);
  guint32 slot = stoker_table_first (&nodes->table, hash_inode (ino, NO_DEVICE));
  while (slot && (record_at (nodes, slot)->ino != ino || record_at (nodes, slot)->device != NO_DEVICE))
    slot = stoker_table_next (&nodes->table, slot);
  if (!slot) {
    slot = stoker_nodes_take_slot_locked (nodes);
    Record *fresh = record_at (nodes, slot);
    *fresh = (Record){ .generation = fresh->generation,
                       .ino = ino,
                       .device = NO_DEVICE,
                       .type = IFTODT (type),
                       .renumbered = TRUE };
    stoker_table_link (&nodes->table, slot);
  }
  Record *record = record_at (nodes, slot);
  record->layer = layer;
  record->lookups += record->lookups < G_MAXUINT32;
  return id_of (nodes, slot);
}

void
stoker_nodes_cover (StokerNodes *nodes, guint64 id, StokerLayer layer)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record)
    record->layer = layer;
}

void
stoker_nodes_rebind (StokerNodes *nodes, guint64 id, const StokerFound *found, StokerLayer layer)
{
  StokerContentId content = stoker_attr_content (&found->attr);
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (!record)
    return;
  take_number_locked (nodes, (guint32)id, &found->attr);
  take_version (record, found, content);
  record->has_pages = record->layer != STOKER_LAYER_CLAIMED;
  record->layer = layer;
}

guint64
stoker_nodes_number (StokerNodes *nodes, guint64 id)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  return record && record->renumbered ? id | OWN_NUMBERS : 0;
}

/* Matching */

static gboolean
has_number (const Record *record, const StokerAttr *attr)
{
  return record->ino == attr->ino && record->device == attr->device;
}

/* @attr was found under the record's own name or descriptor. Where numbers do not last, a new one with an
 * unchanged version is the same file, and a directory or a staged file is whatever has its name. */
static gboolean
is_same_file (const StokerNodes *nodes, const Record *record, const StokerAttr *attr)
{
  if (record->type != IFTODT (attr->mode))
    return FALSE;
  gboolean is_unchanged = record->stamp == stoker_attr_stamp (attr);
  if (has_number (record, attr)
      && (is_unchanged || record->incarnation == attr->incarnation || !record->incarnation
          || !attr->incarnation))
    return TRUE;
  /* A newcomer that only looks the same must not become a link to the file's other names. */
  gboolean has_links = record->names && stoker_name_at (&nodes->names, record->names)->next;
  return attr->place
         && ((is_unchanged && !has_links) || record->type == DT_DIR || record->layer == STOKER_LAYER_STAGED);
}

static gboolean
identify_locked (StokerNodes *nodes, guint64 id, const StokerAttr *attr)
{
  const Record *record = find_locked (nodes, id);
  if (id != STOKER_ROOT_NODE && (!record || !is_same_file (nodes, record, attr)))
    return FALSE;
  take_number_locked (nodes, (guint32)id, attr);
  return TRUE;
}

gboolean
stoker_nodes_is (StokerNodes *nodes, guint64 id, const StokerAttr *attr)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  return identify_locked (nodes, id, attr);
}

void
stoker_nodes_follow_rename (StokerNodes *nodes, guint64 id, const StokerAttr *attr)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  if (record && attr->place && record->type == IFTODT (attr->mode)
      && (record->layer || record->type == DT_DIR || record->size == attr->size))
    take_number_locked (nodes, (guint32)id, attr);
}

static StokerNodeMatch
match_version_locked (Record *record, const StokerFound *found)
{
  if (record->layer)
    return STOKER_NODE_COVERED;
  /* The same file under another path keeps its cached bytes. */
  if (record->type == DT_REG && found->attr.place && record->stamp == stoker_attr_stamp (&found->attr))
    stoker_alias_add (&found->attr, record->content);
  StokerContentId content = stoker_attr_content (&found->attr);
  /* Only a regular file, or a link that has been read, has pages that could be left behind. */
  if ((record->type == DT_REG || (record->type == DT_LNK && record->has_pages))
      && !stoker_content_equal (record->content, content))
    return found->checked_at < (gint64)record->checked_at ? STOKER_NODE_AHEAD : STOKER_NODE_OUTDATED;
  if (record->has_racy_pages && found->checked_at > (gint64)record->checked_at)
    return STOKER_NODE_OUTDATED;
  if (record->switches)
    return STOKER_NODE_SWITCHING;
  take_version (record, found, content);
  return STOKER_NODE_CURRENT;
}

static StokerNodeMatch
match_locked (StokerNodes *nodes, guint64 id, const StokerFound *found)
{
  return identify_locked (nodes, id, &found->attr) ? match_version_locked (find_locked (nodes, id), found)
                                                   : STOKER_NODE_OTHER;
}

StokerNodeMatch
stoker_nodes_match (StokerNodes *nodes, guint64 id, const StokerFound *found)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  return match_locked (nodes, id, found);
}

/* Under a new name an old number may be a new file's, unless the incarnation or the version says otherwise.
 * Where numbers do not last, it takes a hard link to believe even that, or an open file whose other link this
 * node has just removed. */
static gboolean
is_under_new_name (const Record *record, const StokerAttr *attr)
{
  gboolean has_incarnation = attr->incarnation && record->incarnation == attr->incarnation;
  if (attr->place)
    return has_incarnation && (attr->nlink > 1 || (!record->names && record->layer == STOKER_LAYER_STAGED));
  return has_incarnation || (record->type != DT_DIR && record->stamp == stoker_attr_stamp (attr));
}

static guint32
find_inode_locked (StokerNodes *nodes, guint32 parent, const char *name, const StokerAttr *attr,
                   gboolean needs_name)
{
  guint32 elsewhere = 0;
  for (guint32 slot = stoker_table_first (&nodes->table, hash_inode (attr->ino, attr->device)); slot;
       slot = stoker_table_next (&nodes->table, slot)) {
    Record *record = record_at (nodes, slot);
    if (!has_number (record, attr) || !is_same_file (nodes, record, attr))
      continue;
    if (*stoker_nodes_find_name_locked (nodes, record, parent, name))
      return slot;
    if (!needs_name && is_under_new_name (record, attr)
        && !stoker_nodes_is_below_locked (nodes, parent, slot))
      elsewhere = slot;
  }
  guint32 named = attr->place && !elsewhere ? stoker_nodes_by_name_locked (nodes, parent, name) : 0;
  return named && is_same_file (nodes, record_at (nodes, named), attr) ? named : elsewhere;
}

guint64
stoker_nodes_named (StokerNodes *nodes, guint64 parent, const char *name, const StokerAttr *attr)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  guint32 slot = find_inode_locked (nodes, (guint32)parent, name, attr, TRUE);
  /* The attributes may be older than the node's, or of a listing that gave only the number. */
  guint32 named = slot ? 0 : stoker_nodes_by_name_locked (nodes, (guint32)parent, name);
  if (named && record_at (nodes, named)->ino == attr->ino)
    slot = named;
  return slot ? id_of (nodes, slot) : 0;
}

/* A source that numbers files by their paths gives a newcomer the number of the file that was renamed from
 * there, and programs would take the two for one. */
static gboolean
is_number_taken_locked (StokerNodes *nodes, const StokerAttr *attr)
{
  if (!attr->place || !S_ISREG (attr->mode) || attr->nlink > 1)
    return FALSE;
  for (guint32 slot = stoker_table_first (&nodes->table, hash_inode (attr->ino, attr->device)); slot;
       slot = stoker_table_next (&nodes->table, slot))
    if (has_number (record_at (nodes, slot), attr) && record_at (nodes, slot)->names)
      return TRUE;
  return FALSE;
}

StokerNodeMatch
stoker_nodes_enter (StokerNodes *nodes, guint64 parent, const char *name, const StokerFound *found,
                    guint64 *id)
{
  StokerContentId content = stoker_attr_content (&found->attr);
  STOKER_LOCK_GUARD (&nodes->lock);
  const Record *dir = find_locked (nodes, parent);
  if (!dir || dir->type != DT_DIR || !IFTODT (found->attr.mode) || strlen (name) > NAME_MAX)
    return STOKER_NODE_OTHER;

  guint32 slot = find_inode_locked (nodes, (guint32)parent, name, &found->attr, FALSE);
  if (!slot) {
    gboolean is_taken = is_number_taken_locked (nodes, &found->attr);
    slot = stoker_nodes_take_slot_locked (nodes);
    Record *fresh = record_at (nodes, slot);
    *fresh = (Record){ .generation = fresh->generation,
                       .renumbered = is_taken,
                       .ino = found->attr.ino,
                       .device = found->attr.device,
                       .type = IFTODT (found->attr.mode) };
    take_version (fresh, found, content);
    STOKER_IN_ORDER ();
    stoker_table_link (&nodes->table, slot);
  }

  Record *record = record_at (nodes, slot);
  take_number_locked (nodes, slot, &found->attr);
  StokerNodeMatch match = match_version_locked (record, found);
  *id = id_of (nodes, slot);
  if (match == STOKER_NODE_CURRENT || match == STOKER_NODE_COVERED) {
    record->lookups += record->lookups < G_MAXUINT32;
    record->has_lost_name |= record->type == DT_DIR && record->names
                             && !*stoker_nodes_find_name_locked (nodes, record, (guint32)parent, name);
    stoker_nodes_put_name_first_locked (nodes, record, (guint32)parent, name);
  }
  return match;
}

gboolean
stoker_nodes_begin_switch (StokerNodes *nodes, guint64 id, const StokerFound *found, StokerSwitch how,
                           StokerContent *old)
{
  StokerContentId content = stoker_attr_content (&found->attr);
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (match_locked (nodes, id, found) != STOKER_NODE_OUTDATED
      || (how == STOKER_SWITCH_IF_UNREAD && (record->has_pages || record->switches)))
    return FALSE;
  /* A push of the old last page, landing late, would leave zeros where the new bytes are. */
  if (how == STOKER_SWITCH_APPEND && record->pushes)
    return FALSE;

  *old = (StokerContent){ record->content, record->size };
  if (how == STOKER_SWITCH_INVALIDATE || how == STOKER_SWITCH_TORN) {
    record->switches++;
    record->torn |= how == STOKER_SWITCH_TORN;
    record->shrunk |= found->attr.size < record->size;
    record->has_pages = FALSE;
  }
  record->has_racy_pages = how == STOKER_SWITCH_APPEND;
  take_version (record, found, content);
  return TRUE;
}

void
stoker_nodes_await_pushes (StokerNodes *nodes, guint64 id)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  for (const Record *record; (record = find_locked (nodes, id)) && record->pushes;)
    pthread_cond_wait (&nodes->changed, &nodes->lock);
}

void
stoker_nodes_end_switch (StokerNodes *nodes, guint64 id)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record && --record->switches == 0)
    record->torn = record->shrunk = FALSE;
  pthread_cond_broadcast (&nodes->changed);
}

gboolean
stoker_nodes_await_switch (StokerNodes *nodes, guint64 id, gint64 deadline)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  for (const Record *record; (record = find_locked (nodes, id)) && record->switches;)
    if (!stoker_wait_until (&nodes->changed, &nodes->lock, deadline))
      return FALSE;
  return TRUE;
}

gboolean
stoker_nodes_serve (StokerNodes *nodes, guint64 id, StokerContentId content, gboolean are_racy,
                    StokerNode *node)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (!record || !stoker_content_equal (record->content, content) || record->layer)
    return FALSE;
  if (are_racy && !record->has_racy_pages) {
    record->checked_at = stoker_now ();
    record->has_racy_pages = TRUE;
  }
  record->has_pages = TRUE;
  copy_out (record, id, node);
  return TRUE;
}

static guint32
find_version_locked (StokerNodes *nodes, const StokerFileInfo *file)
{
  guint32 slot = stoker_table_first (&nodes->table, hash_inode (file->ino, file->device));
  while (slot
         && (!stoker_content_equal (record_at (nodes, slot)->content, file->content.id)
             || record_at (nodes, slot)->switches || record_at (nodes, slot)->layer
             || record_at (nodes, slot)->bars_pushes))
    slot = stoker_table_next (&nodes->table, slot);
  return slot;
}

guint64
stoker_nodes_find (StokerNodes *nodes, const StokerFileInfo *file)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  guint32 slot = find_version_locked (nodes, file);
  return slot ? id_of (nodes, slot) : 0;
}

guint64
stoker_nodes_begin_push (StokerNodes *nodes, const StokerFileInfo *file)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  guint32 slot = find_version_locked (nodes, file);
  if (!slot || record_at (nodes, slot)->pushes == G_MAXUINT16)
    return 0;
  record_at (nodes, slot)->pushes++;
  record_at (nodes, slot)->has_pages = TRUE;
  return id_of (nodes, slot);
}

void
stoker_nodes_end_push (StokerNodes *nodes, guint64 id)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record && --record->pushes == 0 && (record->switches || record->bars_pushes))
    pthread_cond_broadcast (&nodes->changed);
}

void
stoker_nodes_bar_pushes (StokerNodes *nodes, guint64 id, gboolean barred)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record)
    record->bars_pushes = barred;
}
