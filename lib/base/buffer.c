#include "lib/base/buffer.h"

#include <sched.h>
#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

enum { CELLS = 64, SPARE_CELLS = 4 };
#define SLAB_SIZE STOKER_LARGEST_BUFFER
#define CELL_SIZE (SLAB_SIZE / CELLS)
#define MAPPING_SIZE (2 * SLAB_SIZE + STOKER_BLOCK)

/* A slab is aligned to its size, and this follows it, so that a buffer leads here without a search. */
typedef struct {
  guint8 *mapping;
  guint index;             /* in slabs; guarded by the lock, like used */
  guint64 used;            /* a bit for each cell */
  guint8 lengths[CELLS];   /* of the buffer that starts at each cell */
  atomic_uint refs[CELLS]; /* likewise */
} Slab;

static pthread_mutex_t lock; /* innermost; guards both arrays */
static GPtrArray *slabs;     /* the oldest first, and so the fullest */
static GByteArray *bounds;   /* for each slab, a count of cells that no free run there exceeds */
/* The small buffer that was last freed on each processor, which the next read there takes without the lock.
 */
static struct {
  _Alignas(64) StokerBuffer *_Atomic buffer;
} spares[64];

static guint64
run_of (guint count)
{
  return count == CELLS ? G_MAXUINT64 : ((guint64)1 << count) - 1;
}

static guint8 *
start_of (Slab *slab)
{
  return (guint8 *)slab - SLAB_SIZE;
}

static Slab *
slab_of (const StokerBuffer *buffer)
{
  return (Slab *)(buffer - (gsize)buffer % SLAB_SIZE + SLAB_SIZE);
}

static guint
cell_of (const StokerBuffer *buffer)
{
  return (gsize)buffer % SLAB_SIZE / CELL_SIZE;
}

static void
add_slab_locked (void)
{
  guint8 *mapping = mmap (NULL, MAPPING_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED)
    g_error ("cannot allocate buffers: %s", g_strerror (errno));
  Slab *slab = slab_of (mapping + SLAB_SIZE - 1);
  madvise (mapping, MAPPING_SIZE, MADV_NOHUGEPAGE); /* or the Slab would take a huge page too */
  madvise (start_of (slab), SLAB_SIZE, MADV_HUGEPAGE);
  ASAN_POISON_MEMORY_REGION (start_of (slab), SLAB_SIZE);
  slab->mapping = mapping;
  slab->index = slabs->len;
  g_ptr_array_add (slabs, slab);
  g_byte_array_append (bounds, &(guint8){ CELLS }, 1);
}

static StokerBuffer *
cut (guint count)
{
  STOKER_LOCK_GUARD (&lock);
  if (!slabs) {
    slabs = g_ptr_array_new ();
    bounds = g_byte_array_new ();
  }
  for (guint index = 0;; index++) {
    if (index == slabs->len)
      add_slab_locked ();
    if (bounds->data[index] < count)
      continue;
    Slab *slab = slabs->pdata[index];
    guint64 starts = ~slab->used;
    for (guint i = 1; i < count && starts; i++)
      starts &= ~slab->used >> i;
    if (!starts) {
      bounds->data[index] = count - 1;
      continue;
    }

    guint first = __builtin_ctzll (starts);
    slab->used |= run_of (count) << first;
    slab->lengths[first] = count;
    return start_of (slab) + first * CELL_SIZE;
  }
}

/* @buffer may be NULL. */
static void
give_back (StokerBuffer *buffer)
{
  if (!buffer)
    return;
  Slab *slab = slab_of (buffer);
  STOKER_LOCK_GUARD (&lock);
  slab->used &= ~(run_of (slab->lengths[cell_of (buffer)]) << cell_of (buffer));
  bounds->data[slab->index] = CELLS;
}

static StokerBuffer *
swap_spare (StokerBuffer *buffer)
{
  return atomic_exchange (&spares[(guint)sched_getcpu () % G_N_ELEMENTS (spares)].buffer, buffer);
}

StokerBuffer *
stoker_buffer_new (gsize size)
{
  guint count = stoker_div_up (MAX (size, 1), CELL_SIZE);
  g_assert (count <= CELLS);
  StokerBuffer *buffer = count <= SPARE_CELLS ? swap_spare (NULL) : NULL;
  if (!buffer || stoker_buffer_capacity (buffer) != count * CELL_SIZE) {
    give_back (buffer);
    buffer = cut (count);
  }
  slab_of (buffer)->refs[cell_of (buffer)] = 1;
  ASAN_UNPOISON_MEMORY_REGION (buffer, stoker_round_up (size, STOKER_BLOCK));
  return buffer;
}

StokerBuffer *
stoker_buffer_ref (StokerBuffer *buffer)
{
  slab_of (buffer)->refs[cell_of (buffer)]++;
  return buffer;
}

gsize
stoker_buffer_capacity (const StokerBuffer *buffer)
{
  return slab_of (buffer)->lengths[cell_of (buffer)] * CELL_SIZE;
}

void
stoker_buffer_free (StokerBuffer *buffer)
{
  if (!buffer)
    return;
  Slab *slab = slab_of (buffer);
  guint first = cell_of (buffer);
  if (--slab->refs[first] > 0)
    return;
  ASAN_POISON_MEMORY_REGION (buffer, slab->lengths[first] * CELL_SIZE);
  give_back (slab->lengths[first] <= SPARE_CELLS ? swap_spare (buffer) : buffer);
}

void
stoker_buffers_trim (void)
{
  for (gsize i = 0; i < G_N_ELEMENTS (spares); i++)
    give_back (atomic_exchange (&spares[i].buffer, NULL));
  STOKER_LOCK_GUARD (&lock);
  if (!slabs)
    return;
  guint count = 0;
  for (guint index = 0; index < slabs->len; index++) {
    Slab *slab = slabs->pdata[index];
    if (slab->used) {
      slab->index = count;
      slabs->pdata[count] = slab;
      bounds->data[count++] = bounds->data[index];
    } else {
      ASAN_UNPOISON_MEMORY_REGION (start_of (slab), SLAB_SIZE);
      munmap (slab->mapping, MAPPING_SIZE);
    }
  }
  g_ptr_array_set_size (slabs, (int)count);
  g_byte_array_set_size (bounds, count);
}
