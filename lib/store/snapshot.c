#include "lib/store/snapshot.h"

#include "lib/base/box.h"
#include "lib/base/parallel.h"

#define OPEN_FILES 128
#define KEPT_BYTES (32 * STOKER_MIB)
/* Small reads go to one thread until they come to this, since neighbours share chunks. */
#define BATCH_BYTES (256 * STOKER_KIB)

static void
drop_file (void *file, void *context)
{
  StokerIo *io = context;
  io->ops->close (io, file);
}

static void
drop_bytes (void *bytes, void *context)
{
  g_free (bytes);
}

static void
drop_table (void *value, void *context)
{
  StokerFrameTable *table = value;
  g_free (table->frames);
  g_free (table->offsets);
  g_free (table);
}

static StokerSnapshot *
make_snapshot (StokerIo *io, StokerManifest *manifest, gsize kept_bytes)
{
  StokerSnapshot *snapshot = stoker_box_new (StokerSnapshot);
  snapshot->io = stoker_io_ref (io);
  snapshot->manifest = stoker_manifest_ref (manifest);
  snapshot->tensors = g_new0 (StokerTensor, manifest->entries->len + 1);
  for (guint i = 0; i < manifest->entries->len; i++)
    snapshot->tensors[i] = ((StokerEntry *)manifest->entries->pdata[i])->tensor;
  snapshot->files = stoker_memo_new (OPEN_FILES, drop_file, io);
  snapshot->bytes = stoker_memo_new (kept_bytes, drop_bytes, NULL);
  snapshot->tables = stoker_memo_new (G_MAXSIZE, drop_table, NULL);
  return snapshot;
}

StokerSnapshot *
stoker_snapshot_new (StokerIo *io, StokerManifest *manifest)
{
  return make_snapshot (io, manifest, KEPT_BYTES);
}

StokerSnapshot *
stoker_snapshot_copy (const StokerSnapshot *snapshot, gsize kept_bytes)
{
  return make_snapshot (snapshot->io, snapshot->manifest, MIN (kept_bytes, KEPT_BYTES));
}

void
stoker_snapshot_trim (StokerSnapshot *snapshot)
{
  stoker_memo_trim (snapshot->bytes);
  stoker_memo_trim (snapshot->files);
}

StokerSnapshot *
stoker_snapshot_ref (StokerSnapshot *snapshot)
{
  return stoker_box_acquire (snapshot);
}

static void
clear_snapshot (void *data)
{
  StokerSnapshot *snapshot = data;
  stoker_memo_free (snapshot->files);
  stoker_memo_free (snapshot->bytes);
  stoker_memo_free (snapshot->tables);
  g_free (snapshot->tensors);
  g_free (snapshot->extra);
  stoker_manifest_unref (snapshot->manifest);
  stoker_io_unref (snapshot->io);
}

void
stoker_snapshot_close (StokerSnapshot *snapshot)
{
  if (snapshot)
    stoker_box_release (snapshot, clear_snapshot);
}

uint64_t
stoker_snapshot_generation (const StokerSnapshot *snapshot)
{
  return snapshot->manifest->generation;
}

gint64
stoker_snapshot_time (const StokerSnapshot *snapshot)
{
  return (gint64)snapshot->manifest->time;
}

guint64
stoker_snapshot_id (const StokerSnapshot *snapshot)
{
  return snapshot->manifest->id;
}

const StokerTensor *
stoker_snapshot_tensors (const StokerSnapshot *snapshot, size_t *count)
{
  *count = snapshot->manifest->entries->len;
  return snapshot->tensors;
}

const StokerTensor *
stoker_snapshot_find (const StokerSnapshot *snapshot, const char *name)
{
  gssize place = stoker_manifest_place (snapshot->manifest, name);
  return place < 0 ? NULL : &snapshot->tensors[place];
}

const StokerEntry *
stoker_snapshot_entry (const StokerSnapshot *snapshot, const StokerTensor *tensor)
{
  gsize place = tensor - snapshot->tensors;
  g_assert (place < snapshot->manifest->entries->len);
  return snapshot->manifest->entries->pdata[place];
}

StokerStorage
stoker_snapshot_storage (const StokerSnapshot *snapshot, const StokerTensor *tensor)
{
  const StokerEntry *entry = stoker_snapshot_entry (snapshot, tensor);
  StokerStorage storage = { entry->base ? entry->base->name : NULL, entry->delta_count, 0 };
  for (guint i = 0; i < entry->delta_count; i++)
    storage.delta_bytes += entry->deltas[i].size;
  return storage;
}

const char *
stoker_snapshot_extra (const StokerSnapshot *snapshot)
{
  if (!snapshot->extra) {
    char *text = stoker_json_dump (snapshot->manifest->extra), *none = NULL;
    if (!atomic_compare_exchange_strong (&((StokerSnapshot *)snapshot)->extra, &none, text))
      g_free (text);
  }
  return snapshot->extra;
}

