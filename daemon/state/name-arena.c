#include "daemon/state/name-arena.h"

#include "lib/base/base.h"

enum { FORMAT = 1 };

typedef struct {
  guint32 end;
  guint32 free_by_size[(sizeof (StokerName) + NAME_MAX) / sizeof (guint64) + 2];
} Header;

static Header *
header_of (const StokerNameArena *arena)
{
  return (Header *)arena->region.bytes;
}

void
stoker_name_arena_open (StokerNameArena *arena)
{
  stoker_region_open (&arena->region, "names", FORMAT);
  if (!header_of (arena)->end)
    header_of (arena)->end = stoker_div_up (sizeof (Header), sizeof (guint64));
}

static guint32
cells_for (const char *text)
{
  return stoker_div_up (sizeof (StokerName) + strlen (text) + 1, sizeof (guint64));
}

guint32
stoker_name_add (StokerNameArena *arena, guint32 parent, const char *text, guint32 next)
{
  guint32 cells = cells_for (text);
  g_assert (cells < G_N_ELEMENTS (header_of (arena)->free_by_size));
  guint32 name = header_of (arena)->free_by_size[cells];
  if (name) {
    header_of (arena)->free_by_size[cells] = stoker_name_at (arena, name)->next;
  } else {
    name = header_of (arena)->end;
    g_assert (name <= G_MAXUINT32 / 2);
    stoker_region_reserve (&arena->region, (name + cells) * sizeof (guint64));
    header_of (arena)->end = name + cells;
  }
  STOKER_IN_ORDER ();
  StokerName *record = stoker_name_at (arena, name);
  record->next = next;
  record->parent = parent;
  memcpy (record->text, text, strlen (text) + 1);
  STOKER_IN_ORDER ();
  return name;
}

void
stoker_name_remove (StokerNameArena *arena, guint32 name)
{
  guint32 *free_list = &header_of (arena)->free_by_size[cells_for (stoker_name_at (arena, name)->text)];
  STOKER_IN_ORDER ();
  stoker_name_at (arena, name)->next = *free_list;
  STOKER_IN_ORDER ();
  *free_list = name;
}
