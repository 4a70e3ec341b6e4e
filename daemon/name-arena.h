/* Chains of (parent, name) in one block of memory, addressed by offset. 0 is no name. Adding a name moves
 * the block. The caller locks. */
#pragma once

#include <glib.h>
#include <limits.h>

typedef struct {
  guint32 next;
  guint32 parent;
  char text[];
} StokerName;

/* Starts zeroed. */
typedef struct {
  guint64 *cells;
  guint32 end, capacity;
  guint32 free_by_size[(sizeof (StokerName) + NAME_MAX) / sizeof (guint64) + 2];
} StokerNameArena;

static inline StokerName *
stoker_name_at (const StokerNameArena *arena, guint32 name)
{
  return (StokerName *)(arena->cells + name);
}

/* @text has at most NAME_MAX bytes. */
guint32 stoker_name_add (StokerNameArena *arena, guint32 parent, const char *text, guint32 next);
void stoker_name_remove (StokerNameArena *arena, guint32 name);
