#include "daemon/writes/overlay/staged.h"

#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/back.h"
#include "daemon/writes/overlay/bases.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/names.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/through/open-inode.h"

int
stoker_overlay_await (StokerOverlay *overlay, const StokerCall *call)
{
  if (overlay->is_ready || !call)
    return overlay->is_ready ? 0 : -EAGAIN;
  STOKER_LOCK_GUARD (&overlay->lock);
  gint64 deadline = MAX (call->deadline, stoker_now () + STOKER_SECOND);
  while (!overlay->is_ready && stoker_wait_until (&overlay->changed, &overlay->lock, deadline))
    continue;
  return overlay->is_ready ? 0 : -EIO;
}

/* Names */

static int
lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name, StokerFound *found,
        guint64 *node)
{
  int result = stoker_overlay_await (stoker_overlay_of (vfs), call);
  if (result == 0)
    result = stoker_overlay_lookup (stoker_overlay_of (vfs), call, parent, name, found, node);
  return result == STOKER_PASS ? stoker_dirs_guess_absent (stoker_overlay_of (vfs), call, parent, name)
                               : result;
}

static int
list (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray *names)
{
  StokerOverlay *overlay = stoker_overlay_of (vfs);
  int result = stoker_overlay_await (overlay, call);
  if (result < 0 || !overlay->item_count)
    return result;
  STOKER_LOCK_GUARD (&overlay->lock);
  const StokerItem *item = stoker_item_find_locked (overlay, dir);
  g_autoptr (GList) children = item && item->children ? g_hash_table_get_values (item->children) : NULL;
  for (const GList *link = children; link; link = link->next) {
    const StokerStagedName *staged = link->data;
    StokerOverlayName name = { g_strdup (staged->text), staged->item ? staged->item->number : 0,
                               staged->item ? staged->item->attr.mode & S_IFMT : 0 };
    g_array_append_val (names, name);
  }
  return item && !stoker_item_is_on_share (item) ? STOKER_LIST_IS_WHOLE : 0;
}

/* Nodes */

static int
describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found)
{
  int result = stoker_overlay_await (stoker_overlay_of (vfs), call);
  STOKER_LOCK_GUARD (&stoker_overlay_of (vfs)->lock);
  const StokerItem *item = stoker_item_find_locked (stoker_overlay_of (vfs), node);
  if (result < 0 || !item)
    return result < 0 ? result : STOKER_PASS;
  stoker_item_describe_locked (stoker_overlay_of (vfs), item, found);
  return 0;
}

/* The source is asked about the file. If it cannot know yet, that is decided here, and the source is asked
 * about the nearest directory that it has. */
static int
may_read (StokerOverlay *overlay, const StokerCall *call, guint64 node)
{
  StokerVfs *vfs = overlay->vfs;
  STOKER_LOCK_TREE (vfs, FALSE);
  g_autofree char *path = NULL;
  int mask = R_OK;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    const StokerItem *item = stoker_item_find_locked (overlay, node);
    gboolean by_mode = item && stoker_item_permits_locked (overlay, item, call->creds, R_OK);
    for (; item && item->names && (!stoker_item_is_on_share (item) || (mask == R_OK && item->has_own_mode));
         mask = X_OK)
      item = ((const StokerStagedName *)item->names->data)->dir;
    if (mask == X_OK && !by_mode)
      return -EACCES;
    path = stoker_nodes_path (vfs->nodes, item ? item->node : node);
  }
  if (!path || (call->creds && !stoker_creds_can_assume ()))
    return call->creds ? -EACCES : 0;
  int result = stoker_source_access (stoker_cache_source (vfs->cache), call, path, mask);
  return result == -ENOENT ? -ESTALE : result;
}

/* A file whose last name has gone is opened again only through a descriptor. For anybody else the kernel
 * looks the name up anew. */
static int
open_to_read (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  StokerOverlay *overlay = stoker_overlay_of (vfs);
  const StokerCreds *creds = request->creds;
  int result = stoker_overlay_await (overlay, call);
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    const StokerItem *item = stoker_item_find_locked (overlay, request->node);
    if (result < 0 || !item || !stoker_nodes_get (vfs->nodes, request->node, node))
      return result < 0 ? result : STOKER_PASS;
    if (item->is_lost || (!item->attr.nlink && stoker_handles_count (vfs->handles, item->node) <= 1))
      return -ESTALE;
    gboolean is_owner = item->attr.uid == stoker_uid_of (stoker_rights_creds (overlay, creds, item));
    gboolean by_mode = stoker_item_permits_locked (overlay, item, creds, R_OK);
    if (is_owner || (!creds && by_mode))
      return by_mode ? 0 : -EACCES;
  }
  return call ? may_read (overlay, call, request->node) : -EAGAIN;
}

/* Reads */

typedef struct {
  guint64 from, to;
  StokerStep *step; /* a reference; NULL for the source's file */
} Piece;

static void
add_piece (GArray *pieces, guint64 from, guint64 to, StokerStep *step)
{
  Piece piece = { from, to, step };
  if (from >= to)
    return;
  if (step)
    stoker_step_ref_locked (step);
  g_array_append_val (pieces, piece);
}

