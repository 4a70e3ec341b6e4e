#include "daemon/reads/lookup-purpose.h"

#include "daemon/reads/walk-starts.h"
#include "lib/base/hash.h"
#include "lib/base/kernel.h"
#include "lib/base/path.h"
#include "lib/base/test-hook.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>

enum { QUICK_TRIES = 4, MAX_TRIES = 16 };

typedef struct {
  gint64 number;
  guint64 arguments[4];
} SystemCall;

/* The kernel shows the call only once the thread sleeps, which is just after it has sent its request.
 * One that has lost its processor before that could not use an answer yet either. */
static int
read_system_call (pid_t thread, SystemCall *call)
{
  char path[64], text[256];
  g_snprintf (path, sizeof path, "/proc/%d/task/%d/syscall", thread, thread);
  stoker_autofd int fd = stoker_result (open (path, O_RDONLY | O_CLOEXEC));
  for (int tries = 0; fd >= 0 && tries < MAX_TRIES; tries++) {
    if (tries >= QUICK_TRIES)
      g_usleep (20 << (tries - QUICK_TRIES));
    else if (tries)
      sched_yield ();
    int size = stoker_result (pread (fd, text, sizeof text - 1, 0));
    if (size < 0)
      return size;
    text[size] = '\0';
    char *rest = text;
    call->number = g_ascii_strtoll (text, &rest, 10);
    if (rest == text)
      continue;
    for (gsize i = 0; i < G_N_ELEMENTS (call->arguments); i++)
      call->arguments[i] = g_ascii_strtoull (rest, &rest, 16);
    return 0;
  }
  return -EAGAIN;
}

/* The kernel refuses an open of the wrong type by itself, where NFS would first check the name. */
static StokerTakes
taken_by_open (guint64 flags)
{
  if (flags & O_EXCL)
    return STOKER_TAKES_NOTHING;
  if (flags & O_DIRECTORY)
    return STOKER_TAKES_DIRECTORY;
  return flags & (O_ACCMODE | O_CREAT | O_TRUNC) ? STOKER_TAKES_OTHER : STOKER_TAKES_ANY;
}

/* A 32-bit program numbers its calls in its own way. None that needs a free name has one of these numbers. */
static void
classify (const SystemCall *call, StokerPurpose *purpose)
{
  switch (call->number) {
#ifdef __x86_64__
  case SYS_open:
    purpose->takes = taken_by_open (call->arguments[1]);
    break;
  case SYS_stat:
  case SYS_lstat:
  case SYS_access:
  case SYS_readlink:
  case SYS_unlink:
  case SYS_getxattr:
  case SYS_lgetxattr:
#endif
#if defined(__x86_64__) || defined(__aarch64__)
  case SYS_newfstatat:
  case SYS_statx:
  case SYS_faccessat:
  case SYS_faccessat2:
  case SYS_readlinkat:
  case SYS_chdir:
  case SYS_unlinkat:
  case SYS_utimensat:
    purpose->takes = STOKER_TAKES_ANY;
    purpose->opens_nothing = TRUE;
    break;
  case SYS_openat:
    purpose->takes = taken_by_open (call->arguments[2]);
    break;
#endif
  default:
    break;
  }
}

static gboolean
creates (guint64 flags)
{
  return flags & O_CREAT && (flags & O_ACCMODE) != O_RDONLY && !(flags & (O_PATH | O_DIRECTORY));
}

/* With both paths from one start. */
static gboolean
is_plain_rename (const SystemCall *call)
{
#ifdef __x86_64__
  if (call->number == SYS_rename)
    return TRUE;
#endif
  return call->number == SYS_renameat && (int)call->arguments[0] == (int)call->arguments[2];
}

static void
find_new_path (const SystemCall *call, StokerPurpose *purpose)
{
  enum { NONE = -1 };
  /* The positions of their arguments. */
  static const struct {
    gint64 number;
    int start, path, open_flags, old_path;
  } makers[] = {
#ifdef __x86_64__
    { SYS_open, NONE, 0, 1, NONE },       { SYS_mkdir, NONE, 0, NONE, NONE },
    { SYS_symlink, NONE, 1, NONE, NONE }, { SYS_link, NONE, 1, NONE, 0 },
    { SYS_rename, NONE, 1, NONE, 0 },
#endif
    { SYS_openat, 0, 1, 2, NONE },        { SYS_mkdirat, 0, 1, NONE, NONE },
    { SYS_mknodat, 0, 1, NONE, NONE },    { SYS_symlinkat, 1, 2, NONE, NONE },
    { SYS_linkat, 2, 3, NONE, 1 },        { SYS_renameat, 2, 3, NONE, 1 },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (makers); i++) {
    guint64 path = call->arguments[makers[i].path];
    gboolean opens = makers[i].open_flags != NONE;
    /* A low address may be from a 32-bit program's call of that number. */
    if (call->number != makers[i].number || path <= G_MAXUINT32
        || (opens && !creates (call->arguments[makers[i].open_flags])))
      continue;
    purpose->new_path = path;
    purpose->old_path = makers[i].old_path == NONE ? 0 : call->arguments[makers[i].old_path];
    purpose->replaces = is_plain_rename (call);
    purpose->opens_nothing = !opens;
    purpose->start = makers[i].start == NONE ? AT_FDCWD : (int)call->arguments[makers[i].start];
  }
}

