#include "daemon/protocol/mounts.h"

#include "daemon/protocol/tunnel.h"
#include "daemon/protocol/wire.h"
#include "lib/base/base.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#define LOCK_TIMEOUT (300 * STOKER_SECOND)
#define DYING_TIME STOKER_SECOND
#define LONGEST_DYING_TIME (5 * STOKER_SECOND)

void
stoker_mount_free (StokerMount *mount)
{
  g_free (mount->mountpoint);
  g_free (mount->root);
  g_free (mount->name);
  g_free (mount->journal_dir);
  g_free (mount);
}

char *
stoker_mount_label (const char *name, const char *journal_dir)
{
  GString *label = g_string_new (name);
  if (journal_dir)
    g_string_append_printf (label, ":%s", journal_dir);
  g_string_replace (label, "\\", "\\\\", 0);
  g_string_replace (label, ",", "\\,", 0);
  return g_string_free (label, FALSE);
}

/* "ID PARENT MAJOR:MINOR ROOT MOUNTPOINT OPTIONS [TAGS...] - TYPE NAME OPTIONS", with octal escapes. */
static StokerMount *
parse_line (const char *line)
{
  const char *dash = strstr (line, " - ");
  g_auto (GStrv) head = g_strsplit (line, " ", 6);
  g_auto (GStrv) tail = dash ? g_strsplit (dash + 3, " ", 3) : NULL;
  if (!dash || g_strv_length (head) < 6 || g_strv_length (tail) < 3 || !strchr (head[2], ':'))
    return NULL;

  const char *owner = strstr (tail[2], "user_id=");
  StokerMount *mount = g_new (StokerMount, 1);
  *mount = (StokerMount){
    .mountpoint = g_strcompress (head[4]),
    .root = g_strcompress (head[3]),
    .name = g_strcompress (tail[1]),
    .is_stoker = g_str_equal (tail[0], "fuse.stoker"),
    .is_trigger = g_str_equal (tail[0], "autofs"),
    .allows_others = strstr (tail[2], "allow_other") != NULL,
    .owner = owner ? g_ascii_strtoull (owner + strlen ("user_id="), NULL, 10) : 0,
    .minor = g_ascii_strtoull (strchr (head[2], ':') + 1, NULL, 10),
  };
  char *colon = mount->is_stoker ? strstr (mount->name, ":/") : NULL;
  if (colon) {
    mount->journal_dir = g_strdup (colon + 1);
    *colon = '\0';
  }
  return mount;
}

static GPtrArray *
read_table (const char *table)
{
  GPtrArray *mounts = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_mount_free);
  g_autofree char *text = NULL;
  g_auto (GStrv) lines = g_file_get_contents (table, &text, NULL, NULL) ? g_strsplit (text, "\n", -1) : NULL;
  for (char **line = lines; line && *line; line++) {
    StokerMount *mount = parse_line (*line);
    for (guint i = mounts->len; mount && i-- > 0;) {
      const StokerMount *earlier = mounts->pdata[i];
      /* The root may come after the mounts on it, which were made before the switch to it. */
      if (mount->mountpoint[1] ? stoker_path_below (earlier->mountpoint, mount->mountpoint) != NULL
                               : !earlier->mountpoint[1])
        g_ptr_array_remove_index (mounts, i);
    }
    if (mount)
      g_ptr_array_add (mounts, mount);
  }
  return mounts;
}

GPtrArray *
stoker_mounts_list (void)
{
  return read_table ("/proc/self/mountinfo");
}

GPtrArray *
stoker_mounts_seen_by (pid_t thread)
{
  g_autofree char *table = g_strdup_printf ("/proc/%d/task/%d/mountinfo", thread, thread);
  return read_table (table);
}

static int
index_of_mount (const GPtrArray *mounts, const char *path)
{
  int best = -1;
  gsize longest = 0;
  for (guint i = 0; i < mounts->len; i++) {
    const char *mountpoint = ((const StokerMount *)mounts->pdata[i])->mountpoint;
    if (stoker_path_below (path, mountpoint) && strlen (mountpoint) > longest) {
      longest = strlen (mountpoint);
      best = (int)i;
    }
  }
  return best;
}

StokerMount *
stoker_mount_find (const char *path)
{
  g_autoptr (GPtrArray) mounts = stoker_mounts_list ();
  int index = index_of_mount (mounts, path);
  return index < 0 ? NULL : g_ptr_array_steal_index (mounts, index);
}