/* What no piece has is zeros. */
static void
gather_locked (const StokerItem *item, guint64 offset, guint64 end, GArray *pieces)
{
  for (guint i = stoker_spans_find (item->spans, offset); offset < end; i++) {
    const StokerSpan *span = i < item->spans->len ? stoker_span_at (item->spans, i) : NULL;
    guint64 from = span ? CLAMP (span->from, offset, end) : end, to = span ? MIN (span->to, end) : end;
    add_piece (pieces, offset, MIN (from, item->base_size), item->whole);
    add_piece (pieces, from, to, span ? span->owner : NULL);
    offset = to;
  }
}

static gboolean
read_cached (StokerCache *cache, const StokerAttr *version, const Piece *piece, guint8 *data)
{
  guint64 first = piece->from / STOKER_UNIT_SIZE, count = stoker_div_up (piece->to, STOKER_UNIT_SIZE) - first;
  if (piece->to > version->size || count > 2 * STOKER_CHUNK_UNITS)
    return FALSE;
  StokerContent content = { stoker_attr_content (version), version->size };
  guint32 wanted = stoker_unit_mask (0, count);
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (count * STOKER_UNIT_SIZE);
  if (wanted
      & ~stoker_chunks_read (stoker_cache_chunks (cache), &content, first, wanted, buffer,
                             &(StokerEvictionHint){ 0 }))
    return FALSE;
  memcpy (data, buffer + piece->from % STOKER_UNIT_SIZE, piece->to - piece->from);
  return TRUE;
}

static int
read_base (StokerOverlay *overlay, const StokerCall *call, StokerItem *item, const Piece *piece, guint8 *data)
{
  StokerCache *cache = overlay->vfs->cache;
  g_autoptr (StokerSourceFile) base = NULL;
  int result = call ? stoker_item_open_base (overlay, call, item, &base) : -EAGAIN;
  if (result < 0)
    return result;
  gsize lead = piece->from % STOKER_BLOCK, size = lead + piece->to - piece->from;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (size);
  gssize got = stoker_source_file_read (base, call, buffer, size, size, piece->from - lead);
  if (got < (gssize)size)
    return got < 0 ? (int)got : -ESTALE;
  stoker_cache_stats (cache)->source_read += got;
  memcpy (data, buffer + lead, size - lead);
  return 0;
}

/* A whole file that is being truncated may be short. */
static int
read_step (StokerOverlay *overlay, const StokerCall *call, const Piece *piece, guint8 *data)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (overlay, piece->step->id);
  gsize size = piece->to - piece->from;
  gssize got = file->fd;
  if (stoker_step_is_direct (piece->step) && !call)
    return -EAGAIN;
  if (stoker_step_is_direct (piece->step))
    got = stoker_direct_read (overlay, piece->step, data, size, piece->from);
  else if (file->fd >= 0)
    got = stoker_pread_full (file->fd, data, size, piece->from);
  gboolean is_short = got < 0 || ((gsize)got < size && stoker_step_is_sealed (piece->step));
  return is_short || stoker_data_step_is_unstored (piece->step) ? -EIO : 0;
}

static int
attempt_read (StokerRequest *request, const StokerCall *call)
{
  StokerOverlay *overlay = stoker_overlay_of (request->vfs);
  const StokerReadRequest *read = (StokerReadRequest *)request;
  int result = stoker_overlay_await (overlay, call);
  if (result < 0)
    return result;
  g_auto (StokerItemRefs) refs = { .overlay = overlay };
  g_autoptr (GArray) pieces = g_array_new (FALSE, FALSE, sizeof (Piece));
  gsize size = 0;
  StokerAttr base = { 0 };
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    StokerItem *item = stoker_item_find_locked (overlay, request->node);
    if (item && item->is_lost)
      return -ESTALE;
    if (item && item->covers) {
      refs.item = stoker_item_ref_locked (item);
      size = MIN (read->size, item->attr.size - MIN (read->offset, item->attr.size));
      base = item->on_share;
      gather_locked (item, read->offset, read->offset + size, pieces);
    }
  }
  if (!refs.item) {
    stoker_read_elsewhere (request, STOKER_LAYER_STAGED, read->offset, read->size);
    return 0;
  }

  g_autofree guint8 *data = g_malloc0 (size + 1);
  const Piece *first = (Piece *)pieces->data, *end = first + pieces->len;
  for (const Piece *piece = first; result == 0 && piece < end; piece++) {
    guint8 *place = data + (piece->from - read->offset);
    if (piece->step)
      result = read_step (overlay, call, piece, place);
    else if (!read_cached (request->vfs->cache, &base, piece, place))
      result = read_base (overlay, call, refs.item, piece, place);
  }
  if (result == 0 && stoker_request_unpark (request)) {
    *(call ? &stoker_cache_stats (request->vfs->cache)->miss
           : &stoker_cache_stats (request->vfs->cache)->hit) += size;
    stoker_request_reply_data (request, data, size);
  }
  STOKER_LOCK_GUARD (&overlay->lock);
  for (const Piece *piece = first; piece < end; piece++)
    if (piece->step)
      stoker_step_unref_locked (overlay, piece->step);
  return result;
}

static void
read_staged (const StokerRequest *request, const StokerNode *node, guint64 offset, gsize size)
{
  stoker_read_run (request, offset, size, attempt_read);
}

const StokerProvider stoker_overlay_provider = {
  .lookup = lookup,
  .list = list,
  .describe = describe,
  .open = open_to_read,
  .read = read_staged,
  .change = stoker_back_change,
};
