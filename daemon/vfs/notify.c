#include "daemon/vfs/notify.h"

#include "daemon/vfs/kernel.h"
#include "lib/base/box.h"
#include "lib/base/kernel.h"
#include "lib/base/path.h"
#include "lib/base/test-hook.h"

#include <dirent.h>

#define INTRODUCTION_LIFE (2 * STOKER_SECOND)
#define INTRODUCTION_YIELD 8 /* an introduction holds so many times as long as it took, if that is more */
#define FEWEST_TO_SWEEP 1024
#define UNDER_WAY GSIZE_TO_POINTER (1)
#define RETRY_TIME (20 * STOKER_MS)
#define UNKNOWN_INODE_RETRIES 10

struct StokerNotifier {
  StokerVfs *vfs;
  gsize store_unit; /* a page where the kernel would not clear the rest of one, or else 1 */
  atomic_uint sending, names_under_way;
  atomic_bool stopped;
  pthread_mutex_t lock;   /* innermost; guards the rest, and each Notice's awaited */
  GHashTable *introduced; /* directory -> until when that holds, or UNDER_WAY */
  guint kept;             /* of those, by the last sweep */
  pthread_cond_t sent;
};

typedef struct {
  StokerNotifier *notifier;
  guint64 node;
  guint64 offset, size;
  gboolean *awaited; /* the waiter's flag, for as long as it waits */
  char name[];
} Notice;

StokerNotifier *
stoker_notifier_new (StokerVfs *vfs)
{
  StokerNotifier *notifier = g_new0 (StokerNotifier, 1);
  notifier->vfs = vfs;
  notifier->store_unit = stoker_kernel_zeroes_page_tails () ? 1 : sysconf (_SC_PAGESIZE);
  notifier->introduced = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL);
  return notifier;
}

/* Evaluates @call unless the daemon is stopping. */
#define SEND(notifier, call)                                                                                 \
  ({                                                                                                         \
    (notifier)->sending++;                                                                                   \
    int sent = (notifier)->stopped ? -ENODEV : (call);                                                       \
    (notifier)->sending--;                                                                                   \
    sent;                                                                                                    \
  })

gboolean
stoker_notifier_stop (StokerNotifier *notifier, gint64 deadline)
{
  notifier->stopped = TRUE;
  while (notifier->sending && stoker_now () < deadline)
    g_usleep (STOKER_MS);
  return !notifier->sending;
}

static gboolean
knows (void *data, const StokerFileInfo *file)
{
  const StokerNotifier *notifier = data;
  return stoker_nodes_find (notifier->vfs->nodes, file) != 0;
}

gboolean
stoker_notify_store (StokerNotifier *notifier, guint64 node, guint64 offset, const guint8 *bytes, gsize size)
{
  gsize withheld = MIN ((offset + size) % notifier->store_unit, size);
  return size > withheld
         && !SEND (notifier, notifier->vfs->kernel->store_pages (node, offset, bytes, size - withheld))
         && !withheld;
}

static gboolean
push (void *data, const StokerFileInfo *file, guint64 offset, const guint8 *bytes, gsize size)
{
  StokerNotifier *notifier = data;
  StokerVfs *vfs = notifier->vfs;
  guint64 node = stoker_nodes_begin_push (vfs->nodes, file);
  if (!node)
    return FALSE;
  gboolean is_stored = stoker_notify_store (notifier, node, offset, bytes, size);
  stoker_nodes_end_push (vfs->nodes, node);
  return is_stored;
}

static void
send_range (void *data)
{
  g_autofree Notice *notice = data;
  StokerNotifier *notifier = notice->notifier;
  SEND (notifier, notifier->vfs->kernel->drop_pages (notice->node, (gint64)notice->offset, notice->size));
}

/* The node keeps its version, so the next read of these bytes finds the change and resolves it. */
static void
revoke_range (void *data, const StokerFileInfo *file, guint64 offset, gsize size)
{
  StokerNotifier *notifier = data;
  Notice notice = { .notifier = notifier,
                    .node = stoker_nodes_find (notifier->vfs->nodes, file),
                    .offset = offset,
                    .size = size };
  if (notice.node)
    stoker_pool_push (stoker_pool (STOKER_POOL_DROP_PAGES), send_range, g_memdup2 (&notice, sizeof notice));
}

