/* One mount's part of a cache directory, agreed with the other mounts through their accounts.
 *
 * The directory's limit is the largest that a running mount has, and each mount also keeps to its own. A
 * mount reserves room before it writes. That room comes from what is free, then from idle sources, and then
 * from running mounts that have more than an equal share: those hear of it, evict, and lower their
 * reservations. Pinned data and unflushed writes are never taken from another. The caller locks. */
#pragma once

#include "cache/chunks/cache-dir.h"

typedef struct StokerQuota StokerQuota;

/* In bytes on the disk, with the mount's unflushed writes. */
typedef struct {
  guint64 used;
  guint64 needed;        /* that, and what is about to be written */
  guint64 fixed, pinned; /* as in StokerAreaAccount */
} StokerQuotaRequest;

typedef struct {
  guint64 allowed;     /* what the mount may take now */
  guint64 share;       /* what it can come to have */
  guint64 reclaimable; /* what idle sources would give up */
  gboolean is_pending; /* others have yet to free some of what it needs */
} StokerQuotaGrant;

StokerQuota *stoker_quota_new (StokerCacheDir *dir, guint64 limit);

/* Blocks on the disk. A mount that is allowed less than it uses evicts, and then calls this again. */
StokerQuotaGrant stoker_quota_update (StokerQuota *quota, const StokerQuotaRequest *request);
/* Might an update grant something else by now? This takes one system call. */
gboolean stoker_quota_is_stale (StokerQuota *quota, const StokerQuotaRequest *request);
/* For a while, expect nothing from running mounts: one of them does not answer. */
void stoker_quota_stop_waiting (StokerQuota *quota);
/* If the disk is full before the limit, idle sources give up some of what they have. Returns the free bytes.
 */
guint64 stoker_quota_free_disk (StokerQuota *quota);
/* Leaves the account as that of an idle area. */
void stoker_quota_close (StokerQuota *quota, const StokerQuotaRequest *request);
