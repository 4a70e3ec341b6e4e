/* An ID is a slot and the number of times that the slot has been used. A record lives while the kernel has
 * lookups of it, or another record has a name in it.
 *
 * A file's node follows its source inode, under any name. A directory's is tied to its one name: the kernel
 * allows it no more, and its children's paths go through it.
 *
 * Records and names outlive the process, which may be killed at any point. A record is valid once it has a
 * lookup or a child. The hash, the free slots and the counts of children are worked out again. */
#include "daemon/nodes.h"

#include "daemon/name-arena.h"
#include "lib/base/hash.h"
#include "lib/base/table.h"

#include <dirent.h>

#define FORMAT 1
#define MAX_NAMES 16 /* the oldest is forgotten; the kernel's entry for it runs out by itself */

#define NO_DEVICE G_MAXUINT16 /* of a node that the source does not have; its top bits keep it apart */
#define OWN_NUMBERS ((guint64)1 << 62)

typedef struct {
  guint32 chain;
  guint32 generation;
  guint32 names;
  guint32 lookups; /* stays at the maximum once there */
  guint64 ino;
  union {
    guint64 size;
    guint64 children; /* of a directory */
  };
  StokerContentId content;
  guint64 checked_at : 56;
  guint64 type : 4; /* DT_*; 0 in a free slot */
  guint64 klass : 4;
  guint32 incarnation;
  guint32 mtime_hash;
  guint16 device;
  guint16 pushes;
  guint16 switches;
  guint8 has_pages : 1;
  guint8 torn : 1;
  guint8 shrunk : 1;
  guint8 appended : 1;
  guint8 renumbered : 1;
  guint8 bars_pushes : 1;
  guint8 layer;
} Record;

struct StokerNodes {
  pthread_mutex_t lock; /* innermost; guards the rest */
  pthread_cond_t settled;
  StokerRegion region;
  StokerTable table;
  StokerNameArena names;
  GArray *unsettled;
};

static guint64
hash_inode (guint64 ino, guint16 device)
{
  return (ino + device) * 0x9e3779b97f4a7c15 >> 32;
}
static guint64
hash_record (const void *record)
{
  return hash_inode (((const Record *)record)->ino, ((const Record *)record)->device);
}
static Record *
record_at (StokerNodes *nodes, guint32 slot)
{
  return stoker_table_at (&nodes->table, slot);
}
static guint64
id_of (StokerNodes *nodes, guint32 slot)
{
  return (guint64)record_at (nodes, slot)->generation << 32 | slot;
}

static Record *
find_locked (StokerNodes *nodes, guint64 id)
{
  guint32 slot = (guint32)id;
  return slot && slot < nodes->table.end && record_at (nodes, slot)->type && id_of (nodes, slot) == id
             ? record_at (nodes, slot)
             : NULL;
}

guint32
stoker_mtime_hash (const StokerAttr *attr)
{
  return (guint32)stoker_hash_pair (attr->mtime, 0);
}

guint
stoker_nodes_count (StokerNodes *nodes)
{
  STOKER_HOLD (&nodes->lock);
  return nodes->table.linked;
}

static void
copy_out (const Record *record, guint64 id, StokerNode *node)
{
  *node = (StokerNode){
    .id = id,
    .ino = record->ino,
    .device = record->device,
    .type = DTTOIF (record->type),
    .klass = record->klass,
    .layer = record->layer,
    .content = { record->content, record->type == DT_DIR ? 0 : record->size },
    .mtime_hash = record->mtime_hash,
    .has_pages = record->has_pages,
    .switching = record->switches > 0,
    .torn = record->torn,
    .shrunk = record->shrunk,
  };
}

gboolean
stoker_nodes_get (StokerNodes *nodes, guint64 id, StokerNode *node)
{
  STOKER_HOLD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  if (record)
    copy_out (record, id, node);
  return record != NULL;
}

gboolean
stoker_nodes_next (StokerNodes *nodes, guint32 *cursor, StokerNode *node)
{
  STOKER_HOLD (&nodes->lock);
  while (++*cursor < nodes->table.end) {
    if (record_at (nodes, *cursor)->type) {
      copy_out (record_at (nodes, *cursor), id_of (nodes, *cursor), node);
      return TRUE;
    }
  }
  return FALSE;
}

/* Names */

/* NULL if a directory on the way has lost its name. */
static char *
path_of_name_locked (StokerNodes *nodes, guint32 name)
{
  gsize size = 0;
  for (guint32 step = name;; step = record_at (nodes, stoker_name_at (&nodes->names, step)->parent)->names) {
    if (!step)
      return NULL;
    size += strlen (stoker_name_at (&nodes->names, step)->text) + 1;
    if (stoker_name_at (&nodes->names, step)->parent == STOKER_ROOT_NODE)
      break;
  }

  char *path = g_malloc (size);
  for (char end = '\0'; size; end = '/') {
    const StokerName *step = stoker_name_at (&nodes->names, name);
    gsize length = strlen (step->text);
    path[--size] = end;
    size -= length;
    memcpy (path + size, step->text, length);
    name = record_at (nodes, step->parent)->names;
  }
  return path;
}

