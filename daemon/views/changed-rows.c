#include "daemon/views/changed-rows.h"

#include "daemon/views/bytes.h"
#include "lib/base/parallel.h"

#include <sys/mman.h>

#define THREADS 16

typedef struct {
  StokerViewFile *file;
  guint64 row_bytes;
  GArray *windows;
  GArray **found; /* for each window, its rows, counted in the view */
  atomic_int result;
} Search;

static StokerCall
call_for (const StokerViewFile *file)
{
  return stoker_source_call (stoker_cache_source (file->place.root->views->vfs->cache), file->draft->creds);
}

static void
add_row (GArray *rows, gint64 row)
{
  if (!rows->len || g_array_index (rows, gint64, rows->len - 1) != row)
    g_array_append_val (rows, row);
}

static int
search_run (const Search *search, guint64 offset, gsize size, GArray *rows)
{
  const StokerViewDraft *draft = search->file->draft;
  StokerCall call = call_for (search->file);
  g_autoptr (StokerBuffer) old = stoker_buffer_new (size), new = stoker_buffer_new (size);
  gboolean compares = !draft->base_is_stale;
  int result =
      compares ? stoker_view_fetch (search->file, draft->base, draft->view, &call, offset, size, old) : 0;
  if (result == 0 && compares)
    result = stoker_pages_overlay (draft->pages, offset, size, new);

  for (gsize at = 0, length = 0; result == 0 && at < size; at += length) {
    guint64 row = (offset + at - STOKER_NPY_HEADER) / search->row_bytes;
    guint64 start = STOKER_NPY_HEADER + row * search->row_bytes;
    length = MIN (start + search->row_bytes - (offset + at), size - at);
    if (!compares || memcmp (old + at, new + at, length) != 0)
      add_row (rows, (gint64)row);
  }
  return result;
}

static gboolean
search_window (gsize index, void *data, GError **error)
{
  Search *search = data;
  const StokerPages *pages = search->file->draft->pages;
  guint64 offset = g_array_index (search->windows, guint64, index);
  guint64 end = MIN (offset + STOKER_PAGE_WINDOW, search->file->size);
  search->found[index] = g_array_new (FALSE, FALSE, sizeof (gint64));
  for (guint64 run = 0; !search->result && (run = stoker_pages_next_run (pages, &offset, end));
       offset += run) {
    int result = search_run (search, offset, run, search->found[index]);
    if (result < 0)
      search->result = result;
  }
  return TRUE;
}

static int
find_numbers (StokerChangedRows *rows, StokerViewFile *file)
{
  g_autoptr (GArray) windows = stoker_pages_windows (file->draft->pages);
  g_autofree GArray **found = g_new0 (GArray *, windows->len);
  Search search = { file, stoker_tensor_row_bytes (rows->tensor), windows, found, 0 };
  stoker_parallel (windows->len, THREADS, search_window, &search, NULL);
  for (guint i = 0; i < windows->len; i++) {
    for (guint j = 0; j < found[i]->len; j++)
      add_row (rows->numbers, g_array_index (found[i], gint64, j) + (gint64)file->draft->first_row);
    g_array_unref (found[i]);
  }
  return search.result;
}

static int
write_all (int fd, const void *data, gsize size, guint64 offset)
{
  gssize written = stoker_pwrite_full (fd, data, size, offset);
  return (int)MIN (written, 0);
}

static int
copy_range (StokerViewFile *file, guint64 offset, guint64 size, int fd, guint64 to)
{
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (MIN (size, STOKER_PAGE_WINDOW));
  int result = 0;
  for (guint64 done = 0; result == 0 && done < size; done += STOKER_PAGE_WINDOW) {
    StokerCall call = call_for (file);
    gsize length = MIN (size - done, STOKER_PAGE_WINDOW);
    result = stoker_view_draft_read (file, &call, offset + done, length, buffer);
    if (result == 0)
      result = write_all (fd, buffer, length, to + done);
  }
  return result;
}

/* The values may be more than fits in memory. */
static int
map_values (StokerChangedRows *rows, int fd, guint64 size)
{
  void *values = mmap (NULL, size, PROT_READ, MAP_SHARED, fd, 0);
  if (values == MAP_FAILED)
    return -errno;
  rows->values = values;
  rows->size = size;
  return 0;
}

static int
gather_values (StokerChangedRows *rows, StokerViewFile *file)
{
  const gint64 *numbers = (gint64 *)rows->numbers->data;
  guint64 row_bytes = stoker_tensor_row_bytes (rows->tensor), count = rows->numbers->len;
  stoker_autofd int fd = stoker_scratch_file (file->place.root->views->vfs);
  int result = MIN (fd, 0);
  for (guint64 first = 0, end = 0; result == 0 && first < count; first = end) {
    while (end < count && numbers[end] - numbers[first] == (gint64)(end - first))
      end++;
    result = copy_range (file, STOKER_NPY_HEADER + (numbers[first] - file->draft->first_row) * row_bytes,
                         (end - first) * row_bytes, fd, first * row_bytes);
  }
  return result < 0 ? result : map_values (rows, fd, count * row_bytes);
}

int
stoker_changed_rows_find (StokerChangedRows *rows, StokerViewFile *file)
{
  guint64 first_row = 0;
  stoker_changed_rows_clear (rows);
  rows->tensor = stoker_view_tensor (file->view, &first_row);
  rows->numbers = g_array_new (FALSE, FALSE, sizeof (gint64));
  int result = find_numbers (rows, file);
  return result == 0 && rows->numbers->len ? gather_values (rows, file) : result;
}

static int
append_pages (GArray *offsets, const StokerPages *pages, guint64 window, int fd)
{
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_PAGE_WINDOW);
  guint64 offset = window;
  for (guint64 run = 0; (run = stoker_pages_next_run (pages, &offset, window + STOKER_PAGE_WINDOW));) {
    int result = stoker_pages_overlay (pages, offset, run, buffer);
    if (result == 0)
      result = write_all (fd, buffer, run, offsets->len * STOKER_PAGE);
    if (result < 0)
      return result;
    for (guint64 end = offset + run; offset < end; offset += STOKER_PAGE)
      g_array_append_val (offsets, offset);
  }
  return 0;
}

int
stoker_changed_rows_take_pages (StokerChangedRows *rows, StokerVfs *vfs, const StokerPages *pages)
{
  stoker_changed_rows_clear (rows);
  rows->numbers = g_array_new (FALSE, FALSE, sizeof (gint64));
  g_autoptr (GArray) windows = stoker_pages_windows (pages);
  stoker_autofd int fd = stoker_scratch_file (vfs);
  int result = MIN (fd, 0);
  for (guint i = 0; result == 0 && i < windows->len; i++)
    result = append_pages (rows->numbers, pages, g_array_index (windows, guint64, i), fd);
  return result < 0 ? result : map_values (rows, fd, rows->numbers->len * STOKER_PAGE);
}

void
stoker_changed_rows_clear (StokerChangedRows *rows)
{
  if (rows->values)
    munmap (rows->values, rows->size);
  g_clear_pointer (&rows->numbers, g_array_unref);
  *rows = (StokerChangedRows){ 0 };
}
