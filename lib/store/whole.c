#include "lib/store/whole.h"

#include "lib/base/parallel.h"
#include "lib/store/block-text.h"

/* A client sends the writes of one file one at a time, so it takes several files to fill a link. */
#define FILES_PER_SLICE 8
#define SMALLEST_SPLIT (2 * STOKER_MIB)
#define WRITE_SIZE (2 * STOKER_MIB)

/* A block costs round trips in which a link could carry about a megabyte. A few blocks cost them side by
 * side, so few tensors may be smaller and still get their own. */
#define FEW_TENSORS 16
#define SMALL_AMONG_FEW STOKER_CHUNK
#define SMALL_AMONG_MANY STOKER_MIB

/* A tensor in a block of bytes. */
typedef struct {
  gsize index;
  guint64 offset, size;
} Member;

/* The last slice of a block, to be written. */
typedef struct {
  StokerPiece *block;
  gsize index;     /* of its tensor */
  GArray *members; /* or the tensors that are packed in it */
  guint first_file;
  StokerSink sinks[FILES_PER_SLICE];

  pthread_mutex_t lock;
  gboolean made; /* its directory; guarded by lock */
} Job;

typedef struct {
  Job *job;
  guint file;
} Turn;

typedef struct {
  StokerDraft *draft;
  const StokerSupply *supply;
  GPtrArray *jobs;
  GArray *turns;
  StokerMeter meter;
} Work;

guint
stoker_slice_file_count (guint64 rows, guint64 row_bytes)
{
  return row_bytes ? MIN (rows, CLAMP (rows * row_bytes / SMALLEST_SPLIT, 1, FILES_PER_SLICE)) : 0;
}

gboolean
stoker_make_block (StokerDraft *draft, const StokerPiece *block, GError **error)
{
  if (!stoker_draft_start (draft, error))
    return FALSE;
  char *path = stoker_piece_path (block);
  stoker_draft_put_directory (draft, path);
  int result = draft->io->ops->mkdir (draft->io, path);
  return result == -EEXIST || stoker_io_check (draft->io, result, path, "cannot create", error);
}

GArray *
stoker_tensor_attributes (const StokerTensor *tensor)
{
  GArray *attributes = stoker_attributes_new ();
  const char *dtype = stoker_dtype_name (tensor->dtype);
  StokerItemType text, integer;
  stoker_item_type_parse ("S1", &text);
  stoker_item_type_parse ("i8", &integer);
  stoker_attributes_set (attributes, "stoker.name", &text, tensor->name, strlen (tensor->name));
  stoker_attributes_set (attributes, "stoker.dtype", &text, dtype, strlen (dtype));
  if (tensor->ndim)
    stoker_attributes_set (attributes, "stoker.shape", &integer, tensor->shape, tensor->ndim);
  return attributes;
}

void
stoker_put_block_header (StokerDraft *draft, const StokerPiece *block, const StokerTensor *tensor,
                         const guint32 *byte_sums)
{
  g_autoptr (GArray) files = g_array_new (FALSE, FALSE, sizeof (StokerBlockFile));
  StokerBlockHeader header = { .files = files };
  stoker_item_type_parse (tensor ? stoker_dtype_typestr (tensor->dtype) : "u1", &header.type);
  header.nmemb = block->row_bytes / header.type.width;
  for (guint i = 0; i < block->files->len; i++) {
    StokerBlockFile file = { g_array_index (block->files, StokerDataFile, i).size / block->row_bytes,
                             byte_sums[i] };
    g_array_append_val (files, file);
  }
  stoker_draft_put_file (draft, g_strdup_printf ("blocks/%s/header", block->name),
                         stoker_block_header_format (&header));
  g_autoptr (GArray) attributes = tensor ? stoker_tensor_attributes (tensor) : NULL;
  if (attributes)
    stoker_draft_put_file (draft, g_strdup_printf ("blocks/%s/attr-v2", block->name),
                           stoker_attributes_format (attributes));
}

/* ---- Writing the files ---- */

static gboolean
fetch_member (const StokerSupply *supply, const Member *member, guint64 from, gsize size, guint8 *buffer,
              GError **error)
{
  if (supply->memory) {
    memcpy (buffer, (const guint8 *)supply->memory[member->index] + from, size);
    return TRUE;
  }
  if (size == member->size)
    return supply->pull (member->index, 0, size, buffer, supply->data, error);
  g_autofree guint8 *whole = g_malloc (member->size);
  if (!supply->pull (member->index, 0, member->size, whole, supply->data, error))
    return FALSE;
  memcpy (buffer, whole + from, size);
  return TRUE;
}

