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
} StickyError;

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
  sticky_errors->all = g_array_new (FALSE, FALSE, sizeof (StickyError));
  return sticky_errors;
}

static StickyError *
find_locked (StokerStickyErrors *sticky_errors, const StokerReaderRange *read)
{
  gint64 now = stoker_now ();
  for (guint i = sticky_errors->all->len; i-- > 0;)
    if (g_array_index (sticky_errors->all, StickyError, i).until <= now)
      g_array_remove_index_fast (sticky_errors->all, i);
  sticky_errors->count = sticky_errors->all->len;

  for (guint i = 0; i < sticky_errors->all->len; i++) {
    StickyError *sticky = &g_array_index (sticky_errors->all, StickyError, i);
    if (sticky->node == read->node && sticky->reader == read->reader)
      return sticky;
  }
  return NULL;
}

static void
extend (StickyError *sticky, const StokerReaderRange *read)
{
  sticky->from = MIN (sticky->from, read->offset);
  sticky->to = MAX (sticky->to, read->offset + read->size);
}

void
stoker_sticky_errors_set (StokerStickyErrors *sticky_errors, const StokerReaderRange *read, int errnum)
{
  STOKER_LOCK_GUARD (&sticky_errors->lock);
  StickyError *sticky = find_locked (sticky_errors, read);
  if (!sticky) {
    g_array_append_vals (sticky_errors->all,
                         &(StickyError){ .node = read->node, .reader = read->reader, .from = read->offset },
                         1);
    sticky = &g_array_index (sticky_errors->all, StickyError, sticky_errors->all->len - 1);
    sticky_errors->count = sticky_errors->all->len;
  }
  extend (sticky, read);
  sticky->errnum = errnum;
  sticky->until = stoker_now () + (errnum == ESTALE ? TEAR_LIFE : ERROR_LIFE);
}

int
stoker_sticky_errors_check (StokerStickyErrors *sticky_errors, const StokerReaderRange *read)
{
  if (!sticky_errors->count)
    return 0;
  STOKER_LOCK_GUARD (&sticky_errors->lock);
  StickyError *sticky = find_locked (sticky_errors, read);
  if (!sticky)
    return 0;
  if (read->offset == 0 && sticky->from > 0) { /* it has started over */
    sticky->until = 0;
    return 0;
  }
  if (read->size <= sticky_errors->page_size && read->offset >= sticky->from && read->offset < sticky->to) {
    if (sticky->errnum != ESTALE || read->offset == 0 || ++sticky->refusals == REFUSALS_TO_BE_SEEN)
      sticky->until = 0;
    return sticky->errnum;
  }
  if (sticky->errnum != ESTALE)
    return 0;
  extend (sticky, read);
  return ESTALE;
}

void
stoker_sticky_errors_clear (StokerStickyErrors *sticky_errors, guint64 node, pid_t reader)
{
  if (!sticky_errors->count)
    return;
  STOKER_LOCK_GUARD (&sticky_errors->lock);
  StickyError *sticky = find_locked (sticky_errors, &(StokerReaderRange){ .node = node, .reader = reader });
  if (sticky)
    sticky->until = 0;
}
