/* An ID is a slot and the number of times that the slot has been used. A record lives while the kernel has
 * lookups of it, or another record has a name in it.
 *
 * A node follows its source inode, under any name. A directory has one at a time: the kernel
 * allows it no more, and its children's paths go through it. Where inode numbers do not last, both are found
 * by name.
 *
 * Records and names outlive the process, which may be killed at any point. A record is valid once it has a
 * lookup or a child. The hashes, the free slots and the counts of children are worked out again. */
#include "daemon/state/nodes-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"

#define FORMAT 2
#define MAX_NAMES 16 /* the oldest is forgotten; the kernel's entry for it runs out by itself */

static guint64
hash_record (const void *record)
{
  return hash_inode (((const Record *)record)->ino, ((const Record *)record)->device);
}

guint32
stoker_mtime_hash (const StokerAttr *attr)
{
  return (guint32)stoker_hash_pair (attr->mtime, 0);
}

guint
stoker_nodes_count (StokerNodes *nodes)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  return nodes->table.linked;
}

gboolean
stoker_nodes_get (StokerNodes *nodes, guint64 id, StokerNode *node)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  if (record)
    copy_out (record, id, node);
  return record != NULL;
}

gboolean
stoker_nodes_next (StokerNodes *nodes, guint32 *cursor, StokerNode *node)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  while (++*cursor < nodes->table.end) {
    if (record_at (nodes, *cursor)->type) {
      copy_out (record_at (nodes, *cursor), id_of (nodes, *cursor), node);
      return TRUE;
    }
    nodes->unreleased++;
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
  STOKER_LOCK_GUARD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  char *path = NULL;
  for (guint32 name = record ? record->names : 0; name && !path;
       name = stoker_name_at (&nodes->names, name)->next)
    path = path_of_name_locked (nodes, name);
  return path;
}

gboolean
stoker_nodes_is_below (StokerNodes *nodes, guint64 id, const char *top)
{
  g_autofree char *path = stoker_nodes_path (nodes, id);
  return path && stoker_path_below (path, top);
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

  STOKER_LOCK_GUARD (&nodes->lock);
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
  stoker_table_unlink (&nodes->table, slot);
  stoker_nodes_free_slot_locked (nodes, slot);
}

static void *
name_key (guint32 parent, const char *text)
{
  return GSIZE_TO_POINTER (stoker_hash (text, strlen (text), parent));
}

static guint32
holder_of_name_locked (StokerNodes *nodes, guint32 parent, const char *text)
{
  guint32 slot = GPOINTER_TO_UINT (g_hash_table_lookup (nodes->by_name, name_key (parent, text)));
  return slot && *stoker_nodes_find_name_locked (nodes, record_at (nodes, slot), parent, text) ? slot : 0;
}

/* Of two nodes with one name, the one that was checked last is taken to have been given it last. */
static void
index_names_locked (StokerNodes *nodes)
{
  nodes->by_name = g_hash_table_new (NULL, NULL);
  for (guint32 slot = STOKER_ROOT_NODE; slot < nodes->table.end; slot++) {
    const Record *record = record_at (nodes, slot);
    nodes->unreleased += !record->type;
    for (guint32 name = record->names; name; name = stoker_name_at (&nodes->names, name)->next) {
      const StokerName *each = stoker_name_at (&nodes->names, name);
      guint32 rival = holder_of_name_locked (nodes, each->parent, each->text);
      if (!rival || record_at (nodes, rival)->checked_at < record->checked_at)
        g_hash_table_insert (nodes->by_name, name_key (each->parent, each->text), GUINT_TO_POINTER (slot));
    }
  }
}

guint32
stoker_nodes_by_name_locked (StokerNodes *nodes, guint32 parent, const char *text)
{
  if (!nodes->by_name)
    index_names_locked (nodes);
  return holder_of_name_locked (nodes, parent, text);
}

/* Takes the name that @link points at out of its chain. Returns its parent. */
static guint32
cut_name_locked (StokerNodes *nodes, guint32 *link)
{
  guint32 name = *link;
  const StokerName *cut = stoker_name_at (&nodes->names, name);
  guint32 parent = cut->parent;
  *link = cut->next;
  if (nodes->by_name && !holder_of_name_locked (nodes, parent, cut->text))
    g_hash_table_remove (nodes->by_name, name_key (parent, cut->text));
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

guint32 *
stoker_nodes_find_name_locked (StokerNodes *nodes, Record *record, guint32 parent, const char *text)
{
  return find_in_chain_locked (nodes, &record->names, parent, text);
}

void
stoker_nodes_put_name_first_locked (StokerNodes *nodes, Record *record, guint32 parent, const char *text)
{
  guint32 *link = stoker_nodes_find_name_locked (nodes, record, parent, text);
  if (nodes->by_name)
    g_hash_table_insert (nodes->by_name, name_key (parent, text),
                         GUINT_TO_POINTER (record - record_at (nodes, 0)));
  if (*link && link == &record->names)
    return;
  record->names = stoker_name_add (&nodes->names, parent, text, record->names);
  record_at (nodes, parent)->children++;
  /* Only now, so that it has the name at every moment. */
  link = find_in_chain_locked (nodes, &stoker_name_at (&nodes->names, record->names)->next, parent, text);
  if (*link)
    cut_name_locked (nodes, link);

  link = &record->names;
  for (guint count = 0; *link && count < (record->type == DT_DIR ? 1 : MAX_NAMES); count++)
    link = &stoker_name_at (&nodes->names, *link)->next;
  if (*link)
    release_directory_locked (nodes, cut_name_locked (nodes, link));
}

void
stoker_nodes_drop_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  guint32 *link = record && find_locked (nodes, parent)
                      ? stoker_nodes_find_name_locked (nodes, record, (guint32)parent, name)
                      : NULL;
  if (link && *link)
    release_directory_locked (nodes, cut_name_locked (nodes, link));
}

