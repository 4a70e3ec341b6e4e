#include "lib/base/buffer.h"

#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

enum { CELLS = 64 };
#define SLAB_SIZE STOKER_LARGEST_BUFFER
#define CELL_SIZE (SLAB_SIZE / CELLS)
#define HUGE_PAGE (2 * STOKER_MIB)

typedef struct Slab {
  struct Slab *next;
  guint8 *mapping, *start;
  guint64 used;          /* a bit for each cell */
  guint8 lengths[CELLS]; /* of the buffer that starts at each */
} Slab;

static pthread_mutex_t lock; /* innermost; guards the slabs */
static Slab *slabs;          /* the oldest first, and so the fullest */

static guint64
run_of (guint count)
{
  return count == CELLS ? G_MAXUINT64 : ((guint64)1 << count) - 1;
}

static Slab *
new_slab (void)
{
  Slab *slab = g_new0 (Slab, 1);
  slab->mapping =
      mmap (NULL, SLAB_SIZE + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (slab->mapping == MAP_FAILED)
    g_error ("cannot allocate buffers: %s", g_strerror (errno));
  slab->start = slab->mapping + (HUGE_PAGE - (gsize)slab->mapping % HUGE_PAGE) % HUGE_PAGE;
  madvise (slab->start, SLAB_SIZE, MADV_HUGEPAGE);
  ASAN_POISON_MEMORY_REGION (slab->start, SLAB_SIZE);
  return slab;
}

StokerBuffer *
stoker_buffer_new (gsize size)
{
  guint count = stoker_div_up (MAX (size, 1), CELL_SIZE);
  g_assert (count <= CELLS);

  STOKER_LOCK_GUARD (&lock);
  for (Slab **link = &slabs;; link = &(*link)->next) {
    Slab *slab = *link ? *link : (*link = new_slab ());
    guint64 starts = ~slab->used;
    for (guint i = 1; i < count && starts; i++)
      starts &= ~slab->used >> i;
    if (!starts)
      continue;

    guint first = __builtin_ctzll (starts);
    slab->used |= run_of (count) << first;
    slab->lengths[first] = count;
    ASAN_UNPOISON_MEMORY_REGION (slab->start + first * CELL_SIZE, stoker_round_up (size, STOKER_BLOCK));
    return slab->start + first * CELL_SIZE;
  }
}

void
stoker_buffer_free (StokerBuffer *buffer)
{
  if (!buffer)
    return;
  STOKER_LOCK_GUARD (&lock);
  Slab *slab = slabs;
  while ((gsize)buffer - (gsize)slab->start >= SLAB_SIZE)
    slab = slab->next;
  guint first = (buffer - slab->start) / CELL_SIZE;
  ASAN_POISON_MEMORY_REGION (buffer, slab->lengths[first] * CELL_SIZE);
  slab->used &= ~(run_of (slab->lengths[first]) << first);
}

void
stoker_buffers_trim (void)
{
  STOKER_LOCK_GUARD (&lock);
  for (Slab **link = &slabs; *link;) {
    if ((*link)->used) {
      link = &(*link)->next;
      continue;
    }
    g_autofree Slab *slab = *link;
    *link = slab->next;
    ASAN_UNPOISON_MEMORY_REGION (slab->start, SLAB_SIZE);
    munmap (slab->mapping, SLAB_SIZE + HUGE_PAGE);
  }
}
