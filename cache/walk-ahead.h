/* Lists directories ahead of a program that walks a tree. Any thread; never blocks. */
#pragma once

#include "cache/index.h"

typedef struct StokerWalkAhead StokerWalkAhead;

/* With @checks_each_walk, a walk is shown nothing that is older than itself. */
StokerWalkAhead *stoker_walk_ahead_new (StokerIndex *index, gboolean checks_each_walk);

/* If opening @path at @now is one more step of @walker's brisk walk, when that began; otherwise @now. */
gint64 stoker_walk_ahead_began (StokerWalkAhead *ahead, guint32 walker, const char *path, gint64 now);
/* @walker has opened the directory @path, having asked at @asked_at. */
void stoker_walk_ahead_note (StokerWalkAhead *ahead, const StokerCreds *creds, guint32 walker,
                             const char *path, StokerListing *listing, gint64 asked_at);
