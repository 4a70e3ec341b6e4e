/* Collective bigfile blocks. Only rank 0 touches the header. Each rank keeps what its writes have added to
 * the data files' checksums, and the total goes into the header once, at the end. */
#include "lib/store/block.h"
#include "lib/mpi/echo.h"
#include "lib/mpi/segments.h"

#include <fcntl.h>

#define MOST_FILES 0x1000000 /* a name has six hexadecimal digits */

struct StokerMpiBlock {
  StokerMpi *mpi;
  StokerIo *files;
  StokerBlock *local;
  GArray *sums;      /* gint64, one for each data file */
  guint64 rows;      /* as all ranks know them, even after a grow that failed */
  guint64 zero_from; /* no rank has written this row or a later one */
};

static void
free_block (StokerMpiBlock *block)
{
  g_clear_pointer (&block->local, stoker_block_free);
  stoker_io_unref (block->files);
  g_array_unref (block->sums);
  g_free (block);
}
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerMpiBlock, free_block)

static gboolean
open_local (StokerIo *io, void *data, GError **error)
{
  StokerBlock **opened = data;
  *opened = stoker_block_open_io (io, error);
  return *opened != NULL;
}

static gboolean
reopen (StokerMpiBlock *block, GError **error)
{
  g_autoptr (StokerBlock) opened = NULL;
  if (!stoker_echo_open (&block->mpi->team, block->files, open_local, &opened, error))
    return FALSE;
  g_clear_pointer (&block->local, stoker_block_free);
  block->local = g_steal_pointer (&opened);
  block->rows = stoker_block_rows (block->local);
  g_array_set_size (block->sums, stoker_block_file_count (block->local));
  return TRUE;
}

/* Paths may differ, as mountpoints do, so only their last names are compared. */
static char *
describe_path (const char *path)
{
  g_autofree char *name = g_path_get_basename (path);
  return g_strdup_printf ("the block '%s'", name);
}

static StokerMpiBlock *
open_block (StokerMpi *mpi, const char *path, GError **error)
{
  g_autoptr (StokerMpiBlock) block = g_new (StokerMpiBlock, 1);
  *block = (StokerMpiBlock){ .mpi = mpi,
                             .files = stoker_io_new_plain (path),
                             .sums = g_array_new (FALSE, TRUE, sizeof (gint64)) };
  return reopen (block, error) ? g_steal_pointer (&block) : NULL;
}

StokerMpiBlock *
stoker_mpi_block_open (StokerMpi *mpi, const char *path, StokerError **error)
{
  g_autofree char *terms = describe_path (path);
  StokerMpiBlock *block =
      stoker_team_agree_on (&mpi->team, NULL, terms, error) ? open_block (mpi, path, error) : NULL;
  if (block)
    block->zero_from = block->rows;
  return block;
}

/* Checks that all ranks want the same new files, and returns the rows of each. */
static guint64 *
agree_on_files (StokerMpi *mpi, const char *path, const char *more_terms, guint64 rows, gsize file_count,
                GError **error)
{
  g_autoptr (GError) failure = NULL;
  if (file_count > MOST_FILES || (rows && !file_count))
    stoker_fail (&failure, STOKER_ERROR_USAGE, path, "cannot spread rows over %zu files", file_count);
  g_autofree char *name = describe_path (path);
  g_autofree char *terms =
      g_strdup_printf ("%s\n%" G_GUINT64_FORMAT " rows\n%zu files\n%s", name, rows, file_count, more_terms);
  if (!stoker_team_agree_on (&mpi->team, failure, terms, error))
    return NULL;
  guint64 *file_rows = g_new (guint64, file_count + 1);
  for (gsize i = 0; i < file_count; i++)
    file_rows[i] = stoker_portion (rows, i + 1, file_count) - stoker_portion (rows, i, file_count);
  return file_rows;
}

StokerMpiBlock *
stoker_mpi_block_create (StokerMpi *mpi, const char *path, const char *dtype, uint64_t nmemb, uint64_t rows,
                         size_t file_count, StokerError **error)
{
  g_autofree char *terms =
      g_strdup_printf ("the dtype %s\n%" G_GUINT64_FORMAT " items in a row", dtype ? dtype : "NULL", nmemb);
  g_autofree guint64 *file_rows = agree_on_files (mpi, path, terms, rows, file_count, error);
  if (!file_rows)
    return NULL;
  g_autoptr (GError) failure = NULL;
  StokerBlock *made =
      mpi->team.rank ? NULL : stoker_block_create (path, dtype, nmemb, file_rows, file_count, &failure);
  if (made)
    stoker_block_close (made, &failure);
  return stoker_team_agree (&mpi->team, failure, error) ? open_block (mpi, path, error) : NULL;
}

