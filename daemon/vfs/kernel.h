/* The way back to the kernel, which fuse/ provides. Any thread. */
#pragma once

#include "daemon/vfs/vfs.h"

/* The right to answer one request. A reply spends it. */
typedef struct StokerReply StokerReply;
typedef struct StokerChangeRequest StokerChangeRequest;

struct StokerKernel {
  /* Replies return whether the kernel has taken them. @result is 0 or a negative errno. */
  gboolean (*reply_status) (StokerReply *reply, int result);
  gboolean (*reply_data) (StokerReply *reply, const void *bytes, gsize size);
  /* Tells the outcome of a change that has succeeded, and the @handle if it opened one. */
  gboolean (*reply_change) (StokerReply *reply, const StokerChangeRequest *change, guint64 handle);
  /* Has the caller had a signal? */
  gboolean (*is_interrupted) (StokerReply *reply);
  /* The caller's credentials; NULL for the daemon's own user. */
  const StokerCreds *(*identify) (StokerReply *reply);

  /* Notices return 0 or a negative errno. A negative @offset drops the attributes alone, and a @size of 0
   * reaches to the end. */
  int (*store_pages) (guint64 node, guint64 offset, const guint8 *bytes, gsize size);
  int (*drop_pages) (guint64 node, gint64 offset, guint64 size);
  int (*drop_name) (guint64 parent, const char *name);
};
