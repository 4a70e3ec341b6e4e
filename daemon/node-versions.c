/* Which inode, version and layer each node stands for, and the passing from one to the next. */
#include "daemon/nodes-private.h"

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
  record->content = content;
  record->incarnation = found->attr.incarnation;
  record->mtime_hash = stoker_mtime_hash (&found->attr);
  record->klass = found->klass;
  record->checked_at = MAX ((gint64)record->checked_at, found->checked_at);
}

/* Layers */

guint64
stoker_nodes_add (StokerNodes *nodes, StokerLayer layer, guint64 key, mode_t type)
{
  guint64 ino = key << 2 >> 2 | (guint64)layer << 62;
  STOKER_HOLD (&nodes->lock);
  guint32 slot = stoker_table_first (&nodes->table, hash_inode (ino, NO_DEVICE));
  while (slot && (record_at (nodes, slot)->ino != ino || record_at (nodes, slot)->device != NO_DEVICE))
    slot = stoker_table_next (&nodes->table, slot);
  if (!slot) {
    slot = stoker_region_take_slot (&nodes->region, &nodes->table);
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
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record)
    record->layer = layer;
}

void
stoker_nodes_rebind (StokerNodes *nodes, guint64 id, const StokerFound *found, StokerLayer layer)
{
  StokerContentId content = stoker_attr_content (&found->attr);
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (!record)
    return;
  if (id != STOKER_ROOT_NODE) {
    stoker_table_unlink (&nodes->table, (guint32)id);
    record->ino = found->attr.ino;
    record->device = found->attr.device;
    stoker_table_link (&nodes->table, (guint32)id);
  }
  take_version (record, found, content);
  record->layer = layer;
  record->has_pages = TRUE;
}

void
stoker_nodes_renumber (StokerNodes *nodes, guint64 id)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record)
    record->renumbered = TRUE;
}

guint64
stoker_nodes_number (StokerNodes *nodes, guint64 id)
{
  STOKER_HOLD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  return record && record->renumbered ? id | OWN_NUMBERS : 0;
}

/* Matching */

static gboolean
is_same_file (const Record *record, const StokerAttr *attr, StokerContentId content)
{
  return record->ino == attr->ino && record->device == attr->device && record->type == IFTODT (attr->mode)
         && (record->incarnation == attr->incarnation || stoker_content_equal (record->content, content));
}

static StokerNodeMatch
match_version_locked (Record *record, const StokerFound *found, StokerContentId content)
{
  if (record->layer)
    return STOKER_NODE_COVERED;
  /* Only a regular file has pages that could be left behind. */
  if (record->type == DT_REG && !stoker_content_equal (record->content, content))
    return found->checked_at < (gint64)record->checked_at ? STOKER_NODE_AHEAD : STOKER_NODE_OUTDATED;
  if (record->switches)
    return STOKER_NODE_SWITCHING;
  take_version (record, found, content);
  return STOKER_NODE_CURRENT;
}

static StokerNodeMatch
match_locked (StokerNodes *nodes, guint64 id, const StokerFound *found, StokerContentId content)
{
  Record *record = find_locked (nodes, id);
  if (id == STOKER_ROOT_NODE)
    record->ino = found->attr.ino;
  else if (!record || !is_same_file (record, &found->attr, content))
    return STOKER_NODE_OTHER;
  return match_version_locked (record, found, content);
}

StokerNodeMatch
stoker_nodes_match (StokerNodes *nodes, guint64 id, const StokerFound *found)
{
  StokerContentId content = stoker_attr_content (&found->attr);
  STOKER_HOLD (&nodes->lock);
  return match_locked (nodes, id, found, content);
}

static guint32
find_inode_locked (StokerNodes *nodes, guint32 parent, const char *name, const StokerAttr *attr,
                   StokerContentId content)
{
  for (guint32 slot = stoker_table_first (&nodes->table, hash_inode (attr->ino, attr->device)); slot;
       slot = stoker_table_next (&nodes->table, slot)) {
    Record *record = record_at (nodes, slot);
    if (!is_same_file (record, attr, content))
      continue;
    /* Under a new name, in a new version and with no incarnation, it may be a new file with an old number. */
    gboolean is_certain =
        record->type != DT_DIR && (attr->incarnation || stoker_content_equal (record->content, content));
    if (is_certain || *stoker_nodes_find_name_locked (nodes, record, parent, name))
      return slot;
  }
  return 0;
}

