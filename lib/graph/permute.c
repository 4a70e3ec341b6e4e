#include "lib/graph/permute.h"
#include "lib/graph/large.h"

#include <fcntl.h>
#include <sys/mman.h>

#define READ_SIZE (256 * STOKER_KIB)
#define MAX_READINGS 3

typedef struct {
  guint32 first, end;
} Stretch;

typedef struct {
  const StokerGraphArray *array;
  guint32 count;
  gsize row_size;
  guint32 window_rows;
  guint32 n_windows;
  guint32 piece_rows;
  guint8 *window;
  gsize mapped;
  guint8 *piece;

  /* These describe the temporary file, once there is one. */
  guint32 *positions; /* of each input row in the output */
  Stretch *stretches; /* of the input, for each window */
  int temp_fd;
  const char *temp_directory;
} Permutation;

static void
permutation_clear (Permutation *self)
{
  if (self->window)
    munmap (self->window, self->mapped);
  g_free (self->piece);
  g_free (self->positions);
  g_free (self->stretches);
  stoker_close (&self->temp_fd);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Permutation, permutation_clear)

static gboolean
fail_on_temp_file (const Permutation *self, int errnum, GError **error)
{
  return stoker_fail_errno (error, self->temp_directory,
                            "cannot hold rows that do not fit in memory (set TMPDIR, or raise the budget)",
                            errnum);
}

/* The default is not /tmp, which is often memory itself. */
static gboolean
open_temp_file (Permutation *self, GError **error)
{
  const char *directory = g_getenv ("TMPDIR");
  self->temp_directory = directory && *directory ? directory : "/var/tmp";
  g_autofree char *path = g_build_filename (self->temp_directory, "stoker-rows-XXXXXX", NULL);
  self->temp_fd = g_mkstemp_full (path, O_RDWR | O_CLOEXEC, 0600);
  if (self->temp_fd < 0)
    return fail_on_temp_file (self, errno, error);
  unlink (path);
  return TRUE;
}

static gboolean
read_rows (const Permutation *self, guint32 first, guint32 count, void *buffer, GError **error)
{
  gsize size = count * self->row_size;
  if (self->temp_fd < 0)
    return stoker_graph_array_read (self->array, first * self->row_size, size, buffer, error);
  ssize_t got = stoker_pread_full (self->temp_fd, buffer, size, first * self->row_size);
  return got == (ssize_t)size || fail_on_temp_file (self, got < 0 ? (int)got : EIO, error);
}

/* The grouping pass. The window's memory holds a batch of input rows, sorted by the window that they are for.
 */
typedef struct {
  guint32 *positions; /* of the temporary file's rows */
  guint32 *written;   /* by window: its rows in the file */
  guint32 *cursors;   /* by window: its next row in the batch; 0 between batches */
  GArray *touched;    /* the windows that have rows in the batch */
} Grouping;

static void
plan_batch (const Permutation *self, Grouping *grouping, guint32 first, guint32 end)
{
  g_array_set_size (grouping->touched, 0);
  for (guint32 row = first; row < end; row++) {
    guint32 window = self->positions[row] / self->window_rows;
    grouping->positions[window * self->window_rows + grouping->written[window]++] = self->positions[row];
    if (!grouping->cursors[window]++)
      g_array_append_val (grouping->touched, window);
  }
  for (guint32 i = 0, start = 0; i < grouping->touched->len; i++) {
    guint32 *cursor = &grouping->cursors[g_array_index (grouping->touched, guint32, i)];
    guint32 length = *cursor;
    *cursor = start;
    start += length;
  }
}

static gboolean
write_out_batch (const Permutation *self, Grouping *grouping, guint32 first, guint32 end, GError **error)
{
  gsize size = self->row_size;
  plan_batch (self, grouping, first, end);
  for (guint32 count = 0; first < end; first += count) {
    count = MIN (self->piece_rows, end - first);
    if (!stoker_graph_array_read (self->array, first * size, count * size, self->piece, error))
      return FALSE;
    for (guint32 i = 0; i < count; i++)
      stoker_graph_copy_row (self->window
                                 + grouping->cursors[self->positions[first + i] / self->window_rows]++ * size,
                             self->piece + i * size, size);
  }

  for (guint32 i = 0, start = 0; i < grouping->touched->len; i++) {
    guint32 window = g_array_index (grouping->touched, guint32, i);
    guint32 length = grouping->cursors[window] - start;
    guint64 row = window * self->window_rows + grouping->written[window] - length;
    ssize_t result =
        stoker_pwrite_full (self->temp_fd, self->window + start * size, length * size, row * size);
    if (result < 0)
      return fail_on_temp_file (self, (int)result, error);
    grouping->cursors[window] = 0;
    start += length;
  }
  return TRUE;
}

