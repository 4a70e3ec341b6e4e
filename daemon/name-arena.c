#include "daemon/name-arena.h"

#include "lib/base/base.h"

static guint32
cells_for (const char *text)
{
  return stoker_div_up (sizeof (StokerName) + strlen (text) + 1, sizeof (guint64));
}

guint32
stoker_name_add (StokerNameArena *arena, guint32 parent, const char *text, guint32 next)
{
  guint32 cells = cells_for (text);
  g_assert (cells < G_N_ELEMENTS (arena->free_by_size));
  guint32 name = arena->free_by_size[cells];
  if (name) {
    arena->free_by_size[cells] = stoker_name_at (arena, name)->next;
  } else {
    name = MAX (arena->end, 1);
    arena->end = name + cells;
    if (arena->end > arena->capacity) {
      g_assert (arena->end <= G_MAXUINT32 / 2);
      arena->capacity = 2 * arena->end;
      arena->cells = g_renew (guint64, arena->cells, arena->capacity);
    }
  }
  StokerName *record = stoker_name_at (arena, name);
  record->next = next;
  record->parent = parent;
  memcpy (record->text, text, strlen (text) + 1);
  return name;
}

void
stoker_name_remove (StokerNameArena *arena, guint32 name)
{
  guint32 *free_list = &arena->free_by_size[cells_for (stoker_name_at (arena, name)->text)];
  stoker_name_at (arena, name)->next = *free_list;
  *free_list = name;
}
