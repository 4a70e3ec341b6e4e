/* What only a bucket has. Its listings come from the server itself, and its files are never edited. */
#pragma once

#include "cache/source/source.h"

/* The directories in @parent whose names sort from @first to @last. */
typedef struct {
  const char *parent, *first, *last;
} StokerSiblings;

/* Lists a run and all below it in a request or two. Puts the directories that those have reached, which may
 * be fewer or more, into @listings by path. Returns how many keys it saw. After an error @listings is not to
 * be trusted. */
int stoker_source_list_run (StokerSource *source, const StokerCall *call, const StokerSiblings *run,
                            GHashTable *listings);

/* The last that was seen of a path, however old; zeroed if nothing was. */
typedef struct {
  StokerAttr attr;
  gboolean is_in_large_set;
  gint64 refreshed_at; /* no check of it counts that began before */
} StokerRecalled;

typedef StokerRecalled (*StokerRecall) (void *data, const char *path);
/* With @recall an open needs no request. Call this before the source is shared between threads. */
void stoker_source_set_recall (StokerSource *source, StokerRecall recall, void *data);

typedef struct {
  guint64 lists, gets, heads;
  guint64 retries, slow_downs; /* of those */
  guint64 skipped_keys;
} StokerRequestCounts;

/* Since this process started. */
StokerRequestCounts stoker_source_request_counts (StokerSource *source);