const json_t *
stoker_snapshot_member (const StokerSnapshot *snapshot, const char *key)
{
  return json_object_get (snapshot->manifest->extra, key);
}

/* ---- Bulk reads ---- */

/* A range of a tensor; or with a delta, the index of that, which is then at hand when the ranges need it. */
typedef struct {
  const StokerTensor *tensor;
  const StokerDelta *delta;
  guint64 offset, size;
  guint8 *buffer;
} Task;

typedef struct {
  StokerSnapshot *snapshot;
  GArray *tasks;
  GArray *batch_ends; /* of guint: a batch is the tasks of one turn */
  guint64 unbatched_bytes;
} Plan;

static void
end_batch (Plan *plan)
{
  g_array_append_val (plan->batch_ends, plan->tasks->len);
  plan->unbatched_bytes = 0;
}

static void
add_task (Plan *plan, Task task)
{
  g_array_append_val (plan->tasks, task);
  plan->unbatched_bytes += task.size;
  if (task.delta || plan->unbatched_bytes >= BATCH_BYTES)
    end_batch (plan);
}

static gboolean
plan_read (Plan *plan, const StokerTensorRead *read, GError **error)
{
  const StokerTensor *tensor = stoker_snapshot_find (plan->snapshot, read->name);
  if (!tensor)
    return stoker_io_fail (plan->snapshot->io, error, STOKER_ERROR_NOT_FOUND, "",
                           "generation %" G_GUINT64_FORMAT " has no tensor '%s'",
                           plan->snapshot->manifest->generation, read->name ? read->name : "");
  guint64 rows = stoker_tensor_rows (tensor), row_bytes = stoker_tensor_row_bytes (tensor);
  if (read->first_row > rows || read->row_count > rows - read->first_row)
    return stoker_fail (error, STOKER_ERROR_USAGE, read->name,
                        "%" G_GUINT64_FORMAT " rows from row %" G_GUINT64_FORMAT
                        " are out of range; it has %" G_GUINT64_FORMAT,
                        read->row_count, read->first_row, rows);
  if (read->size != read->row_count * row_bytes || (read->size && !read->data))
    return stoker_fail (error, STOKER_ERROR_USAGE, read->name,
                        "the destination has the wrong size: %" G_GUINT64_FORMAT
                        " bytes for rows of %" G_GUINT64_FORMAT,
                        read->data ? read->size : 0, read->row_count * row_bytes);

  const StokerEntry *entry = stoker_snapshot_entry (plan->snapshot, tensor);
  for (guint i = 0; read->size && entry->delta_count > 1 && i < entry->delta_count; i++)
    add_task (plan, (Task){ tensor, .delta = &entry->deltas[i] });
  for (guint64 done = 0; done < read->size; done += STOKER_WINDOW)
    add_task (plan, (Task){ tensor, NULL, read->first_row * row_bytes + done,
                            MIN (read->size - done, STOKER_WINDOW), (guint8 *)read->data + done });
  return TRUE;
}

static gboolean
run_batch (gsize index, void *data, GError **error)
{
  const Plan *plan = data;
  const guint *ends = (guint *)plan->batch_ends->data;
  for (guint i = index ? ends[index - 1] : 0; i < ends[index]; i++) {
    const Task *task = &g_array_index (plan->tasks, Task, i);
    g_auto (StokerReader) reader = { plan->snapshot,
                                     .entry = stoker_snapshot_entry (plan->snapshot, task->tensor) };
    if (task->delta ? !stoker_reader_table (&reader, task->delta, error)
                    : !stoker_snapshot_read_bytes (plan->snapshot, task->tensor, task->offset, task->size,
                                                   task->buffer, error))
      return FALSE;
  }
  return TRUE;
}

bool
stoker_snapshot_read (StokerSnapshot *snapshot, const StokerTensorRead *reads, size_t count, GError **error)
{
  g_autoptr (GArray) tasks = g_array_new (FALSE, FALSE, sizeof (Task));
  g_autoptr (GArray) batch_ends = g_array_new (FALSE, FALSE, sizeof (guint));
  Plan plan = { snapshot, tasks, batch_ends, 0 };
  for (gsize i = 0; i < count; i++)
    if (!plan_read (&plan, &reads[i], error))
      return FALSE;
  if (plan.unbatched_bytes)
    end_batch (&plan);
  return stoker_parallel (batch_ends->len, snapshot->io->threads, run_batch, &plan, error);
}

guint64
stoker_snapshot_same_since (const StokerSnapshot *snapshot)
{
  return snapshot->manifest->same_since;
}