bool
stoker_mpi_block_grow (StokerMpiBlock *block, uint64_t rows, size_t file_count, StokerError **error)
{
  StokerTeam *team = &block->mpi->team;
  g_autofree guint64 *file_rows =
      agree_on_files (block->mpi, block->files->name, "", rows, file_count, error);
  if (!file_rows)
    return FALSE;
  g_autoptr (GError) failure = NULL;
  if (team->rank == 0 && stoker_block_grow (block->local, file_rows, file_count, &failure))
    stoker_block_flush (block->local, &failure);
  return stoker_team_agree (team, failure, error) && reopen (block, error);
}

bool
stoker_mpi_block_close (StokerMpiBlock *closing, StokerError **error)
{
  g_autoptr (StokerMpiBlock) block = closing;
  if (!block)
    return TRUE;
  StokerTeam *team = &block->mpi->team;
  g_autoptr (GError) failure = NULL;
  if (block->sums->len)
    stoker_team_reduce (team, (gint64 *)block->sums->data, (int)block->sums->len, MPI_SUM);
  if (team->rank == 0) {
    /* Rank 0 has more files than the others after a grow that failed. */
    g_autofree guint32 *sums = g_new0 (guint32, stoker_block_file_count (block->local) + 1);
    for (guint i = 0; i < block->sums->len; i++)
      sums[i] = (guint32)g_array_index (block->sums, gint64, i);
    stoker_block_add_sums (block->local, sums);
    stoker_block_flush (block->local, &failure);
  }
  return stoker_team_agree (team, failure, error);
}

StokerBlock *
stoker_mpi_block_local (StokerMpiBlock *block)
{
  return block->local;
}

/* Rows */

typedef struct {
  StokerMpiBlock *block;
  const char *dtype;
  guint64 first_row, row_bytes;
  guint64 *rows; /* of each rank */
  guint64 total;
  GArray *segments;
  const StokerSegment *segment;
  void *data; /* of the whole segment, on its leader */
} Transfer;

static void
clear_transfer (Transfer *transfer)
{
  g_free (transfer->rows);
  g_clear_pointer (&transfer->segments, g_array_unref);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Transfer, clear_transfer)

static gboolean
check_size (Transfer *transfer, guint64 row_count, guint64 size, GError **error)
{
  const StokerBlock *local = transfer->block->local;
  const char *dtype = transfer->dtype ? transfer->dtype : stoker_block_dtype (local);
  guint64 width = g_ascii_strtoull (dtype + strcspn (dtype, "0123456789"), NULL, 10), needed = 0;
  if (row_count <= stoker_block_rows (local)
      && g_uint64_checked_mul (&transfer->row_bytes, width, stoker_block_nmemb (local))
      && g_uint64_checked_mul (&needed, transfer->row_bytes, row_count) && needed == size)
    return TRUE;
  return stoker_fail (error, STOKER_ERROR_USAGE, transfer->block->files->name,
                      "%" G_GUINT64_FORMAT " bytes are not %" G_GUINT64_FORMAT " of its rows as %s", size,
                      row_count, dtype);
}

static gboolean
plan (Transfer *transfer, const char *action, guint64 row_count, guint64 size, GError **error)
{
  StokerMpiBlock *block = transfer->block;
  StokerTeam *team = &block->mpi->team;
  g_autoptr (GError) failure = NULL;
  check_size (transfer, row_count, size, &failure);
  g_autofree char *name = describe_path (block->files->name);
  g_autofree char *terms = g_strdup_printf (
      "a %s\n%s\nthe first row %" G_GUINT64_FORMAT "\nthe dtype %s", action, name, transfer->first_row,
      transfer->dtype ? transfer->dtype : stoker_block_dtype (block->local));
  if (!stoker_team_agree_on (team, failure, terms, error))
    return FALSE;

  transfer->rows = stoker_team_collect (team, &row_count, 1);
  guint64 end = transfer->first_row;
  gboolean fits = TRUE;
  for (int rank = 0; rank < team->size; rank++)
    fits = fits && g_uint64_checked_add (&end, end, transfer->rows[rank]);
  if (!fits || end > block->rows) {
    stoker_fail (error, STOKER_ERROR_USAGE, block->files->name,
                 "the ranks' rows end at %" G_GUINT64_FORMAT ", but it has %" G_GUINT64_FORMAT, end,
                 block->rows);
    return FALSE;
  }
  transfer->total = end - transfer->first_row;
  transfer->segments = stoker_segments_plan (block->mpi, transfer->rows, transfer->row_bytes);
  transfer->segment = stoker_segments_find (transfer->segments, team, transfer->rows);
  return TRUE;
}

static gboolean
take_turns (Transfer *transfer, StokerRankFunc turn, GError **error)
{
  StokerMpi *mpi = transfer->block->mpi;
  g_autofree guint64 *weights = g_new0 (guint64, mpi->team.size);
  for (guint i = 0; i < transfer->segments->len; i++) {
    const StokerSegment *segment = &g_array_index (transfer->segments, StokerSegment, i);
    weights[segment->leader] = segment->rows;
  }
  return stoker_turns_take (&mpi->team, mpi->writers, weights, turn, transfer, error);
}