static gboolean
fetch_members (const StokerSupply *supply, const GArray *members, guint64 offset, gsize size, guint8 *buffer,
               GError **error)
{
  const Member *all = (Member *)members->data;
  guint low = 0, high = members->len;
  while (high - low > 1) {
    guint middle = low + (high - low) / 2;
    *(all[middle].offset <= offset ? &low : &high) = middle;
  }
  for (guint64 at = offset, end = offset + size; at < end; low++) {
    gsize length = MIN (end, all[low].offset + all[low].size) - at;
    if (!fetch_member (supply, &all[low], at - all[low].offset, length, buffer + (at - offset), error))
      return FALSE;
    at += length;
  }
  return TRUE;
}

static gboolean
make_block_once (StokerDraft *draft, Job *job, GError **error)
{
  STOKER_LOCK_GUARD (&job->lock);
  return job->made = job->made || stoker_make_block (draft, job->block, error);
}

static gboolean
write_file (gsize index, void *data, GError **error)
{
  Work *work = data;
  const StokerSupply *supply = work->supply;
  Turn turn = g_array_index (work->turns, Turn, index);
  Job *job = turn.job;
  const StokerDataFile *file = &g_array_index (job->block->files, StokerDataFile, turn.file);
  StokerSink *sink = &job->sinks[turn.file - job->first_file];
  if (!make_block_once (work->draft, job, error)
      || !stoker_sink_open (sink, work->draft->io, job->block, turn.file, error))
    return FALSE;

  /* Even the caller's memory is copied first. Were it to change between the checksum and the write, as under
   * a trainer that takes no locks, the generation would be unreadable. */
  guint64 row_bytes = job->block->row_bytes;
  gsize step = supply->memory || row_bytes > WRITE_SIZE ? WRITE_SIZE : WRITE_SIZE - WRITE_SIZE % row_bytes;
  g_autofree guint8 *buffer = g_malloc (MIN (step, file->size));
  for (guint64 done = 0; done < file->size; done += step) {
    guint64 offset = file->start + done;
    gsize size = MIN (step, file->size - done);
    if (supply->memory && !job->members)
      memcpy (buffer, (const guint8 *)supply->memory[job->index] + offset, size);
    else if (job->members ? !fetch_members (supply, job->members, offset, size, buffer, error)
                          : !supply->pull (job->index, offset, size, buffer, supply->data, error))
      return FALSE;
    if (!stoker_sink_write (sink, buffer, size, error))
      return FALSE;
    stoker_meter_add (&work->meter, size);
  }
  return stoker_sink_finish (sink, error);
}

static void
free_job (void *data)
{
  Job *job = data;
  for (guint i = 0; i < FILES_PER_SLICE; i++)
    stoker_sink_clear (&job->sinks[i]);
  g_clear_pointer (&job->members, g_array_unref);
  stoker_piece_unref (job->block);
  g_free (job);
}

static Work
start_work (StokerDraft *draft, const StokerSupply *supply)
{
  return (Work){ draft, supply, g_ptr_array_new_with_free_func (free_job),
                 g_array_new (FALSE, FALSE, sizeof (Turn)), .meter = { .store = draft->store } };
}

static void
clear_work (Work *work)
{
  g_ptr_array_unref (work->jobs);
  g_array_unref (work->turns);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Work, clear_work)

static Job *
add_job (Work *work, StokerPiece *block, gsize index)
{
  const StokerDataFile *files = (StokerDataFile *)block->files->data;
  Job *job = g_new0 (Job, 1);
  job->block = stoker_piece_ref (block);
  job->index = index;
  job->first_file = files[block->files->len - 1].slice_start;
  for (Turn turn = { job, job->first_file }; turn.file < block->files->len; turn.file++)
    g_array_append_val (work->turns, turn);
  work->meter.total += block->size - files[job->first_file].start;
  g_ptr_array_add (work->jobs, job);
  return job;
}

static int
compare_turns (const void *a, const void *b)
{
  const Turn *one = a, *other = b;
  guint64 first = g_array_index (one->job->block->files, StokerDataFile, one->file).size;
  guint64 second = g_array_index (other->job->block->files, StokerDataFile, other->file).size;
  return (first < second) - (first > second);
}

