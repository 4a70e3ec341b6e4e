/* Drives libstoker-mpi through its public header, under mpirun: driver SCENARIO DIRECTORY.
 *
 * Item j of row i always holds 3 i + j, so that the tests can check the files without knowing the split. */
#include <glib.h>
#include <stdio.h>
#include <stoker-mpi.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NMEMB 3
#define ROW_BYTES (NMEMB * sizeof (gint64))

static GError *error;

#define MUST(call)                                                                                           \
  do {                                                                                                       \
    gboolean went_well = (call) != 0;                                                                        \
    g_assert_no_error (error);                                                                               \
    g_assert_true (went_well);                                                                               \
  } while (0)

typedef struct {
  MPI_Comm comm;
  int rank, size;
  const char *dir;
} Job;

static Job
job_on (MPI_Comm comm, const char *dir)
{
  Job job = { .comm = comm, .dir = dir };
  MPI_Comm_rank (comm, &job.rank);
  MPI_Comm_size (comm, &job.size);
  return job;
}

static StokerMpi *
new_mpi (const Job *job, guint writers, guint64 aggregate)
{
  StokerMpi *mpi = NULL;
  MUST (mpi = stoker_mpi_new (job->comm, writers, aggregate, &error));
  return mpi;
}

typedef struct {
  guint64 first, count;
} Rows;

/* This rank's part of @total rows: uneven, and sometimes none. */
static Rows
own_rows (const Job *job, guint64 total, guint32 seed)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (seed);
  Rows rows = { 0 };
  for (int rank = 0; rank <= job->rank; rank++) {
    rows.first += rows.count;
    guint64 left = total - rows.first, limits[] = { 0, 5, left / 4, left };
    guint64 drawn = g_rand_int (random);
    rows.count = rank == job->size - 1 ? left : MIN (drawn / 4 % (limits[drawn % 4] + 1), left);
  }
  return rows;
}

static gint64 *
make_values (guint64 first, guint64 count)
{
  gint64 *values = g_new (gint64, count * NMEMB);
  for (guint64 i = 0; i < count * NMEMB; i++)
    values[i] = (gint64)(first * NMEMB + i);
  return values;
}

/* Blocks */

static void
write_rows (const Job *job, StokerMpiBlock *block, guint64 first, guint64 total, guint32 seed)
{
  Rows rows = own_rows (job, total, seed);
  g_autofree gint64 *values = make_values (first + rows.first, rows.count);
  MUST (stoker_mpi_block_write (block, first, rows.count, "<i8", values, rows.count * ROW_BYTES, &error));
}

static void
check_rows (const Job *job, StokerMpiBlock *block, guint64 total, guint32 seed)
{
  Rows rows = own_rows (job, total, seed);
  g_autofree gint64 *expected = make_values (rows.first, rows.count);
  g_autofree gint64 *got = g_malloc0 (rows.count * ROW_BYTES);
  MUST (stoker_mpi_block_read (block, 0, rows.count, "<i8", got, rows.count * ROW_BYTES, &error));
  g_assert_cmpmem (got, rows.count * ROW_BYTES, expected, rows.count * ROW_BYTES);
}

/* Ends with 3,001 rows in files of 666, 667, 667, 500 and 501, some of which were written twice. */
static void
exercise_block (const Job *job, StokerMpi *mpi, const char *path, guint32 seed)
{
  StokerMpiBlock *block = NULL;
  MUST (block = stoker_mpi_block_create (mpi, path, "<i4", NMEMB, 2000, 3, &error));
  MUST (stoker_block_set_attribute (stoker_mpi_block_local (block), "rank", "<i4", &job->rank, 1, &error));
  write_rows (job, block, 0, 1500, seed);
  write_rows (job, block, 1000, 1000, seed + 1);
  MUST (stoker_mpi_block_close (block, &error));

  MUST (block = stoker_mpi_block_open (mpi, path, &error));
  write_rows (job, block, 10, 100, seed + 2);
  MUST (stoker_mpi_block_grow (block, 1001, 2, &error));
  write_rows (job, block, 2000, 1001, seed + 3);
  check_rows (job, block, 3001, seed + 4);
  MUST (stoker_mpi_block_close (block, &error));
}

static void
exercise_blocks (const Job *job, const char *prefix)
{
  static const guint64 aggregates[] = { 0, 2000, 1 << 20 };
  for (int writers = 1; writers <= job->size; writers++) {
    for (guint i = 0; i < G_N_ELEMENTS (aggregates); i++) {
      StokerMpi *mpi = new_mpi (job, writers, aggregates[i]);
      g_autofree char *path = g_strdup_printf ("%s/%s-%d-%u", job->dir, prefix, writers, i);
      exercise_block (job, mpi, path, 100 * writers + 10 * i);
      stoker_mpi_free (mpi);
    }
  }
}

