/* Remembers that the source let a user read a file, for as long as neither the user's groups nor the
 * version of the file or of a directory above it changes. Bounded: a forgotten grant costs one more check.
 * Any thread; no locks. */
#pragma once

#include "cache/index/index.h"

typedef struct StokerGrants StokerGrants;

StokerGrants *stoker_grants_new (StokerIndex *index);

/* Take the token before asking the source, so that a change in between voids it. */
guint64 stoker_grants_token (StokerGrants *grants, const StokerCreds *creds, const char *path,
                             StokerContentId content);
void stoker_grants_add (StokerGrants *grants, guint64 token);
gboolean stoker_grants_has (const StokerGrants *grants, guint64 token);
