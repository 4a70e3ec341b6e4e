#include "cache/model/creds.h"

#include "lib/base/base.h"
#include "lib/base/hash.h"

#include <sys/fsuid.h>
#include <sys/syscall.h>

static pthread_mutex_t lock; /* innermost; guards interned */
static GHashTable *interned;

static guint
hash_creds (const void *creds)
{
  return (guint)((const StokerCreds *)creds)->fingerprint;
}

static gboolean
equal_creds (const void *left, const void *right)
{
  const StokerCreds *a = left, *b = right;
  return a->uid == b->uid && a->gid == b->gid && a->group_count == b->group_count
         && !memcmp (a->groups, b->groups, a->group_count * sizeof (gid_t));
}

const StokerCreds *
stoker_creds_intern (uid_t uid, gid_t gid, const gid_t *groups, guint group_count)
{
  gsize groups_size = group_count * sizeof (gid_t);
  g_autofree StokerCreds *wanted = g_malloc (sizeof (StokerCreds) + groups_size);
  *wanted =
      (StokerCreds){ stoker_hash (groups, groups_size, (guint64)uid << 32 | gid), uid, gid, group_count };
  memcpy (wanted->groups, groups, groups_size);

  STOKER_LOCK_GUARD (&lock);
  if (!interned)
    interned = g_hash_table_new (hash_creds, equal_creds);
  StokerCreds *known = g_hash_table_lookup (interned, wanted);
  if (!known) {
    known = g_steal_pointer (&wanted);
    g_hash_table_add (interned, known);
  }
  return known;
}

gboolean
stoker_creds_can_assume (void)
{
  return geteuid () == 0;
}

static const StokerCreds *
own_creds (void)
{
  static _Thread_local const StokerCreds *own;
  if (!own) {
    int count = MAX (getgroups (0, NULL), 0);
    g_autofree gid_t *groups = g_new0 (gid_t, count + 1);
    count = getgroups (count, groups);
    own = stoker_creds_intern (geteuid (), getegid (), groups, MAX (count, 0));
  }
  return own;
}

static gboolean
switch_to (const StokerCreds *creds)
{
  /* The raw call, because glibc's setgroups() changes every thread. */
  gboolean grouped = syscall (SYS_setgroups, creds->group_count, creds->groups) == 0;
  setfsgid (creds->gid);
  setfsuid (creds->uid);
  return grouped && (gid_t)setfsgid (-1) == creds->gid && (uid_t)setfsuid (-1) == creds->uid;
}

int
stoker_creds_assume (const StokerCreds *creds)
{
  if (!creds || !stoker_creds_can_assume ())
    return 0;
  const StokerCreds *own = own_creds ();
  if (switch_to (creds))
    return 0;
  switch_to (own);
  return -EACCES;
}

void
stoker_creds_drop (const StokerCreds *creds)
{
  if (creds && stoker_creds_can_assume ())
    switch_to (own_creds ());
}