static void
write_serial_block (const char *dir)
{
  g_autofree char *path = g_build_filename (dir, "serial", NULL);
  g_autofree gint64 *values = make_values (0, 3001);
  StokerBlock *block = NULL;
  MUST (block = stoker_block_create (path, "<i4", NMEMB, (guint64[]){ 666, 667, 667, 500, 501 }, 5, &error));
  MUST (stoker_block_set_attribute (block, "rank", "<i4", &(int){ 0 }, 1, &error));
  MUST (stoker_block_write (block, 0, 3001, "<i8", values, 3001 * ROW_BYTES, &error));
  MUST (stoker_block_close (block, &error));
}

static void
run_blocks (const Job *job)
{
  if (job->rank == 0)
    write_serial_block (job->dir);
  exercise_blocks (job, "all");

  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split (job->comm, job->rank % 2, -job->rank, &half);
  Job part = job_on (half, job->dir);
  exercise_blocks (&part, job->rank % 2 ? "odd" : "even");
  MPI_Comm_free (&half);
}

/* Each rank writes $ROWS rows in one call, to a block of $FILES files. */
static void
run_even (const Job *job)
{
  guint64 count = g_ascii_strtoull (g_getenv ("ROWS"), NULL, 10);
  guint64 files = g_ascii_strtoull (g_getenv ("FILES"), NULL, 10);
  StokerMpi *mpi = new_mpi (job, 2, STOKER_MPI_DEFAULT_AGGREGATE);
  g_autofree char *path = g_build_filename (job->dir, "even", NULL);
  g_autofree gint64 *values = make_values (job->rank * count, count);
  StokerMpiBlock *block = NULL;
  MUST (block = stoker_mpi_block_create (mpi, path, "<i8", NMEMB, job->size * count, files, &error));
  if (!stoker_mpi_block_write (block, 0, count, NULL, values, count * ROW_BYTES, &error))
    printf ("%s\n", error->message);
  g_clear_error (&error);
  MUST (stoker_mpi_block_close (block, &error));
  stoker_mpi_free (mpi);
}

/* Rank 0 moves more than 2 GiB in one call, so that rank 1's bytes lie past that too. Its memory is one small
 * piece, mapped again and again, but for the last page. */
