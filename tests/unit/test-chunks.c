/* The chunk store, over temporary directories. Each store stands for one mount. */
#include "cache/chunks/chunks.h"
#include "cache/chunks/survey.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>

#define MIB STOKER_MIB

typedef struct {
  StokerChunks *chunks;
  StokerCacheDisk disks[3];
  guint count;
  StokerStats stats;
} Store;

static char *top;
static Store stores[64]; /* a store lasts as long as its process */
static guint64 measured;

static char *
path_of (char disk)
{
  return g_strdup_printf ("%s%s/%c", top, g_test_get_path (), disk);
}

/* @disks has a letter for each. */
static Store *
open_store (const char *source, const char *disks, guint64 limit, guint64 memory)
{
  static guint used;
  Store *store = &stores[used++];
  StokerCacheSource owner = { source, stoker_hash (source, strlen (source), 0) };
  for (; disks[store->count]; store->count++) {
    g_autofree char *path = path_of (disks[store->count]);
    g_autoptr (GError) error = NULL;
    store->disks[store->count] = (StokerCacheDisk){ stoker_cache_dir_open (path, &owner, -1, &error), limit };
    g_assert_no_error (error);
  }
  store->chunks = stoker_chunks_new (store->disks, store->count, memory, &store->stats);
  return store;
}

static void
close_store (Store *store)
{
  stoker_chunks_close (store->chunks);
  for (guint i = 0; i < store->count; i++)
    stoker_cache_dir_release (store->disks[i].dir);
}

static StokerContent
file (guint64 number, guint64 size)
{
  return (StokerContent){ { stoker_hash_pair (number, 1), stoker_hash_pair (number, 2) }, size };
}

static gsize
chunk_size (const StokerContent *content, guint64 chunk)
{
  return MIN (content->size - chunk * MIB, MIB);
}

/* Bytes that do not compress, and that differ for each chunk of each file. */
static StokerBuffer *
make_chunk (const StokerContent *content, guint64 chunk)
{
  StokerBuffer *buffer = stoker_buffer_new (chunk_size (content, chunk));
  guint64 state = stoker_hash_pair (chunk, content->id.seed) | 1;
  for (gsize at = 0; at < chunk_size (content, chunk); at += sizeof state) {
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    memcpy (buffer + at, &state, sizeof state);
  }
  return buffer;
}

static void
put_file (Store *store, StokerContent content, guint32 set)
{
  StokerAdmission admission = { .hint.set = set, .compress = TRUE, .delivered = TRUE };
  for (guint64 chunk = 0; chunk * MIB < content.size; chunk++) {
    g_autoptr (StokerBuffer) buffer = make_chunk (&content, chunk);
    stoker_chunks_put_buffer (store->chunks, &content, chunk * STOKER_CHUNK_UNITS, buffer,
                              chunk_size (&content, chunk), &admission);
  }
}

/* Returns how many of its chunks could be read, all of which must be right. */
static guint
read_file (Store *store, StokerContent content)
{
  guint found = 0;
  for (guint64 chunk = 0; chunk * MIB < content.size; chunk++) {
    gsize size = chunk_size (&content, chunk);
    guint32 all = stoker_unit_mask (0, stoker_div_up (size, STOKER_UNIT_SIZE));
    g_autoptr (StokerBuffer) expected = make_chunk (&content, chunk);
    g_autoptr (StokerBuffer) got = stoker_buffer_new (size);
    if (stoker_chunks_read (store->chunks, &content, chunk * STOKER_CHUNK_UNITS, all, got,
                            &(StokerEvictionHint){ 0 })
        != all)
      continue;
    g_assert_true (memcmp (got, expected, size) == 0);
    found++;
  }
  return found;
}

static void
cache_file (const char *source, guint64 limit, StokerContent content, guint32 set)
{
  Store *store = open_store (source, "a", limit, 8 * MIB);
  put_file (store, content, set);
  close_store (store);
}

/* In a mount of its own, which makes @source the one used last. */
static guint
cached_chunks (const char *source, const char *disks, guint64 limit, StokerContent content)
{
  Store *store = open_store (source, disks, limit, 8 * MIB);
  guint found = read_file (store, content);
  close_store (store);
  return found;
}

static int
add_size (const char *path, const struct stat *st, int kind, struct FTW *walk)
{
  measured += (guint64)st->st_blocks * 512;
  return 0;
}

static guint64
size_on_disk (char disk)
{
  g_autofree char *path = path_of (disk);
  measured = 0;
  nftw (path, add_size, 8, FTW_PHYS);
  return measured;
}

static int
remove_one (const char *path, const struct stat *st, int kind, struct FTW *walk)
{
  return remove (path);
}

static void
remove_tree (const char *path)
{
  g_assert_cmpint (nftw (path, remove_one, 8, FTW_PHYS | FTW_DEPTH), ==, 0);
}

