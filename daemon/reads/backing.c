#include "daemon/reads/backing.h"

#include "cache/source/posix/posix.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/reads-private.h"
#include "daemon/state/fdstore.h"
#include "daemon/vfs/request.h"

#include <sys/resource.h>

#define FDSTORE_KIND "backing"
/* The kernel tells of a last close after the fact. */
#define RELEASE_LAG (3 * STOKER_MS)
#define CLOSE_TIMEOUT STOKER_SECOND

typedef struct {
  StokerSourceFile *descriptor;
  gboolean is_stored; /* with the supervisor */
} Backing;

struct StokerBackings {
  guint limit;
  GHashTable *old_handles; /* the housekeeper's own: handle -> how many times it has been seen */

  pthread_mutex_t lock; /* guards the rest; taken before the handles' and a file's */
  pthread_cond_t closed;
  GHashTable *by_node; /* node -> Backing */
  GHashTable *attrs;   /* node -> StokerAttr */
  GQueue closing;      /* Closing */
};

typedef struct {
  StokerBackings *backings;
  guint64 node;
  StokerSourceFile *descriptor;
  StokerFile *file;
  GList link;
} Closing;

static void
add_locked (StokerBackings *backings, guint64 node, StokerSourceFile *descriptor, gboolean is_stored)
{
  g_hash_table_insert (backings->by_node, GSIZE_TO_POINTER (node),
                       g_memdup2 (&(Backing){ descriptor, is_stored }, sizeof (Backing)));
}

StokerBackings *
stoker_backings_new (StokerSource *source)
{
  StokerBackings *backings = g_new0 (StokerBackings, 1);
  struct rlimit descriptors = { 1024, 1024 };
  getrlimit (RLIMIT_NOFILE, &descriptors);
  backings->limit = MIN (descriptors.rlim_cur / 4, G_MAXUINT);
  backings->old_handles = g_hash_table_new (NULL, NULL);
  backings->by_node = g_hash_table_new (NULL, NULL);
  backings->attrs = g_hash_table_new_full (NULL, NULL, NULL, g_free);

  g_autoptr (GArray) inherited = stoker_fdstore_take (FDSTORE_KIND);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *stored = &g_array_index (inherited, StokerStoredFd, i);
    g_autoptr (StokerDescriptor) descriptor = stoker_descriptor_new ((int)stored->fd);
    add_locked (backings, stored->key, stoker_posix_file_new (source, descriptor), TRUE);
  }
  return backings;
}

static Backing *
find_locked (StokerBackings *backings, guint64 node)
{
  return g_hash_table_lookup (backings->by_node, GSIZE_TO_POINTER (node));
}

void
stoker_backing_offer (StokerVfs *vfs, guint64 node, StokerSourceFile *descriptor)
{
  StokerBackings *backings = stoker_reads_of (vfs)->backings;
  STOKER_LOCK_GUARD (&backings->lock);
  if (!find_locked (backings, node) && g_hash_table_size (backings->by_node) < backings->limit
      && stoker_handles_count (vfs->handles, node))
    add_locked (backings, node, stoker_source_file_ref (descriptor), FALSE);
}

/* Gives the caller its reference, or NULL. */
static StokerSourceFile *
remove_locked (StokerBackings *backings, guint64 node)
{
  g_autofree Backing *backing = find_locked (backings, node);
  g_hash_table_remove (backings->by_node, GSIZE_TO_POINTER (node));
  if (backing && backing->is_stored)
    stoker_fdstore_drop (FDSTORE_KIND, node);
  return backing ? backing->descriptor : NULL;
}

void
stoker_backing_retire (StokerVfs *vfs, guint64 node)
{
  g_autoptr (StokerSourceFile) former = NULL;
  STOKER_LOCK_GUARD (&stoker_reads_of (vfs)->backings->lock);
  former = remove_locked (stoker_reads_of (vfs)->backings, node);
}

void
stoker_backing_offer_attr (StokerVfs *vfs, guint64 node, const StokerAttr *attr)
{
  StokerBackings *backings = stoker_reads_of (vfs)->backings;
  STOKER_LOCK_GUARD (&backings->lock);
  g_hash_table_insert (backings->attrs, GSIZE_TO_POINTER (node), g_memdup2 (attr, sizeof *attr));
}

