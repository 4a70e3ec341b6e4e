/* The daemon's own renames, removals and truncations that are under way on the source.
 *
 * While one is, the source and the node table disagree. Whoever then finds a file missing or changed waits
 * for it to end, and asks again, rather than take it for another node's doing. Any thread. */
#pragma once

#include "cache/source/source.h"

typedef struct StokerMoves StokerMoves;

typedef struct {
  StokerMoves *moves;
  const char *path, *other; /* @other may be NULL */
  GList link;
} StokerMove;

StokerMoves *stoker_moves_new (void);

/* @move lives, with its paths, until it is ended. */
void stoker_move_begin (StokerMove *move);
void stoker_move_end (StokerMove *move);

/* A move lasts until the end of the block. */
#define STOKER_MOVE(moves_, path_, other_)                                                                   \
  __attribute__ ((cleanup (stoker_move_end))) StokerMove move = { (moves_), (path_), (other_), { 0 } };      \
  stoker_move_begin (&move)

gboolean stoker_moves_any (StokerMoves *moves);
/* Waits out those of @path or of a directory above it. With no @call, -EAGAIN if there are any. */
int stoker_moves_await (StokerMoves *moves, const StokerCall *call, const char *path);
