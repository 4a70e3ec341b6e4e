/* A cache that loads each item once, however many threads want it, and drops the least recently used. */
#pragma once

#include "lib/base/base.h"

typedef struct StokerMemo StokerMemo;

/* Valid until it is released. */
typedef struct {
  void *value;
} StokerMemoItem;

/* Returns the value and sets what it counts against the capacity, or fails with NULL. No lock is held. */
typedef void *(*StokerMemoLoad) (void *data, gsize *weight, GError **error);
typedef void (*StokerMemoDrop) (void *value, void *context);

StokerMemo *stoker_memo_new (gsize capacity, StokerMemoDrop drop, void *context);
/* No item may be held. */
void stoker_memo_free (StokerMemo *memo);
/* Drops every item that is not held. Any thread. */
void stoker_memo_trim (StokerMemo *memo);

/* Any thread. The key is @owner and @index. A failure is not remembered. */
StokerMemoItem *stoker_memo_get (StokerMemo *memo, const void *owner, guint64 index, StokerMemoLoad load,
                                 void *data, GError **error);
void stoker_memo_release (StokerMemoItem *item);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerMemoItem, stoker_memo_release)