typedef struct {
  const Transfer *transfer;
  gboolean writes;
  guint64 rows_done;
  GError *failure;
} Pass;

/* Moves the segment's rows of one data file, under a lock that nobody contends for. Taking it makes a client
 * of NFS forget what it has cached, and holding it keeps the client from sending whole pages, with stale rows
 * of the neighbours in them. Filesystems that have no locks do neither. */
static void
move_file_rows (const char *name, guint64 offset, guint64 size, void *data)
{
  Pass *pass = data;
  const Transfer *transfer = pass->transfer;
  StokerBlock *local = transfer->block->local;
  if (pass->failure)
    return;
  g_autofree char *path = g_build_filename (transfer->block->files->name, name, NULL);
  stoker_autofd int fd = open (path, (pass->writes ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
  struct flock range = { .l_type = pass->writes ? F_WRLCK : F_RDLCK,
                         .l_start = (off_t)offset,
                         .l_len = (off_t)size };
  if (fd >= 0)
    fcntl (fd, F_OFD_SETLK, &range);

  guint64 first = transfer->first_row + transfer->segment->first_row + pass->rows_done;
  guint64 rows = size / stoker_block_row_bytes (local), bytes = rows * transfer->row_bytes;
  guint8 *memory = (guint8 *)transfer->data + pass->rows_done * transfer->row_bytes;
  if (pass->writes)
    stoker_block_write (local, first, rows, transfer->dtype, memory, bytes, &pass->failure);
  else
    stoker_block_read (local, first, rows, transfer->dtype, memory, bytes, &pass->failure);
  pass->rows_done += rows;
}

static gboolean
move_segment (const Transfer *transfer, gboolean writes, GError **error)
{
  StokerBlock *local = transfer->block->local;
  guint64 row_bytes = stoker_block_row_bytes (local);
  Pass pass = { .transfer = transfer, .writes = writes };
  stoker_block_needs (local, (transfer->first_row + transfer->segment->first_row) * row_bytes,
                      transfer->segment->rows * row_bytes, move_file_rows, &pass);
  if (!pass.failure)
    return TRUE;
  g_propagate_error (error, pass.failure);
  return FALSE;
}

/* Syncing belongs to the turn: until then, a client of NFS may not have sent a byte. */
static gboolean
write_segment (void *data, double share, GError **error)
{
  const Transfer *transfer = data;
  StokerMpiBlock *block = transfer->block;
  stoker_block_assume_zeros (block->local,
                             transfer->first_row + transfer->segment->first_row >= block->zero_from);
  gboolean written = move_segment (transfer, TRUE, error);

  g_autofree guint32 *sums = g_new0 (guint32, stoker_block_file_count (block->local));
  gboolean synced = stoker_block_take_sums (block->local, sums, written ? error : NULL);
  for (guint i = 0; i < block->sums->len; i++)
    g_array_index (block->sums, gint64, i) = (guint32)(g_array_index (block->sums, gint64, i) + sums[i]);
  return written && synced;
}

bool
stoker_mpi_block_write (StokerMpiBlock *block, uint64_t first_row, uint64_t row_count, const char *dtype,
                        const void *data, uint64_t size, StokerError **error)
{
  g_auto (Transfer) transfer = { .block = block, .dtype = dtype, .first_row = first_row };
  if (!plan (&transfer, "write", row_count, size, error))
    return FALSE;
  g_autofree void *gathered = stoker_segment_is_shared (transfer.segment)
                                  ? stoker_segment_gather (&block->mpi->team, transfer.segment, transfer.rows,
                                                           transfer.row_bytes, data)
                                  : NULL;
  transfer.data = gathered ? gathered : (void *)data;
  gboolean written = take_turns (&transfer, write_segment, error);
  block->zero_from = MAX (block->zero_from, first_row + transfer.total);
  return written;
}

static gboolean
read_segment (void *data, double share, GError **error)
{
  return move_segment (data, FALSE, error);
}

bool
stoker_mpi_block_read (StokerMpiBlock *block, uint64_t first_row, uint64_t row_count, const char *dtype,
                       void *data, uint64_t size, StokerError **error)
{
  StokerTeam *team = &block->mpi->team;
  g_auto (Transfer) transfer = { .block = block, .dtype = dtype, .first_row = first_row };
  if (!plan (&transfer, "read", row_count, size, error))
    return FALSE;
  const StokerSegment *segment = transfer.segment;
  gboolean is_shared = stoker_segment_is_shared (segment);
  g_autofree void *whole =
      is_shared && segment->leader == team->rank ? g_malloc (segment->rows * transfer.row_bytes) : NULL;
  transfer.data = whole ? whole : data;
  if (!take_turns (&transfer, read_segment, error))
    return FALSE;
  if (is_shared)
    stoker_segment_scatter (team, segment, transfer.rows, transfer.row_bytes, whole, data);
  return TRUE;
}