StokerNodeMatch
stoker_nodes_enter (StokerNodes *nodes, guint64 parent, const char *name, const StokerFound *found,
                    guint64 *id)
{
  StokerContentId content = stoker_attr_content (&found->attr);
  STOKER_HOLD (&nodes->lock);
  const Record *dir = find_locked (nodes, parent);
  if (!dir || dir->type != DT_DIR || !IFTODT (found->attr.mode) || strlen (name) > NAME_MAX)
    return STOKER_NODE_OTHER;

  guint32 slot = find_inode_locked (nodes, (guint32)parent, name, &found->attr, content);
  if (!slot) {
    slot = stoker_region_take_slot (&nodes->region, &nodes->table);
    Record *fresh = record_at (nodes, slot);
    *fresh = (Record){ .generation = fresh->generation,
                       .ino = found->attr.ino,
                       .device = found->attr.device,
                       .type = IFTODT (found->attr.mode) };
    take_version (fresh, found, content);
    STOKER_IN_ORDER ();
    stoker_table_link (&nodes->table, slot);
  }

  Record *record = record_at (nodes, slot);
  StokerNodeMatch match = match_version_locked (record, found, content);
  *id = id_of (nodes, slot);
  if (match == STOKER_NODE_CURRENT || match == STOKER_NODE_COVERED) {
    stoker_nodes_put_name_first_locked (nodes, record, (guint32)parent, name);
    record->lookups += record->lookups < G_MAXUINT32;
  }
  return match;
}

gboolean
stoker_nodes_begin_switch (StokerNodes *nodes, guint64 id, const StokerFound *found, StokerSwitch how,
                           StokerContent *old)
{
  StokerContentId content = stoker_attr_content (&found->attr);
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (match_locked (nodes, id, found, content) != STOKER_NODE_OUTDATED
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
  record->appended |= how == STOKER_SWITCH_APPEND;
  take_version (record, found, content);
  return TRUE;
}

gboolean
stoker_nodes_take_appended (StokerNodes *nodes, guint64 id)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (!record || !record->appended)
    return FALSE;
  record->appended = FALSE;
  return TRUE;
}

void
stoker_nodes_await_pushes (StokerNodes *nodes, guint64 id)
{
  STOKER_HOLD (&nodes->lock);
  for (const Record *record; (record = find_locked (nodes, id)) && record->pushes;)
    pthread_cond_wait (&nodes->settled, &nodes->lock);
}

void
stoker_nodes_end_switch (StokerNodes *nodes, guint64 id)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record && --record->switches == 0)
    record->torn = record->shrunk = FALSE;
  pthread_cond_broadcast (&nodes->settled);
}

gboolean
stoker_nodes_await_switch (StokerNodes *nodes, guint64 id, gint64 deadline)
{
  STOKER_HOLD (&nodes->lock);
  for (const Record *record; (record = find_locked (nodes, id)) && record->switches;)
    if (!stoker_wait_until (&nodes->settled, &nodes->lock, deadline))
      return FALSE;
  return TRUE;
}

gboolean
stoker_nodes_serve (StokerNodes *nodes, guint64 id, StokerContentId content, StokerNode *node)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (!record || !stoker_content_equal (record->content, content) || record->layer)
    return FALSE;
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
  STOKER_HOLD (&nodes->lock);
  guint32 slot = find_version_locked (nodes, file);
  return slot ? id_of (nodes, slot) : 0;
}

guint64
stoker_nodes_begin_push (StokerNodes *nodes, const StokerFileInfo *file)
{
  STOKER_HOLD (&nodes->lock);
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
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record && --record->pushes == 0 && (record->switches || record->bars_pushes))
    pthread_cond_broadcast (&nodes->settled);
}

void
stoker_nodes_bar_pushes (StokerNodes *nodes, guint64 id, gboolean barred)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record)
    record->bars_pushes = barred;
}