static void
test_memory_alone (void)
{
  Store *store = open_store ("/x", "", 0, 8 * MIB);
  put_file (store, file (1, 4 * MIB), STOKER_SET_GENERAL);
  put_file (store, file (2, 4 * MIB + 5), STOKER_SET_GENERAL);
  g_assert_cmpuint (read_file (store, file (2, 4 * MIB + 5)), ==, 5);
  g_assert_cmpuint (read_file (store, file (1, 4 * MIB)), ==, 2);
  g_assert_cmpuint (stoker_chunks_usage (store->chunks).memory_bytes, <=, 8 * MIB);
  stoker_chunks_lend_memory (store->chunks, 100 * MIB);
  g_assert_cmpuint (stoker_chunks_usage (store->chunks).memory_bytes, <=, 4 * MIB);
  g_assert_cmpuint (stoker_chunks_usage (store->chunks).memory_bytes, >=, 3 * MIB);
}

static void
test_equal_keys_never_give_other_bytes (void)
{
  for (guint reopens = 0; reopens < 2; reopens++) {
    StokerContent content = file (reopens, MIB), twin = content;
    twin.id.seed++;
    Store *store = open_store ("/x", "a", 16 * MIB, 8 * MIB);
    put_file (store, content, STOKER_SET_GENERAL);
    if (reopens) {
      close_store (store);
      store = open_store ("/x", "a", 16 * MIB, 8 * MIB);
    }
    g_assert_cmpuint (read_file (store, content), ==, 1);
    g_assert_cmpuint (read_file (store, twin), ==, 0);
    close_store (store);
  }
}

static void
test_mixed_extents_outlast_the_mount (void)
{
  Store *store = open_store ("/x", "a", 32 * MIB, 8 * MIB);
  for (guint i = 1; i <= 30; i++)
    put_file (store, file (i, i % 3 ? (guint64)i * 4001 : MIB + i), STOKER_SET_GENERAL);
  StokerContent text = file (0, MIB);
  g_autoptr (StokerBuffer) buffer = memset (stoker_buffer_new (MIB), 'x', MIB);
  stoker_chunks_put_buffer (store->chunks, &text, 0, buffer, MIB, &(StokerAdmission){ .compress = TRUE });
  close_store (store);
  g_assert_cmpuint (size_on_disk ('a'), <, 12 * MIB);

  store = open_store ("/x", "a", 32 * MIB, 8 * MIB);
  for (guint i = 1; i <= 30; i++)
    g_assert_cmpuint (read_file (store, file (i, i % 3 ? (guint64)i * 4001 : MIB + i)), ==, i % 3 ? 1 : 2);
  g_autoptr (StokerBuffer) got = stoker_buffer_new (MIB);
  g_assert_cmpuint (stoker_chunks_read (store->chunks, &text, 0, 0xffff, got, &(StokerEvictionHint){ 0 }), ==,
                    0xffff);
  g_assert_true (memcmp (got, buffer, MIB) == 0);
  close_store (store);
}

static void
test_room (void)
{
  Store *store = open_store ("/x", "a", 16 * MIB, 8 * MIB);
  put_file (store, file (1, 4 * MIB), STOKER_SET_PINNED);
  put_file (store, file (2, 2 * MIB), STOKER_SET_GENERAL);
  close_store (store);

  store = open_store ("/x", "a", 16 * MIB, 8 * MIB);
  StokerRoom room = { 0 };
  while (room.capacity - room.reach != 4 * MIB)
    room = stoker_chunks_room (store->chunks, &(StokerEvictionHint){ .set = STOKER_SET_FIRST_DATASET });
  g_assert_cmpuint (room.capacity, >, 15 * MIB);
  g_assert_cmpuint (room.capacity - room.free, ==, 6 * MIB);
  g_assert_true (room.can_evict);
  close_store (store);
}

static void
test_estimate (void)
{
  Store *store = open_store ("/x", "", 0, 64 * MIB);
  StokerContent content = file (1, 512 * MIB + 5);
  g_autoptr (StokerBuffer) unit = memset (stoker_buffer_new (STOKER_UNIT_SIZE), 1, STOKER_UNIT_SIZE);
  for (guint64 chunk = 0; chunk < 256; chunk++)
    stoker_chunks_put (store->chunks, &content, chunk * STOKER_CHUNK_UNITS, unit, STOKER_UNIT_SIZE,
                       &(StokerAdmission){ 0 });
  g_assert_cmpuint (stoker_chunks_cached_bytes (store->chunks, &content), ==, 16 * MIB);
  g_assert_cmpuint (stoker_chunks_estimate_cached_bytes (store->chunks, &content), ==, 16 * MIB);
}

