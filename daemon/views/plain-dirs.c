#include "daemon/views/plain-dirs.h"

#include "daemon/reads/lookup-purpose.h"
#include "daemon/views/roots.h"
#include "lib/base/path.h"

#define SLOTS 4093
#define MOMENT STOKER_SECOND
#define LINKS_OF_A_LEAF 2

typedef struct {
  guint64 dir;
  gint64 learnt_at, guessed_at, made_at;
} Slot;

struct StokerPlainDirs {
  StokerVfs *vfs;
  pthread_mutex_t lock; /* innermost; guards slots */
  Slot slots[SLOTS];
};

StokerPlainDirs *
stoker_plain_dirs_new (StokerVfs *vfs)
{
  StokerPlainDirs *dirs = g_new0 (StokerPlainDirs, 1);
  dirs->vfs = vfs;
  return dirs;
}

static Slot
get (StokerPlainDirs *dirs, guint64 dir)
{
  STOKER_LOCK_GUARD (&dirs->lock);
  return dirs->slots[dir % SLOTS].dir == dir ? dirs->slots[dir % SLOTS] : (Slot){ 0 };
}

static void
put (StokerPlainDirs *dirs, guint64 dir, Slot slot)
{
  STOKER_LOCK_GUARD (&dirs->lock);
  dirs->slots[dir % SLOTS] = slot;
}

gboolean
stoker_plain_dirs_has (StokerPlainDirs *dirs, guint64 dir)
{
  Slot slot = get (dirs, dir);
  return slot.guessed_at && stoker_now () - slot.guessed_at < MOMENT / 2;
}

void
stoker_plain_dirs_add (StokerPlainDirs *dirs, guint64 dir)
{
  gint64 now = stoker_now ();
  put (dirs, dir, (Slot){ dir, .learnt_at = now, .guessed_at = now });
}

void
stoker_plain_dirs_note_made (StokerPlainDirs *dirs, guint64 dir)
{
  put (dirs, dir, (Slot){ dir, .made_at = stoker_now () });
}

gboolean
stoker_plain_dirs_had (StokerPlainDirs *dirs, guint64 dir)
{
  return get (dirs, dir).learnt_at != 0;
}

void
stoker_plain_dirs_remove (StokerPlainDirs *dirs, guint64 dir)
{
  put (dirs, dir, (Slot){ 0 });
}

static gboolean
has_own_files (const StokerListing *listing)
{
  static const char *const of_a_store[] = { STOKER_MANIFESTS, "blocks", "lost+found", NULL };
  for (guint32 i = 0; i < listing->count; i++)
    if (*stoker_listing_name (listing, i) != '.'
        && !g_strv_contains (of_a_store, stoker_listing_name (listing, i)))
      return TRUE;
  return FALSE;
}

gboolean
stoker_plain_dirs_note_listing (StokerPlainDirs *dirs, guint64 dir, const StokerListing *listing)
{
  gboolean is_marked = stoker_listing_find (listing, STOKER_STORE_MARKER) != NULL;
  if (is_marked || !has_own_files (listing))
    stoker_plain_dirs_remove (dirs, dir);
  else
    stoker_plain_dirs_add (dirs, dir);
  return is_marked;
}

/* A store has subdirectories. Not every filesystem counts those among a directory's links, but the count of
 * the parent shows whether this one does. */
static gboolean
is_leaf (StokerIndex *index, const char *path)
{
  g_autofree char *above = *path ? stoker_path_parent (path) : NULL;
  StokerFound dir, parent;
  return above && stoker_index_peek (index, path, &dir) && dir.attr_left > 0
         && dir.attr.nlink == LINKS_OF_A_LEAF && stoker_index_peek (index, above, &parent)
         && parent.attr.nlink > LINKS_OF_A_LEAF && parent.attr.device == dir.attr.device;
}

static gboolean
creates_file (StokerPurpose purpose)
{
  return purpose.new_path && !purpose.opens_nothing;
}

/* Another node may make a store of a new directory at any time, and its views have to show. But the caller is
 * about to put a file of its own there. */
static gboolean
gets_first_file (const Slot *slot)
{
  const StokerRequest *request = stoker_request_current ();
  return slot->made_at && stoker_now () - slot->made_at < MOMENT / 2 && request
         && creates_file (stoker_purpose_of (request->caller));
}

static StokerDirGuess
guess (StokerVfs *vfs, guint64 dir, const char *path, const Slot *slot)
{
  gint64 learnt_at = slot->learnt_at;
  StokerCache *cache = vfs->cache;
  g_autofree char *marker = stoker_path_join (path, STOKER_STORE_MARKER);
  g_autoptr (StokerListing) listing = NULL;
  StokerFound found;
  if (stoker_index_peek (stoker_cache_index (cache), marker, &found))
    return STOKER_DIR_MARKED;
  /* There the index remembers what is absent, and a new name may take --ttl to show. */
  if (vfs->options->read_only && vfs->options->ttl)
    return is_leaf (stoker_cache_index (cache), path)
                   || stoker_index_lookup (stoker_cache_index (cache), NULL, marker, 0, &found) == -ENOENT
               ? STOKER_DIR_PLAIN
               : STOKER_DIR_UNKNOWN;

  if (gets_first_file (slot)
      || (stoker_layer_of (vfs, dir) == STOKER_LAYER_STAGED
          && !stoker_index_peek (stoker_cache_index (cache), path, &found)))
    return STOKER_DIR_PLAIN;
  gboolean is_strict = stoker_freshness_is_strict (stoker_cache_freshness (cache), path);
  if (learnt_at
      && stoker_now () - learnt_at
             < (is_strict ? MOMENT / 2 : stoker_freshness_listing_age (stoker_cache_freshness (cache))))
    return STOKER_DIR_PLAIN;
  if (learnt_at && is_strict)
    return STOKER_DIR_BARE;
  if (stoker_index_list (stoker_cache_index (cache), NULL, path, 0, STOKER_LIST_NAMES, &listing) == 0)
    return has_own_files (listing) && !is_strict ? STOKER_DIR_PLAIN : STOKER_DIR_BARE;
  return is_leaf (stoker_cache_index (cache), path) ? STOKER_DIR_BARE : STOKER_DIR_UNKNOWN;
}

StokerDirGuess
stoker_plain_dirs_guess (StokerPlainDirs *dirs, guint64 dir, const char *path)
{
  Slot slot = get (dirs, dir);
  StokerDirGuess result = guess (dirs->vfs, dir, path, &slot);
  if (result == STOKER_DIR_PLAIN && !slot.made_at)
    put (dirs, dir, (Slot){ dir, .learnt_at = slot.learnt_at, .guessed_at = stoker_now () });
  return result;
}
