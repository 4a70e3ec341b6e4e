#include "daemon/writes/overlay/users.h"

#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/footprint.h"

StokerUser *
stoker_user_get_locked (StokerOverlay *overlay, const StokerCreds *creds)
{
  uid_t uid = stoker_uid_of (creds);
  for (const GSList *link = overlay->users; link; link = link->next)
    if (((StokerUser *)link->data)->uid == uid)
      return link->data;
  StokerUser *user = g_new (StokerUser, 1);
  *user = (StokerUser){ .uid = uid };
  overlay->users = g_slist_prepend (overlay->users, user);
  return user;
}

void
stoker_user_unqueue_locked (StokerStep *step)
{
  StokerUser *user = step->user;
  if (user->footprint_end && step->seq <= ((const StokerStep *)user->footprint_end->data)->seq) {
    stoker_footprint_clear (&user->footprint);
    user->footprint_end = NULL;
  }
  g_queue_unlink (&user->queue, &step->in_user);
}

/* Walks */

StokerStep *
stoker_queue_walk_next (StokerQueueWalk *walk)
{
  if (!walk->skipped) {
    StokerStep *step = walk->next ? walk->next->data : NULL;
    walk->next = step ? walk->next->next : NULL;
    return step;
  }
  if (!walk->rest->len)
    return NULL;
  StokerStep **steps = (StokerStep **)walk->rest->pdata;
  guint first = 0;
  for (guint i = 1; i < walk->rest->len; i++)
    first = steps[i]->seq < steps[first]->seq ? i : first;
  StokerStep *step = steps[first];
  if (step->in_user.next)
    steps[first] = step->in_user.next->data;
  else
    g_ptr_array_remove_index_fast (walk->rest, first);
  return step;
}

static void
split_by_user (StokerQueueWalk *walk, guint64 seq)
{
  walk->skipped = g_ptr_array_new ();
  walk->rest = g_ptr_array_new ();
  for (const GSList *user = walk->overlay->users; user; user = user->next) {
    const GList *link = ((StokerUser *)user->data)->queue.head;
    while (link && ((StokerStep *)link->data)->seq <= seq)
      link = link->next;
    if (link)
      g_ptr_array_add (walk->rest, link->data);
  }
}

void
stoker_queue_walk_skip_user (StokerQueueWalk *walk, const StokerStep *step)
{
  if (!walk->skipped)
    split_by_user (walk, step->seq);
  g_ptr_array_add (walk->skipped, step->user);
  if (step->in_user.next)
    g_ptr_array_remove_fast (walk->rest, step->in_user.next->data);
}

gboolean
stoker_queue_walk_is_blocked (const StokerQueueWalk *walk, const StokerStep *step)
{
  for (guint i = 0; walk->skipped && i < walk->skipped->len; i++) {
    StokerUser *user = walk->skipped->pdata[i];
    for (const GList *link = user->footprint_end ? user->footprint_end->next : user->queue.head;
         link && ((StokerStep *)link->data)->seq < step->seq; link = link->next) {
      stoker_footprint_add (&user->footprint, link->data);
      user->footprint_end = link;
    }
    if (stoker_footprint_meets (&user->footprint, step))
      return TRUE;
  }
  return FALSE;
}

void
stoker_queue_walk_clear (StokerQueueWalk *walk)
{
  g_clear_pointer (&walk->skipped, g_ptr_array_unref);
  g_clear_pointer (&walk->rest, g_ptr_array_unref);
}