void
stoker_nodes_lose_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name)
{
  {
    STOKER_LOCK_GUARD (&nodes->lock);
    Record *record = find_locked (nodes, id);
    if (record)
      record->has_lost_name = TRUE;
  }
  stoker_nodes_drop_name (nodes, id, parent, name);
}

gboolean
stoker_nodes_has_lost_name (StokerNodes *nodes, guint64 id, gboolean forgets)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (!record || !record->has_lost_name)
    return FALSE;
  record->has_lost_name = !forgets;
  return TRUE;
}

gboolean
stoker_nodes_take_move (StokerNodes *nodes, guint64 dir)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  gboolean has_moved = FALSE;
  for (Record *record = find_locked (nodes, dir); record && record->names;
       record = record_at (nodes, stoker_name_at (&nodes->names, record->names)->parent)) {
    has_moved |= record->has_lost_name;
    record->has_lost_name = FALSE;
  }
  return has_moved;
}

/* With names that are out of date, a directory could seem to move below itself. */
gboolean
stoker_nodes_is_below_locked (StokerNodes *nodes, guint32 slot, guint32 top)
{
  while (slot != top && record_at (nodes, slot)->names)
    slot = stoker_name_at (&nodes->names, record_at (nodes, slot)->names)->parent;
  return slot == top;
}

void
stoker_nodes_add_name (StokerNodes *nodes, guint64 id, guint64 parent, const char *name)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  const Record *dir = find_locked (nodes, parent);
  if (!record || !dir || dir->type != DT_DIR
      || stoker_nodes_is_below_locked (nodes, (guint32)parent, (guint32)id))
    return;
  stoker_nodes_put_name_first_locked (nodes, record, (guint32)parent, name);
}

guint64
stoker_nodes_child (StokerNodes *nodes, guint64 parent, const char *name)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  guint32 slot = find_locked (nodes, parent) ? stoker_nodes_by_name_locked (nodes, (guint32)parent, name) : 0;
  return slot ? id_of (nodes, slot) : 0;
}

guint64
stoker_nodes_parent (StokerNodes *nodes, guint64 id, char **name)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  const Record *record = find_locked (nodes, id);
  if (!record || !record->names)
    return 0;
  const StokerName *first = stoker_name_at (&nodes->names, record->names);
  if (name)
    *name = g_strdup (first->text);
  return id_of (nodes, first->parent);
}

gboolean
stoker_nodes_add_lookup (StokerNodes *nodes, guint64 id)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  Record *record = find_locked (nodes, id);
  if (record)
    record->lookups += record->lookups < G_MAXUINT32;
  return record != NULL;
}

void
stoker_nodes_forget (StokerNodes *nodes, guint64 id, guint64 lookups)
{
  STOKER_LOCK_GUARD (&nodes->lock);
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
    pthread_cond_broadcast (&nodes->changed);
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
    StokerInterruptedNode interrupted = { id_of (nodes, slot), record->pushes > 0, record->switches > 0 };
    /* A directory may be held by its children alone, which are counted later. */
    if (!record->type || (record->type != DT_DIR && !record->lookups && !record->names)) {
      stoker_nodes_free_slot_locked (nodes, slot);
      continue;
    }
    if (slot != STOKER_ROOT_NODE)
      stoker_table_link (&nodes->table, slot);
    if (record->type == DT_DIR)
      record->children = 0;
    record->pushes = interrupted.was_pushed;
    record->switches = interrupted.was_switching;
    if (interrupted.was_pushed || interrupted.was_switching)
      g_array_append_val (nodes->interrupted, interrupted);
  }
}

StokerNodes *
stoker_nodes_new (gboolean is_writable)
{
  StokerNodes *nodes = g_new0 (StokerNodes, 1);
  nodes->interrupted = g_array_new (FALSE, FALSE, sizeof (StokerInterruptedNode));
  nodes->frontier = STOKER_ROOT_NODE;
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
  if (is_writable)
    index_names_locked (nodes);
  return nodes;
}

GArray *
stoker_nodes_take_interrupted (StokerNodes *nodes)
{
  return g_steal_pointer (&nodes->interrupted);
}
