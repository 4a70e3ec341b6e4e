/* What an open checks in a bucket, where opening the source's file asks nothing. */
#pragma once

#include "daemon/vfs/provider.h"

/* Returns 0, -ESTALE if @path has another version than @node, or the bucket's refusal. With no @call it
 * answers from memory, or with -EAGAIN. */
int stoker_bucket_open_check (const StokerRequest *request, const StokerCall *call, const char *path,
                              const StokerNode *node);
