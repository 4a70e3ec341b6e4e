/* Reads links, and follows them through the index. It takes @call as the index does. Any thread. */
#pragma once

#include "cache/index/index.h"

/* Where targets are cached. A link's target is its content, so one that is found there is never out of date.
 */
typedef struct {
  char *(*load) (void *data, const StokerContent *link); /* NULL if it is not there */
  void (*save) (void *data, const StokerContent *link, const char *target);
  void *data;
} StokerLinkStore;

typedef struct StokerResolver StokerResolver;

/* Borrows @source and @index, and lasts as long as the process. */
StokerResolver *stoker_resolver_new (StokerSource *source, StokerIndex *index, StokerLinkStore store);

/* Gives the target of this version of the link, as the source has it. */
int stoker_resolver_readlink (StokerResolver *resolver, const StokerCall *call, const char *path,
                              const StokerContent *link, char **target);
/* Follows links, anywhere in @path, for as long as they stay in the source; -EXDEV if one leaves. */
int stoker_resolver_resolve (StokerResolver *resolver, const StokerCall *call, const char *path,
                             char **resolved, StokerFound *found);
