#include "cache/index/grants.h"

#include "lib/base/base.h"
#include "lib/base/hash.h"

enum { SETS = 1 << 20, WAYS = 4 };

struct StokerGrants {
  StokerIndex *index;
  guint64 secret;                   /* so that nobody can craft a version with a known token */
  atomic_ullong tokens[SETS][WAYS]; /* untouched pages cost nothing */
};

StokerGrants *
stoker_grants_new (StokerIndex *index)
{
  StokerGrants *grants = g_new0 (StokerGrants, 1);
  grants->index = index;
  grants->secret = (guint64)g_random_int () << 32 | g_random_int ();
  return grants;
}

guint64
stoker_grants_token (StokerGrants *grants, const StokerCreds *creds, const char *path,
                     StokerContentId content)
{
  const guint64 facts[] = { (guint64)(gsize)creds, content.key, content.seed,
                            stoker_index_lineage (grants->index, path) };
  return stoker_hash (facts, sizeof facts, grants->secret) | (guint64)1 << 63;
}

gboolean
stoker_grants_has (const StokerGrants *grants, guint64 token)
{
  for (int way = 0; way < WAYS; way++)
    if (grants->tokens[token % SETS][way] == token)
      return TRUE;
  return FALSE;
}

void
stoker_grants_add (StokerGrants *grants, guint64 token)
{
  atomic_ullong *set = grants->tokens[token % SETS];
  int way = 0;
  while (way < WAYS && set[way] && set[way] != token)
    way++;
  set[way < WAYS ? way : g_random_int_range (0, WAYS)] = token;
}