StokerPurpose
stoker_purpose_of (pid_t thread)
{
  /* Yama logs each refusal, so the first is the last. */
  static atomic_bool is_forbidden;
  StokerPurpose purpose = { .thread = thread };
  SystemCall call = { 0 };
  if (!thread || is_forbidden || STOKER_TEST_HOOK ("STOKER_TEST_UNTRACED")
      || !stoker_kernel_shows_waiting_calls ())
    return purpose;
  int result = read_system_call (thread, &call);
  if (result == -EPERM)
    is_forbidden = TRUE;
  if (result == 0) {
    purpose.call = stoker_hash (&call, sizeof call, 0) | 1;
    classify (&call, &purpose);
    find_new_path (&call, &purpose);
  }
  return purpose;
}

/* In a container, the same path may lead elsewhere, or to a mount that refuses changes before it looks. */
static gboolean
has_our_paths (pid_t thread)
{
  g_autofree char *ours = g_file_read_link ("/proc/self/ns/mnt", NULL);
  g_autofree char *theirs = stoker_thread_link (thread, "ns/mnt"),
                  *root = stoker_thread_link (thread, "root");
  return ours && !g_strcmp0 (ours, theirs) && !g_strcmp0 (root, "/");
}

static char *
read_text (pid_t thread, guint64 address)
{
  char memory[64], text[PATH_MAX];
  g_snprintf (memory, sizeof memory, "/proc/%d/task/%d/mem", thread, thread);
  stoker_autofd int fd = stoker_result (open (memory, O_RDONLY | O_CLOEXEC));
  /* No page is touched that the kernel has not just read. */
  for (gsize used = 0; fd >= 0 && used < sizeof text;) {
    gsize size = MIN (STOKER_BLOCK - (address + used) % STOKER_BLOCK, sizeof text - used);
    if (pread (fd, text + used, size, (off_t)(address + used)) != (gssize)size)
      break;
    if (memchr (text + used, '\0', size))
      return g_strdup (text);
    used += size;
  }
  return NULL;
}

gboolean
stoker_purpose_makes_name (const StokerPurpose *purpose, const char *name)
{
  g_autofree char *given =
      purpose->new_path && purpose->opens_nothing ? read_text (purpose->thread, purpose->new_path) : NULL;
  g_auto (GStrv) parts = g_strsplit (given ? given : "", "/", -1);
  g_autofree char *old =
      given && purpose->old_path ? read_text (purpose->thread, purpose->old_path) : g_strdup ("");
  g_auto (GStrv) old_parts = old ? g_strsplit (old, "/", -1) : NULL;
  if (!old || g_strv_contains ((const char *const *)old_parts, name))
    return FALSE;
  gboolean is_last = FALSE;
  for (char **part = parts; *part; part++) {
    if (is_last && **part)
      return FALSE;
    is_last |= g_str_equal (*part, name);
  }
  return is_last;
}

/* Then the two paths differ only in their last names. */
static gboolean
renames_sibling (const StokerPurpose *purpose, const char *new_path)
{
  g_autofree char *old = purpose->replaces ? read_text (purpose->thread, purpose->old_path) : NULL;
  gsize length = stoker_path_name (new_path) - new_path;
  return old && stoker_path_name (old) == old + length && !strncmp (old, new_path, length)
         && !g_str_equal (old, new_path);
}

gboolean
stoker_purpose_makes (const StokerPurpose *purpose, const char *path)
{
  g_autofree char *given = purpose->new_path ? read_text (purpose->thread, purpose->new_path) : NULL;
  /* A link or a rename walks two paths, and this lookup may be of the other. */
  if (given && purpose->old_path && !renames_sibling (purpose, given))
    return FALSE;
  /* After a "..", or before a "/" or "/.", the walk may pass through @path. */
  if (!given || strstr (given, "..") || !g_str_equal (stoker_path_name (given), stoker_path_name (path)))
    return FALSE;
  g_autofree char *link =
      purpose->start == AT_FDCWD ? g_strdup ("cwd") : g_strdup_printf ("fd/%d", purpose->start);
  g_autofree char *start = *given == '/' ? g_strdup ("/") : stoker_thread_link (purpose->thread, link);
  g_autofree char *whole = start && *start == '/' ? g_canonicalize_filename (given, start) : NULL;
  return !g_strcmp0 (whole, path) && has_our_paths (purpose->thread);
}

char *
stoker_purpose_old_name (const StokerPurpose *purpose)
{
  g_autofree char *old = read_text (purpose->thread, purpose->old_path);
  return old ? g_strdup (stoker_path_name (old)) : NULL;
}
