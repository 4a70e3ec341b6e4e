/* Each user's part of the overlay. Changes are ordered for each user, so one whose changes cannot land must
 * cost the others neither room nor time. All under the overlay's lock. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

/* Lives as long as the overlay. */
struct StokerUser {
  uid_t uid;
  guint64 bytes; /* of the staging limit */
  GQueue queue;  /* the steps that have a sequence number, in its order */
  /* Of the steps up to footprint_end. It is remembered, so that a backlog is gone through once and not for
   * each step that passes it. */
  StokerFootprint footprint;
  const GList *footprint_end;
};

StokerUser *stoker_user_get_locked (StokerOverlay *overlay, const StokerCreds *creds);
/* The step is about to lose its sequence number. */
void stoker_user_unqueue_locked (StokerStep *step);

/* Goes through the queue in order, and spends no time on the steps of users who are held back. It lasts for
 * as long as the lock is held. */
typedef struct {
  StokerOverlay *overlay;
  GList *next;        /* in the overlay's queue, while nobody is skipped */
  GPtrArray *skipped; /* of StokerUser */
  GPtrArray *rest;    /* the next step of each other user */
} StokerQueueWalk;

/* NULL at the end. */
StokerStep *stoker_queue_walk_next (StokerQueueWalk *walk);
/* Leaves out the later steps of @step's user. It is the one that was returned last. */
void stoker_queue_walk_skip_user (StokerQueueWalk *walk, const StokerStep *step);
/* Does @step depend on an earlier one of a user who is skipped? */
gboolean stoker_queue_walk_is_blocked (const StokerQueueWalk *walk, const StokerStep *step);
void stoker_queue_walk_clear (StokerQueueWalk *walk);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerQueueWalk, stoker_queue_walk_clear)
