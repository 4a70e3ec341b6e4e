/* What a path below a root stands for:
 *
 *   [generations/N/] [shards/K-of-N/] one of the version's names
 *
 * Any thread; functions take @call and @since as the index's do. */
#pragma once

#include "daemon/views/roots.h"

typedef enum { STOKER_PLACE_VIEWS, STOKER_PLACE_GENERATIONS, STOKER_PLACE_SHARDS } StokerPlaceKind;

typedef struct {
  StokerRoot *root;
  char *path;
  StokerPlaceKind kind;
  guint64 generation; /* 0 for whichever is the newest */
  gboolean is_sharded;
  StokerShard shard;
  const char *name; /* the end of path: as the version knows it, or "" */

  /* Once it has been found: */
  StokerViewVersion *version; /* NULL for generations/ itself */
  mode_t type;
  gboolean is_tombstone; /* its root is being removed, and only its name is left */
} StokerViewPlace;

void stoker_view_place_clear (StokerViewPlace *place);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerViewPlace, stoker_view_place_clear)

/* Could a store have a view of this name? */
gboolean stoker_is_view_name (const char *name);

/* The next three fail with -ENOENT. */
int stoker_view_place_parse (StokerViewPlace *place, StokerRoot *root, const char *path);
/* Gives the place of @name in @node, or with NULL, of @node itself, in a store. */
int stoker_view_place_of (StokerViewPlace *place, StokerViews *views, guint64 node, const char *name);
int stoker_view_place_find (StokerViewPlace *place, const StokerCall *call, gint64 since);

/* Where @path, in the place's root, is in the source; NULL if the root has gone. */
char *stoker_view_place_on_source (const StokerViewPlace *place, const char *path);
/* May the caller see @place? Whoever may read the manifest or the header may. */
int stoker_view_place_check_rights (const StokerViewPlace *place, const StokerCall *call, gint64 since);

/* Appends what the directory at @place holds, as StokerOverlayName. */
int stoker_view_place_list (const StokerViewPlace *place, const StokerCall *call, GArray *names);

/* A tombstone is the name of a listed view whose root is being removed. It stays until it is unlinked itself,
 * so that `rm -r` finds all that it was shown. */

/* The root's views have been listed, from @listed. */
void stoker_tombstones_note_listing (StokerRoot *root, StokerViewVersion *listed);
/* Something that the root's views are made of is being unlinked. */
void stoker_tombstones_add (StokerRoot *root);
/* The view at @place has been unlinked. */
void stoker_tombstones_remove (const StokerViewPlace *place);
gboolean stoker_tombstones_may_exist (const StokerViews *views);
