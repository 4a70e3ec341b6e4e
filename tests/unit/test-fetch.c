/* The fetcher, over a source in memory and a chunk store with no disk. */
#include "cache/fetch/fetch.h"
#include "tests/unit/memory-source.h"

#define FILE_SIZE (3 * STOKER_CHUNK_SIZE + 1000)
#define TIMEOUT (60 * STOKER_SECOND)

typedef struct {
  StokerSource *source;
  StokerStats stats;
  StokerChunks *chunks;
  StokerFetcher *fetcher;
  StokerPageCache kernel;
  guint8 *bytes;
  StokerFile *file;

  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t changed;
  int gated; /* the kind of call that waits, or -1 */
  guint at_gate, finished, revoked;
  int read_error;
} Rig;

typedef struct {
  StokerRead read;
  Rig *rig;
  int result;
} Reader;

static int
pass_gate (StokerSource *source, MemoryCall kind, const char *path, void *data)
{
  Rig *rig = data;
  STOKER_LOCK_GUARD (&rig->lock);
  rig->at_gate += rig->gated == (int)kind;
  pthread_cond_broadcast (&rig->changed);
  while (rig->gated == (int)kind)
    pthread_cond_wait (&rig->changed, &rig->lock);
  return kind == MEMORY_READ ? rig->read_error : 0;
}

static void
set_gate (Rig *rig, int kind)
{
  STOKER_LOCK_GUARD (&rig->lock);
  rig->gated = kind;
  rig->at_gate = 0;
  pthread_cond_broadcast (&rig->changed);
}

static void
await_count (Rig *rig, const guint *count, guint wanted)
{
  gint64 deadline = stoker_now () + TIMEOUT;
  STOKER_LOCK_GUARD (&rig->lock);
  while (*count < wanted)
    g_assert_true (stoker_wait_until (&rig->changed, &rig->lock, deadline));
}

static void
revoke_range (void *data, const StokerFileInfo *file, guint64 offset, gsize size)
{
  Rig *rig = data;
  g_assert_true (stoker_fetch_await (rig->fetcher, &file->content, offset, size, 0)); /* nobody can join it */
  STOKER_LOCK_GUARD (&rig->lock);
  rig->revoked++;
  pthread_cond_broadcast (&rig->changed);
}

/* The parts last as long as the process, so the rigs stay within reach. */
static Rig *
new_rig (void)
{
  static Rig rigs[16];
  static guint count;
  Rig *rig = &rigs[count++];
  rig->gated = -1;
  rig->source = memory_source_new ();
  rig->bytes = g_malloc (FILE_SIZE);
  g_autoptr (GRand) random = g_rand_new_with_seed (count);
  for (gsize i = 0; i < FILE_SIZE; i++)
    rig->bytes[i] = g_rand_int (random);
  memory_source_write (rig->source, "data", rig->bytes, FILE_SIZE);
  StokerEntry entry = { 0 };
  g_assert_cmpint (stoker_source_stat (rig->source, &(StokerCall){ 0 }, "data", STOKER_ASK_NAME, &entry), ==,
                   0);
  rig->file = stoker_file_new (
      &(StokerFileInfo){ .path = "data", .content = { stoker_attr_content (&entry.attr), FILE_SIZE } });

  memory_source_set_hook (rig->source, pass_gate, rig);
  rig->kernel = (StokerPageCache){ .revoke = revoke_range, .data = rig };
  rig->chunks = stoker_chunks_new (NULL, 0, 64 * STOKER_MIB, &rig->stats);
  rig->fetcher =
      stoker_fetcher_new (rig->source, rig->chunks, stoker_throttle_new (0, 0), &rig->kernel, &rig->stats);
  return rig;
}

static void
will_wait (StokerRead *read)
{
}

static void
on_done (StokerRead *read, const guint8 *bytes, int result)
{
  Reader *reader = (Reader *)read;
  Rig *rig = reader->rig;
  if (result == 0)
    g_assert_cmpmem (bytes, read->size, rig->bytes + read->offset, read->size);
  STOKER_LOCK_GUARD (&rig->lock);
  reader->result = result;
  rig->finished++;
  pthread_cond_broadcast (&rig->changed);
}

static void
begin_read (Rig *rig, Reader *reader, guint64 offset, gsize size, StokerFetchExtent extent)
{
  *reader = (Reader){ .rig = rig,
                      .read = { .file = rig->file,
                                .offset = offset,
                                .size = size,
                                .extent = extent,
                                .will_wait = will_wait,
                                .done = on_done } };
  stoker_fetch (rig->fetcher, &reader->read);
}

static void
await_idle (Rig *rig)
{
  g_assert_true (
      stoker_fetch_await (rig->fetcher, &rig->file->info.content, 0, FILE_SIZE, stoker_now () + TIMEOUT));
}

/* Only while no other read is under way. */
static int
read_now (Rig *rig, guint64 offset, gsize size, StokerFetchExtent extent)
{
  Reader reader;
  guint before = rig->finished;
  begin_read (rig, &reader, offset, size, extent);
  await_count (rig, &rig->finished, before + 1);
  await_idle (rig);
  return reader.result;
}