static void
run_huge (const Job *job)
{
  const gsize piece = 8 << 20, page = 4096;
  gsize size = job->rank == 0 ? ((gsize)2 << 30) + page : page;
  guint8 *bytes =
      mmap (NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  int fd = memfd_create ("piece", 0);
  g_assert_cmpint (ftruncate (fd, (off_t)piece), ==, 0);
  for (gsize at = 0; at + piece < size; at += piece)
    g_assert_true (
        mmap (bytes + at, piece, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, 0)
        == bytes + at);
  bytes[0] = 1;
  bytes[size - 1] = 100 + job->rank;

  StokerMpi *mpi = new_mpi (job, 1, STOKER_MPI_DEFAULT_AGGREGATE);
  g_autofree char *path = g_build_filename (job->dir, "huge", NULL);
  StokerMpiBlock *block = NULL;
  MUST (block =
            stoker_mpi_block_create (mpi, path, "<u1", 1, ((gsize)2 << 30) + job->size * page, 1, &error));
  MUST (stoker_mpi_block_write (block, 0, size, NULL, bytes, size, &error));
  bytes[0] = bytes[size - 1] = 0;
  MUST (stoker_mpi_block_read (block, 0, size, NULL, bytes, size, &error));
  g_assert_cmpint (bytes[0], ==, 1);
  g_assert_cmpint (bytes[size - 1], ==, 100 + job->rank);
  MUST (stoker_mpi_block_close (block, &error));
  stoker_mpi_free (mpi);
}

/* Stores */

static StokerTensorWrite
table_write (const char *name, const guint64 *shape, const gint64 *values)
{
  return (StokerTensorWrite){ .tensor = { name, shape, 2, STOKER_DTYPE_I64 },
                              .data = values,
                              .size = shape[0] * ROW_BYTES };
}

/* Generation 1 has every seventh row wrong. Generation 2 mends them, and adds a hundred. */
static void
persist_twice (const Job *job, StokerMpi *mpi, StokerStore *store, guint64 total, guint32 seed)
{
  Rows rows = own_rows (job, total, seed);
  guint64 shape[] = { rows.count, NMEMB }, none[] = { 0, NMEMB };
  g_autofree gint64 *values = make_values (rows.first, rows.count + 100);
  g_autoptr (GArray) dirty = g_array_new (FALSE, FALSE, sizeof (gint64));
  for (gint64 row = (gint64)rows.count - 1; row >= 0; row -= 7) {
    values[row * NMEMB] = -1;
    g_array_append_vals (dirty, (gint64[]){ row, row }, 2);
  }
  StokerTensorWrite writes[] = {
    table_write ("table", shape, values),
    table_write ("empty", none, NULL),
    { .tensor = { "rank", NULL, 0, STOKER_DTYPE_I32 }, .data = &job->rank, .size = sizeof job->rank },
  };
  g_assert_cmpuint (stoker_mpi_persist (mpi, store, writes, 3, "{\"step\": 1}", 0, &error), ==, 1);

  g_autofree gint64 *mended = make_values (rows.first, rows.count + 100);
  shape[0] += job->rank == job->size - 1 ? 100 : 0;
  writes[0] = table_write ("table", shape, mended);
  writes[0].mode = STOKER_WRITE_DIRTY;
  writes[0].rows = (const gint64 *)dirty->data;
  writes[0].row_count = dirty->len;
  writes[1].mode = STOKER_WRITE_REMOVE;
  MUST (stoker_mpi_persist (mpi, store, writes, 2, NULL, 0, &error) == 2);
  g_assert_cmpuint (stoker_store_base (store), ==, 2);
}

/* Every rank updates row 5, and only the last has it right. */
static void
persist_rival_updates (const Job *job, StokerMpi *mpi, StokerStore *store)
{
  g_autofree gint64 *values = make_values (5 + job->size - 1 - job->rank, 1);
  StokerTensorWrite update = { { "table", (guint64[]){ 0, NMEMB }, 2, STOKER_DTYPE_I64 },
                               values,
                               ROW_BYTES,
                               (gint64[]){ 5 },
                               1,
                               STOKER_WRITE_UPDATE };
  MUST (stoker_mpi_persist (mpi, store, &update, 1, NULL, 0, &error) == 3);
}

static void
restore_and_check (const Job *job, const char *path, guint64 total, guint32 seed)
{
  StokerMpi *mpi = new_mpi (job, 2, 0);
  StokerStore *store = NULL;
  StokerSnapshot *snapshot = NULL;
  MUST (store = stoker_store_open (path, 0, &error));
  MUST (snapshot = stoker_mpi_snapshot_open (mpi, store, 0, &error));
  g_assert_cmpuint (stoker_snapshot_find (snapshot, "table")->shape[0], ==, total);
  g_assert_null (stoker_snapshot_find (snapshot, "empty"));
  g_assert_nonnull (strstr (stoker_snapshot_extra (snapshot), "step"));

  Rows rows = own_rows (job, total, seed);
  g_autofree gint64 *expected = make_values (rows.first, rows.count);
  g_autofree gint64 *got = g_malloc0 (rows.count * ROW_BYTES);
  int rank = -1;
  StokerTensorRead reads[] = { { "table", rows.first, rows.count, got, rows.count * ROW_BYTES },
                               { "rank", 0, 1, &rank, sizeof rank } };
  MUST (stoker_mpi_restore (mpi, store, snapshot, reads, 2, &error));
  g_assert_cmpmem (got, reads[0].size, expected, reads[0].size);
  g_assert_cmpint (rank, ==, 0);
  g_assert_cmpuint (stoker_store_base (store), ==, 3);
  stoker_snapshot_close (snapshot);
  stoker_store_close (store);
  stoker_mpi_free (mpi);
}

static void
run_stores (const Job *job)
{
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split (job->comm, job->rank % 2, job->rank, &half);
  Job part = job_on (half, job->dir);
  for (int writers = 1; writers <= job->size; writers++) {
    for (guint64 aggregate = 0; aggregate <= 400000; aggregate += 200000) {
      StokerMpi *mpi = new_mpi (job, writers, aggregate);
      g_autofree char *path = g_strdup_printf ("%s/store-%d-%d", job->dir, writers, (int)aggregate);
      StokerStore *store = NULL;
      MUST (store = stoker_store_open (path, STOKER_STORE_CREATE, &error));
      persist_twice (job, mpi, store, 15000, writers + aggregate);
      persist_rival_updates (job, mpi, store);
      stoker_store_close (store);
      stoker_mpi_free (mpi);
      restore_and_check (&part, path, 15100, writers);
    }
  }
  MPI_Comm_free (&half);
}

/* Bad input: rank 1 is always the odd one, and every rank prints what it is told. */

static void
refused (gboolean went_well)
{
  g_assert_false (went_well);
  printf ("%s\n", error->message);
  g_clear_error (&error);
}

static void
misuse_blocks (const Job *job, StokerMpi *mpi)
{
  gboolean odd = job->rank == 1;
  g_autofree char *path = g_build_filename (job->dir, "block", NULL);
  gint64 row[NMEMB] = { 0 };
  refused (stoker_mpi_block_open (mpi, path, &error) != NULL);
  refused (stoker_mpi_block_create (mpi, path, odd ? "<f8" : "<i8", NMEMB, 10, 1, &error) != NULL);
  refused (stoker_mpi_block_create (mpi, path, "<i8", NMEMB + odd, 10, 1, &error) != NULL);
  StokerMpiBlock *block = NULL;
  MUST (block = stoker_mpi_block_create (mpi, path, "<i8", NMEMB, 10, 1, &error));
  refused (stoker_mpi_block_write (block, 0, 1, NULL, row, sizeof row - odd, &error));
  refused (stoker_mpi_block_write (block, 9, 1, NULL, row, sizeof row, &error));
  refused (odd ? stoker_mpi_block_read (block, 0, 1, NULL, row, sizeof row, &error)
               : stoker_mpi_block_write (block, 0, 1, NULL, row, sizeof row, &error));
  refused (stoker_mpi_block_grow (block, 10 + odd, 1, &error));
  MUST (stoker_mpi_block_close (block, &error));
}

static void
misuse_store (const Job *job, StokerMpi *mpi)
{
  gboolean odd = job->rank == 1;
  g_autofree char *path = g_build_filename (job->dir, "store", NULL);
  StokerStore *store = NULL;
  MUST (store = stoker_store_open (path, STOKER_STORE_CREATE, &error));
  gint64 row[NMEMB] = { 0 };
  StokerTensorWrite write = table_write ("table", (guint64[]){ 1, NMEMB }, row), other = write;
  MUST (stoker_mpi_persist (mpi, store, &write, 1, NULL, 0, &error));

  other.tensor.dtype = STOKER_DTYPE_F64;
  refused (stoker_mpi_persist (mpi, store, odd ? &other : &write, 1, NULL, 0, &error) != 0);
  other = table_write ("table", (guint64[]){ 3, 1 }, row);
  other.size = sizeof row;
  refused (stoker_mpi_persist (mpi, store, odd ? &other : &write, 1, NULL, 0, &error) != 0);
  refused (stoker_mpi_persist (mpi, store, &write, !odd, NULL, 0, &error) != 0);
  write = (StokerTensorWrite){ write.tensor, row, sizeof row, (gint64[]){ odd }, 1, STOKER_WRITE_DIRTY };
  refused (stoker_mpi_persist (mpi, store, &write, 1, NULL, 0, &error) != 0);
  write.rows = (gint64[]){ 0 };
  stoker_store_set_base (store, !odd);
  refused (stoker_mpi_persist (mpi, store, &write, 1, NULL, 0, &error) != 0);
  refused (stoker_mpi_snapshot_open (mpi, store, 2, &error) != NULL);
  stoker_store_close (store);
}

static void
run_misuse (const Job *job)
{
  refused (stoker_mpi_new (job->comm, job->rank == 1 ? 3 : 2, 0, &error) != NULL);
  StokerMpi *mpi = new_mpi (job, 2, 0);
  misuse_blocks (job, mpi);
  misuse_store (job, mpi);
  stoker_mpi_free (mpi);
}

int
main (int argc, char **argv)
{
  static const struct {
    const char *name;
    void (*run) (const Job *job);
  } scenarios[] = { { "blocks", run_blocks },
                    { "even", run_even },
                    { "huge", run_huge },
                    { "stores", run_stores },
                    { "misuse", run_misuse } };
  static char output[1 << 16]; /* written at once, so that the ranks' lines do not mix */
  setvbuf (stdout, output, _IOFBF, sizeof output);
  MPI_Init (&argc, &argv);
  Job job = job_on (MPI_COMM_WORLD, argv[2]);
  gsize i = 0;
  while (i < G_N_ELEMENTS (scenarios) && !g_str_equal (argv[1], scenarios[i].name))
    i++;
  g_assert_cmpuint (i, <, G_N_ELEMENTS (scenarios));
  scenarios[i].run (&job);
  MPI_Finalize ();
  return 0;
}