static void
test_notes_are_bounded (void)
{
  Store *store = open_store ("/x", "a", 16 * MIB, MIB);
  g_autoptr (GBytes) note = g_bytes_new_take (g_malloc0 (300 * STOKER_KIB), 300 * STOKER_KIB);
  g_autoptr (GBytes) huge = g_bytes_new_take (g_malloc0 (2 * MIB), 2 * MIB);
  for (const char *key = "abcadef"; *key; key++)
    stoker_chunks_save_note (store->chunks, (char[]){ *key, 0 }, note);
  stoker_chunks_save_note (store->chunks, "d", NULL);
  stoker_chunks_save_note (store->chunks, "e", huge);
  stoker_chunks_save_note (store->chunks, "b", note);
  close_store (store);
  g_assert_cmpuint (size_on_disk ('a'), <, 700 * STOKER_KIB);

  store = open_store ("/x", "a", 16 * MIB, MIB);
  for (const char *key = "abcdef"; *key; key++) {
    g_autoptr (GBytes) found = stoker_chunks_load_note (store->chunks, (char[]){ *key, 0 });
    g_assert_cmpint (found && g_bytes_equal (found, note), ==, strchr ("bf", *key) != NULL);
  }
  close_store (store);
}

static void
test_disks_share_the_data_and_fail_alone (void)
{
  Store *store = open_store ("/x", "ab", 32 * MIB, 8 * MIB);
  for (guint i = 0; i < 1000; i++)
    put_file (store, file (i, 16 * STOKER_KIB), STOKER_SET_GENERAL);
  close_store (store);
  guint64 percent = 100 * size_on_disk ('a') / (size_on_disk ('a') + size_on_disk ('b'));
  g_assert_cmpuint (percent, >=, 40);
  g_assert_cmpuint (percent, <, 60);

  guint found[3] = { 0 };
  const char *const lists[] = { "bca", "a", "b" };
  for (guint list = 0; list < G_N_ELEMENTS (lists); list++) {
    store = open_store ("/x", lists[list], 32 * MIB, 8 * MIB);
    for (guint i = 0; i < 1000; i++)
      found[list] += read_file (store, file (i, 16 * STOKER_KIB));
    close_store (store);
  }
  g_assert_cmpuint (found[0], ==, 1000);
  g_assert_cmpuint (found[1] + found[2], ==, 1000);
}

static int
zero_segment (const char *path, const struct stat *st, int kind, struct FTW *walk)
{
  return g_str_has_suffix (path, ".segment")
         && (truncate (path, 0) != 0 || truncate (path, st->st_size) != 0);
}

/* Several files, because the disk that is asked first depends on a hash. */
static void
test_a_damaged_copy_does_not_spoil_a_good_one (void)
{
  const gsize unit = STOKER_UNIT_SIZE, size = 3 * unit;
  Store *damaged = open_store ("/x", "a", 32 * MIB, 8 * MIB),
        *good = open_store ("/x", "b", 32 * MIB, 8 * MIB);
  for (guint i = 0; i < 16; i++) {
    StokerContent content = file (i, size);
    g_autoptr (StokerBuffer) bytes = make_chunk (&content, 0);
    put_file (damaged, content, STOKER_SET_GENERAL);
    stoker_chunks_put (good->chunks, &content, 1, bytes + unit, unit, &(StokerAdmission){ 0 });
  }
  close_store (damaged);
  close_store (good);
  g_autofree char *path = path_of ('a');
  g_assert_cmpint (nftw (path, zero_segment, 8, FTW_PHYS), ==, 0);

  Store *store = open_store ("/x", "ab", 32 * MIB, 8 * MIB);
  for (guint i = 0; i < 16; i++) {
    StokerContent content = file (i, size);
    g_autoptr (StokerBuffer) expected = make_chunk (&content, 0), got = stoker_buffer_new (size);
    g_assert_cmpuint (stoker_chunks_read (store->chunks, &content, 0, 7, got, &(StokerEvictionHint){ 0 }), ==,
                      2);
    g_assert_true (memcmp (got + unit, expected + unit, unit) == 0);
  }
  close_store (store);
}

static void
test_a_full_disk_passes_chunks_on (void)
{
  Store *store = open_store ("/x", "abc", 4 * MIB + MIB / 2, 8 * MIB);
  put_file (store, file (1, 12 * MIB), STOKER_SET_PINNED);
  close_store (store);
  g_assert_cmpuint (cached_chunks ("/x", "abc", 4 * MIB + MIB / 2, file (1, 12 * MIB)), ==, 12);
}

