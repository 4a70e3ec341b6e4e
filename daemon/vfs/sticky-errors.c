#include "daemon/vfs/sticky-errors.h"

#define ERROR_LIFE STOKER_SECOND
#define TEAR_LIFE (600 * STOKER_SECOND) /* the reader may be busy with what it has, for long */
/* A read() that has copied something returns that and drops the error, having tried the page up to twice. */
#define REFUSALS_TO_BE_SEEN 3

typedef struct {
  guint64 node;
  pid_t reader;
  guint64 from, to; /* spans its reads that have failed */
  int errnum;
  guint refusals; /* of single pages */
  gint64 until;
} Fence;

struct StokerStickyErrors {
  atomic_uint count;
  gsize page_size;
  pthread_mutex_t lock; /* innermost; guards all */
  GArray *all;
};

StokerStickyErrors *
stoker_sticky_errors_new (void)
{
  StokerStickyErrors *sticky_errors = g_new0 (StokerStickyErrors, 1);
  sticky_errors->page_size = sysconf (_SC_PAGESIZE);
  sticky_errors->all = g_array_new (FALSE, FALSE, sizeof (Fence));
  return sticky_errors;
}

static Fence *
find_locked (StokerStickyErrors *sticky_errors, const StokerReaderRange *read)
{
  gint64 now = stoker_now ();
  for (guint i = sticky_errors->all->len; i-- > 0;)
    if (g_array_index (sticky_errors->all, Fence, i).until <= now)
      g_array_remove_index_fast (sticky_errors->all, i);
  sticky_errors->count = sticky_errors->all->len;

  for (guint i = 0; i < sticky_errors->all->len; i++) {
    Fence *fence = &g_array_index (sticky_errors->all, Fence, i);
    if (fence->node == read->node && fence->reader == read->reader)
      return fence;
  }
  return NULL;
}

static void
extend (Fence *fence, const StokerReaderRange *read)
{
  fence->from = MIN (fence->from, read->offset);
  fence->to = MAX (fence->to, read->offset + read->size);
}

void
stoker_sticky_errors_set (StokerStickyErrors *sticky_errors, const StokerReaderRange *read, int errnum)
{
  STOKER_LOCK_GUARD (&sticky_errors->lock);
  Fence *fence = find_locked (sticky_errors, read);
  if (!fence) {
    g_array_append_vals (sticky_errors->all,
                         &(Fence){ .node = read->node, .reader = read->reader, .from = read->offset }, 1);
    fence = &g_array_index (sticky_errors->all, Fence, sticky_errors->all->len - 1);
    sticky_errors->count = sticky_errors->all->len;
  }
  extend (fence, read);
  fence->errnum = errnum;
  fence->until = stoker_now () + (errnum == ESTALE ? TEAR_LIFE : ERROR_LIFE);
}

int
stoker_sticky_errors_check (StokerStickyErrors *sticky_errors, const StokerReaderRange *read)
{
  if (!sticky_errors->count)
    return 0;
  STOKER_LOCK_GUARD (&sticky_errors->lock);
  Fence *fence = find_locked (sticky_errors, read);
  if (!fence)
    return 0;
  if (read->offset == 0 && fence->from > 0) { /* it has started over */
    fence->until = 0;
    return 0;
  }
  if (read->size <= sticky_errors->page_size && read->offset >= fence->from && read->offset < fence->to) {
    if (fence->errnum != ESTALE || read->offset == 0 || ++fence->refusals == REFUSALS_TO_BE_SEEN)
      fence->until = 0;
    return fence->errnum;
  }
  if (fence->errnum != ESTALE)
    return 0;
  extend (fence, read);
  return ESTALE;
}

void
stoker_sticky_errors_clear (StokerStickyErrors *sticky_errors, guint64 node, pid_t reader)
{
  if (!sticky_errors->count)
    return;
  STOKER_LOCK_GUARD (&sticky_errors->lock);
  Fence *fence = find_locked (sticky_errors, &(StokerReaderRange){ .node = node, .reader = reader });
  if (fence)
    fence->until = 0;
}
