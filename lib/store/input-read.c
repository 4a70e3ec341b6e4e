/* Reading an input's tensors, whatever their order and byte order. */
#include "lib/store/cast.h"
#include "lib/store/input-private.h"

#include <fcntl.h>

#define GATHER_BYTES (256 * STOKER_KIB)
/* Items that lie closer than this are read together with the gaps between them. */
#define SMALL_GAP (4 * STOKER_KIB)

/* A tensor's bytes in an open file. */
typedef struct {
  int fd;
  guint64 start, size;
  const char *subject;
} Data;

static gboolean
read_data (const Data *data, guint64 offset, gsize size, void *buffer, GError **error)
{
  ssize_t got = stoker_pread_full (data->fd, buffer, size, data->start + offset);
  if (got < 0)
    return stoker_fail_errno (error, data->subject, "cannot read", (int)got);
  return (gsize)got == size
         || stoker_fail (error, STOKER_ERROR_DAMAGED, data->subject, "the file is truncated");
}

/* ---- Fortran order ---- */

/* Consecutive items in C order are a few boxes. Each box is walked in the file's order, so that reads only go
 * forward and neighbours share one. */
typedef struct {
  const Data *data;
  const StokerTensor *tensor;
  guint width;
  guint64 c_strides[STOKER_MAX_DIMS], file_strides[STOKER_MAX_DIMS]; /* in bytes */
  guint8 *window;
  guint64 window_start, window_end;
} Gather;

static gboolean
gather_run (Gather *gather, guint dim, guint64 count, guint64 from, guint8 *to, GError **error)
{
  guint64 step = gather->file_strides[dim], end = from + (count - 1) * step + gather->width;
  gboolean last_dim = dim + 1 == gather->tensor->ndim;
  gboolean next_is_near = !last_dim && gather->file_strides[dim + 1] - (end - from) <= SMALL_GAP;
  for (; from < end; from += step, to += gather->c_strides[dim]) {
    if (from < gather->window_start || from + gather->width > gather->window_end) {
      guint64 reach = step > SMALL_GAP ? from + gather->width : next_is_near ? gather->data->size : end;
      gather->window_start = from;
      gather->window_end = MIN (reach, from + GATHER_BYTES);
      if (!read_data (gather->data, from, gather->window_end - from, gather->window, error))
        return FALSE;
    }
    memcpy (to, gather->window + (from - gather->window_start), gather->width);
  }
  return TRUE;
}

/* The box has @count steps along @inner, and all of each later dimension up to @dim. */
static gboolean
gather_box (Gather *gather, guint inner, guint64 count, guint dim, guint64 from, guint8 *to, GError **error)
{
  if (dim == inner)
    return gather_run (gather, dim, count, from, to, error);
  for (guint64 i = 0; i < gather->tensor->shape[dim]; i++)
    if (!gather_box (gather, inner, count, dim - 1, from + i * gather->file_strides[dim],
                     to + i * gather->c_strides[dim], error))
      return FALSE;
  return TRUE;
}

static gboolean
read_fortran (const Data *data, const StokerTensor *tensor, guint64 offset, gsize size, guint8 *buffer,
              GError **error)
{
  g_autofree guint8 *window = g_malloc (GATHER_BYTES);
  Gather gather = { data, tensor, stoker_dtype_width (tensor->dtype), .window = window };
  guint last = tensor->ndim - 1;
  for (guint i = 0; i <= last; i++) {
    gather.file_strides[i] = i ? gather.file_strides[i - 1] * tensor->shape[i - 1] : gather.width;
    gather.c_strides[last - i] =
        i ? gather.c_strides[last - i + 1] * tensor->shape[last - i + 1] : gather.width;
  }

  for (guint64 at = offset, end = offset + size; at < end;) {
    guint inner = 0;
    while (inner < last && (at % gather.c_strides[inner] || end - at < gather.c_strides[inner]))
      inner++;
    guint64 from = 0, index = 0;
    for (guint i = 0; i <= inner; i++) {
      index = at / gather.c_strides[i] % tensor->shape[i];
      from += index * gather.file_strides[i];
    }
    guint64 count = MIN (tensor->shape[inner] - index, (end - at) / gather.c_strides[inner]);
    if (!gather_box (&gather, inner, count, last, from, buffer + (at - offset), error))
      return FALSE;
    at += count * gather.c_strides[inner];
  }
  return TRUE;
}

/* ---- Files and archives ---- */

