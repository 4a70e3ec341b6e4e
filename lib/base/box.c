#include "lib/base/box.h"

#include <stdatomic.h>
#include <stddef.h>

typedef union {
  atomic_uint refs;
  max_align_t alignment;
} Head;

void *
stoker_box_alloc (gsize size)
{
  Head *head = g_malloc0 (sizeof *head + size);
  head->refs = 1;
  return head + 1;
}

void *
stoker_box_acquire (void *box)
{
  ((Head *)box - 1)->refs++;
  return box;
}

gboolean
stoker_box_is_shared (const void *box)
{
  return ((const Head *)box - 1)->refs > 1;
}

void
stoker_box_release (void *box, GDestroyNotify clear)
{
  Head *head = (Head *)box - 1;
  if (--head->refs > 0)
    return;
  if (clear)
    clear (box);
  g_free (head);
}

gboolean
stoker_box_is_sole (const void *box)
{
  return ((const Head *)box - 1)->refs == 1;
}
