/* Locks on the backing files, where other mounts of the same directory meet them. Each owner of record locks
 * gets a descriptor of its own for a file, and its locks end when that is closed. */
#include <pthread.h>
#include <sys/file.h>

#include "ops.h"

#define WAIT_POLL_US 5000

typedef struct {
  const ShareHandle *handle; /* the one that it first locked through */
  uint64_t id;
  int fd;
} Owner;

static bool is_enabled;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static GSList *owners; /* guarded by lock */

static Owner *
find_owner_locked (const ShareNode *node, uint64_t id)
{
  for (GSList *link = owners; link != NULL; link = link->next) {
    Owner *owner = link->data;

    if (owner->handle->node == node && owner->id == id)
      return owner;
  }
  return NULL;
}

static void
drop_locked (Owner *owner)
{
  owners = g_slist_remove (owners, owner);
  close (owner->fd);
  g_free (owner);
}

void
share_locks_drop_owner (const ShareHandle *handle, uint64_t id)
{
  Owner *owner;

  pthread_mutex_lock (&lock);
  if ((owner = find_owner_locked (handle->node, id)) != NULL)
    drop_locked (owner);
  pthread_mutex_unlock (&lock);
}

void
share_locks_drop_handle (const ShareHandle *handle)
{
  pthread_mutex_lock (&lock);
  for (GSList *link = owners; link != NULL;) {
    Owner *owner = link->data;

    link = link->next;
    if (owner->handle == handle)
      drop_locked (owner);
  }
  pthread_mutex_unlock (&lock);
}

static int
lock_records (const struct fuse_file_info *file, int command, struct flock *range)
{
  const ShareHandle *handle = share_handle_of (file);
  Owner *owner;
  int result = 0;

  range->l_pid = 0;
  pthread_mutex_lock (&lock);
  owner = find_owner_locked (handle->node, file->lock_owner);
  if (owner == NULL && (result = share_reopen (handle->fd, O_RDWR)) < 0)
    result = share_reopen (handle->fd, O_RDONLY);
  if (owner == NULL && result >= 0) {
    owner = g_new (Owner, 1);
    *owner = (Owner){ handle, file->lock_owner, result };
    owners = g_slist_prepend (owners, owner);
  }
  if (owner != NULL)
    result = share_result (fcntl (owner->fd, command, range));
  pthread_mutex_unlock (&lock);
  return result;
}

static void
handle_getlk (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file, struct flock *range)
{
  int result = share_round_trip (req, SHARE_CALL_LOCK, id);

  if (result == 0 && (result = lock_records (file, F_OFD_GETLK, range)) == 0) {
    range->l_pid = 0;
    fuse_reply_lock (req, range);
  } else
    fuse_reply_err (req, -result);
}

/* Whether to try again after @result. An interruption turns that into -EINTR. */
static bool
waits_on (fuse_req_t req, int *result)
{
  if (*result != -EAGAIN)
    return false;
  g_usleep (WAIT_POLL_US);
  if (fuse_req_interrupted (req))
    *result = -EINTR;
  return *result == -EAGAIN;
}

static void
handle_setlk (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file, struct flock *range, int waits)
{
  int result = share_round_trip (req, SHARE_CALL_LOCK, id);

  if (result == 0)
    do
      result = lock_records (file, F_OFD_SETLK, range);
    while (waits && waits_on (req, &result));
  fuse_reply_err (req, -result);
}

static void
handle_flock (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file, int operation)
{
  int result = share_round_trip (req, SHARE_CALL_LOCK, id);

  if (result == 0)
    do
      result = share_result (flock (share_handle_of (file)->fd, operation | LOCK_NB));
    while (!(operation & LOCK_NB) && waits_on (req, &result));
  fuse_reply_err (req, -result);
}

bool
share_locks_are_on_server (void)
{
  return is_enabled;
}

void
share_add_lock_handlers (struct fuse_lowlevel_ops *handlers)
{
  is_enabled = true;
  handlers->getlk = handle_getlk;
  handlers->setlk = handle_setlk;
  handlers->flock = handle_flock;
}