static void
test_the_idle_source_used_longest_ago_makes_way (void)
{
  const guint64 limit = 26 * MIB;
  const StokerContent data = file (1, 8 * MIB), pinned = file (2, 2 * MIB);
  cache_file ("/first", limit, data, STOKER_SET_GENERAL);
  Store *store = open_store ("/second", "a", limit, 8 * MIB);
  put_file (store, pinned, STOKER_SET_PINNED);
  put_file (store, data, STOKER_SET_GENERAL);
  close_store (store);
  g_assert_cmpuint (cached_chunks ("/first", "a", limit, data), ==, 8);

  cache_file ("/third", limit, file (1, 15 * MIB), STOKER_SET_GENERAL);
  g_assert_cmpuint (size_on_disk ('a'), <=, limit);
  g_assert_cmpuint (cached_chunks ("/third", "a", limit, file (1, 15 * MIB)), ==, 15);
  g_assert_cmpuint (cached_chunks ("/first", "a", limit, data), ==, 8);
  g_assert_cmpuint (cached_chunks ("/second", "a", limit, data), ==, 0);

  cache_file ("/fourth", limit, file (1, 40 * MIB), STOKER_SET_GENERAL);
  g_assert_cmpuint (size_on_disk ('a'), <=, limit);
  g_assert_cmpuint (cached_chunks ("/fourth", "a", limit, file (1, 40 * MIB)), >=, 22);
  g_assert_cmpuint (cached_chunks ("/second", "a", limit, pinned), ==, 2);
  g_autofree char *path = path_of ('a');
  g_autoptr (StokerSurvey) survey = stoker_survey_new (path, NULL);
  g_assert_cmpuint (survey->areas->len, <, 4);
}

static void
test_running_mounts_come_to_equal_shares (void)
{
  const guint64 limit = 24 * MIB;
  Store *first = open_store ("/x", "a", limit, 4 * MIB);
  put_file (first, file (1, 22 * MIB), STOKER_SET_GENERAL);
  Store *second = open_store ("/x", "a", limit, 4 * MIB);
  stoker_chunks_usage (second->chunks);
  g_assert_cmpuint (read_file (first, file (1, 22 * MIB)), ==, 22);

  for (guint64 i = 2; stoker_chunks_usage (second->chunks).disk_bytes < 10 * MIB; i++) {
    put_file (second, file (i, 4 * MIB), STOKER_SET_GENERAL);
    g_assert_cmpuint (size_on_disk ('a'), <=, limit);
  }
  put_file (second, file (1, 30 * MIB), STOKER_SET_GENERAL);
  g_assert_cmpuint (read_file (first, file (1, 22 * MIB)), >=, 10);
  close_store (first);
  close_store (second);
  g_assert_cmpuint (size_on_disk ('a'), <=, limit);
}

static void
test_an_idle_journal_is_counted_and_stays (void)
{
  g_autofree char *path = path_of ('a');
  g_autofree char *staging = g_strconcat (path, "/stoker-job-2/" STOKER_STAGING_DIR, NULL);
  g_autofree char *data = stoker_path_join (staging, "1.data");
  g_mkdir_with_parents (staging, 0700);
  stoker_autofd int fd = open (data, O_WRONLY | O_CREAT, 0600);
  g_assert_cmpint (posix_fallocate (fd, 0, 6 * MIB), ==, 0);
  /* With more memory, a batch may be evicted before it is written, and still takes its room. */
  Store *store = open_store ("/x", "a", 12 * MIB, MIB);
  put_file (store, file (1, 12 * MIB), STOKER_SET_GENERAL);
  close_store (store);
  g_assert_cmpuint (size_on_disk ('a'), <=, 12 * MIB);
  g_assert_cmpuint (size_on_disk ('a'), >, 10 * MIB);
  g_assert_cmpint (access (data, F_OK), ==, 0);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  top = g_dir_make_tmp ("stoker-chunks-XXXXXX", NULL);
  g_test_add_func ("/chunks/memory-alone", test_memory_alone);
  g_test_add_func ("/chunks/equal-keys", test_equal_keys_never_give_other_bytes);
  g_test_add_func ("/chunks/mixed-extents", test_mixed_extents_outlast_the_mount);
  g_test_add_func ("/chunks/room", test_room);
  g_test_add_func ("/chunks/estimate", test_estimate);
  g_test_add_func ("/chunks/notes", test_notes_are_bounded);
  g_test_add_func ("/chunks/disks", test_disks_share_the_data_and_fail_alone);
  g_test_add_func ("/chunks/damaged-copy", test_a_damaged_copy_does_not_spoil_a_good_one);
  g_test_add_func ("/chunks/full-disk", test_a_full_disk_passes_chunks_on);
  g_test_add_func ("/chunks/idle-sources", test_the_idle_source_used_longest_ago_makes_way);
  g_test_add_func ("/chunks/running-mounts", test_running_mounts_come_to_equal_shares);
  g_test_add_func ("/chunks/idle-journal", test_an_idle_journal_is_counted_and_stays);
  int status = g_test_run ();
  remove_tree (top);
  return status;
}
