/* The node table's slots, and the return of their memory once the kernel has forgotten most of its inodes.
 *
 * The free slots below the frontier are on the table's list. Those above it are on none, so their memory can
 * be released; they are found again by moving the frontier up. That loses their generations, so slot 0, which
 * is no node's, keeps the highest that was lost. */
#include "daemon/state/nodes-private.h"

#define RETIRED G_MAXUINT32 /* the generation of a slot that has had all its IDs */
#define SLOTS_PER_LOCK 4096

static gboolean
is_free (const Record *record)
{
  return !record->type && record->generation != RETIRED;
}

guint32
stoker_nodes_take_slot_locked (StokerNodes *nodes)
{
  while (!nodes->table.free_slots && nodes->frontier < nodes->table.end) {
    Record *record = record_at (nodes, nodes->frontier++);
    if (is_free (record)) {
      record->generation = MAX (record->generation, record_at (nodes, 0)->generation);
      return nodes->frontier - 1;
    }
  }
  guint32 slot = stoker_region_take_slot (&nodes->region, &nodes->table);
  nodes->frontier = MAX (nodes->frontier, slot + 1);
  return slot;
}

void
stoker_nodes_free_slot_locked (StokerNodes *nodes, guint32 slot)
{
  Record *record = record_at (nodes, slot);
  record->type = 0;
  STOKER_IN_ORDER ();
  *record = (Record){ .generation = record->generation + (record->generation != RETIRED) };
  nodes->unreleased++;
  if (slot < nodes->frontier && is_free (record))
    stoker_table_give_back (&nodes->table, slot);
}

/* Returns the slot to go on from, or 0 at the end. */
static guint32
release_some (StokerNodes *nodes, guint32 slot)
{
  STOKER_LOCK_GUARD (&nodes->lock);
  guint32 stop = MIN (stoker_round_up (slot + 1, SLOTS_PER_LOCK), nodes->table.end);
  Record *lost = record_at (nodes, 0);
  for (slot = MAX (slot, nodes->frontier); slot < stop; slot++) {
    guint32 first = slot;
    for (; slot < stop && is_free (record_at (nodes, slot)); slot++)
      lost->generation = MAX (lost->generation, record_at (nodes, slot)->generation);
    stoker_region_release (&nodes->region, first * sizeof (Record), slot * sizeof (Record));
  }
  return stop < nodes->table.end ? stop : 0;
}

void
stoker_nodes_trim (StokerNodes *nodes)
{
  {
    STOKER_LOCK_GUARD (&nodes->lock);
    if (nodes->unreleased < MAX (nodes->table.end / 8, SLOTS_PER_LOCK)
        || nodes->table.linked > nodes->table.end / 2)
      return;
    nodes->unreleased = nodes->table.free_slots = 0;
    nodes->frontier = STOKER_ROOT_NODE;
  }
  for (guint32 slot = STOKER_ROOT_NODE; slot;)
    slot = release_some (nodes, slot);
}
