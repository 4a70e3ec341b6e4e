#include "daemon/fences.h"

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

struct StokerFences {
  atomic_uint count;
  gsize page_size;
  pthread_mutex_t lock; /* innermost; guards all */
  GArray *all;
};

StokerFences *
stoker_fences_new (void)
{
  StokerFences *fences = g_new0 (StokerFences, 1);
  fences->page_size = sysconf (_SC_PAGESIZE);
  fences->all = g_array_new (FALSE, FALSE, sizeof (Fence));
  return fences;
}

static Fence *
find_locked (StokerFences *fences, const StokerFencedRead *read)
{
  gint64 now = stoker_now ();
  for (guint i = fences->all->len; i-- > 0;)
    if (g_array_index (fences->all, Fence, i).until <= now)
      g_array_remove_index_fast (fences->all, i);
  fences->count = fences->all->len;

  for (guint i = 0; i < fences->all->len; i++) {
    Fence *fence = &g_array_index (fences->all, Fence, i);
    if (fence->node == read->node && fence->reader == read->reader)
      return fence;
  }
  return NULL;
}

static void
extend (Fence *fence, const StokerFencedRead *read)
{
  fence->from = MIN (fence->from, read->offset);
  fence->to = MAX (fence->to, read->offset + read->size);
}

void
stoker_fences_raise (StokerFences *fences, const StokerFencedRead *read, int errnum)
{
  STOKER_HOLD (&fences->lock);
  Fence *fence = find_locked (fences, read);
  if (!fence) {
    g_array_append_vals (fences->all,
                         &(Fence){ .node = read->node, .reader = read->reader, .from = read->offset }, 1);
    fence = &g_array_index (fences->all, Fence, fences->all->len - 1);
    fences->count = fences->all->len;
  }
  extend (fence, read);
  fence->errnum = errnum;
  fence->until = stoker_now () + (errnum == ESTALE ? TEAR_LIFE : ERROR_LIFE);
}

int
stoker_fences_check (StokerFences *fences, const StokerFencedRead *read)
{
  if (!fences->count)
    return 0;
  STOKER_HOLD (&fences->lock);
  Fence *fence = find_locked (fences, read);
  if (!fence)
    return 0;
  if (read->offset == 0 && fence->from > 0) { /* it has started over */
    fence->until = 0;
    return 0;
  }
  if (read->size <= fences->page_size && read->offset >= fence->from && read->offset < fence->to) {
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
stoker_fences_lift (StokerFences *fences, guint64 node, pid_t reader)
{
  if (!fences->count)
    return;
  STOKER_HOLD (&fences->lock);
  Fence *fence = find_locked (fences, &(StokerFencedRead){ .node = node, .reader = reader });
  if (fence)
    fence->until = 0;
}