static void *
load_file (void *path, gsize *weight, GError **error)
{
  guint64 size = 0;
  int fd = stoker_input_open_file (path, &size, error);
  *weight = 1;
  return fd < 0 ? NULL : g_memdup2 (&fd, sizeof fd);
}

/* Not /tmp, which may be memory. */
static const char *
spool_directory (void)
{
  const char *directory = g_getenv ("TMPDIR");
  return directory && *directory ? directory : "/var/tmp";
}

static void *
load_spool (void *data, gsize *weight, GError **error)
{
  g_autofree char *path = g_build_filename (spool_directory (), "stoker-XXXXXX", NULL);
  int fd = g_mkstemp_full (path, O_RDWR | O_CLOEXEC, 0600);
  if (fd < 0) {
    stoker_fail_errno (error, spool_directory (), "cannot unpack here; set $TMPDIR", errno);
    return NULL;
  }
  unlink (path);
  return g_memdup2 (&fd, sizeof fd);
}

static gboolean
write_spool (const void *bytes, gsize size, guint64 offset, void *data, GError **error)
{
  const Data *spool = data;
  ssize_t result = stoker_pwrite_full (spool->fd, bytes, size, spool->start + offset);
  return result >= 0
         || stoker_fail_errno (error, spool_directory (), "cannot unpack here; set $TMPDIR", (int)result);
}

/* Checks the member's CRC once, and moves @data to where its bytes can be read. */
static gboolean
unpack (StokerInput *input, StokerOrigin *origin, Data *data, GError **error)
{
  Data place = { data->fd, .start = origin->member_offset };
  if (origin->member.deflated) {
    g_autoptr (StokerMemoItem) spool = stoker_memo_get (input->spool, input, 0, load_spool, NULL, error);
    if (!spool)
      return FALSE;
    place = (Data){ *(int *)spool->value, .start = origin->spool_offset };
  }
  STOKER_LOCK_GUARD (&origin->lock);
  origin->unpacked =
      origin->unpacked
      || stoker_zip_unpack (data->fd, origin->member_offset, &origin->member, G_MAXUINT64,
                            origin->member.deflated ? write_spool : NULL, &place, origin->subject, error);
  data->fd = place.fd;
  data->start += place.start;
  return origin->unpacked;
}

static gboolean
read_from_file (StokerInput *input, StokerOrigin *origin, const StokerTensor *tensor, guint64 offset,
                gsize size, void *buffer, GError **error)
{
  g_autoptr (StokerMemoItem) file =
      stoker_memo_get (input->files, origin->path, 0, load_file, (char *)origin->path, error);
  if (!file)
    return FALSE;
  Data data = { *(int *)file->value, origin->offset, stoker_tensor_bytes (tensor), origin->subject };
  if (origin->archived && !unpack (input, origin, &data, error))
    return FALSE;
  if (origin->fortran_order && tensor->ndim > 1 ? !read_fortran (&data, tensor, offset, size, buffer, error)
                                                : !read_data (&data, offset, size, buffer, error))
    return FALSE;
  /* NumPy swaps the two halves of a complex number each by itself. */
  if (origin->big_endian)
    stoker_swap_bytes (buffer, size,
                       stoker_dtype_width (tensor->dtype)
                           / (*stoker_dtype_typestr (tensor->dtype) == 'c' ? 2 : 1));
  return TRUE;
}

gboolean
stoker_input_pull (gsize index, guint64 offset, gsize size, void *buffer, void *data, GError **error)
{
  StokerInput *input = data;
  StokerOrigin *origin = input->origins->pdata[index];
  const StokerTensor *tensor = &g_array_index (input->tensors, StokerTensor, index);
  guint width = stoker_dtype_width (tensor->dtype);
  g_assert (offset + size <= stoker_tensor_bytes (tensor) && offset % width == 0 && size % width == 0);
  if (!size)
    return TRUE;
  if (origin->snapshot)
    return stoker_snapshot_read_bytes (
        origin->snapshot, stoker_snapshot_find (origin->snapshot, tensor->name), offset, size, buffer, error);
  if (!origin->block)
    return read_from_file (input, origin, tensor, offset, size, buffer, error);

  gboolean read = stoker_block_read_bytes (origin->block, offset, size, buffer, error);
  /* A dataset may have more blocks than a process may have open files. */
  if (input->origins->len > 16)
    stoker_block_trim (origin->block);
  return read;
}
