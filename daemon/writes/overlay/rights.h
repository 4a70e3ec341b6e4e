/* The owner, mode and ACL that the source will give something new, and who may do what with it until then.
 *
 * A POSIX default ACL is read and applied here. Whatever else a share does is found out by making one empty
 * file there for each user: that shows root squash and other mappings of IDs, a server's umask, modes that
 * cannot be set, and what an NFSv4 ACL hands down. Any thread. */
#pragma once

#include "daemon/writes/overlay/overlay-private.h"

StokerRights *stoker_rights_new (void);

typedef struct {
  uid_t uid;
  gid_t gid;
  mode_t mode;
  GBytes *acl;        /* what it inherits, as a default ACL; may be NULL */
  gboolean is_unsure; /* there is one, but the source has not said which */
} StokerNewRights;

void stoker_new_rights_clear (StokerNewRights *rights);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerNewRights, stoker_new_rights_clear)

/* For what @change makes in @dir. Without the lock; takes @call as a provider does. */
int stoker_rights_predict (const StokerChangeRequest *change, const StokerCall *call, StokerItem *dir,
                           StokerNewRights *rights);
/* Call before the mode or owner of something on the source is staged, after which the source cannot be asked
 * who may open it. Without the lock; takes @call as a provider does. */
int stoker_rights_load_acl (StokerOverlay *overlay, const StokerCall *call, StokerItem *item);

/* Who the source takes this user for, as far as that is known. */
const StokerCreds *stoker_rights_creds (StokerOverlay *overlay, const StokerCreds *creds,
                                        const StokerItem *item);
/* Does the source ignore changes of modes and owners? */
gboolean stoker_rights_are_fixed (StokerOverlay *overlay, const StokerCreds *creds, const StokerItem *item);
/* By its mode and the ACL that is known. @mask is access(2)'s. */
gboolean stoker_item_permits_locked (StokerOverlay *overlay, const StokerItem *item, const StokerCreds *creds,
                                     int mask);
