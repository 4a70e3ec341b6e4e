#include "daemon/views/pages.h"

#include <sys/mman.h>

#define PAGES_A_WINDOW (STOKER_PAGE_WINDOW / STOKER_PAGE)

typedef struct {
  guint64 offset;
  guint8 is_written[PAGES_A_WINDOW];
} Window;

struct StokerPages {
  int fd;
  guint64 marks_at;
  guint64 count;
  GHashTable *windows; /* offset -> Window */
};

int
stoker_scratch_file (StokerVfs *vfs)
{
  StokerCacheDir *dir = stoker_cache_settings (vfs->cache)->dir;
  int fd = dir ? open (stoker_cache_dir_path (dir), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR) : -1;
  return fd >= 0 ? fd : stoker_result (memfd_create ("view", MFD_CLOEXEC));
}

static guint
hash_window (const void *offset)
{
  return (guint)(*(const guint64 *)offset / STOKER_PAGE_WINDOW);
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
  if (ftruncate (pages->fd, STOKER_PAGE) != 0)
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

static void
mark (StokerPages *pages, guint64 page)
{
  Window *window = window_at (pages, page * STOKER_PAGE);
  if (!window) {
    window = g_new0 (Window, 1);
    window->offset = page / PAGES_A_WINDOW * STOKER_PAGE_WINDOW;
    g_hash_table_add (pages->windows, window);
  }
  pages->count += !window->is_written[page % PAGES_A_WINDOW];
  window->is_written[page % PAGES_A_WINDOW] = TRUE;
}

static gboolean
read_marks (StokerPages *pages)
{
  guint8 marks[STOKER_PAGE];
  ssize_t got = 0;
  for (guint64 page = 0;
       (got = stoker_pread_full (pages->fd, marks, sizeof marks, pages->marks_at + page)) > 0; page += got)
    for (ssize_t i = 0; i < got; i++)
      if (marks[i])
        mark (pages, page + i);
  return got == 0;
}

StokerPages *
stoker_pages_new (int fd, guint64 view_size)
{
  StokerPages *pages = g_new (StokerPages, 1);
  *pages = (StokerPages){ .fd = fd,
                          .marks_at = stoker_round_up (view_size, STOKER_PAGE),
                          .windows = g_hash_table_new_full (hash_window, g_int64_equal, NULL, g_free) };
  if (!read_marks (pages))
    g_clear_pointer (&pages, stoker_pages_free);
  return pages;
}

int
stoker_pages_fd (const StokerPages *pages)
{
  return pages->fd;
}

int
stoker_pages_write (StokerPages *pages, guint64 offset, const void *data, gsize size)
{
  guint64 first = offset / STOKER_PAGE, count = stoker_div_up (offset + size, STOKER_PAGE) - first;
  ssize_t result = stoker_pwrite_full (pages->fd, data, size, offset);
  if (result >= 0 && !stoker_pages_cover (pages, offset, size)) {
    g_autofree guint8 *marks = memset (g_malloc (count), TRUE, count);
    result = stoker_pwrite_full (pages->fd, marks, count, pages->marks_at + first);
  }
  for (guint64 page = first; result >= 0 && page < first + count; page++)
    mark (pages, page);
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