char *
stoker_mount_resolve_path (const char *path)
{
  enum { MAX_LINKS = 40 };
  if (stoker_path_is_bucket (path))
    return stoker_path_resolve (path);
  g_autoptr (GPtrArray) mounts = stoker_mounts_list ();
  g_autofree char *cwd = g_path_is_absolute (path) ? NULL : getcwd (NULL, 0);
  char *done = g_strdup (cwd ? cwd : "/");
  g_autofree char *left = g_strdup (path);

  for (guint links = 0; *left;) {
    g_autofree char *step = g_strndup (left, strcspn (left, "/"));
    g_autofree char *next = g_canonicalize_filename (step, done);
    int on = index_of_mount (mounts, next);
    gboolean may_ask = links < MAX_LINKS && (on < 0 || !((const StokerMount *)mounts->pdata[on])->is_stoker);
    g_autofree char *target = may_ask ? g_file_read_link (next, NULL) : NULL;
    g_autofree char *old = g_steal_pointer (&left);
    const char *rest = old + strlen (step) + strspn (old + strlen (step), "/");

    left = target ? g_strconcat (target, "/", rest, NULL) : g_strdup (rest);
    links += target != NULL;
    if (!target || *target == '/') {
      g_free (done);
      done = target ? g_strdup ("/") : g_steal_pointer (&next);
    }
  }
  return done;
}

gboolean
stoker_mount_is_open_to_caller (const StokerMount *mount)
{
  return mount->allows_others || mount->owner == geteuid () || geteuid () == 0;
}

/* A connection's peer is the supervisor, whichever process answers. The serving process outlives it: by a
 * moment in which it still answers, or in silence for as long as a share that hangs keeps it from exiting. */
static gboolean
has_died (pid_t supervisor)
{
  if (!supervisor) /* it is in another PID namespace */
    return FALSE;
  g_autofree char *path = g_strdup_printf ("/proc/%d/status", supervisor);
  g_autofree char *status = NULL;
  if (!g_file_get_contents (path, &status, NULL, NULL))
    return kill (supervisor, 0) != 0 && errno == ESRCH;
  const char *pending = strstr (status, "\nShdPnd:");
  return strstr (status, "\nState:\tZ")
         || (pending && g_ascii_strtoull (strchr (pending, ':') + 1, NULL, 16) & 1U << (SIGKILL - 1));
}

int
stoker_mount_connect (const StokerMount *mount, GError **error)
{
  struct ucred peer = { 0 };
  int fd = stoker_wire_connect (mount->name);
  if (fd >= 0 && stoker_wire_peer (fd, &peer) && (peer.uid == mount->owner || peer.uid == 0)
      && !has_died (peer.pid))
    return fd;
  stoker_close (&fd);
  stoker_fail (
      error, STOKER_ERROR_FAILED, mount->mountpoint,
      "its daemon has died or cannot be reached; `stoker unmount` or a new `stoker mount` clears it");
  return -1;
}

int
stoker_mount_reach (const StokerMount *mount, GError **error)
{
  int fd = stoker_mount_connect (mount, NULL);
  if (fd < 0)
    fd = stoker_tunnel_connect (mount->mountpoint);
  if (fd != -EACCES)
    return fd < 0 ? stoker_mount_connect (mount, error) : fd;
  stoker_fail_errno (error, mount->mountpoint, "cannot reach its daemon", fd);
  return -1;
}

/* Its cache directory is free once its socket has gone. */
static void
await_the_end (const StokerMount *mount)
{
  for (gint64 deadline = stoker_now () + LONGEST_DYING_TIME, left; (left = deadline - stoker_now ()) > 0;
       g_usleep (5 * STOKER_MS)) {
    stoker_autofd int fd = stoker_wire_connect (mount->name);
    if (fd < 0)
      return;
    poll (&(struct pollfd){ .fd = fd }, 1, (int)(left / STOKER_MS));
  }
}

gboolean
stoker_mount_is_dead (const StokerMount *mount)
{
  /* A daemon that has just been killed keeps its socket for a moment, so only an answer shows life. */
  struct ucred peer = { 0 };
  stoker_autofd int fd = stoker_wire_connect (mount->name);
  if (fd >= 0 && stoker_wire_peer (fd, &peer)) {
    g_autoptr (json_t) ping = json_pack ("{s:s}", "command", "ping");
    stoker_wire_set_timeout (fd, DYING_TIME);
    stoker_wire_send (fd, ping);
    g_autoptr (json_t) answer = stoker_wire_receive (fd, STOKER_WIRE_LARGEST_REQUEST);
    if (has_died (peer.pid)) {
      await_the_end (mount);
      return TRUE;
    }
    stoker_autofd int again = answer ? -1 : stoker_wire_connect (mount->name);
    if (answer || again >= 0)
      return FALSE;
  }
  /* Its socket may only be out of reach, in another network namespace. */
  struct statfs fs;
  return statfs (mount->mountpoint, &fs) != 0 && (errno == ENOTCONN || errno == ECONNABORTED);
}

