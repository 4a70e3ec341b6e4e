/* Verification. Generations share most of their data, and each base and delta is read once. */
#include "lib/base/parallel.h"
#include "lib/store/handle.h"
#include "lib/store/snapshot.h"
#include "lib/store/view.h"

#define FRAMES_PER_TASK (STOKER_WINDOW / STOKER_CHUNK)

/* Bytes of a tensor that cannot be read. */
typedef struct {
  guint64 begin, end;
  char *file, *message;
} Damage;

/* A tensor's base, or one of its deltas. */
typedef struct {
  GArray *damage;   /* guarded by the check's lock */
  json_t *problems; /* made of that, when all is read */
} Unit;

/* A window of a base, or some frames of a delta. */
typedef struct {
  Unit *unit;
  const StokerEntry *entry;
  const StokerDelta *delta;
  guint64 first, end;
} Task;

typedef struct {
  StokerStore *store;
  GHashTable *units; /* by where their data lie */
  json_t *problems;
  StokerMeter meter;
  pthread_mutex_t lock;

  /* Of the generation in hand. */
  StokerSnapshot *snapshot;
  GArray *tasks;
} Check;

static void
clear_damage (void *data)
{
  Damage *damage = data;
  g_free (damage->file);
  g_free (damage->message);
}

static void
free_unit (void *data)
{
  Unit *unit = data;
  g_array_unref (unit->damage);
  json_decref (unit->problems);
  g_free (unit);
}

static void
note_damage (Check *check, const Task *task, StokerReader *reader, GError **failure)
{
  Damage damage = { reader->bad_begin, reader->bad_end, g_steal_pointer (&reader->bad_file),
                    g_strdup ((*failure)->message) };
  g_clear_error (failure);
  STOKER_LOCK_GUARD (&check->lock);
  g_array_append_val (task->unit->damage, damage);
}

static void
check_base (Check *check, const Task *task, StokerReader *reader)
{
  g_autofree guint8 *buffer = g_malloc (MIN (task->end - task->first, STOKER_WINDOW));
  GError *failure = NULL;
  for (guint64 at = task->first; at < task->end;) {
    gsize size = MIN (task->end - at, STOKER_WINDOW);
    gboolean sound = stoker_reader_base (reader, at, size, buffer, &failure);
    at = sound ? at + size : MAX (reader->bad_end, at + 1);
    if (!sound)
      note_damage (check, task, reader, &failure);
  }
  stoker_meter_add (&check->meter, task->end - task->first);
}

static void
check_frames (Check *check, const Task *task, StokerReader *reader)
{
  GError *failure = NULL;
  const StokerFrameTable *table = stoker_reader_table (reader, task->delta, &failure);
  if (!table)
    note_damage (check, task, reader, &failure);
  for (guint64 i = task->first; table && i < task->end; i++) {
    g_autoptr (StokerMemoItem) frame = stoker_reader_frame (reader, task->delta, table, i, &failure);
    if (!frame)
      note_damage (check, task, reader, &failure);
    stoker_meter_add (&check->meter, table->frames[i].stored_size);
  }
}

static gboolean
run_task (gsize index, void *data, GError **error)
{
  Check *check = data;
  const Task *task = &g_array_index (check->tasks, Task, index);
  g_auto (StokerReader) reader = { check->snapshot, .entry = task->entry };
  (task->delta ? check_frames : check_base) (check, task, &reader);
  return TRUE;
}

/* Finds the unit of @delta, or of the base; if it is new, adds the tasks that read it. */
static Unit *
plan_unit (Check *check, const StokerEntry *entry, const StokerPiece *piece, const StokerDelta *delta)
{
  g_autofree char *key = g_strdup_printf ("%s/%" G_GUINT64_FORMAT "/%s", piece->name,
                                          delta ? delta->offset : entry->base_offset, entry->tensor.name);
  Unit *unit = g_hash_table_lookup (check->units, key);
  if (unit)
    return unit;
  unit = g_new0 (Unit, 1);
  unit->damage = g_array_new (FALSE, FALSE, sizeof (Damage));
  g_array_set_clear_func (unit->damage, clear_damage);
  g_hash_table_insert (check->units, g_steal_pointer (&key), unit);

  /* A manifest may claim any size, so the number of tasks is bounded. */
  guint64 total = delta ? delta->frame_count : entry->base_size;
  guint64 step = MAX (delta ? FRAMES_PER_TASK : STOKER_WINDOW, total >> 16);
  for (guint64 first = 0; first < total; first += step)
    g_array_append_vals (check->tasks, &(Task){ unit, entry, delta, first, MIN (first + step, total) }, 1);
  check->meter.total += delta ? delta->size : entry->base_size;
  return unit;
}

static json_t *
add_problem (Check *check, const char *tensor, const char *file, const char *message)
{
  json_t *problem = json_pack ("{s[]ss?snsnssss}", "generations", "tensor", tensor, "first_row", "end_row",
                               "file", file, "message", message);
  json_array_append_new (check->problems, problem);
  return problem;
}

