/* The memfd is a row of equal blocks. Each is cut into slots of one size, which its head gives. */
#include "daemon/fuse/slots.h"

#include "daemon/state/fdstore.h"
#include "daemon/state/region.h"

#include <sys/mman.h>
#include <sys/stat.h>

#define STORED_SLOTS "requests"
#define SMALLEST_SLOT 256
#define SIZES 12 /* each is twice the one before, but for the last, which is a whole block */

typedef struct {
  guint32 first, slot_size; /* 0 in a block that is not ready */
} BlockHead;

typedef struct {
  pthread_mutex_t lock; /* guards free; taken before the file's */
  GPtrArray *free;
} FreeList;

typedef struct {
  guint64 key;
  guint8 *bytes;
  gsize size, block_size;
} Inherited;

/* Set before there are workers. */
static gsize page_size, block_size;
static GArray *inherited;
static FreeList lists[SIZES];

static pthread_mutex_t file_lock; /* guards the next two */
static int file = -1;
static gsize file_size;

static void
inherit (const StokerStoredFd *stored)
{
  stoker_autofd int fd = (int)stored->fd;
  struct stat st = { 0 };
  fstat (fd, &st);
  Inherited old = { stored->key, NULL, st.st_size, stored->facts[0] };
  if (old.size && (old.bytes = mmap (NULL, old.size, PROT_READ, MAP_SHARED, fd, 0)) == MAP_FAILED)
    g_error ("out of memory");
  g_array_append_val (inherited, old);
}

void
stoker_slots_open (gsize largest_write)
{
  page_size = sysconf (_SC_PAGESIZE);
  block_size = page_size + stoker_round_up (largest_write, page_size);
  for (guint i = 0; i < SIZES; i++)
    lists[i].free = g_ptr_array_new ();

  g_autoptr (GArray) stored = stoker_fdstore_take (STORED_SLOTS);
  inherited = g_array_new (FALSE, FALSE, sizeof (Inherited));
  for (guint i = 0; i < stored->len; i++)
    inherit (&g_array_index (stored, StokerStoredFd, i));

  file = memfd_create (STORED_SLOTS, MFD_CLOEXEC);
  if (file < 0
      || !stoker_fdstore_put (STORED_SLOTS, stoker_fdstore_new_key (), file, &(guint64){ block_size }, 1)) {
    stoker_region_give_up ();
    stoker_close (&file);
  }
}

/* Sizes */

static gsize
offset_of_largest (void)
{
  return page_size - sizeof (StokerSlot) - sizeof (struct fuse_write_in);
}

static gsize
slot_size_of (guint list)
{
  return list == SIZES - 1 ? block_size - offset_of_largest () : (gsize)SMALLEST_SLOT << list;
}

gsize
stoker_slots_read_size (void)
{
  return slot_size_of (SIZES - 1) - offsetof (StokerSlot, request);
}

static guint
list_for (const StokerSlot *slot)
{
  guint list = 0;
  while (list < SIZES - 1 && slot_size_of (list) < offsetof (StokerSlot, request) + slot->request.len)
    list++;
  return slot_size_of (list) > block_size / 2 ? SIZES - 1 : list;
}

gboolean
stoker_slot_is_large (const StokerSlot *slot)
{
  return list_for (slot) == SIZES - 1;
}

/* Taking and giving back */

static guint8 *
add_block (void)
{
  STOKER_LOCK_GUARD (&file_lock);
  if (file >= 0 && ftruncate (file, (off_t)(file_size + block_size)) != 0) {
    stoker_region_give_up ();
    stoker_close (&file);
  }
  guint8 *block = mmap (NULL, block_size, PROT_READ | PROT_WRITE, MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0),
                        file, file < 0 ? 0 : (off_t)file_size);
  if (block == MAP_FAILED)
    g_error ("out of memory");
  file_size += block_size;
  return block;
}

static StokerSlot *
take (guint list)
{
  GPtrArray *free = lists[list].free;
  STOKER_LOCK_GUARD (&lists[list].lock);
  if (!free->len) {
    guint8 *block = add_block ();
    BlockHead head = { list == SIZES - 1 ? offset_of_largest () : SMALLEST_SLOT, slot_size_of (list) };
    memcpy (block, &head, sizeof head);
    for (gsize i = (block_size - head.first) / head.slot_size; i-- > 0;)
      g_ptr_array_add (free, block + head.first + i * head.slot_size);
  }
  return g_ptr_array_steal_index_fast (free, free->len - 1);
}

/* A dying process gets no new pages, and the kernel fails a request that it cannot copy out. */
StokerSlot *
stoker_slot_new (void)
{
  volatile guint8 *slot = (guint8 *)take (SIZES - 1);
  for (gsize at = slot_size_of (SIZES - 1) - 1; at >= page_size; at -= page_size)
    slot[at] = 0;
  return (StokerSlot *)slot;
}

StokerSlot *
stoker_slot_copy (const StokerSlot *slot)
{
  StokerSlot *copy = take (list_for (slot));
  struct fuse_in_header header = slot->request;
  header.unique = 0;
  copy->request = header;
  memcpy (copy + 1, slot + 1, header.len - sizeof header);
  copy->begun = slot->request.unique;
  STOKER_IN_ORDER ();
  copy->request.unique = slot->request.unique;
  return copy;
}

void
stoker_slot_free (StokerSlot *slot)
{
  FreeList *list = &lists[list_for (slot)];
  slot->request.unique = 0;
  STOKER_LOCK_GUARD (&list->lock);
  g_ptr_array_add (list->free, slot);
}

void
stoker_slots_trim (void)
{
  for (guint list = 0; list < SIZES; list++) {
    STOKER_LOCK_GUARD (&lists[list].lock);
    for (guint i = 0; slot_size_of (list) >= 2 * page_size && i < lists[list].free->len; i++) {
      guint8 *slot = lists[list].free->pdata[i];
      gsize skipped = page_size - (gsize)slot % page_size;
      madvise (slot + skipped, (slot_size_of (list) - skipped) / page_size * page_size, MADV_REMOVE);
    }
  }
}

/* Earlier processes */

static int
compare_numbers (const void *a, const void *b)
{
  guint64 first = (*(StokerSlot *const *)a)->request.unique,
          second = (*(StokerSlot *const *)b)->request.unique;
  return (first > second) - (first < second);
}

GPtrArray *
stoker_slots_inherited (void)
{
  GPtrArray *slots = g_ptr_array_new ();
  for (guint i = 0; i < inherited->len; i++) {
    const Inherited *old = &g_array_index (inherited, Inherited, i);
    for (gsize block = 0; block + old->block_size <= old->size; block += old->block_size) {
      const BlockHead *head = (const BlockHead *)(old->bytes + block);
      for (gsize at = head->first; at && head->slot_size && at + head->slot_size <= old->block_size;
           at += head->slot_size)
        if (((const StokerSlot *)(old->bytes + block + at))->request.unique)
          g_ptr_array_add (slots, old->bytes + block + at);
    }
  }
  g_ptr_array_sort (slots, compare_numbers);
  return slots;
}

void
stoker_slots_drop_inherited (void)
{
  for (guint i = 0; i < inherited->len; i++) {
    const Inherited *old = &g_array_index (inherited, Inherited, i);
    stoker_fdstore_drop (STORED_SLOTS, old->key);
    if (old->size)
      munmap (old->bytes, old->size);
  }
  g_array_set_size (inherited, 0);
}