static gboolean
group_by_window (Permutation *self, GError **error)
{
  g_autofree guint32 *positions = stoker_graph_large_new (guint32, self->count);
  g_autofree guint32 *written = g_new0 (guint32, self->n_windows);
  g_autofree guint32 *cursors = g_new0 (guint32, self->n_windows);
  g_autoptr (GArray) touched = g_array_new (FALSE, FALSE, sizeof (guint32));
  Grouping grouping = { positions, written, cursors, touched };
  if (!open_temp_file (self, error))
    return FALSE;
  for (guint32 window = 0; window < self->n_windows; window++) {
    guint32 first = window * self->window_rows;
    self->stretches[window] = (Stretch){ first, MIN (first + self->window_rows, self->count) };
    if (!write_out_batch (self, &grouping, first, self->stretches[window].end, error))
      return FALSE;
  }
  g_free (self->positions);
  self->positions = g_steal_pointer (&positions);
  return TRUE;
}

/* Returns the number of rows that all windows together would read. */
static guint64
find_stretches (Permutation *self, const guint32 *rows)
{
  guint64 total = 0;
  for (guint32 window = 0, at = 0; window < self->n_windows; window++) {
    Stretch stretch = { G_MAXUINT32, 0 };
    for (guint32 end = MIN (at + self->window_rows, self->count); at < end; at++) {
      self->positions[rows[at]] = at;
      stretch = (Stretch){ MIN (stretch.first, rows[at]), MAX (stretch.end, rows[at] + 1) };
    }
    self->stretches[window] = stretch;
    total += stretch.end - stretch.first;
  }
  return total;
}

static gboolean
fill_window (const Permutation *self, guint32 window, GError **error)
{
  const Stretch *stretch = &self->stretches[window];
  gsize size = self->row_size;
  for (guint32 first = stretch->first, count = 0; first < stretch->end; first += count) {
    count = MIN (self->piece_rows, stretch->end - first);
    if (!read_rows (self, first, count, self->piece, error))
      return FALSE;
    for (guint32 i = 0; i < count; i++) {
      guint32 place = self->positions[first + i] - window * self->window_rows;
      if (place < self->window_rows)
        stoker_graph_copy_row (self->window + place * size, self->piece + i * size, size);
    }
  }
  return TRUE;
}

/* The window is mapped, so that it goes back to the system at once and may have huge pages. */
static gboolean
allocate (Permutation *self, guint64 budget, GError **error)
{
  guint64 rows = budget / self->row_size;
  self->piece_rows = MAX (MIN (READ_SIZE / self->row_size, rows / 4), 1);
  self->n_windows = stoker_div_up (self->count, MAX (rows - self->piece_rows, 1));
  self->window_rows = stoker_div_up (self->count, self->n_windows);
  self->piece = g_malloc (self->piece_rows * self->row_size);
  self->positions = stoker_graph_large_new (guint32, self->count);
  self->stretches = g_new0 (Stretch, self->n_windows);

  self->mapped = self->window_rows * self->row_size;
  void *window = mmap (NULL, self->mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (window == MAP_FAILED)
    return stoker_fail_errno (error, self->array->origin, "cannot get the memory that the budget allows",
                              errno);
  madvise (window, self->mapped, MADV_HUGEPAGE);
  self->window = window;
  return TRUE;
}

gboolean
stoker_graph_permute (const StokerGraphArray *array, const guint32 *rows, guint64 budget, StokerRowSink sink,
                      void *data, GError **error)
{
  g_auto (Permutation) self = { .array = array,
                                .count = stoker_graph_array_rows (array),
                                .row_size = stoker_tensor_row_bytes (&array->tensor),
                                .temp_fd = -1 };
  if (!self.count)
    return TRUE;
  if (!allocate (&self, budget, error))
    return FALSE;
  if (find_stretches (&self, rows) > (guint64)MAX_READINGS * self.count && !group_by_window (&self, error))
    return FALSE;
  for (guint32 window = 0; window < self.n_windows; window++)
    if (!fill_window (&self, window, error)
        || !sink (self.window, MIN (self.window_rows, self.count - window * self.window_rows), data, error))
      return FALSE;
  return TRUE;
}