static void
test_random_reads_fetch_each_unit_once (void)
{
  enum { READERS = 200 };
  Rig *rig = new_rig ();
  g_autofree Reader *readers = g_new (Reader, READERS);
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  for (guint i = 0; i < READERS; i++) {
    guint64 offset = g_rand_int_range (random, 0, FILE_SIZE);
    gsize size = g_rand_int_range (random, 1, (int)MIN (FILE_SIZE - offset, 5 * STOKER_UNIT_SIZE) + 1);
    begin_read (rig, &readers[i], offset, size, i % 16 ? STOKER_EXTENT_UNITS : STOKER_EXTENT_CHUNK);
  }
  await_count (rig, &rig->finished, READERS);
  for (guint i = 0; i < READERS; i++)
    g_assert_cmpint (readers[i].result, ==, 0);
  for (guint64 offset = 0; offset < FILE_SIZE; offset += STOKER_CHUNK_SIZE)
    g_assert_cmpint (read_now (rig, offset, MIN (FILE_SIZE - offset, STOKER_CHUNK_SIZE), STOKER_EXTENT_UNITS),
                     ==, 0);
  g_assert_cmpuint (memory_source_bytes_read (rig->source), ==, FILE_SIZE);
}

static void
test_neighbouring_misses_are_one_call (void)
{
  Rig *rig = new_rig ();
  Reader readers[6];
  set_gate (rig, MEMORY_OPEN);
  for (guint i = 0; i < G_N_ELEMENTS (readers); i++) /* across the end of a chunk */
    begin_read (rig, &readers[i], (10 + 2 * i) * STOKER_UNIT_SIZE, 2 * STOKER_UNIT_SIZE, STOKER_EXTENT_UNITS);
  set_gate (rig, -1);
  await_count (rig, &rig->finished, G_N_ELEMENTS (readers));
  await_idle (rig);
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_READ), ==, 1);
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_VALIDATE), ==, 1);
  g_assert_cmpuint (stoker_chunks_cached_bytes (rig->chunks, &rig->file->info.content), ==,
                    12 * STOKER_UNIT_SIZE);
}

static void
test_a_hit_does_not_wait_for_a_miss (void)
{
  Rig *rig = new_rig ();
  Reader miss, hit;
  g_assert_cmpint (read_now (rig, 0, 100, STOKER_EXTENT_UNITS), ==, 0);
  set_gate (rig, MEMORY_READ);
  begin_read (rig, &miss, STOKER_UNIT_SIZE, 100, STOKER_EXTENT_UNITS);
  await_count (rig, &rig->at_gate, 1);
  begin_read (rig, &hit, 200, 100, STOKER_EXTENT_UNITS);
  g_assert_cmpuint (rig->finished, ==, 2);
  g_assert_false (hit.read.waited);
  set_gate (rig, -1);
  await_count (rig, &rig->finished, 3);
}

static void
test_another_version_is_refused (void)
{
  Rig *rig = new_rig ();
  g_assert_cmpint (read_now (rig, 0, 100, STOKER_EXTENT_UNITS), ==, 0);
  memory_source_write (rig->source, "data", rig->bytes, FILE_SIZE);
  g_assert_cmpint (read_now (rig, STOKER_UNIT_SIZE, 100, STOKER_EXTENT_UNITS), ==, -ESTALE);
  g_assert_cmpint (
      stoker_fetch_ahead (rig->fetcher,
                          &(StokerPrefetch){ .file = rig->file, .priority = STOKER_PRIORITY_AHEAD }, 1,
                          G_MAXUINT32),
      ==, -ESTALE);
  g_assert_cmpuint (stoker_chunks_cached_bytes (rig->chunks, &rig->file->info.content), ==, STOKER_UNIT_SIZE);
}

static void
test_an_edit_during_a_read_is_revoked_and_not_cached (void)
{
  Rig *rig = new_rig ();
  Reader reader;
  set_gate (rig, MEMORY_VALIDATE);
  begin_read (rig, &reader, 0, 100, STOKER_EXTENT_UNITS);
  await_count (rig, &rig->at_gate, 1);
  memory_source_write (rig->source, "data", rig->bytes, FILE_SIZE);
  set_gate (rig, -1);
  await_count (rig, &rig->finished, 1);
  await_idle (rig);
  if (reader.result != -ESTALE)
    await_count (rig, &rig->revoked, 1);
  g_assert_cmpuint (stoker_chunks_cached_bytes (rig->chunks, &rig->file->info.content), ==, 0);
}

static void
test_an_error_is_passed_on_and_not_remembered (void)
{
  Rig *rig = new_rig ();
  rig->read_error = -EACCES;
  g_assert_cmpint (read_now (rig, 0, 100, STOKER_EXTENT_CHUNK), ==, -EACCES);
  rig->read_error = 0;
  g_assert_cmpint (read_now (rig, 0, 100, STOKER_EXTENT_CHUNK), ==, 0);
}

