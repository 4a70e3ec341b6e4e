/* Lists directories ahead of a program that walks a tree. Any thread; never blocks. */
#pragma once

#include "cache/index/index.h"

typedef struct StokerWalkAhead StokerWalkAhead;

StokerWalkAhead *stoker_walk_ahead_new (StokerIndex *index);

/* Somebody has opened the directory @path, which is stable, having asked at @asked_at. */
void stoker_walk_ahead_note (StokerWalkAhead *ahead, const StokerCreds *creds, const char *path,
                             StokerListing *listing, gint64 asked_at);
