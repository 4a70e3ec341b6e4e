#include "cache/index/walk.h"

#include "lib/base/base.h"
#include "lib/base/path.h"

#define ENTRIES_AHEAD 128

typedef struct {
  char *path;
  StokerListing *listing; /* NULL until it is needed */
  char *after;            /* the name to start after, or NULL */
  guint32 next, listed_ahead;
} Frame;

struct StokerWalk {
  StokerIndex *index;
  const StokerCreds *creds;
  gint64 timeout;
  gboolean recursive, by_name;
  GSList *frames; /* the deepest first */
  char *failed_path;
  int failed_errnum;
};

static void
free_frame (void *data)
{
  g_autofree Frame *frame = data;
  g_clear_pointer (&frame->listing, stoker_listing_unref);
  g_free (frame->path);
  g_free (frame->after);
}

static Frame *
new_frame (char *path, char *after)
{
  Frame *frame = g_new0 (Frame, 1);
  frame->path = path;
  frame->after = after;
  return frame;
}

static StokerWalk *
new_walk (StokerIndex *index, const StokerCall *call, gboolean recursive, gboolean by_name)
{
  StokerWalk *walk = g_new (StokerWalk, 1);
  *walk = (StokerWalk){ .index = index,
                        .creds = call->creds,
                        .timeout = call->deadline - stoker_now (),
                        .recursive = recursive,
                        .by_name = by_name };
  return walk;
}

StokerWalk *
stoker_walk_new (StokerIndex *index, const StokerCall *call, const char *dir, gboolean recursive)
{
  StokerWalk *walk = new_walk (index, call, recursive, TRUE);
  walk->frames = g_slist_prepend (NULL, new_frame (g_strdup (dir), NULL));
  return walk;
}

StokerWalk *
stoker_walk_new_after (StokerIndex *index, const StokerCall *call, const char *top, const char *path,
                       gboolean by_name)
{
  StokerWalk *walk = new_walk (index, call, top != NULL, by_name);
  do {
    Frame *frame = new_frame (stoker_path_parent (path), g_strdup (stoker_path_name (path)));
    walk->frames = g_slist_append (walk->frames, frame);
    path = frame->path;
  } while (top && *path && !g_str_equal (path, top));
  return walk;
}

void
stoker_walk_free (StokerWalk *walk)
{
  g_slist_free_full (walk->frames, free_frame);
  g_free (walk->failed_path);
  g_free (walk);
}

static gboolean
open_frame (StokerWalk *walk, Frame *frame)
{
  StokerCall call = { walk->creds, stoker_now () + walk->timeout };
  int result = stoker_index_list (walk->index, &call, frame->path, 0, STOKER_LIST_HINTS, &frame->listing);
  if (result < 0 && !walk->failed_path) {
    walk->failed_path = g_strdup (frame->path);
    walk->failed_errnum = -result;
  }
  if (result < 0)
    return FALSE;

  const StokerEntry *after = frame->after ? stoker_listing_find (frame->listing, frame->after) : NULL;
  if (after)
    frame->next = 1
                  + (walk->by_name ? stoker_listing_rank (frame->listing, frame->after)
                                   : (guint32)(after - frame->listing->entries));
  return after || !frame->after;
}

/* The path of the @rank-th entry, unless it has gone. */
static char *
visit (StokerWalk *walk, const Frame *frame, guint32 rank, StokerFound *found)
{
  guint32 position = walk->by_name ? frame->listing->by_name[rank] : rank;
  if (!stoker_index_entry (walk->index, frame->path, frame->listing, position, found))
    return NULL;
  return stoker_path_join (frame->path, stoker_listing_name (frame->listing, position));
}

static void
list_ahead (StokerWalk *walk, Frame *frame)
{
  guint32 end = MIN (frame->next + ENTRIES_AHEAD, frame->listing->count);
  for (frame->listed_ahead = MAX (frame->listed_ahead, frame->next); frame->listed_ahead < end;
       frame->listed_ahead++) {
    StokerFound found;
    g_autofree char *path = visit (walk, frame, frame->listed_ahead, &found);
    if (path && S_ISDIR (found.attr.mode))
      stoker_index_list_soon (walk->index, walk->creds, path);
  }
}

char *
stoker_walk_next (StokerWalk *walk, StokerFound *found)
{
  while (walk->frames) {
    Frame *frame = walk->frames->data;
    if ((!frame->listing && !open_frame (walk, frame)) || frame->next >= frame->listing->count) {
      walk->frames = g_slist_remove (walk->frames, frame);
      free_frame (frame);
      continue;
    }

    g_autofree char *path = visit (walk, frame, frame->next++, found);
    if (path && (S_ISREG (found->attr.mode) || S_ISLNK (found->attr.mode)))
      return g_steal_pointer (&path);
    if (path && S_ISDIR (found->attr.mode) && walk->recursive) {
      list_ahead (walk, frame);
      walk->frames = g_slist_prepend (walk->frames, new_frame (g_steal_pointer (&path), NULL));
    }
  }
  return NULL;
}

const char *
stoker_walk_failure (const StokerWalk *walk, int *errnum)
{
  *errnum = walk->failed_errnum;
  return walk->failed_path;
}
