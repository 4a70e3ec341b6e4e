#include "daemon/views/bytes.h"

typedef struct {
  StokerCachedIo *io;
  StokerRanges *ranges;
} Announcer;

static void
announce (const char *path, guint64 offset, guint64 size, void *data)
{
  const Announcer *announcer = data;
  g_autoptr (StokerFile) file = NULL;
  if (stoker_cached_io_find (announcer->io, path, &file) == 0)
    stoker_ranges_announce (announcer->ranges, file, offset, size);
}

static gboolean
has_left_source (StokerViewVersion *version, const StokerCall *call)
{
  g_autofree char *path = stoker_cached_io_path (version->io, version->key_file);
  StokerFound found;
  return stoker_index_lookup (stoker_cache_index (version->io->vfs->cache), call, path, stoker_now (), &found)
         == -ENOENT;
}

int
stoker_view_fetch (StokerViewFile *file, StokerViewVersion *version, StokerView *view, const StokerCall *call,
                   guint64 offset, gsize size, guint8 *buffer)
{
  StokerViews *views = file->place.root->views;
  StokerEvictionHint hint = stoker_view_file_hint (file);
  g_autoptr (GError) error = NULL;
  g_auto (StokerIoContext) context = { 0 };
  stoker_io_context_begin (&context, views->vfs, call, &hint, TRUE);
  version->used_at = stoker_now ();
  if (stoker_view_needs (view, offset, size, announce, &(Announcer){ version->io, context.ranges }, NULL)
      && stoker_view_read (view, offset, size, buffer, NULL))
    return 0;
  if (context.failure == -EIO || context.failure == -EACCES)
    return context.failure;

  /* The cache may hold a damaged file that has since been put right. */
  stoker_cached_io_recheck (version->io);
  context.failure = 0;
  if (stoker_view_read (view, offset, size, buffer, &error))
    return 0;
  if ((version->block && context.failure == -ESTALE) || (context.failure && has_left_source (version, call)))
    return -ESTALE;
  stoker_views_report_error (views, error->message);
  return -EIO;
}

typedef struct {
  StokerViewVersion *version;
  StokerView *view;
} Base;

static void
clear_base (Base *base)
{
  g_clear_pointer (&base->view, stoker_view_unref);
  g_clear_pointer (&base->version, stoker_view_version_unref);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Base, clear_base)

/* Lays the pages over what @base has put in @buffer. Returns 1 if another base has to be read first. */
static int
overlay (StokerViewDraft *draft, Base *base, guint64 offset, gsize size, guint8 *buffer)
{
  STOKER_LOCK_GUARD (&draft->lock);
  if (base->view == draft->view || stoker_pages_cover (draft->pages, offset, size))
    return stoker_pages_overlay (draft->pages, offset, size, buffer) < 0 ? -EIO : 0;
  clear_base (base);
  *base = (Base){ stoker_view_version_ref (draft->base), stoker_view_ref (draft->view) };
  return 1;
}

int
stoker_view_draft_read (StokerViewFile *file, const StokerCall *call, guint64 offset, gsize size,
                        guint8 *buffer)
{
  g_auto (Base) base = { 0 };
  for (;;) {
    int result = overlay (file->draft, &base, offset, size, buffer);
    if (result <= 0)
      return result;
    result = stoker_view_fetch (file, base.version, base.view, call, offset, size, buffer);
    if (result < 0)
      return result;
  }
}