char *
stoker_fusermount_find (void)
{
  const char *const usual[] = { "/usr/bin/fusermount3", "/bin/fusermount3" };
  for (gsize i = 0; i < G_N_ELEMENTS (usual); i++)
    if (access (usual[i], X_OK) == 0)
      return g_strdup (usual[i]);
  return g_find_program_in_path ("fusermount3");
}

static gboolean
fail_busy (const StokerMount *mount, GError **error)
{
  return stoker_fail (error, STOKER_ERROR_BUSY, mount->mountpoint,
                      "cannot unmount: it is busy, with a file open or a process working in it");
}

static gboolean
run_fusermount (const StokerMount *mount, gboolean lazily, GError **error)
{
  g_autofree char *program = stoker_fusermount_find ();
  const char *words[] = { program ? program : "fusermount3", lazily ? "-uz" : "-u", "--", mount->mountpoint,
                          NULL };
  g_autofree char *complaint = NULL;
  g_autoptr (GError) failure = NULL;
  int status = 0;
  if (!g_spawn_sync (NULL, (char **)words, NULL, G_SPAWN_SEARCH_PATH | G_SPAWN_STDOUT_TO_DEV_NULL, NULL, NULL,
                     NULL, &complaint, &status, &failure))
    return stoker_fail (error, STOKER_ERROR_FAILED, mount->mountpoint, "cannot unmount: %s",
                        failure->message);
  const char *cause = strrchr (g_strstrip (complaint), ':');
  if (status != 0 && g_str_has_suffix (complaint, g_strerror (EBUSY)))
    return fail_busy (mount, error);
  return status == 0
         || stoker_fail (error, STOKER_ERROR_FAILED, mount->mountpoint, "cannot unmount:%s",
                         cause ? cause + 1 : complaint);
}

gboolean
stoker_mount_remove (const StokerMount *mount, gboolean lazily, GError **error)
{
  if (umount2 (mount->mountpoint, UMOUNT_NOFOLLOW | (lazily ? MNT_DETACH : 0)) == 0)
    return TRUE;
  if (errno == EPERM && geteuid () != 0 && geteuid () != mount->owner)
    return stoker_fail (error, STOKER_ERROR_FAILED, mount->mountpoint,
                        "only the user who mounted it, or root, may unmount it");
  if (errno == EPERM)
    return run_fusermount (mount, lazily, error);
  if (errno == EBUSY)
    return fail_busy (mount, error);
  return stoker_fail_errno (error, mount->mountpoint, "cannot unmount", errno);
}

void
stoker_mount_remove_own (const char *mountpoint, const char *name)
{
  g_autoptr (StokerMount) mount = stoker_mount_find (mountpoint);
  g_autoptr (GError) error = NULL;
  if (mount && g_str_equal (mount->name, name) && g_str_equal (mount->mountpoint, mountpoint)
      && !stoker_mount_remove (mount, TRUE, &error))
    g_warning ("%s", error->message);
}

gboolean
stoker_mount_clear_dead (const StokerMount *mount, GError **error)
{
  g_autofree char *abort_path = g_strdup_printf ("/sys/fs/fuse/connections/%u/abort", mount->minor);
  stoker_autofd int abort_fd = open (abort_path, O_WRONLY | O_CLOEXEC);
  if (abort_fd >= 0)
    stoker_pwrite_full (abort_fd, "1", 1, 0);
  return umount2 (mount->mountpoint, UMOUNT_NOFOLLOW | MNT_FORCE | MNT_DETACH) == 0
         || stoker_mount_remove (mount, TRUE, error);
}

/* A socket's name is a lock that leaves no file behind. */
int
stoker_mountpoint_lock (const char *mountpoint)
{
  g_autofree char *name = g_strdup_printf ("stoker-mounting:%016" G_GINT64_MODIFIER "x",
                                           stoker_hash (mountpoint, strlen (mountpoint), geteuid ()));
  gint64 deadline = stoker_now () + LOCK_TIMEOUT;
  int fd = -1;
  while ((fd = stoker_wire_listen (name)) == -EADDRINUSE && stoker_now () < deadline)
    g_usleep (2 * STOKER_MS);
  return MAX (fd, -1);
}
