/* Listing the tensors of .npy, .npz and safetensors files. */
#include "lib/store/formats/npy.h"
#include "lib/store/input-private.h"

#include <fcntl.h>
#include <sys/stat.h>

/* safetensors' own limit. */
#define MAX_JSON 100000000
#define MAX_JSON_DEPTH 16

typedef struct {
  StokerInput *input;
  const char *path; /* one of the input's strings */
  int fd;
  guint64 size;
  char head[STOKER_MAX_NPY_HEADER];
  gsize head_size;
} File;

int
stoker_input_open_file (const char *path, guint64 *size, GError **error)
{
  struct stat status;
  int fd = open (path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0 || fstat (fd, &status) < 0) {
    stoker_fail_errno (error, path, "cannot open", errno);
  } else if (!S_ISREG (status.st_mode)) {
    stoker_fail (error, STOKER_ERROR_UNSUPPORTED, path, "is no regular file");
  } else {
    *size = status.st_size;
    return fd;
  }
  stoker_close (&fd);
  return -1;
}

static void
close_file (File *file)
{
  stoker_close (&file->fd);
  g_free (file);
}
G_DEFINE_AUTOPTR_CLEANUP_FUNC (File, close_file)

static File *
open_file (StokerInput *input, const char *path, GError **error)
{
  g_autoptr (File) file = g_new0 (File, 1);
  file->input = input;
  file->path = g_string_chunk_insert_const (input->strings, path);
  file->fd = stoker_input_open_file (path, &file->size, error);
  if (file->fd < 0)
    return NULL;
  ssize_t got = stoker_pread_full (file->fd, file->head, sizeof file->head, 0);
  file->head_size = got;
  return got >= 0 || stoker_fail_errno (error, path, "cannot read", (int)got) ? g_steal_pointer (&file)
                                                                              : NULL;
}

static gboolean
truncated (const char *subject, guint64 size, guint64 needed, GError **error)
{
  return stoker_fail (error, STOKER_ERROR_DAMAGED, subject,
                      "the file is truncated: it has %" G_GUINT64_FORMAT " of %" G_GUINT64_FORMAT " bytes",
                      size, needed);
}

/* ---- NumPy ---- */

static char *
name_of_file (const char *file_name)
{
  gsize length = strlen (file_name);
  gboolean suffixed = length > 4 && g_ascii_strcasecmp (file_name + length - 4, ".npy") == 0;
  return g_strndup (file_name, suffixed ? length - 4 : length);
}

static StokerOrigin *
add_array (const File *file, const char *name, const char *head, gsize head_size, guint64 size,
           const char *subject, guint64 *end, GError **error)
{
  StokerNpyHeader header;
  if (!stoker_npy_parse (head, head_size, &header, subject, error))
    return NULL;
  StokerTensor tensor = { name, header.shape, header.ndim, header.dtype };
  StokerOrigin *origin = stoker_input_add (file->input, &tensor, subject, error);
  if (!origin)
    return NULL;
  origin->path = file->path;
  origin->offset = header.size;
  origin->big_endian = header.big_endian;
  origin->fortran_order = header.fortran_order;
  *end = header.size + stoker_tensor_bytes (&tensor);
  return size >= *end || truncated (subject, size, *end, error) ? origin : NULL;
}

static gboolean
add_npy (const File *file, GError **error)
{
  g_autofree char *base = g_path_get_basename (file->path), *stem = name_of_file (base);
  g_autofree char *name = stoker_name_of_stem (stem);
  char next[sizeof STOKER_NPY_MAGIC] = "";
  guint64 end = 0;
  if (!add_array (file, name, file->head, file->head_size, file->size, file->path, &end, error))
    return FALSE;
  if (end < file->size)
    stoker_pread_full (file->fd, next, sizeof next - 1, end);
  return !g_str_equal (next, STOKER_NPY_MAGIC)
         || stoker_fail (
             error, STOKER_ERROR_UNSUPPORTED, file->path,
             "holds several arrays, one after the other; save them as an .npz, or each by itself");
}

static gboolean
keep_head (const void *bytes, gsize size, guint64 offset, void *head, GError **error)
{
  g_string_append_len (head, bytes, (gssize)size);
  return TRUE;
}

