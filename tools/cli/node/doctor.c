/* stoker doctor. A failure stops mounts from working; a warning limits a feature or the speed. */
#include "cache/chunks/cache-dir.h"
#include "daemon/fuse/session.h"
#include "lib/base/path.h"
#include "tools/cli/node/node.h"

#include <stdint.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#define ENOUGH_DESCRIPTORS 8192
#define ENOUGH_PROCESSES 1024
#define ENOUGH_SPACE (10 * STOKER_GIB)

typedef enum { FINE, WARNING, FAILURE } Verdict;

static const char *const verdict_names[] = { "ok", "warning", "failure" };

/* @fix is left out where all is fine. */
static G_GNUC_PRINTF (5, 6) void note (json_t *checks, const char *name, Verdict verdict, const char *fix,
                                       const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *finding = g_strdup_vprintf (format, arguments);
  va_end (arguments);
  json_array_append_new (checks, json_pack ("{s:s, s:s, s:o, s:o}", "name", name, "result",
                                            verdict_names[verdict], "finding", stoker_json_text (finding),
                                            "fix", stoker_json_text (verdict == FINE ? NULL : fix)));
}

static void
check_device (json_t *checks)
{
  g_autoptr (GError) error = NULL;
  if (stoker_session_check_device (&error)) {
    note (checks, "fuse", FINE, NULL, "/dev/fuse can be opened");
    return;
  }
  g_auto (GStrv) parts = g_strsplit (error->message, "; ", 2);
  note (checks, "fuse", FAILURE, parts[1], "%s", parts[0]);
}

static void
check_mounting (json_t *checks)
{
  struct stat st;
  g_autofree char *helper = stoker_fusermount_find ();
  if (geteuid () == 0)
    note (checks, "fusermount", FINE, NULL, "root needs none");
  else if (!helper || stat (helper, &st) != 0)
    note (checks, "fusermount", FAILURE, "install the fuse3 package", "fusermount3 is not installed");
  else
    note (checks, "fusermount", st.st_mode & S_ISUID && st.st_uid == 0 ? FINE : FAILURE,
          "install the fuse3 package, or as root run `chmod u+s` on it", "%s is %ssetuid root", helper,
          st.st_mode & S_ISUID && st.st_uid == 0 ? "" : "not ");

  g_autofree char *rules = NULL;
  gboolean allowed =
      geteuid () == 0
      || (g_file_get_contents ("/etc/fuse.conf", &rules, NULL, NULL)
          && g_regex_match_simple ("^\\s*user_allow_other\\s*$", rules, G_REGEX_MULTILINE | G_REGEX_RAW, 0));
  note (checks, "allow-other", allowed ? FINE : WARNING,
        "for Docker or other users, add the line `user_allow_other` to /etc/fuse.conf", "--allow-other is %s",
        allowed ? "permitted" : "not permitted");
}

static void
check_kernel (json_t *checks)
{
  struct utsname system = { 0 };
  uname (&system);
  char *rest = NULL;
  guint64 version = 1000 * g_ascii_strtoull (system.release, &rest, 10);
  version += *rest ? g_ascii_strtoull (rest + 1, NULL, 10) : 0;
  note (checks, "kernel", version >= 4018 ? FINE : FAILURE, "use Linux 4.18 or later", "Linux %s",
        system.release);

  note (checks, "survival", version >= 4020 ? FINE : WARNING, "use Linux 4.20 or later", "%s",
        version >= 4020 ? "a crash is a pause" : "a mount survives a crash, but calls in flight may fail");
}

/* Some systems allow the namespace, and then nothing in it. */
static void
check_namespaces (json_t *checks)
{
  int status = -1;
  pid_t child = fork ();
  if (child == 0)
    _exit (stoker_cli_cover ("/proc/self", "/proc/self", NULL) ? 0 : 1);
  if (child > 0)
    waitpid (child, &status, 0);
  note (checks, "namespaces", status == 0 ? FINE : WARNING,
        "as root, raise the sysctl user.max_user_namespaces; on Ubuntu also set "
        "kernel.apparmor_restrict_unprivileged_userns=0",
        "`stoker run --in-place` %s", status == 0 ? "works" : "cannot make its namespace");
}

static void
check_limit (json_t *checks, const char *name, rlim_t limit, rlim_t enough, const char *fix)
{
  if (limit == RLIM_INFINITY)
    note (checks, name, FINE, NULL, "no limit");
  else
    note (checks, name, limit >= enough ? FINE : WARNING, fix, "limited to %ju", (uintmax_t)limit);
}

static void
check_limits (json_t *checks)
{
  struct rlimit files = { 0 }, processes = { 0 }, size = { 0 };
  getrlimit (RLIMIT_NOFILE, &files);
  getrlimit (RLIMIT_NPROC, &processes);
  getrlimit (RLIMIT_FSIZE, &size);
  check_limit (checks, "open-files", files.rlim_max, ENOUGH_DESCRIPTORS,
               "raise nofile in /etc/security/limits.conf to " G_STRINGIFY (ENOUGH_DESCRIPTORS) " or more");
  check_limit (checks, "processes", processes.rlim_cur, ENOUGH_PROCESSES,
               "raise `ulimit -u` to " G_STRINGIFY (ENOUGH_PROCESSES) " or more, or lower --fetchers");
  check_limit (checks, "file-size", size.rlim_cur, RLIM_INFINITY,
               "run `ulimit -f unlimited` before mounting");
}

