#include "daemon/views/pages.h"

#include <sys/mman.h>

#define PAGES_A_WINDOW (STOKER_PAGE_WINDOW / STOKER_PAGE)

typedef struct {
  guint64 offset;
  guint8 is_written[PAGES_A_WINDOW];
} Window;

struct StokerPages {
  int fd;
  guint64 count;
  GHashTable *windows; /* offset -> Window */
};

int
stoker_scratch_file (StokerDaemon *daemon)
{
  StokerCacheDir *dir = daemon->cache->settings.dir;
  int fd = dir ? open (stoker_cache_dir_path (dir), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR) : -1;
  return fd >= 0 ? fd : stoker_result (memfd_create ("view", MFD_CLOEXEC));
}

static guint
hash_window (const void *offset)
{
  return (guint)(*(const guint64 *)offset / STOKER_PAGE_WINDOW);
}

StokerPages *
stoker_pages_new (int fd)
{
  StokerPages *pages = g_new (StokerPages, 1);
  *pages =
      (StokerPages){ .fd = fd, .windows = g_hash_table_new_full (hash_window, g_int64_equal, NULL, g_free) };
  return pages;
}

void
stoker_pages_free (StokerPages *pages)
{
  stoker_close (&pages->fd);
  g_hash_table_unref (pages->windows);
  g_free (pages);
}

void
stoker_pages_clear (StokerPages *pages)
{
  g_hash_table_remove_all (pages->windows);
  pages->count = 0;
  if (ftruncate (pages->fd, 0) != 0)
    g_debug ("cannot give back the room of a view's pages: %s", g_strerror (errno));
}

guint64
stoker_pages_count (const StokerPages *pages)
{
  return pages->count;
}

static Window *
window_at (const StokerPages *pages, guint64 offset)
{
  offset -= offset % STOKER_PAGE_WINDOW;
  return g_hash_table_lookup (pages->windows, &offset);
}

static gboolean
is_written (const StokerPages *pages, guint64 offset)
{
  const Window *window = window_at (pages, offset);
  return window && window->is_written[offset / STOKER_PAGE % PAGES_A_WINDOW];
}

static guint64
next_page (guint64 offset)
{
  return offset - offset % STOKER_PAGE + STOKER_PAGE;
}

guint64
stoker_pages_next_run (const StokerPages *pages, guint64 *offset, guint64 end)
{
  while (*offset < end && !is_written (pages, *offset))
    *offset = next_page (*offset);
  guint64 stop = *offset;
  while (stop < end && is_written (pages, stop))
    stop = next_page (stop);
  return *offset < end ? MIN (stop, end) - *offset : 0;
}

gboolean
stoker_pages_cover (const StokerPages *pages, guint64 offset, guint64 size)
{
  return stoker_pages_next_run (pages, &offset, offset + size) == size;
}

int
stoker_pages_write (StokerPages *pages, guint64 offset, const void *data, gsize size)
{
  ssize_t result = stoker_pwrite_full (pages->fd, data, size, offset);
  for (guint64 at = offset; result >= 0 && at < offset + size; at = next_page (at)) {
    Window *window = window_at (pages, at);
    if (!window) {
      window = g_new0 (Window, 1);
      window->offset = at - at % STOKER_PAGE_WINDOW;
      g_hash_table_add (pages->windows, window);
    }
    pages->count += !window->is_written[at / STOKER_PAGE % PAGES_A_WINDOW];
    window->is_written[at / STOKER_PAGE % PAGES_A_WINDOW] = TRUE;
  }
  return (int)MIN (result, 0);
}

int
stoker_pages_overlay (const StokerPages *pages, guint64 offset, gsize size, guint8 *buffer)
{
  guint64 at = offset;
  for (guint64 run = 0; (run = stoker_pages_next_run (pages, &at, offset + size)); at += run)
    if (stoker_pread_full (pages->fd, buffer + (at - offset), run, at) != (ssize_t)run)
      return -EIO;
  return 0;
}

static int
compare_offsets (const void *a, const void *b)
{
  guint64 one = *(const guint64 *)a, other = *(const guint64 *)b;
  return (one > other) - (one < other);
}

GArray *
stoker_pages_windows (const StokerPages *pages)
{
  GArray *offsets = g_array_new (FALSE, FALSE, sizeof (guint64));
  GHashTableIter each;
  g_hash_table_iter_init (&each, pages->windows);
  for (void *offset = NULL; g_hash_table_iter_next (&each, &offset, NULL);)
    g_array_append_vals (offsets, offset, 1);
  g_array_sort (offsets, compare_offsets);
  return offsets;
}
