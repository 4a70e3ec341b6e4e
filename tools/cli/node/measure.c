#include "tools/cli/node/measure.h"

#include "cache/source/posix/posix.h"
#include "lib/base/parallel.h"
#include "lib/base/path.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#define STEP_TIME (2 * STOKER_SECOND) /* after which a step makes do with what it has */
#define LOOKUPS 21
#define MOST_ENTRIES 1000
#define ENTRIES_A_DIRECTORY 200
#define READERS 8
#define PIECE (4 * STOKER_MIB)
#define MOST_BYTES (256 * STOKER_MIB)
#define NANOSECONDS ((gint64)1000000000)
#define FINE_TICK_NS 10000000 /* a kernel's clock is no coarser */
#define ENOUGH_TIMES 3
#define TOUCHES 5

typedef struct {
  char *path; /* from the root */
  guint64 size;
} File;

typedef struct {
  const char *path;
  guint64 offset;
} Piece;

typedef struct {
  int root;
  dev_t device;
  GArray *files;
  guint entries;
  gint64 tick_ns; /* the greatest common divisor of a second and of all times seen */
  guint times;    /* how many went into that */
  gint64 newest_ns;

  GArray *pieces;
  gint64 deadline;
  atomic_ullong bytes_read, reads;
} Survey;

static gint64
nanoseconds_of (struct timespec time)
{
  return CLAMP (time.tv_sec, 0, G_MAXINT64 / NANOSECONDS - 1) * NANOSECONDS + time.tv_nsec;
}

static int
compare_times (const void *a, const void *b)
{
  return (*(const gint64 *)a > *(const gint64 *)b) - (*(const gint64 *)a < *(const gint64 *)b);
}

static char *
unused_name (void)
{
  return g_strdup_printf (".stoker-doctor-%08x%08x", g_random_int (), g_random_int ());
}

/* No client has cached the answer for a name that nobody has asked for. */
static gint64
measure_round_trip (int root)
{
  gint64 times[LOOKUPS], deadline = stoker_now () + STEP_TIME;
  gsize count = 0;
  do {
    g_autofree char *name = unused_name ();
    struct stat st;
    gint64 start = stoker_now ();
    fstatat (root, name, &st, AT_SYMLINK_NOFOLLOW);
    times[count++] = stoker_now () - start;
  } while (count < LOOKUPS && stoker_now () < deadline);
  qsort (times, count, sizeof *times, compare_times);
  return times[count / 2];
}

/* The ctime is the server's own work, where an mtime may have come from an archive. */
static void
note_time (Survey *survey, const struct stat *st)
{
  survey->times++;
  survey->newest_ns = MAX (survey->newest_ns, nanoseconds_of (st->st_ctim));
  for (gint64 rest = nanoseconds_of (st->st_ctim); rest;) {
    gint64 next = survey->tick_ns % rest;
    survey->tick_ns = rest;
    rest = next;
  }
}

