/* The region is an array of 32-bit words. The first counts those in use; then come, for each entry, its uid,
 * gid, count of groups, and groups. An entry's number is its position. */
#include "daemon/state/creds-table.h"

#include "daemon/state/region.h"
#include "lib/base/base.h"

enum { FORMAT = 1, UID = 0, GID, GROUP_COUNT, GROUPS };

static pthread_mutex_t lock; /* guards the next two; taken before the credentials' own */
static StokerRegion region;
static GHashTable *numbers; /* StokerCreds -> number */

static guint32 *
words_at (guint32 position)
{
  return (guint32 *)region.bytes + position;
}

const StokerCreds *
stoker_creds_table_creds (guint32 number)
{
  if (!number)
    return NULL;
  STOKER_LOCK_GUARD (&lock);
  const guint32 *entry = words_at (number);
  return stoker_creds_intern (entry[UID], entry[GID], entry + GROUPS, entry[GROUP_COUNT]);
}

void
stoker_creds_table_open (void)
{
  stoker_region_open (&region, "creds", FORMAT);
  numbers = g_hash_table_new (NULL, NULL);
  for (guint32 number = 1; number < *words_at (0); number += GROUPS + words_at (number)[GROUP_COUNT])
    g_hash_table_insert (numbers, (void *)stoker_creds_table_creds (number), GUINT_TO_POINTER (number));
}

guint32
stoker_creds_table_number (const StokerCreds *creds)
{
  if (!creds)
    return 0;
  STOKER_LOCK_GUARD (&lock);
  guint32 number = GPOINTER_TO_UINT (g_hash_table_lookup (numbers, creds));
  if (number)
    return number;

  number = MAX (*words_at (0), 1);
  guint32 end = number + GROUPS + creds->group_count;
  stoker_region_reserve (&region, end * sizeof (guint32));
  memcpy (words_at (number), (guint32[]){ creds->uid, creds->gid, creds->group_count },
          GROUPS * sizeof (guint32));
  memcpy (words_at (number + GROUPS), creds->groups, creds->group_count * sizeof (guint32));
  STOKER_IN_ORDER ();
  *words_at (0) = end;
  g_hash_table_insert (numbers, (void *)creds, GUINT_TO_POINTER (number));
  return number;
}
