/* The users in whose name the daemon calls the source. NULL stands for the daemon's own. */
#pragma once

#include <glib.h>
#include <sys/types.h>

/* Interned and never freed: equal credentials are the same pointer. */
typedef struct {
  guint64 fingerprint;
  uid_t uid;
  gid_t gid;
  guint group_count;
  gid_t groups[];
} StokerCreds;

const StokerCreds *stoker_creds_intern (uid_t uid, gid_t gid, const gid_t *groups, guint group_count);

/* Only root can act as another user. */
gboolean stoker_creds_can_assume (void);

/* Gives this thread alone the rights of @creds, until stoker_creds_drop(). Returns 0 or -EACCES. */
int stoker_creds_assume (const StokerCreds *creds);
void stoker_creds_drop (const StokerCreds *creds);
