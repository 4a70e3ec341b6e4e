#include "daemon/state/region.h"

#include "daemon/state/fdstore.h"

#include <sys/mman.h>
#include <sys/stat.h>

#define FIRST_SIZE (64 * STOKER_KIB)

void
stoker_region_give_up (void)
{
  g_warning ("cannot keep the mount's tables in shared memory (%s); it will not survive a crash",
             g_strerror (errno));
  stoker_shared_status ()->last_life = TRUE;
}

/* `ulimit -f` holds for a memfd too. The mount then goes on in private memory. */
static void
leave_memfd (StokerRegion *region, gsize size)
{
  stoker_region_give_up ();
  guint8 *private = mmap (NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (private == MAP_FAILED)
    g_error ("out of memory");
  if (region->bytes) {
    memcpy (private, region->bytes, region->size);
    munmap (region->bytes, region->size);
  }
  stoker_close (&region->fd);
  *region = (StokerRegion){ private, size, -1 };
}

static void
map (StokerRegion *region, gsize size)
{
  region->bytes = region->bytes ? mremap (region->bytes, region->size, size, MREMAP_MAYMOVE)
                                : mmap (NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, region->fd, 0);
  if (region->bytes == MAP_FAILED)
    g_error ("out of memory");
  region->size = size;
}

void
stoker_region_reserve (StokerRegion *region, gsize size)
{
  if (size <= region->size)
    return;
  size = stoker_round_up (MAX (size, 2 * region->size), FIRST_SIZE);
  if (region->fd >= 0 && ftruncate (region->fd, (off_t)size) != 0)
    leave_memfd (region, size);
  else
    map (region, size);
}

void
stoker_region_release (StokerRegion *region, gsize start, gsize end)
{
  gsize page = sysconf (_SC_PAGESIZE);
  start = stoker_round_up (start, page);
  end -= end % page;
  if (start < end)
    madvise (region->bytes + start, end - start, region->fd >= 0 ? MADV_REMOVE : MADV_DONTNEED);
}

void
stoker_region_open (StokerRegion *region, const char *name, guint32 format)
{
  struct stat st;
  StokerStoredFd stored = stoker_fdstore_take_one (name);
  *region = (StokerRegion){ .fd = (int)stored.fd };
  if (region->fd >= 0) {
    if (stored.facts[0] != format || fstat (region->fd, &st) != 0)
      stoker_exit_unfit ("this release keeps its tables in another format, and needs a new mount");
    map (region, st.st_size);
    return;
  }
  region->fd = memfd_create (name, MFD_CLOEXEC);
  if (region->fd >= 0 && ftruncate (region->fd, FIRST_SIZE) == 0
      && stoker_fdstore_put (name, 0, region->fd, &(guint64){ format }, 1))
    map (region, FIRST_SIZE);
  else
    leave_memfd (region, FIRST_SIZE);
}

/* A table never uses slot 0, so its end is noted there. */
static guint32 *
noted_end (const StokerRegion *region)
{
  return (guint32 *)region->bytes;
}

static void
lend (const StokerRegion *region, StokerTable *table)
{
  table->records = region->bytes;
  table->capacity = MIN (region->size / table->record_size, G_MAXUINT32);
}

void
stoker_region_open_table (StokerRegion *region, const char *name, guint32 format, StokerTable *table,
                          guint32 record_size, guint64 (*hash) (const void *record))
{
  stoker_region_open (region, name, format << 16 | record_size);
  stoker_table_init (table, record_size, hash);
  g_free (table->records);
  lend (region, table);
  table->end = MAX (*noted_end (region), 1);

  /* Enough from the start, so that millions of records are linked only once. */
  while (hash && table->bucket_count < table->end)
    table->bucket_count *= 2;
  g_free (table->buckets);
  table->buckets = g_new0 (guint32, table->bucket_count);
}

guint32
stoker_region_take_slot (StokerRegion *region, StokerTable *table)
{
  stoker_region_reserve (region, ((gsize)table->end + 1) * table->record_size);
  lend (region, table);
  guint32 slot = stoker_table_take (table);
  *noted_end (region) = table->end;
  STOKER_IN_ORDER ();
  return slot;
}