static void
list_directory (Survey *survey, const char *path, GQueue *directories)
{
  int fd = openat (survey->root, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  DIR *stream = fd < 0 ? NULL : fdopendir (fd);
  if (!stream) {
    stoker_close (&fd);
    return;
  }
  const struct dirent *entry = NULL;
  for (guint count = 0;
       count < ENTRIES_A_DIRECTORY && stoker_now () < survey->deadline && (entry = readdir (stream));
       count++) {
    struct stat st;
    if (g_str_equal (entry->d_name, ".") || g_str_equal (entry->d_name, "..")
        || fstatat (fd, entry->d_name, &st, AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT) != 0
        || st.st_dev != survey->device)
      continue;
    survey->entries++;
    note_time (survey, &st);
    if (S_ISDIR (st.st_mode))
      g_queue_push_head (directories, stoker_path_join (path, entry->d_name));
    else if (S_ISREG (st.st_mode) && st.st_size && st.st_blocks) /* or a read might recall it from tape */
      g_array_append_vals (survey->files, &(File){ stoker_path_join (path, entry->d_name), st.st_size }, 1);
  }
  closedir (stream);
}

/* It goes deep first, because that is where a dataset has its files. */
static void
sample_tree (Survey *survey)
{
  GQueue directories = G_QUEUE_INIT;
  survey->deadline = stoker_now () + STEP_TIME;
  g_queue_push_head (&directories, g_strdup ("."));
  while (directories.length && survey->entries < MOST_ENTRIES && stoker_now () < survey->deadline) {
    g_autofree char *path = g_queue_pop_head (&directories);
    list_directory (survey, path, &directories);
  }
  g_queue_clear_full (&directories, g_free);
}

/* O_DIRECT passes the page cache by, and so leaves what running jobs have there. */
static gboolean
read_piece (gsize index, void *data, GError **error)
{
  Survey *survey = data;
  const Piece *piece = &g_array_index (survey->pieces, Piece, index);
  if (stoker_now () > survey->deadline)
    return TRUE;
  const int flags = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
  stoker_autofd int fd = openat (survey->root, piece->path, flags | O_DIRECT);
  if (fd < 0 && errno == EINVAL && (fd = openat (survey->root, piece->path, flags)) >= 0)
    posix_fadvise (fd, (off_t)piece->offset, PIECE, POSIX_FADV_DONTNEED);
  g_autofree void *buffer = aligned_alloc (STOKER_BLOCK, PIECE);
  ssize_t got = fd >= 0 && buffer ? pread (fd, buffer, PIECE, (off_t)piece->offset) : 0;
  survey->bytes_read += MAX (got, 0);
  survey->reads += got > 0;
  return TRUE;
}

static int
larger_first (const void *a, const void *b)
{
  return (((const File *)a)->size < ((const File *)b)->size)
         - (((const File *)a)->size > ((const File *)b)->size);
}

static void
measure_bandwidth (Survey *survey, StokerMeasures *measures)
{
  g_autoptr (GArray) pieces = survey->pieces = g_array_new (FALSE, FALSE, sizeof (Piece));
  g_array_sort (survey->files, larger_first);
  guint64 planned = 0;
  for (guint i = 0; i < survey->files->len; i++) {
    const File *file = &g_array_index (survey->files, File, i);
    if (planned >= READERS * PIECE && file->size < PIECE)
      break; /* small files would measure round trips */
    for (guint64 offset = 0; offset < file->size && planned < MOST_BYTES; offset += PIECE) {
      g_array_append_vals (pieces, &(Piece){ file->path, offset }, 1);
      planned += MIN (PIECE, file->size - offset);
    }
  }
  gint64 start = stoker_now ();
  survey->deadline = start + STEP_TIME;
  stoker_parallel (pieces->len, READERS, read_piece, survey, NULL);
  measures->bytes_read = survey->bytes_read;
  measures->read_size = survey->bytes_read / MAX (survey->reads, 1);
  measures->bandwidth = (double)survey->bytes_read * STOKER_SECOND / (double)MAX (stoker_now () - start, 1);
}

/* A write is stamped between its start and its end, give or take a tick. Returns 0 or an errno. */
static int
measure_clock (Survey *survey, StokerMeasures *measures)
{
  g_autofree char *name = unused_name ();
  stoker_autofd int fd = openat (survey->root, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd < 0)
    return errno;
  gint64 before = 0, after = 0, stamp = 0;
  int failure = 0;
  for (int i = 0; i < TOUCHES; i++, g_usleep (FINE_TICK_NS / 1000)) {
    struct stat st;
    before = g_get_real_time ();
    if (write (fd, "", 1) != 1 || fsync (fd) != 0 || fstat (fd, &st) != 0) {
      failure = errno;
      break;
    }
    after = g_get_real_time ();
    stamp = nanoseconds_of (st.st_mtim) / 1000;
    note_time (survey, &st);
  }
  stoker_close (&fd);
  if (unlinkat (survey->root, name, 0) != 0 && !failure)
    failure = errno;

  gint64 earliest = before - MAX (survey->tick_ns, FINE_TICK_NS) / 1000;
  measures->knows_skew = !failure;
  measures->skew = failure ? 0 : stamp - CLAMP (stamp, earliest, after);
  return failure;
}

static char *
type_of (const char *path)
{
  g_autofree char *resolved = stoker_path_resolve (path);
  char *description = stoker_posix_describe_filesystem (resolved);
  return description ? g_strdelimit (description, " ", '\0') : g_strdup ("unknown");
}

static void
clear_file (void *file)
{
  g_free (((File *)file)->path);
}

gboolean
stoker_measure_share (const char *path, gboolean may_write, StokerMeasures *measures, GError **error)
{
  struct stat st;
  stoker_autofd int root = open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (root < 0 || fstat (root, &st) != 0)
    return stoker_fail_errno (error, path, "cannot open the source", errno);

  g_autoptr (GArray) files = g_array_new (FALSE, FALSE, sizeof (File));
  g_array_set_clear_func (files, clear_file);
  Survey survey = { .root = root, .device = st.st_dev, .files = files, .tick_ns = NANOSECONDS };
  *measures = (StokerMeasures){ .type = type_of (path),
                                .round_trip = measure_round_trip (root),
                                .inodes_last = stoker_posix_has_lasting_inodes (root) };
  note_time (&survey, &st);
  sample_tree (&survey);
  measures->skew = MAX (survey.newest_ns / 1000 - g_get_real_time (), 0);
  measure_bandwidth (&survey, measures);
  if (may_write)
    measures->write_errno = measure_clock (&survey, measures);

  if (survey.times >= ENOUGH_TIMES || survey.tick_ns < NANOSECONDS)
    measures->tick_ns = survey.tick_ns;
  return TRUE;
}