static int
compare_damage (const void *a, const void *b)
{
  const Damage *one = a, *other = b;
  return (one->begin > other->begin) - (one->begin < other->begin);
}

/* Neighbouring damage in one file is one problem. */
static void
make_problems (Check *check, Unit *unit, const StokerTensor *tensor)
{
  guint64 row_bytes = stoker_tensor_row_bytes (tensor);
  unit->problems = json_array ();
  g_array_sort (unit->damage, compare_damage);
  const Damage *all = (Damage *)unit->damage->data;
  for (guint first = 0, next = 0; first < unit->damage->len; first = next) {
    guint64 end = all[first].end;
    for (;
         next < unit->damage->len && all[next].begin <= end && g_str_equal (all[next].file, all[first].file);
         next++)
      end = MAX (end, all[next].end);
    json_t *problem = add_problem (check, tensor->name, all[first].file, all[first].message);
    json_object_set_new (problem, "first_row", json_integer ((json_int_t)(all[first].begin / row_bytes)));
    json_object_set_new (problem, "end_row", json_integer ((json_int_t)stoker_div_up (end, row_bytes)));
    json_array_append (unit->problems, problem);
  }
}

static void
add_generation (json_t *object, guint64 generation)
{
  json_array_insert_new (json_object_get (object, "generations"), 0, json_integer ((json_int_t)generation));
}

static gboolean
check_snapshot (Check *check, StokerSnapshot *snapshot)
{
  g_autoptr (GArray) tasks = g_array_new (FALSE, FALSE, sizeof (Task));
  g_autoptr (GArray) uses = g_array_new (FALSE, FALSE, sizeof (Task));
  check->snapshot = snapshot;
  check->tasks = tasks;
  for (guint i = 0; i < snapshot->manifest->entries->len; i++) {
    const StokerEntry *entry = snapshot->manifest->entries->pdata[i];
    if (entry->base)
      g_array_append_vals (uses, &(Task){ plan_unit (check, entry, entry->base, NULL), .entry = entry }, 1);
    for (guint d = 0; d < entry->delta_count; d++) {
      Task use = { plan_unit (check, entry, entry->deltas[d].file, &entry->deltas[d]), .entry = entry };
      g_array_append_val (uses, use);
    }
  }
  stoker_parallel (tasks->len, snapshot->io->threads, run_task, check, NULL);

  gboolean whole = TRUE;
  for (guint i = 0; i < uses->len; i++) {
    const Task *use = &g_array_index (uses, Task, i);
    if (!use->unit->problems)
      make_problems (check, use->unit, &use->entry->tensor);
    for (gsize p = 0; p < json_array_size (use->unit->problems); p++)
      add_generation (json_array_get (use->unit->problems, p), snapshot->manifest->generation);
    whole = whole && !use->unit->damage->len;
  }
  return whole;
}

static gboolean
check_generation (Check *check, guint64 generation, json_t *report, GError **error)
{
  StokerIo *io = check->store->io;
  g_autoptr (GError) failure = NULL;
  g_autoptr (StokerManifest) manifest = stoker_manifest_load (io, generation, &failure);
  if (!manifest && failure->code == STOKER_ERROR_UNSUPPORTED) {
    g_propagate_error (error, g_steal_pointer (&failure));
    return FALSE;
  }
  add_generation (report, generation);
  if (!manifest) {
    g_autofree char *path = stoker_manifest_path (generation);
    add_generation (add_problem (check, NULL, path, failure->message), generation);
    return TRUE;
  }

  g_autoptr (StokerSnapshot) snapshot = stoker_snapshot_new (io, manifest);
  if (check_snapshot (check, snapshot) && json_is_null (json_object_get (report, "newest_whole_generation")))
    json_object_set_new (report, "newest_whole_generation", json_integer ((json_int_t)generation));
  return TRUE;
}

json_t *
stoker_store_check (StokerStore *store, guint64 generation, GError **error)
{
  g_autofree guint64 *generations = NULL;
  gsize count = 0;
  stoker_store_wait_idle (store);
  if (!stoker_store_generations (store, &generations, &count, error))
    return NULL;

  g_autoptr (json_t) report =
      json_pack ("{sbs[]snsis[]s[]}", "ok", TRUE, "generations", "newest_whole_generation", "checked_bytes",
                 0, "hidden_files", "problems");
  g_autoptr (GHashTable) units = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, free_unit);
  Check check = { store, units, json_object_get (report, "problems"), .meter = { .store = store } };
  for (gsize i = count; i-- > 0;)
    if ((!generation || generations[i] == generation)
        && !check_generation (&check, generations[i], report, error))
      return NULL;
  if (generation && !json_array_size (json_object_get (report, "generations"))) {
    stoker_io_fail (store->io, error, STOKER_ERROR_NOT_FOUND, "", "no generation %" G_GUINT64_FORMAT,
                    generation);
    return NULL;
  }
  json_object_set_new (report, "ok", json_boolean (!json_array_size (check.problems)));
  json_object_set_new (report, "checked_bytes", json_integer ((json_int_t)check.meter.done));
  return g_steal_pointer (&report);
}
