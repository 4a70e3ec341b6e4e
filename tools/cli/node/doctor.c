/* stoker doctor, and its checks of this machine. */
#include "cache/chunks/cache-dir.h"
#include "daemon/fuse/session.h"
#include "lib/base/path.h"
#include "tools/cli/node/checks.h"
#include "tools/cli/node/node.h"

#include <linux/magic.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#define ENOUGH_DESCRIPTORS 8192
#define ENOUGH_PROCESSES 1024
#define ENOUGH_SPACE (10 * STOKER_GIB)

static void
check_device (json_t *checks)
{
  g_autoptr (GError) error = NULL;
  if (stoker_session_check_device (&error)) {
    stoker_checks_add (checks, "fuse", STOKER_FINE, NULL, "/dev/fuse can be opened");
    return;
  }
  g_auto (GStrv) parts = g_strsplit (error->message, "; ", 2);
  stoker_checks_add (checks, "fuse", STOKER_FAILURE, parts[1], "%s", parts[0]);
}

static void
check_mounting (json_t *checks)
{
  struct stat st;
  g_autofree char *helper = stoker_fusermount_find ();
  if (geteuid () == 0)
    stoker_checks_add (checks, "fusermount", STOKER_FINE, NULL, "root needs none");
  else if (!helper || stat (helper, &st) != 0)
    stoker_checks_add (checks, "fusermount", STOKER_FAILURE, "install the fuse3 package",
                       "fusermount3 is not installed");
  else
    stoker_checks_add (checks, "fusermount",
                       st.st_mode & S_ISUID && st.st_uid == 0 ? STOKER_FINE : STOKER_FAILURE,
                       "install the fuse3 package, or as root run `chmod u+s` on it", "%s is %ssetuid root",
                       helper, st.st_mode & S_ISUID && st.st_uid == 0 ? "" : "not ");

  g_autofree char *rules = NULL;
  gboolean allowed =
      geteuid () == 0
      || (g_file_get_contents ("/etc/fuse.conf", &rules, NULL, NULL)
          && g_regex_match_simple ("^\\s*user_allow_other\\s*$", rules, G_REGEX_MULTILINE | G_REGEX_RAW, 0));
  stoker_checks_add (checks, "allow-other", allowed ? STOKER_FINE : STOKER_WARNING,
                     "for Docker or other users, add the line `user_allow_other` to /etc/fuse.conf",
                     "--allow-other is %s", allowed ? "permitted" : "not permitted");
}

static void
check_kernel (json_t *checks)
{
  struct utsname system = { 0 };
  uname (&system);
  char *rest = NULL;
  guint64 version = 1000 * g_ascii_strtoull (system.release, &rest, 10);
  version += *rest ? g_ascii_strtoull (rest + 1, NULL, 10) : 0;
  stoker_checks_add (checks, "kernel", version >= 4018 ? STOKER_FINE : STOKER_FAILURE,
                     "use Linux 4.18 or later", "Linux %s", system.release);

  stoker_checks_add (
      checks, "survival", version >= 4020 ? STOKER_FINE : STOKER_WARNING, "use Linux 4.20 or later", "%s",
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
  stoker_checks_add (checks, "namespaces", status == 0 ? STOKER_FINE : STOKER_WARNING,
                     "as root, raise the sysctl user.max_user_namespaces; on Ubuntu also set "
                     "kernel.apparmor_restrict_unprivileged_userns=0",
                     "`stoker run --in-place` %s", status == 0 ? "works" : "cannot make its namespace");
}

static void
check_limit (json_t *checks, const char *name, rlim_t limit, rlim_t enough, const char *fix)
{
  if (limit == RLIM_INFINITY)
    stoker_checks_add (checks, name, STOKER_FINE, NULL, "no limit");
  else
    stoker_checks_add (checks, name, limit >= enough ? STOKER_FINE : STOKER_WARNING, fix, "limited to %ju",
                       (uintmax_t)limit);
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
    stoker_checks_add (checks, "cache-disk", given ? STOKER_FAILURE : STOKER_WARNING, fix, "%s: %s", place,
                       g_strerror (errno));
  else if (!stoker_is_local_disk (place))
    stoker_checks_add (checks, "cache-disk", STOKER_WARNING, fix, "%s is %s", place,
                       fs.f_type == TMPFS_MAGIC ? "in memory" : "not on a local disk");
  else
    stoker_checks_add (checks, "cache-disk", space >= ENOUGH_SPACE ? STOKER_FINE : STOKER_WARNING, fix,
                       "%s has %s free", place, space_text);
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
    stoker_checks_add (checks, "mpi", STOKER_WARNING,
                       "for collective writes, install Open MPI and build again",
                       "stoker-mpi is not installed");
  else if (!g_spawn_sync (NULL, (char *[]){ program, "--version", NULL }, NULL,
                          G_SPAWN_STDOUT_TO_DEV_NULL | G_SPAWN_STDERR_TO_DEV_NULL, NULL, NULL, NULL, NULL,
                          &status, NULL)
           || status != 0)
    stoker_checks_add (checks, "mpi", STOKER_WARNING, "load the MPI that it was built with",
                       "%s does not start", program);
  else
    stoker_checks_add (checks, "mpi", mpirun || srun ? STOKER_FINE : STOKER_WARNING,
                       "install Open MPI, or load its module", "%s, and %s", program,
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
      stoker_checks_add (checks, "mounts", STOKER_WARNING, "mount it again, or run `stoker unmount` on it",
                         "%s has lost its daemon", mount->mountpoint);
  }
}

static void
print_suggestions (const json_t *suggestions)
{
  for (gsize i = 0; i < json_array_size (suggestions); i++) {
    const json_t *suggestion = json_array_get (suggestions, i);
    printf ("%s  %-15s %s\n", i ? "" : "\nOptions to consider:\n",
            json_string_value (json_object_get (suggestion, "option")),
            json_string_value (json_object_get (suggestion, "reason")));
  }
}

int
stoker_cli_doctor (char **words)
{
  gboolean as_json = FALSE, may_write = FALSE;
  g_autofree char *cache_dir = NULL;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json },
                                   { "write", .arg_data = &may_write },
                                   { "cache-dir", .arg = G_OPTION_ARG_FILENAME, .arg_data = &cache_dir },
                                   { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("doctor", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) > 1)
    return stoker_cli_usage_error ("doctor", "takes at most one source");
  if (may_write && !*operands)
    return stoker_cli_usage_error ("doctor", "--write needs a source");

  g_autoptr (json_t) checks = json_array ();
  check_device (checks);
  check_mounting (checks);
  check_kernel (checks);
  check_namespaces (checks);
  check_limits (checks);
  check_cache_disk (checks, cache_dir);
  check_mpi (checks);
  check_mounts (checks);
  json_t *source = *operands ? stoker_checks_add_source (checks, *operands, may_write) : NULL;

  g_autoptr (json_t) report = json_pack ("{s:O, s:o*}", "checks", checks, "source", source);
  if (as_json) {
    stoker_cli_print_json (report);
  } else {
    stoker_checks_print (checks);
    print_suggestions (json_object_get (source, "suggestions"));
  }
  return stoker_checks_have_failed (checks) ? STOKER_EXIT_FAILURE : 0;
}