static gboolean
run_work (Work *work, GError **error)
{
  /* The largest first, so that no large file is left to go alone at the end. */
  g_array_sort (work->turns, compare_turns);
  return stoker_parallel (work->turns->len, work->draft->io->threads, write_file, work, error);
}

static void
put_sums (StokerDraft *draft, const Job *job, guint32 *byte_sums)
{
  GString *sums = g_string_new (NULL);
  for (guint i = 0; i < job->block->files->len - job->first_file; i++) {
    g_string_append_len (sums, job->sinks[i].sums->str, (gssize)job->sinks[i].sums->len);
    byte_sums[i] = job->sinks[i].byte_sum;
  }
  stoker_draft_put_file (draft, stoker_piece_sums_path (job->block, job->first_file), sums);
}

gboolean
stoker_write_slice (StokerDraft *draft, StokerPiece *block, const StokerSupply *supply, guint32 *byte_sums,
                    GError **error)
{
  g_auto (Work) work = start_work (draft, supply);
  const Job *job = add_job (&work, block, 0);
  if (!run_work (&work, error))
    return FALSE;
  put_sums (draft, job, byte_sums);
  return TRUE;
}

/* ---- Laying out many tensors ---- */

static StokerPiece *
new_block (StokerDraft *draft, guint64 row_bytes)
{
  g_autofree char *name = stoker_draft_new_name (draft);
  return stoker_piece_new (name, row_bytes);
}

static StokerEntry *
place_alone (Work *work, const StokerTensor *tensor, gsize index)
{
  guint64 rows = stoker_tensor_rows (tensor), row_bytes = stoker_tensor_row_bytes (tensor);
  g_autoptr (StokerPiece) block = new_block (work->draft, row_bytes);
  stoker_piece_add_slice (block, rows, stoker_slice_file_count (rows, row_bytes));
  add_job (work, block, index);
  return stoker_entry_new (tensor, block, 0);
}

gboolean
stoker_write_wholes (StokerDraft *draft, const StokerTensor *tensors, gsize count, const StokerSupply *supply,
                     StokerManifest *manifest, GError **error)
{
  g_auto (Work) work = start_work (draft, supply);
  g_autoptr (GHashTable) by_address = g_hash_table_new (NULL, NULL);
  g_autoptr (GArray) members = g_array_new (FALSE, FALSE, sizeof (Member));
  g_autoptr (StokerPiece) pack = new_block (draft, 1);
  guint64 packed = 0;

  for (gsize i = 0; i < count; i++) {
    guint64 size = stoker_tensor_bytes (&tensors[i]);
    const StokerEntry *twin = supply->memory ? g_hash_table_lookup (by_address, supply->memory[i]) : NULL;
    StokerEntry *entry = NULL;
    if (!size) {
      entry = stoker_entry_new (&tensors[i], NULL, 0);
    } else if (twin && twin->base_size == size && stoker_tensor_same_rows (&twin->tensor, &tensors[i])) {
      entry = stoker_entry_new (&tensors[i], twin->base, twin->base_offset);
    } else if (size >= (count > FEW_TENSORS ? SMALL_AMONG_MANY : SMALL_AMONG_FEW)) {
      entry = place_alone (&work, &tensors[i], i);
    } else {
      Member member = { i, packed, size };
      g_array_append_val (members, member);
      entry = stoker_entry_new (&tensors[i], pack, packed);
      packed += size;
    }
    if (supply->memory && size)
      g_hash_table_insert (by_address, (void *)supply->memory[i], entry);
    stoker_manifest_put (manifest, entry);
  }
  if (packed) {
    stoker_piece_add_slice (pack, packed, stoker_slice_file_count (packed, 1));
    add_job (&work, pack, 0)->members = g_steal_pointer (&members);
  }
  if (!run_work (&work, error))
    return FALSE;

  for (guint i = 0; i < work.jobs->len; i++) {
    const Job *job = work.jobs->pdata[i];
    guint32 byte_sums[FILES_PER_SLICE] = { 0 };
    put_sums (draft, job, byte_sums);
    stoker_put_block_header (draft, job->block, job->members ? NULL : &tensors[job->index], byte_sums);
  }
  return TRUE;
}