gboolean
stoker_backing_recall (StokerVfs *vfs, guint64 node, StokerFound *found)
{
  StokerBackings *backings = stoker_reads_of (vfs)->backings;
  StokerNode state;
  if (!stoker_nodes_get (vfs->nodes, node, &state))
    return FALSE;
  STOKER_LOCK_GUARD (&backings->lock);
  const StokerAttr *attr = g_hash_table_lookup (backings->attrs, GSIZE_TO_POINTER (node));
  if (!attr || !stoker_content_equal (stoker_attr_content (attr), state.content.id))
    return FALSE;
  *found = (StokerFound){ .attr = *attr, .klass = state.klass };
  return TRUE;
}

static StokerFile *
find_file (StokerVfs *vfs, guint64 node)
{
  StokerNode state;
  return stoker_nodes_get (vfs->nodes, node, &state) && S_ISREG (state.type)
             ? stoker_files_find (stoker_cache_files (vfs->cache), state.content.id)
             : NULL;
}

StokerSourceFile *
stoker_backing_find (StokerVfs *vfs, guint64 node)
{
  {
    STOKER_LOCK_GUARD (&stoker_reads_of (vfs)->backings->lock);
    const Backing *backing = find_locked (stoker_reads_of (vfs)->backings, node);
    if (backing)
      return stoker_source_file_ref (backing->descriptor);
  }
  if (!vfs->skips_opens && !stoker_handles_count (vfs->handles, node))
    return NULL;
  g_autoptr (StokerFile) file = find_file (vfs, node);
  return file ? stoker_file_peek_source (file) : NULL;
}

void
stoker_backing_lend (StokerVfs *vfs, guint64 node, StokerFile *file)
{
  if (vfs->skips_opens || file->has_backing)
    return;
  STOKER_LOCK_GUARD (&stoker_reads_of (vfs)->backings->lock);
  const Backing *backing = find_locked (stoker_reads_of (vfs)->backings, node);
  if (backing)
    stoker_file_set_backing (file, backing->descriptor);
}

/* Closing */

static void
finish_closing (void *data)
{
  g_autofree Closing *closing = data;
  if (closing->file)
    stoker_file_close (closing->file);
  g_clear_pointer (&closing->file, stoker_file_unref);
  g_clear_pointer (&closing->descriptor, stoker_source_file_unref);

  STOKER_LOCK_GUARD (&closing->backings->lock);
  g_queue_unlink (&closing->backings->closing, &closing->link);
  pthread_cond_broadcast (&closing->backings->closed);
}

/* NULL if the node is still open, or has nothing to close. */
static Closing *
begin_closing (StokerVfs *vfs, guint64 node)
{
  StokerBackings *backings = stoker_reads_of (vfs)->backings;
  g_autoptr (StokerFile) file = find_file (vfs, node);
  STOKER_LOCK_GUARD (&backings->lock);
  if (stoker_handles_count (vfs->handles, node))
    return NULL;
  g_hash_table_remove (backings->attrs, GSIZE_TO_POINTER (node));
  StokerSourceFile *descriptor = remove_locked (backings, node);
  descriptor = descriptor || !file ? descriptor : stoker_file_peek_source (file);
  if (!descriptor)
    return NULL;

  Closing *closing = g_new (Closing, 1);
  *closing = (Closing){ backings, node, descriptor, g_steal_pointer (&file), { .data = closing } };
  g_queue_push_tail_link (&backings->closing, &closing->link);
  return closing;
}

void
stoker_backing_release (StokerVfs *vfs, guint64 node)
{
  Closing *closing = begin_closing (vfs, node);
  if (closing)
    stoker_run_blocking (finish_closing, closing);
}

static gboolean
is_closing_locked (StokerBackings *backings, guint64 node)
{
  const GList *link = backings->closing.head;
  while (link && ((const Closing *)link->data)->node != node)
    link = link->next;
  return link != NULL;
}

static void
close_idle (StokerVfs *vfs, guint64 node, gint64 began)
{
  StokerBackings *backings = stoker_reads_of (vfs)->backings;
  stoker_openers_close_early (stoker_reads_of (vfs)->openers, node);
  while (stoker_handles_count (vfs->handles, node) && stoker_now () - began < RELEASE_LAG)
    g_usleep (RELEASE_LAG / 30);
  Closing *closing = begin_closing (vfs, node);
  if (closing)
    finish_closing (closing);
  g_autoptr (StokerFile) file = stoker_handles_count (vfs->handles, node) ? NULL : find_file (vfs, node);
  if (file)
    stoker_file_quiesce (file, began + CLOSE_TIMEOUT);

  STOKER_LOCK_GUARD (&backings->lock);
  while (is_closing_locked (backings, node)
         && stoker_wait_until (&backings->closed, &backings->lock, began + CLOSE_TIMEOUT))
    continue;
}

