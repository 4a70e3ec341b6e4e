#include "lib/base/box.h"
#include "lib/base/parallel.h"
#include "lib/store/layout.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define SAVE_WINDOW (4 * STOKER_MIB)

typedef enum { GENERATED, TENSOR, BLOCK } Origin;

/* It ends where the next begins. */
typedef struct {
  guint64 start;  /* in the view */
  guint64 offset; /* in its origin */
  Origin origin;
  const StokerTensor *tensor;
} Span;

struct StokerView {
  StokerSnapshot *snapshot;
  StokerBlock *block;
  GString *generated;
  GArray *spans;
  guint64 size;
  StokerPart subject;
};

StokerPart
stoker_part_of_shard (const StokerTensor *tensor, StokerShard shard)
{
  if (!stoker_tensor_has_rows (tensor))
    return (StokerPart){ tensor, 0, 1 };
  guint64 first = stoker_even_split (tensor->shape[0], shard.index, shard.count);
  return (StokerPart){ tensor, first,
                       stoker_even_split (tensor->shape[0], shard.index + 1, shard.count) - first };
}

guint64
stoker_part_bytes (const StokerPart *part)
{
  return part->row_count * stoker_tensor_row_bytes (part->tensor);
}

StokerTensor
stoker_part_tensor (const StokerPart *part, gboolean as_typestr, guint64 room[STOKER_MAX_DIMS])
{
  StokerTensor tensor = *part->tensor;
  for (guint i = 0; i < tensor.ndim; i++)
    room[i] = tensor.shape[i];
  tensor.shape = room;
  stoker_tensor_set_rows (&tensor, part->row_count);

  guint bits = stoker_dtype_bits (tensor.dtype);
  if (as_typestr && bits < 8) {
    while (tensor.ndim > 1 && room[tensor.ndim - 1] * bits % 8) {
      tensor.ndim--;
      room[tensor.ndim - 1] *= room[tensor.ndim];
    }
    room[tensor.ndim - 1] = room[tensor.ndim - 1] * bits / 8;
  }
  return tensor;
}

StokerView *
stoker_view_new (StokerSnapshot *snapshot)
{
  StokerView *view = stoker_box_new (StokerView);
  view->snapshot = snapshot ? stoker_snapshot_ref (snapshot) : NULL;
  view->generated = g_string_new (NULL);
  view->spans = g_array_new (FALSE, FALSE, sizeof (Span));
  return view;
}

StokerView *
stoker_view_ref (StokerView *view)
{
  return stoker_box_acquire (view);
}

static void
clear_view (void *data)
{
  StokerView *view = data;
  stoker_snapshot_close (view->snapshot);
  stoker_block_free (view->block);
  g_string_free (view->generated, TRUE);
  g_array_unref (view->spans);
}

void
stoker_view_unref (StokerView *view)
{
  if (view)
    stoker_box_release (view, clear_view);
}

static void
add_span (StokerView *view, Origin origin, const StokerTensor *tensor, guint64 offset, guint64 size)
{
  Span span = { view->size, offset, origin, tensor };
  if (size)
    g_array_append_val (view->spans, span);
  view->size += size;
}

void
stoker_view_add_bytes (StokerView *view, const void *bytes, gsize size)
{
  add_span (view, GENERATED, NULL, view->generated->len, size);
  g_string_append_len (view->generated, bytes, (gssize)size);
}

void
stoker_view_add_part (StokerView *view, const StokerPart *part)
{
  add_span (view, TENSOR, part->tensor, part->first_row * stoker_tensor_row_bytes (part->tensor),
            stoker_part_bytes (part));
}

void
stoker_view_add_block (StokerView *view, StokerBlock *block)
{
  view->block = block;
  add_span (view, BLOCK, NULL, 0, stoker_block_rows (block) * stoker_block_row_bytes (block));
}

void
stoker_view_set_subject (StokerView *view, const StokerPart *part)
{
  view->subject = *part;
}

StokerView *
stoker_view_of_bytes (const void *data, gsize size)
{
  StokerView *view = stoker_view_new (NULL);
  stoker_view_add_bytes (view, data, size);
  return view;
}

guint64
stoker_view_size (const StokerView *view)
{
  return view->size;
}

guint64
stoker_view_cost (const StokerView *view)
{
  return sizeof *view + view->generated->allocated_len + 2 * view->spans->len * sizeof (Span);
}