static char *
default_cache_place (void)
{
  const char *const bases[] = { g_getenv ("SLURM_TMPDIR"), g_getenv ("TMPDIR") };
  for (gsize i = 0; i < G_N_ELEMENTS (bases); i++)
    if (bases[i] && stoker_is_local_disk (bases[i]))
      return g_strdup (bases[i]);
  return g_strdup ("/var/tmp");
}

static void
check_cache_disk (json_t *checks, const char *given)
{
  const char *fix = "pass --cache-dir with a directory of yours on a large local disk";
  g_autofree char *place = given ? stoker_path_resolve (given) : default_cache_place ();
  struct statfs fs = { 0 };
  while (statfs (place, &fs) != 0 && errno == ENOENT && place[1]) { /* a mount would make it */
    g_autofree char *missing = place;
    place = g_path_get_dirname (missing);
  }
  guint64 space = (guint64)fs.f_bavail * fs.f_bsize;
  g_autofree char *space_text = stoker_size_format (space);
  g_autofree char *itself = g_strconcat (place, "/.", NULL);
  if (access (itself, W_OK) != 0)
    note (checks, "cache-disk", given ? FAILURE : WARNING, fix, "%s: %s", place, g_strerror (errno));
  else if (!stoker_is_local_disk (place))
    note (checks, "cache-disk", WARNING, fix, "%s is %s", place,
          fs.f_type == TMPFS_MAGIC ? "in memory" : "not on a local disk");
  else
    note (checks, "cache-disk", space >= ENOUGH_SPACE ? FINE : WARNING, fix, "%s has %s free", place,
          space_text);
}

static void
check_mpi (json_t *checks)
{
  g_autofree char *self = g_file_read_link ("/proc/self/exe", NULL);
  g_autofree char *home = g_path_get_dirname (self ? self : "/");
  g_autofree char *beside = g_build_filename (home, "stoker-mpi", NULL);
  g_autofree char *program = g_find_program_in_path (access (beside, X_OK) == 0 ? beside : "stoker-mpi");
  g_autofree char *mpirun = g_find_program_in_path ("mpirun");
  g_autofree char *srun = g_find_program_in_path ("srun");
  int status = -1;
  if (!program)
    note (checks, "mpi", WARNING, "for collective writes, install Open MPI and build again",
          "stoker-mpi is not installed");
  else if (!g_spawn_sync (NULL, (char *[]){ program, "--version", NULL }, NULL,
                          G_SPAWN_STDOUT_TO_DEV_NULL | G_SPAWN_STDERR_TO_DEV_NULL, NULL, NULL, NULL, NULL,
                          &status, NULL)
           || status != 0)
    note (checks, "mpi", WARNING, "load the MPI that it was built with", "%s does not start", program);
  else
    note (checks, "mpi", mpirun || srun ? FINE : WARNING, "install Open MPI, or load its module",
          "%s, and %s", program,
          mpirun ? mpirun
          : srun ? srun
                 : "no mpirun");
}

static void
check_mounts (json_t *checks)
{
  g_autoptr (GPtrArray) mounts = stoker_mounts_list ();
  for (guint i = 0; i < mounts->len; i++) {
    const StokerMount *mount = mounts->pdata[i];
    if (mount->is_stoker && stoker_mount_is_open_to_caller (mount) && stoker_mount_is_dead (mount))
      note (checks, "mounts", WARNING, "mount it again, or run `stoker unmount` on it",
            "%s has lost its daemon", mount->mountpoint);
  }
}

static void
print_check (const json_t *check)
{
  g_autofree char *name = stoker_cli_text (check, "name");
  g_autofree char *result = stoker_cli_text (check, "result");
  g_autofree char *finding = stoker_cli_text (check, "finding");
  g_autofree char *fix = stoker_cli_text (check, "fix");
  printf ("%-8s %-12s %s\n", result, name, finding);
  if (*fix)
    printf ("%-21s fix: %s\n", "", fix);
}

int
stoker_cli_doctor (char **words)
{
  gboolean as_json = FALSE, has_failed = FALSE;
  g_autofree char *cache_dir = NULL;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json },
                                   { "cache-dir", .arg = G_OPTION_ARG_FILENAME, .arg_data = &cache_dir },
                                   { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("doctor", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (*operands)
    return stoker_cli_usage_error ("doctor", "takes no operands");

  g_autoptr (json_t) checks = json_array ();
  check_device (checks);
  check_mounting (checks);
  check_kernel (checks);
  check_namespaces (checks);
  check_limits (checks);
  check_cache_disk (checks, cache_dir);
  check_mpi (checks);
  check_mounts (checks);

  for (gsize i = 0; i < json_array_size (checks); i++) {
    const json_t *check = json_array_get (checks, i);
    has_failed |= g_str_equal (json_string_value (json_object_get (check, "result")), verdict_names[FAILURE]);
    if (!as_json)
      print_check (check);
  }
  g_autoptr (json_t) report = json_pack ("{s:O}", "checks", checks);
  if (as_json)
    stoker_cli_print_json (report);
  return has_failed ? STOKER_EXIT_FAILURE : 0;
}