static void
test_exact_reads_fetch_what_is_asked (void)
{
  Rig *rig = new_rig ();
  g_assert_cmpint (read_now (rig, 3 * STOKER_BLOCK + 7, 100, STOKER_EXTENT_EXACT), ==, 0);
  g_assert_cmpuint (memory_source_bytes_read (rig->source), <=, STOKER_BLOCK);
  g_assert_cmpint (read_now (rig, FILE_SIZE - 2000, 2000, STOKER_EXTENT_EXACT), ==, 0);
}

static void
test_a_slice_that_was_fetched_ahead_is_a_hit_until_dropped (void)
{
  Rig *rig = new_rig ();
  StokerPrefetch prefetch = { .file = rig->file, .priority = STOKER_PRIORITY_AHEAD };
  g_assert_cmpint (stoker_fetch_head_ahead (rig->fetcher, &prefetch, 4 * STOKER_BLOCK), ==, 4 * STOKER_BLOCK);
  g_assert_cmpint (read_now (rig, 0, 4 * STOKER_BLOCK, STOKER_EXTENT_SLICE), ==, 0);
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_READ), ==, 1);
  g_assert_cmpint (read_now (rig, 4 * STOKER_BLOCK, 4 * STOKER_BLOCK, STOKER_EXTENT_SLICE), ==, 0);
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_READ), ==, 2);
  stoker_fetcher_drop (rig->fetcher, &rig->file->info.content);
  g_assert_cmpint (read_now (rig, 0, 4 * STOKER_BLOCK, STOKER_EXTENT_SLICE), ==, 0);
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_READ), ==, 3);
}

static void
test_prefetch_leaves_out_what_is_cached (void)
{
  Rig *rig = new_rig ();
  StokerPrefetch prefetch = { .file = rig->file, .priority = STOKER_PRIORITY_SPARE };
  g_assert_cmpint (read_now (rig, 5 * STOKER_UNIT_SIZE, 100, STOKER_EXTENT_UNITS), ==, 0);
  g_assert_cmpint (stoker_fetch_ahead (rig->fetcher, &prefetch, 0, G_MAXUINT32), ==, 15 * STOKER_UNIT_SIZE);
  g_assert_cmpint (stoker_fetch_ahead (rig->fetcher, &prefetch, 3, G_MAXUINT32), ==, 1000);
  g_assert_cmpint (read_now (rig, 0, STOKER_CHUNK_SIZE, STOKER_EXTENT_UNITS), ==, 0);
  g_assert_cmpuint (memory_source_bytes_read (rig->source), ==, STOKER_CHUNK_SIZE + 1000);
}

/* With one thread, a call that had to wait its turn would wait for ever. */
static void
test_what_a_reader_wants_next_passes_a_full_window (void)
{
  static StokerThrottle *throttle;
  throttle = stoker_throttle_new (0, 0);
  guint64 window = stoker_throttle_window (throttle, STOKER_PRIORITY_AHEAD);
  StokerTransfer ahead = { .priority = STOKER_PRIORITY_AHEAD, .bytes = window };
  StokerTransfer next = { .priority = STOKER_PRIORITY_NEXT, .bytes = window };
  g_assert_true (stoker_throttle_enter (throttle, &ahead));
  g_assert_true (stoker_throttle_enter (throttle, &next));
  stoker_throttle_leave (throttle, &ahead, window);
  g_assert_false (stoker_throttle_enter (throttle, &(StokerTransfer){ .priority = STOKER_PRIORITY_SPARE }));
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/fetch/random-reads-fetch-each-unit-once", test_random_reads_fetch_each_unit_once);
  g_test_add_func ("/fetch/neighbouring-misses-are-one-call", test_neighbouring_misses_are_one_call);
  g_test_add_func ("/fetch/a-hit-does-not-wait-for-a-miss", test_a_hit_does_not_wait_for_a_miss);
  g_test_add_func ("/fetch/another-version-is-refused", test_another_version_is_refused);
  g_test_add_func ("/fetch/an-edit-during-a-read-is-revoked-and-not-cached",
                   test_an_edit_during_a_read_is_revoked_and_not_cached);
  g_test_add_func ("/fetch/an-error-is-passed-on-and-not-remembered",
                   test_an_error_is_passed_on_and_not_remembered);
  g_test_add_func ("/fetch/exact-reads-fetch-what-is-asked", test_exact_reads_fetch_what_is_asked);
  g_test_add_func ("/fetch/a-slice-that-was-fetched-ahead-is-a-hit-until-dropped",
                   test_a_slice_that_was_fetched_ahead_is_a_hit_until_dropped);
  g_test_add_func ("/fetch/prefetch-leaves-out-what-is-cached", test_prefetch_leaves_out_what_is_cached);
  g_test_add_func ("/fetch/what-a-reader-wants-next-passes-a-full-window",
                   test_what_a_reader_wants_next_passes_a_full_window);
  return g_test_run ();
}