const StokerTensor *
stoker_view_tensor (const StokerView *view, guint64 *first_row)
{
  if (first_row)
    *first_row = view->subject.first_row;
  return view->subject.tensor;
}

/* The span at @offset, moved to begin there. Cuts @size down to what lies in it. */
static Span
span_at (const StokerView *view, guint64 offset, guint64 *size)
{
  const Span *spans = (Span *)view->spans->data;
  guint low = 0, high = view->spans->len;
  while (high - low > 1) {
    guint middle = low + (high - low) / 2;
    *(spans[middle].start <= offset ? &low : &high) = middle;
  }
  Span span = spans[low];
  span.offset += offset - span.start;
  *size = MIN (*size, (high < view->spans->len ? spans[high].start : view->size) - offset);
  return span;
}

gboolean
stoker_view_read (StokerView *view, guint64 offset, gsize size, void *buffer, GError **error)
{
  g_assert (offset + size <= view->size);
  for (guint64 done = 0, length = 0; (length = size - done) > 0; done += length) {
    Span span = span_at (view, offset + done, &length);
    char *target = (char *)buffer + done;
    if (span.origin == GENERATED)
      memcpy (target, view->generated->str + span.offset, length);
    else if (span.origin == BLOCK ? !stoker_block_read_bytes (view->block, span.offset, length, target, error)
                                  : !stoker_snapshot_read_bytes (view->snapshot, span.tensor, span.offset,
                                                                 length, target, error))
      return FALSE;
  }
  return TRUE;
}

gboolean
stoker_view_needs (StokerView *view, guint64 offset, guint64 size, StokerNeed need, void *data,
                   GError **error)
{
  g_assert (offset + size <= view->size);
  for (guint64 done = 0, length = 0; (length = size - done) > 0; done += length) {
    Span span = span_at (view, offset + done, &length);
    if (span.origin == BLOCK)
      stoker_block_needs (view->block, span.offset, length, need, data);
    else if (span.origin == TENSOR
             && !stoker_snapshot_needs (view->snapshot, span.tensor, span.offset, length, need, data, error))
      return FALSE;
  }
  return TRUE;
}

/* ---- Saving ---- */

typedef struct {
  StokerView *view;
  const char *path;
  int fd;
  StokerMeter *meter;
} Saving;

static gboolean
save_window (gsize index, void *data, GError **error)
{
  const Saving *saving = data;
  guint64 offset = index * SAVE_WINDOW;
  gsize size = MIN (saving->view->size - offset, SAVE_WINDOW);
  g_autofree char *buffer = g_malloc (size);
  if (!stoker_view_read (saving->view, offset, size, buffer, error))
    return FALSE;
  /* A window of zeros stays a hole. The last is written, because it gives the file its size. */
  gboolean hole =
      offset + size < saving->view->size && !*buffer && memcmp (buffer, buffer + 1, size - 1) == 0;
  ssize_t result = hole ? 0 : stoker_pwrite_full (saving->fd, buffer, size, offset);
  if (result < 0)
    return stoker_fail_errno (error, saving->path, "cannot write", (int)result);
  sync_file_range (saving->fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
  if (saving->meter)
    stoker_meter_add (saving->meter, size);
  return TRUE;
}

gboolean
stoker_view_save (StokerView *view, const char *path, guint threads, StokerMeter *meter, GError **error)
{
  struct stat status;
  if (stat (path, &status) == 0 && !S_ISREG (status.st_mode))
    return stoker_fail (error, STOKER_ERROR_FAILED, path, "exists, and is no regular file");
  g_autofree char *directory = g_path_get_dirname (path);
  g_autofree char *temporary = g_build_filename (directory, ".stoker-XXXXXX", NULL);
  Saving saving = { view, path, g_mkstemp_full (temporary, O_WRONLY | O_CLOEXEC, 0666), meter };
  if (saving.fd < 0)
    return stoker_fail_errno (error, path, "cannot create", errno);

  gboolean saved =
      stoker_parallel (stoker_div_up (view->size, SAVE_WINDOW), threads, save_window, &saving, error)
      && (fsync (saving.fd) == 0 || stoker_fail_errno (error, path, "cannot write", errno));
  if ((close (saving.fd) < 0 || (saved && rename (temporary, path) < 0)) && saved)
    saved = stoker_fail_errno (error, path, "cannot write", errno);
  if (!saved)
    unlink (temporary);
  return saved;
}
