/* The node table's records, shared by the files that keep it. The functions need the lock. */
#pragma once

#include "daemon/state/name-arena.h"
#include "daemon/state/node-versions.h"
#include "lib/base/table.h"

#include <dirent.h>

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
  guint64 stamp; /* of its version */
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
  guint8 has_racy_pages : 1; /* since checked_at, so that any later check finds it outdated */
  guint8 renumbered : 1;
  guint8 bars_pushes : 1;
  guint8 has_lost_name : 1;
  guint8 layer;
} Record;

struct StokerNodes {
  pthread_mutex_t lock; /* guards the rest; innermost but for the aliases' */
  pthread_cond_t changed;
  StokerRegion region;
  StokerTable table;
  guint32 frontier;   /* the free slots from here on are not on the table's list */
  guint64 unreleased; /* slots that were freed, or read while free, since memory was last released */
  StokerNameArena names;
  GHashTable *by_name; /* a name's hash -> the slot that was given it last; NULL until it is needed */
  GArray *interrupted;
};

static inline guint64
hash_inode (guint64 ino, guint16 device)
{
  return (ino + device) * 0x9e3779b97f4a7c15 >> 32;
}

static inline Record *
record_at (StokerNodes *nodes, guint32 slot)
{
  return stoker_table_at (&nodes->table, slot);
}

static inline guint64
id_of (StokerNodes *nodes, guint32 slot)
{
  return (guint64)record_at (nodes, slot)->generation << 32 | slot;
}

static inline Record *
find_locked (StokerNodes *nodes, guint64 id)
{
  guint32 slot = (guint32)id;
  return slot && slot < nodes->table.end && record_at (nodes, slot)->type && id_of (nodes, slot) == id
             ? record_at (nodes, slot)
             : NULL;
}

static inline void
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
    .checked_at = record->checked_at,
    .has_children = record->type == DT_DIR && record->children,
    .has_pages = record->has_pages,
    .switching = record->switches > 0,
    .torn = record->torn,
    .shrunk = record->shrunk,
  };
}

/* The new slot's record holds its generation. The other records may move. */
guint32 stoker_nodes_take_slot_locked (StokerNodes *nodes);
/* @slot must not be linked. */
void stoker_nodes_free_slot_locked (StokerNodes *nodes, guint32 slot);

guint32 *stoker_nodes_find_name_locked (StokerNodes *nodes, Record *record, guint32 parent, const char *text);
void stoker_nodes_put_name_first_locked (StokerNodes *nodes, Record *record, guint32 parent,
                                         const char *text);
/* The slot that was last given this name and still has it, or 0. */
guint32 stoker_nodes_by_name_locked (StokerNodes *nodes, guint32 parent, const char *text);
gboolean stoker_nodes_is_below_locked (StokerNodes *nodes, guint32 slot, guint32 top);