static gboolean
add_member (const File *file, const StokerZipMember *member, GError **error)
{
  g_autofree char *subject = g_strdup_printf ("%s: %s", file->path, member->name);
  g_autofree char *name = name_of_file (member->name);
  g_autoptr (GString) head = g_string_new (NULL);
  guint64 offset = 0, end = 0;
  if (!stoker_zip_locate (file->fd, file->size, member, &offset, subject, error)
      || !stoker_zip_unpack (file->fd, offset, member, STOKER_MAX_NPY_HEADER, keep_head, head, subject,
                             error))
    return FALSE;
  StokerOrigin *origin = add_array (file, name, head->str, head->len, member->size, subject, &end, error);
  if (!origin)
    return FALSE;
  origin->archived = TRUE;
  origin->member = *member;
  origin->member.name = NULL;
  origin->member_offset = offset;
  origin->spool_offset = file->input->spool_size;
  file->input->spool_size += member->deflated ? member->size : 0;
  return TRUE;
}

static gboolean
refuse_pickle (const File *file, GError **error)
{
  return stoker_fail (
      error, STOKER_ERROR_UNSUPPORTED, file->path,
      "holds a pickle, and no pickle is ever loaded; save it as safetensors, or persist it from "
      "Python");
}

static gboolean
add_npz (const File *file, GError **error)
{
  g_autoptr (GArray) members = stoker_zip_list (file->fd, file->size, file->path, error);
  for (guint i = 0; members && i < members->len; i++) {
    const StokerZipMember *member = &g_array_index (members, StokerZipMember, i);
    if (g_str_has_suffix (member->name, ".pkl"))
      return refuse_pickle (file, error);
    gboolean clutter = (g_str_has_suffix (member->name, "/") && !member->size)
                       || g_str_has_prefix (member->name, "__MACOSX/");
    if (!clutter && !add_member (file, member, error))
      return FALSE;
  }
  return members != NULL;
}

/* ---- safetensors ---- */

static json_t *
read_json (const File *file, guint64 offset, guint64 length, GError **error)
{
  if (length > MAX_JSON) {
    stoker_fail (error, STOKER_ERROR_UNSUPPORTED, file->path,
                 "the header has %" G_GUINT64_FORMAT " bytes, and the limit is %d", length, MAX_JSON);
    return NULL;
  }
  if (offset + length > file->size) {
    truncated (file->path, file->size, offset + length, error);
    return NULL;
  }
  g_autofree char *text = g_malloc (length + 1);
  ssize_t got = stoker_pread_full (file->fd, text, length, offset);
  if (got >= 0)
    return stoker_json_parse (text, got, MAX_JSON_DEPTH, STOKER_ERROR_DAMAGED, file->path, error);
  stoker_fail_errno (error, file->path, "cannot read", (int)got);
  return NULL;
}

static gboolean
add_safetensor (const File *file, const char *name, const json_t *about, guint64 start, GError **error)
{
  g_autoptr (GError) failure = NULL;
  const json_t *offsets = json_object_get (about, "data_offsets");
  guint64 shape[STOKER_MAX_DIMS], begin = 0, end = 0;
  StokerTensor tensor;
  if (!stoker_json_tensor (name, json_object_get (about, "dtype"), json_object_get (about, "shape"), shape,
                           &tensor, &failure))
    return stoker_fail (error, failure->code, file->path, "%s", failure->message);
  if (!stoker_json_natural (json_array_get (offsets, 1), G_MAXINT64, &end)
      || !stoker_json_natural (json_array_get (offsets, 0), end, &begin)
      || end - begin != stoker_tensor_bytes (&tensor))
    return stoker_fail (error, STOKER_ERROR_DAMAGED, file->path,
                        "the data_offsets of tensor '%s' do not match its shape", name);
  if (start + end > file->size)
    return truncated (file->path, file->size, start + end, error);

  StokerOrigin *origin = stoker_input_add (file->input, &tensor, file->path, error);
  if (origin) {
    origin->path = file->path;
    origin->offset = start + begin;
  }
  return origin != NULL;
}

static int
compare_ranges (const void *a, const void *b)
{
  guint64 one = *(const guint64 *)a, other = *(const guint64 *)b;
  return (one > other) - (one < other);
}