void
stoker_backing_close_idle (StokerVfs *vfs, guint64 node)
{
  close_idle (vfs, node, stoker_now ());
}

void
stoker_backings_close_below (StokerVfs *vfs, const char *dir)
{
  StokerBackings *backings = stoker_reads_of (vfs)->backings;
  gint64 began = stoker_now ();
  g_autoptr (GList) nodes = NULL;
  {
    STOKER_LOCK_GUARD (&backings->lock);
    nodes = g_hash_table_get_keys (backings->by_node);
    for (const GList *link = backings->closing.head; link; link = link->next)
      nodes = g_list_prepend (nodes, GSIZE_TO_POINTER (((const Closing *)link->data)->node));
  }
  for (const GList *each = nodes; each; each = each->next)
    if (stoker_nodes_is_below (vfs->nodes, GPOINTER_TO_SIZE (each->data), dir))
      close_idle (vfs, GPOINTER_TO_SIZE (each->data), began);
  stoker_files_close_below (stoker_cache_files (vfs->cache), dir);
}

/* Files that stay open */

typedef struct {
  StokerVfs *vfs;
  guint64 node;
  const StokerCreds *creds;
} LateOpen;

static void
open_late (void *data)
{
  g_autofree LateOpen *late = data;
  StokerVfs *vfs = late->vfs;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, late->node);
  g_autoptr (StokerSourceFile) descriptor = stoker_backing_find (vfs, late->node);
  if (!descriptor && path)
    stoker_source_open (stoker_cache_source (vfs->cache), &(StokerCall){ .creds = late->creds }, path,
                        &descriptor);
  if (descriptor && stoker_nodes_is (vfs->nodes, late->node, &stoker_source_file_version (descriptor)->attr))
    stoker_backing_offer (vfs, late->node, descriptor);
}

/* Returns FALSE if the node has no backing. */
static gboolean
store (StokerBackings *backings, guint64 node)
{
  STOKER_LOCK_GUARD (&backings->lock);
  Backing *backing = find_locked (backings, node);
  int fd = backing && !backing->is_stored ? stoker_posix_file_fd (backing->descriptor) : -1;
  if (fd >= 0)
    backing->is_stored = stoker_fdstore_put (FDSTORE_KIND, node, fd, NULL, 0);
  return backing != NULL;
}

/* A handle can end without a RELEASE, as in a crash. */
static void
close_orphans (StokerVfs *vfs)
{
  g_autoptr (GList) nodes = NULL;
  {
    STOKER_LOCK_GUARD (&stoker_reads_of (vfs)->backings->lock);
    nodes = g_hash_table_get_keys (stoker_reads_of (vfs)->backings->by_node);
  }
  for (const GList *each = nodes; each; each = each->next) {
    guint64 node = GPOINTER_TO_SIZE (each->data);
    Closing *closing = stoker_handles_count (vfs->handles, node) ? NULL : begin_closing (vfs, node);
    if (closing)
      stoker_pool_push (stoker_pool (STOKER_POOL_NAMES), finish_closing, closing);
  }
}

void
stoker_backings_keep_house (StokerVfs *vfs)
{
  StokerBackings *backings = stoker_reads_of (vfs)->backings;
  g_autoptr (GHashTable) before = g_steal_pointer (&backings->old_handles);
  backings->old_handles = g_hash_table_new (NULL, NULL);
  StokerHandleFacts facts;
  for (guint64 handle = 0; stoker_handles_next (vfs->handles, &handle, &facts);) {
    StokerNode node;
    if (facts.kind != STOKER_HANDLE_READER || !stoker_nodes_get (vfs->nodes, facts.node, &node) || node.layer)
      continue;
    gsize times = GPOINTER_TO_SIZE (g_hash_table_lookup (before, GSIZE_TO_POINTER (handle))) + 1;
    g_hash_table_insert (backings->old_handles, GSIZE_TO_POINTER (handle), GSIZE_TO_POINTER (times));
    if (times >= 2 && !store (backings, facts.node) && times == 2)
      stoker_pool_push (stoker_pool (STOKER_POOL_NAMES), open_late,
                        g_memdup2 (&(LateOpen){ vfs, facts.node, facts.creds }, sizeof (LateOpen)));
  }
  close_orphans (vfs);
}