char *
stoker_nodes_path (StokerNodes *nodes, guint64 id)
{
  if (id == STOKER_ROOT_NODE)
    return g_strdup ("");
  STOKER_HOLD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  char *path = NULL;
  for (guint32 name = record ? record->names : 0; name && !path;
       name = stoker_name_at (&nodes->names, name)->next)
    path = path_of_name_locked (nodes, name);
  return path;
}

static void
clear_node_name (void *name)
{
  g_free (((StokerNodeName *)name)->path);
}

GArray *
stoker_nodes_names (StokerNodes *nodes, guint64 id)
{
  GArray *names = g_array_new (FALSE, FALSE, sizeof (StokerNodeName));
  g_array_set_clear_func (names, clear_node_name);
  if (id == STOKER_ROOT_NODE)
    return g_array_append_vals (names, &(StokerNodeName){ 0, g_strdup ("") }, 1);

  STOKER_HOLD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  for (guint32 name = record ? record->names : 0; name; name = stoker_name_at (&nodes->names, name)->next) {
    StokerNodeName each = { id_of (nodes, stoker_name_at (&nodes->names, name)->parent),
                            path_of_name_locked (nodes, name) };
    if (each.path)
      g_array_append_val (names, each);
  }
  return names;
}

static void
free_record_locked (StokerNodes *nodes, guint32 slot)
{
  Record *record = record_at (nodes, slot);
  stoker_table_unlink (&nodes->table, slot);
  record->type = 0;
  STOKER_IN_ORDER ();
  *record = (Record){ .generation = record->generation + 1 };
  if (record->generation) /* a slot that has had all its IDs is retired */
    stoker_table_give_back (&nodes->table, slot);
}

/* Takes the name that @link points at out of its chain. Returns its parent. */
static guint32
cut_name_locked (StokerNodes *nodes, guint32 *link)
{
  guint32 name = *link, parent = stoker_name_at (&nodes->names, name)->parent;
  *link = stoker_name_at (&nodes->names, name)->next;
  stoker_name_remove (&nodes->names, name);
  record_at (nodes, parent)->children--;
  return parent;
}

/* Frees the record if nothing holds it, and so on upwards: a directory has one name at most. */
static void
release_directory_locked (StokerNodes *nodes, guint32 slot)
{
  while (slot && !record_at (nodes, slot)->lookups && !record_at (nodes, slot)->children) {
    guint32 parent =
        record_at (nodes, slot)->names ? cut_name_locked (nodes, &record_at (nodes, slot)->names) : 0;
    free_record_locked (nodes, slot);
    slot = parent;
  }
}

/* The link that points at the name, or at the end of the chain. */
static guint32 *
find_in_chain_locked (StokerNodes *nodes, guint32 *link, guint32 parent, const char *text)
{
  while (*link
         && (stoker_name_at (&nodes->names, *link)->parent != parent
             || !g_str_equal (stoker_name_at (&nodes->names, *link)->text, text)))
    link = &stoker_name_at (&nodes->names, *link)->next;
  return link;
}

static guint32 *
find_name_locked (StokerNodes *nodes, Record *record, guint32 parent, const char *text)
{
  return find_in_chain_locked (nodes, &record->names, parent, text);
}

static void
put_name_first_locked (StokerNodes *nodes, Record *record, guint32 parent, const char *text)
{
  guint32 *link = find_name_locked (nodes, record, parent, text);
  if (*link && link == &record->names)
    return;
  record->names = stoker_name_add (&nodes->names, parent, text, record->names);
  record_at (nodes, parent)->children++;
  /* Only now, so that it has the name at every moment. */
  link = find_in_chain_locked (nodes, &stoker_name_at (&nodes->names, record->names)->next, parent, text);
  if (*link)
    cut_name_locked (nodes, link);

  link = &record->names;
  for (guint count = 0; *link && count < MAX_NAMES; count++)
    link = &stoker_name_at (&nodes->names, *link)->next;
  if (*link)
    release_directory_locked (nodes, cut_name_locked (nodes, link));
}

void
stoker_nodes_drop_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  guint32 *link =
      record && find_locked (nodes, parent) ? find_name_locked (nodes, record, (guint32)parent, name) : NULL;
  if (link && *link)
    release_directory_locked (nodes, cut_name_locked (nodes, link));
}

/* With names that are out of date, a directory could seem to move below itself. */
static gboolean
is_below_locked (StokerNodes *nodes, guint32 slot, guint32 top)
{
  while (slot != top && record_at (nodes, slot)->names)
    slot = stoker_name_at (&nodes->names, record_at (nodes, slot)->names)->parent;
  return slot == top;
}