/* Tensors that overlap could make a small file fill a disk. */
static gboolean
check_no_overlap (const File *file, guint first, GError **error)
{
  const StokerInput *input = file->input;
  g_autoptr (GArray) ranges = g_array_new (FALSE, FALSE, 2 * sizeof (guint64));
  for (guint i = first; i < input->tensors->len; i++) {
    guint64 range[] = { ((StokerOrigin *)input->origins->pdata[i])->offset,
                        stoker_tensor_bytes (&g_array_index (input->tensors, StokerTensor, i)) };
    if (range[1])
      g_array_append_vals (ranges, range, 1);
  }
  g_array_sort (ranges, compare_ranges);
  const guint64 (*sorted)[2] = (void *)ranges->data;
  for (guint i = 1; i < ranges->len; i++)
    if (sorted[i - 1][0] + sorted[i - 1][1] > sorted[i][0])
      return stoker_fail (error, STOKER_ERROR_DAMAGED, file->path, "the data of two tensors overlap");
  return TRUE;
}

static gboolean
is_safetensors (const File *file)
{
  return file->head_size > 8 && file->head[8] == '{' && memchr (file->head, 0, 8);
}

/* With a @weight_map, takes only the tensors that it gives to @shard. */
static gboolean
add_safetensors (const File *file, const json_t *weight_map, const char *shard, GError **error)
{
  guint64 length = 0;
  guint first = file->input->tensors->len;
  if (!is_safetensors (file))
    return stoker_fail (error, STOKER_ERROR_DAMAGED, file->path, "is no safetensors file");
  memcpy (&length, file->head, sizeof length);
  g_autoptr (json_t) header = read_json (file, sizeof length, length, error);
  const char *name = NULL;
  json_t *about = NULL;
  json_object_foreach (header, name, about) {
    if (g_str_equal (name, "__metadata__"))
      json_object_update (stoker_input_section (file->input, "metadata"), about);
    else if ((!weight_map || !g_strcmp0 (stoker_json_c_string (json_object_get (weight_map, name)), shard))
             && !add_safetensor (file, name, about, sizeof length + length, error))
      return FALSE;
  }
  return header && check_no_overlap (file, first, error);
}

static gboolean
add_index (const File *index, gsize start, GError **error)
{
  g_autoptr (json_t) root = read_json (index, start, index->size - start, error);
  json_t *weight_map = json_object_get (root, "weight_map"), *value = NULL;
  if (!json_is_object (weight_map))
    return root
           && stoker_fail (error, STOKER_ERROR_UNSUPPORTED, index->path,
                           "is no safetensors index: it has no weight_map");

  g_autofree char *directory = g_path_get_dirname (index->path);
  g_autoptr (GHashTable) opened = g_hash_table_new (g_str_hash, g_str_equal);
  const char *name = NULL;
  json_object_foreach (weight_map, name, value) {
    const char *shard = stoker_json_c_string (value);
    if (!shard || *shard == '/' || g_str_has_prefix (shard, "../") || strstr (shard, "/../"))
      return stoker_fail (error, STOKER_ERROR_DAMAGED, index->path,
                          "the file of tensor '%s' is not in the index's directory", name);
    g_autofree char *path = g_build_filename (directory, shard, NULL);
    if (g_hash_table_add (opened, (char *)shard)) {
      g_autoptr (File) file = open_file (index->input, path, error);
      if (!file || !add_safetensors (file, weight_map, shard, error))
        return FALSE;
    }
    if (stoker_input_find (index->input, name) < 0)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, path, "lacks tensor '%s', which the index names",
                          name);
  }
  return TRUE;
}

/* ---- Telling them apart ---- */

static gboolean
begins_with (const File *file, const char *bytes)
{
  return file->head_size >= strlen (bytes) && memcmp (file->head, bytes, strlen (bytes)) == 0;
}

gboolean
stoker_input_add_file (StokerInput *input, const char *path, GError **error)
{
  g_autoptr (File) file = open_file (input, path, error);
  if (!file)
    return FALSE;
  if (begins_with (file, STOKER_NPY_MAGIC))
    return add_npy (file, error);
  if (begins_with (file, "PK\3\4") || begins_with (file, "PK\5\6"))
    return add_npz (file, error);
  if (is_safetensors (file))
    return add_safetensors (file, NULL, NULL, error);

  gsize start = begins_with (file, "\xef\xbb\xbf") ? 3 : 0;
  while (start < file->head_size && g_ascii_isspace (file->head[start]))
    start++;
  if (start < file->head_size && file->head[start] == '{')
    return add_index (file, start, error);
  if (file->size <= 8)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, path, "the file is empty or truncated");
  if (begins_with (file, "\x80"))
    return refuse_pickle (file, error);
  if (begins_with (file, "version https://git-lfs"))
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, path, "is a Git LFS pointer; run `git lfs pull`");
  return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, path,
                      "is no .npy, .npz or safetensors file, and no safetensors index");
}
