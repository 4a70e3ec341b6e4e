#include "hidden.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "descriptors.h"

/* FUSE reports a close after close() has returned, where an NFS client knows of it at once. */
#define LATE_CLOSE_POLLS 200
#define LATE_CLOSE_POLL_US 1000
#define PREFIX ".nfs"

typedef struct {
  ShareNode *node;
  int directory_fd;
  char name[sizeof PREFIX + 16];
} Hidden;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static GSList *_Atomic hidden_files; /* changed and followed under lock */

int
share_hide_if_open (const SharePlace *place)
{
  ShareNode *node = share_node_at (place);
  g_autofree Hidden *hidden = g_new0 (Hidden, 1);
  int result;

  for (int i = 0; node != NULL && share_node_is_open (node) && i < LATE_CLOSE_POLLS; i++)
    g_usleep (LATE_CLOSE_POLL_US);
  if (node == NULL || !share_node_is_open (node))
    return 0;
  if (g_str_has_prefix (place->name, PREFIX))
    return -EBUSY;

  hidden->node = node;
  g_snprintf (hidden->name, sizeof hidden->name, PREFIX "%08x%08x", g_random_int (), g_random_int ());
  if ((result = share_node_rename (place, &(SharePlace){ place->parent, place->fd, hidden->name }, 0)) != 0)
    return result;
  hidden->directory_fd = dup (place->fd);

  pthread_mutex_lock (&lock);
  hidden_files = g_slist_prepend (hidden_files, g_steal_pointer (&hidden));
  pthread_mutex_unlock (&lock);
  return 1;
}

void
share_hidden_collect (void)
{
  if (hidden_files == NULL)
    return;

  pthread_mutex_lock (&lock);
  for (GSList *link = hidden_files; link != NULL;) {
    Hidden *hidden = link->data;

    link = link->next;
    if (share_node_is_open (hidden->node))
      continue;
    unlinkat (hidden->directory_fd, hidden->name, 0);
    close (hidden->directory_fd);
    hidden_files = g_slist_remove (hidden_files, hidden);
    g_free (hidden);
  }
  pthread_mutex_unlock (&lock);
}

void
share_hidden_await (void)
{
  for (int i = 0; hidden_files != NULL && i < LATE_CLOSE_POLLS; i++) {
    g_usleep (LATE_CLOSE_POLL_US);
    share_hidden_collect ();
  }
}
