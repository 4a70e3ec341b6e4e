#include "daemon/vfs/locks.h"

#include "cache/source/posix/change.h"
#include "daemon/state/fdstore.h"
#include "lib/base/box.h"

#include <sys/file.h>
#include <sys/mman.h>

#define STORED_LOCK "lock"

struct StokerLockHolder {
  StokerLockOwner id; /* its handle is the one through which it last locked, and is guarded by the lock */
  int fd;
  guint64 key; /* in the fdstore */
};

struct StokerLocks {
  atomic_bool were_used;
  pthread_mutex_t lock; /* innermost; guards holders */
  GHashTable *holders;  /* node -> GSList of StokerLockHolder */
};

static GSList *
holders_locked (StokerLocks *locks, guint64 node)
{
  return g_hash_table_lookup (locks->holders, GSIZE_TO_POINTER (node));
}

static void
set_holders_locked (StokerLocks *locks, guint64 node, GSList *holders)
{
  if (holders)
    g_hash_table_insert (locks->holders, GSIZE_TO_POINTER (node), holders);
  else
    g_hash_table_remove (locks->holders, GSIZE_TO_POINTER (node));
}

static void
insert_locked (StokerLocks *locks, StokerLockHolder *holder)
{
  set_holders_locked (locks, holder->id.node,
                      g_slist_prepend (holders_locked (locks, holder->id.node), holder));
}

StokerLocks *
stoker_locks_new (void)
{
  StokerLocks *locks = g_new0 (StokerLocks, 1);
  locks->holders = g_hash_table_new (NULL, NULL);

  g_autoptr (GArray) inherited = stoker_fdstore_take (STORED_LOCK);
  for (guint i = 0; i < inherited->len; i++) {
    const StokerStoredFd *stored = &g_array_index (inherited, StokerStoredFd, i);
    StokerLockHolder *holder = stoker_box_new (StokerLockHolder);
    *holder =
        (StokerLockHolder){ { stored->facts[0], stored->facts[1] != 0, stored->facts[2], stored->facts[3] },
                            (int)stored->fd,
                            stored->key };
    insert_locked (locks, holder);
    locks->were_used = TRUE;
  }
  return locks;
}

void
stoker_locks_note_use (StokerLocks *locks)
{
  locks->were_used = TRUE;
}

gboolean
stoker_locks_were_used (StokerLocks *locks)
{
  return locks->were_used;
}

static gboolean
store_holder (const StokerLockHolder *holder)
{
  const guint64 facts[] = { holder->id.node, holder->id.is_flock, holder->id.owner, holder->id.handle };
  return stoker_fdstore_put (STORED_LOCK, holder->key, holder->fd, facts, G_N_ELEMENTS (facts));
}

static void
clear_holder (void *data)
{
  StokerLockHolder *holder = data;
  /* The supervisor's descriptor closes too late to end the locks. */
  if (holder->fd >= 0 && holder->id.is_flock)
    stoker_source_flock (holder->fd, LOCK_UN);
  else if (holder->fd >= 0)
    stoker_source_range_lock (holder->fd, F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK });
  stoker_fdstore_drop (STORED_LOCK, holder->key);
  stoker_close (&holder->fd);
}

void
stoker_lock_holder_unref (StokerLockHolder *holder)
{
  stoker_box_release (holder, clear_holder);
}

int
stoker_lock_holder_fd (const StokerLockHolder *holder)
{
  return holder->fd;
}

static StokerLockHolder *
find_locked (StokerLocks *locks, const StokerLockOwner *owner)
{
  for (const GSList *each = holders_locked (locks, owner->node); each; each = each->next) {
    StokerLockHolder *holder = each->data;
    if (holder->id.is_flock != owner->is_flock
        || (owner->is_flock ? holder->id.handle != owner->handle : holder->id.owner != owner->owner))
      continue;
    if (holder->id.handle != owner->handle) {
      holder->id.handle = owner->handle;
      store_holder (holder);
    }
    return stoker_box_acquire (holder);
  }
  return NULL;
}

StokerLockHolder *
stoker_locks_find (StokerLocks *locks, const StokerLockOwner *owner)
{
  STOKER_LOCK_GUARD (&locks->lock);
  return find_locked (locks, owner);
}

/* Where locks are this node's alone, they are taken on an empty file that stands in for the node. */
static int
open_stand_in_locked (StokerLocks *locks, guint64 node)
{
  const GSList *others = holders_locked (locks, node);
  return others ? stoker_source_reopen (NULL, ((const StokerLockHolder *)others->data)->fd, O_RDWR)
                : stoker_result (memfd_create ("locks", MFD_CLOEXEC));
}

StokerLockHolder *
stoker_locks_add (StokerLocks *locks, const StokerLockOwner *owner, int fd)
{
  g_autoptr (StokerLockHolder) fresh = stoker_box_new (StokerLockHolder);
  *fresh = (StokerLockHolder){ *owner, fd, stoker_fdstore_new_key () };
  STOKER_LOCK_GUARD (&locks->lock);
  StokerLockHolder *found = find_locked (locks, owner);
  if (found)
    return found;
  if (fresh->fd < 0)
    fresh->fd = open_stand_in_locked (locks, owner->node);
  if (fresh->fd < 0 || !store_holder (fresh))
    return NULL;
  insert_locked (locks, stoker_box_acquire (fresh));
  return g_steal_pointer (&fresh);
}

GSList *
stoker_locks_take (StokerLocks *locks, guint64 node, gboolean by_handle, guint64 key)
{
  if (!locks->were_used)
    return NULL;
  STOKER_LOCK_GUARD (&locks->lock);
  GSList *staying = NULL, *taken = NULL;
  g_autoptr (GSList) holders = holders_locked (locks, node);
  for (const GSList *each = holders; each; each = each->next) {
    const StokerLockOwner *id = &((const StokerLockHolder *)each->data)->id;
    GSList **list = (by_handle ? id->handle == key : !id->is_flock && id->owner == key) ? &taken : &staying;
    *list = g_slist_prepend (*list, each->data);
  }
  set_holders_locked (locks, node, staying);
  return taken;
}

void
stoker_locks_drop (GSList *taken)
{
  g_slist_free_full (taken, (GDestroyNotify)stoker_lock_holder_unref);
}
