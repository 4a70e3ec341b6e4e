/* Chains of (parent, name) in one block of memory, addressed by offset. 0 is no name. Adding a name moves
 * the block. The block is a region, and a kill can leak a name but not damage one. The caller locks. */
#pragma once

#include "daemon/state/region.h"

#include <limits.h>

typedef struct {
  guint32 next;
  guint32 parent;
  char text[];
} StokerName;

typedef struct {
  StokerRegion region;
} StokerNameArena;

void stoker_name_arena_open (StokerNameArena *arena);

static inline StokerName *
stoker_name_at (const StokerNameArena *arena, guint32 name)
{
  return (StokerName *)(arena->region.bytes + name * sizeof (guint64));
}

/* @text has at most NAME_MAX bytes. */
guint32 stoker_name_add (StokerNameArena *arena, guint32 parent, const char *text, guint32 next);
void stoker_name_remove (StokerNameArena *arena, guint32 name);
