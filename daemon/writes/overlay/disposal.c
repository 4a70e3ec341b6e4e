#include "daemon/writes/overlay/disposal.h"

#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

typedef struct {
  StokerOverlay *overlay;
  const StokerCreds *creds;
  char *path, *new_path; /* with none, it is removed */
} Disposal;

static void
dispose (void *data)
{
  g_autofree Disposal *disposal = data;
  g_autofree char *path = disposal->path, *new_path = disposal->new_path;
  StokerOverlay *overlay = disposal->overlay;
  StokerCache *cache = overlay->vfs->cache;
  int result = new_path
                   ? stoker_source_rename (stoker_cache_source (cache), disposal->creds, path, new_path, 0)
                   : stoker_source_remove (stoker_cache_source (cache), disposal->creds, path, FALSE);
  if (new_path)
    stoker_index_forget (stoker_cache_index (cache), new_path, TRUE);
  STOKER_LOCK_GUARD (&overlay->lock);
  if (new_path && result < 0)
    stoker_note_locked (overlay, path, "could not be renamed to %s: %s", stoker_path_name (new_path),
                        g_strerror (-result));
  overlay->disposals--;
  pthread_cond_broadcast (&overlay->changed);
}

static void
dispose_soon_locked (StokerOverlay *overlay, const StokerStep *step, const char *new_path)
{
  Disposal disposal = { overlay, step->creds, stoker_direct_path (step->id, step->path),
                        g_strdup (new_path) };
  overlay->disposals++;
  stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), dispose, g_memdup2 (&disposal, sizeof disposal));
}

void
stoker_direct_discard_locked (StokerOverlay *overlay, StokerStep *step)
{
  dispose_soon_locked (overlay, step, NULL);
}

char *
stoker_direct_set_aside_locked (StokerOverlay *overlay, StokerStep *step)
{
  g_autofree char *aside = stoker_conflict_path (step->id, step->path);
  dispose_soon_locked (overlay, step, aside);
  return stoker_path_join (overlay->vfs->places->source, aside);
}