static int
list_own_directory (const char *path)
{
  enum { BUFFER_SIZE = 64 * STOKER_KIB };
  g_autofree char *entries = g_malloc (BUFFER_SIZE);
  stoker_autofd int fd = open (path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  while (fd >= 0 && getdents64 (fd, entries, BUFFER_SIZE) > 0)
    continue;
  return 0;
}

static gboolean
has_run_out (void *dir, void *state, void *unused)
{
  return state != UNDER_WAY && (gssize)((gsize)stoker_now () - GPOINTER_TO_SIZE (state)) >= 0;
}

/* Returns TRUE if it falls to the caller; otherwise it has just been done. */
static gboolean
begin_introduction (StokerNotifier *notifier, const char *dir)
{
  STOKER_LOCK_GUARD (&notifier->lock);
  void *state = NULL;
  while ((state = g_hash_table_lookup (notifier->introduced, dir)) == UNDER_WAY)
    pthread_cond_wait (&notifier->sent, &notifier->lock);
  if (state && !has_run_out (NULL, state, NULL))
    return FALSE;
  if (g_hash_table_size (notifier->introduced) >= MAX (2 * notifier->kept, FEWEST_TO_SWEEP)) {
    g_hash_table_foreach_remove (notifier->introduced, has_run_out, NULL);
    notifier->kept = g_hash_table_size (notifier->introduced);
  }
  g_hash_table_insert (notifier->introduced, g_strdup (dir), UNDER_WAY);
  return TRUE;
}

/* No notice creates an inode. But a listing does, so the daemon lists the directory through its own mount. */
static void
introduce (void *data, const char *path)
{
  StokerNotifier *notifier = data;
  g_autofree char *dir = stoker_path_parent (path);
  if (!begin_introduction (notifier, dir))
    return;
  g_autofree char *on_mount = stoker_path_join (notifier->vfs->places->mountpoint, dir);
  gint64 began = stoker_now ();
  SEND (notifier, list_own_directory (on_mount));
  /* A kernel that is short of memory forgets the first names of a huge directory before their turn comes. */
  gint64 now = stoker_now (), until = now + MAX (INTRODUCTION_LIFE, INTRODUCTION_YIELD * (now - began));

  STOKER_LOCK_GUARD (&notifier->lock);
  g_hash_table_insert (notifier->introduced, g_steal_pointer (&dir), GSIZE_TO_POINTER (until));
  pthread_cond_broadcast (&notifier->sent);
}

StokerPageCache
stoker_notifier_page_cache (StokerNotifier *notifier)
{
  return (StokerPageCache){ knows, introduce, push, revoke_range, notifier };
}

static int
invalidate (StokerNotifier *notifier, guint64 node, off_t from)
{
  return SEND (notifier, notifier->vfs->kernel->drop_pages (node, from, 0));
}

void
stoker_notify_attributes (StokerNotifier *notifier, guint64 node)
{
  invalidate (notifier, node, -1);
}

void
stoker_notify_pages (StokerNotifier *notifier, guint64 node)
{
  invalidate (notifier, node, 0);
}

void
stoker_notify_switch (StokerNotifier *notifier, guint64 node)
{
  StokerNodes *nodes = notifier->vfs->nodes;
  StokerNode state;
  stoker_nodes_await_pushes (nodes, node);
  /* If the kernel does not know the inode, a reply with the old attributes may be about to create it. */
  for (int tries = 0; invalidate (notifier, node, 0) == -ENOENT && tries < UNKNOWN_INODE_RETRIES
                      && stoker_nodes_get (nodes, node, &state);
       tries++)
    g_usleep (2 * STOKER_MS);
  stoker_nodes_end_switch (nodes, node);
}

static void
release_waiter (Notice *notice)
{
  STOKER_LOCK_GUARD (&notice->notifier->lock);
  if (notice->awaited)
    *notice->awaited = FALSE;
  pthread_cond_broadcast (&notice->notifier->sent);
}

static void
send_switch (void *data)
{
  Notice *notice = data;
  invalidate (notice->notifier, notice->node, (off_t)notice->offset);
  release_waiter (notice);
  stoker_notify_switch (notice->notifier, notice->node);
  stoker_box_release (notice, NULL);
}

static void
send_name (void *data)
{
  Notice *notice = data;
  StokerNotifier *notifier = notice->notifier;
  if (STOKER_TEST_HOOK ("STOKER_TEST_LATE_NOTICES"))
    g_usleep (300 * STOKER_MS);
  SEND (notifier, notifier->vfs->kernel->drop_name (notice->node, notice->name));
  notifier->names_under_way--;
  release_waiter (notice);
  stoker_box_release (notice, NULL);
}

static void
post (StokerPool *pool, StokerJob send, StokerNotifier *notifier, guint64 node, guint64 offset,
      const char *name, gint64 deadline)
{
  gboolean awaited = TRUE;
  Notice *notice = stoker_box_alloc (sizeof *notice + strlen (name) + 1);
  *notice = (Notice){ notifier, node, offset, 0, &awaited };
  memcpy (notice->name, name, strlen (name) + 1);
  stoker_pool_push (pool, send, stoker_box_acquire (notice));
  {
    STOKER_LOCK_GUARD (&notifier->lock);
    while (awaited && stoker_wait_until (&notifier->sent, &notifier->lock, deadline))
      continue;
    notice->awaited = NULL;
  }
  stoker_box_release (notice, NULL);
}

void
stoker_notify_switch_soon (StokerNotifier *notifier, guint64 node, guint64 offset, gint64 deadline)
{
  post (stoker_pool (STOKER_POOL_DROP_PAGES), send_switch, notifier, node, offset, "", deadline);
}

void
stoker_notify_name (StokerNotifier *notifier, guint64 parent, const char *name, gint64 deadline)
{
  notifier->names_under_way++;
  post (stoker_pool (STOKER_POOL_DROP_NAMES), send_name, notifier, parent, 0, name, deadline);
}

gboolean
stoker_notifier_has_names_under_way (const StokerNotifier *notifier)
{
  return notifier->names_under_way > 0;
}

/* No notice moves a name, but a lookup of the new one does. */
static void
send_move (void *data)
{
  Notice *notice = data;
  StokerNotifier *notifier = notice->notifier;
  struct stat st;
  SEND (notifier, lstat (notice->name, &st));
  release_waiter (notice);
  stoker_box_release (notice, NULL);
}

/* A caller that retries moves it back by itself, and the kernel fails one of two moves that meet. */
static void
send_late_move (void *data)
{
  Notice *notice = data;
  g_usleep (RETRY_TIME);
  SEND (notice->notifier,
        notice->notifier->vfs->kernel->drop_name (notice->node, ".")); /* waits for the lookup */
  send_move (notice);
}

void
stoker_notify_moved (StokerNotifier *notifier, guint64 parent, const char *old_name, const char *path)
{
  g_autofree char *on_mount = stoker_path_join (notifier->vfs->places->mountpoint, path);
  if (old_name)
    stoker_notify_name (notifier, parent, old_name, 0);
  post (stoker_pool (STOKER_POOL_DROP_NAMES), old_name ? send_move : send_late_move, notifier, parent, 0,
        on_mount, 0);
}