void
stoker_nodes_add_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  const Record *dir = find_locked (nodes, parent);
  if (!record || !dir || dir->type != DT_DIR || is_below_locked (nodes, (guint32)parent, (guint32)id))
    return;
  put_name_first_locked (nodes, record, (guint32)parent, name);
  guint32 *others = &stoker_name_at (&nodes->names, record->names)->next;
  if (record->type == DT_DIR && *others)
    release_directory_locked (nodes, cut_name_locked (nodes, others));
}

guint64
stoker_nodes_named (StokerNodes *nodes, guint64 parent, const char *name, const StokerAttr *attr)
{
  STOKER_HOLD (&nodes->lock);
  for (guint32 slot = stoker_table_first (&nodes->table, hash_inode (attr->ino, attr->device)); slot;
       slot = stoker_table_next (&nodes->table, slot))
    if (record_at (nodes, slot)->ino == attr->ino
        && *find_name_locked (nodes, record_at (nodes, slot), (guint32)parent, name))
      return id_of (nodes, slot);
  return 0;
}

guint64
stoker_nodes_parent (StokerNodes *nodes, guint64 id, char **name)
{
  STOKER_HOLD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  if (!record || !record->names)
    return 0;
  const StokerName *first = stoker_name_at (&nodes->names, record->names);
  if (name)
    *name = g_strdup (first->text);
  return id_of (nodes, first->parent);
}

gboolean
stoker_nodes_keep (StokerNodes *nodes, guint64 id)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record)
    record->lookups += record->lookups < G_MAXUINT32;
  return record != NULL;
}

void
stoker_nodes_forget (StokerNodes *nodes, guint64 id, guint64 lookups)
{
  STOKER_HOLD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (!record || record->lookups == G_MAXUINT32)
    return;
  record->lookups -= MIN (lookups, record->lookups);
  if (record->type == DT_DIR) {
    release_directory_locked (nodes, (guint32)id);
  } else if (!record->lookups) {
    while (record->names)
      release_directory_locked (nodes, cut_name_locked (nodes, &record->names));
    free_record_locked (nodes, (guint32)id);
    pthread_cond_broadcast (&nodes->settled);
  }
}

/* Taking over */

/* A process that was killed while it gave a node a name may have left the same name twice, or a directory
 * with two. */
static void
count_names (StokerNodes *nodes, Record *record)
{
  StokerName *first = record->names ? stoker_name_at (&nodes->names, record->names) : NULL;
  guint32 *twin = first ? find_in_chain_locked (nodes, &first->next, first->parent, first->text) : NULL;
  if (first && record->type == DT_DIR)
    twin = &first->next;
  if (twin && *twin)
    *twin = stoker_name_at (&nodes->names, *twin)->next;
  for (guint32 name = record->names; name; name = stoker_name_at (&nodes->names, name)->next)
    record_at (nodes, stoker_name_at (&nodes->names, name)->parent)->children++;
}

static void
take_over_records (StokerNodes *nodes)
{
  for (guint32 slot = STOKER_ROOT_NODE; slot < nodes->table.end; slot++) {
    Record *record = record_at (nodes, slot);
    StokerUnsettled unsettled = { id_of (nodes, slot), record->pushes > 0, record->switches > 0 };
    if (!record->type || (!record->lookups && !record->names)) {
      *record = (Record){ .generation = record->generation + 1 };
      stoker_table_give_back (&nodes->table, slot);
      continue;
    }
    if (slot != STOKER_ROOT_NODE)
      stoker_table_link (&nodes->table, slot);
    if (record->type == DT_DIR)
      record->children = 0;
    record->pushes = unsettled.was_pushed;
    record->switches = unsettled.was_switching;
    if (unsettled.was_pushed || unsettled.was_switching)
      g_array_append_val (nodes->unsettled, unsettled);
  }
}

StokerNodes *
stoker_nodes_new (void)
{
  StokerNodes *nodes = g_new0 (StokerNodes, 1);
  nodes->unsettled = g_array_new (FALSE, FALSE, sizeof (StokerUnsettled));
  stoker_name_arena_open (&nodes->names);
  stoker_region_open_table (&nodes->region, "nodes", FORMAT, &nodes->table, sizeof (Record), hash_record);
  if (nodes->table.end == STOKER_ROOT_NODE)
    *record_at (nodes, stoker_region_take_slot (&nodes->region, &nodes->table)) =
        (Record){ .type = DT_DIR, .lookups = G_MAXUINT32 };

  take_over_records (nodes);
  for (guint32 slot = STOKER_ROOT_NODE; slot < nodes->table.end; slot++)
    count_names (nodes, record_at (nodes, slot));
  for (guint32 slot = STOKER_ROOT_NODE; slot < nodes->table.end; slot++)
    if (!record_at (nodes, slot)->lookups)
      stoker_nodes_forget (nodes, id_of (nodes, slot), 0);
  return nodes;
}

GArray *
stoker_nodes_take_unsettled (StokerNodes *nodes)
{
  return g_steal_pointer (&nodes->unsettled);
}

/* Versions */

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
    if (is_certain || *find_name_locked (nodes, record, parent, name))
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
    put_name_first_locked (nodes, record, (guint32)parent, name);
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
