/* What one user's processes have used before, and so what one that starts the same way will use next.
 *
 * The history is a bounded graph. An item is a name that was checked or read, or a directory that was listed.
 * It holds the ranges that were read, never bytes, and the item that came after it the last time. A cursor
 * follows one process through the graph, records its way, and hints at what lies ahead. It looks further
 * ahead the longer the process has kept to the graph, so a wrong history wastes little.
 *
 * No I/O, locks or clock. The caller locks a history together with its cursors. */
#pragma once

#include <glib.h>

typedef struct StokerUseHistory StokerUseHistory;
typedef struct StokerHistoryCursor StokerHistoryCursor;

/* Beyond @max_items, those that have gone unused for longest are forgotten. */
StokerUseHistory *stoker_use_history_new (guint max_items);
void stoker_use_history_free (StokerUseHistory *history);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerUseHistory, stoker_use_history_free)

/* The stored form, or NULL if nothing has changed since the last call. */
GBytes *stoker_use_history_serialize (StokerUseHistory *history);
/* Adds what it does not know yet. Stops at anything that is damaged, or of another format. */
void stoker_use_history_load (StokerUseHistory *history, GBytes *bytes);

typedef enum { STOKER_HISTORY_NAME, STOKER_HISTORY_LIST } StokerHistoryKind;

typedef struct {
  StokerHistoryKind kind;
  const char *path;
  gboolean is_routine;             /* of a kind that is used in the same order each time, as modules are */
  guint64 file_size, offset, size; /* of a read; otherwise 0 */
} StokerHistoryEvent;

/* Its pointers are valid until the history's next event. */
typedef struct {
  StokerHistoryKind kind;
  const char *path;
  guint64 file_size;    /* when it was last read */
  const guint16 *units; /* a mask for each of its first chunks, of the units that were read */
  guint chunks;
} StokerHistoryHint;

/* It must not outlast @history. */
StokerHistoryCursor *stoker_history_cursor_new (StokerUseHistory *history);
void stoker_history_cursor_free (StokerHistoryCursor *cursor);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerHistoryCursor, stoker_history_cursor_free)

/* Appends StokerHistoryHint to @hints. A cursor hints at an item only once. Returns TRUE if the history had
 * never seen the item used, or for a read, read. */
gboolean stoker_history_observe (StokerHistoryCursor *cursor, const StokerHistoryEvent *event, GArray *hints);
