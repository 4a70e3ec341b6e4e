/* The stage as a provider: what the mount shows of changes that the source has yet to get. */
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/direct.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/overlay/rights.h"
#include "daemon/writes/through/open-inode.h"

int
stoker_stage_await (StokerStage *stage, const StokerCall *call)
{
  if (stage->is_ready || !call)
    return stage->is_ready ? 0 : -EAGAIN;
  STOKER_LOCK_GUARD (&stage->lock);
  gint64 deadline = MAX (call->deadline, stoker_now () + STOKER_SECOND);
  while (!stage->is_ready && stoker_wait_until (&stage->changed, &stage->lock, deadline))
    continue;
  return stage->is_ready ? 0 : -EIO;
}

/* Names */

int
stoker_stage_lookup (StokerStage *stage, const StokerCall *call, guint64 parent, const char *name,
                     StokerFound *found, guint64 *node)
{
  StokerVfs *vfs = stage->vfs;
  if (!stage->item_count)
    return STOKER_PASS;
  {
    STOKER_LOCK_GUARD (&stage->lock);
    const StokerItem *dir = stoker_item_find_locked (stage, parent);
    const StokerStagedName *staged = stoker_name_find_locked (stage, parent, name);
    if (!staged)
      return dir && !stoker_item_is_on_share (dir) ? -ENOENT : STOKER_PASS;
    if (!staged->item || !stoker_nodes_keep (vfs->nodes, staged->item->node))
      return -ENOENT;
    *node = staged->item->node;
    stoker_item_describe_locked (stage, staged->item, found);
    if (staged->item->covers || !stage->is_ready)
      return 0;
  }
  gint64 name_left = found->name_left;
  int result = stoker_describe (vfs, call, *node, 0, found);
  found->name_left = MIN (found->name_left, name_left);
  if (result < 0)
    stoker_nodes_forget (vfs->nodes, *node, 1);
  return result == -ESTALE ? -ENOENT : MIN (result, 0);
}

static int
lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name, StokerFound *found,
        guint64 *node)
{
  int result = stoker_stage_await (stoker_stage_of (vfs), call);
  if (result == 0)
    result = stoker_stage_lookup (stoker_stage_of (vfs), call, parent, name, found, node);
  return result == STOKER_PASS ? stoker_dirs_guess_absent (stoker_stage_of (vfs), call, parent, name)
                               : result;
}

static int
list (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray *names)
{
  StokerStage *stage = stoker_stage_of (vfs);
  int result = stoker_stage_await (stage, call);
  if (result < 0 || !stage->item_count)
    return result;
  STOKER_LOCK_GUARD (&stage->lock);
  const StokerItem *item = stoker_item_find_locked (stage, dir);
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
  int result = stoker_stage_await (stoker_stage_of (vfs), call);
  STOKER_LOCK_GUARD (&stoker_stage_of (vfs)->lock);
  const StokerItem *item = stoker_item_find_locked (stoker_stage_of (vfs), node);
  if (result < 0 || !item)
    return result < 0 ? result : STOKER_PASS;
  stoker_item_describe_locked (stoker_stage_of (vfs), item, found);
  return 0;
}

/* A file whose last name has gone is opened again only through a descriptor. For anybody else the kernel
 * looks the name up anew. */
static int
open_to_read (StokerRequest *request, const StokerCall *call, StokerNode *node)
{
  StokerVfs *vfs = request->vfs;
  StokerStage *stage = stoker_stage_of (vfs);
  const StokerCreds *creds = request->creds;
  int result = stoker_stage_await (stage, call);
  {
    STOKER_LOCK_GUARD (&stage->lock);
    const StokerItem *item = stoker_item_find_locked (stage, request->node);
    if (result < 0 || !item || !stoker_nodes_get (vfs->nodes, request->node, node))
      return result < 0 ? result : STOKER_PASS;
    if (item->is_lost || (!item->attr.nlink && stoker_handles_count (vfs->handles, item->node) <= 1))
      return -ESTALE;
    gboolean is_owner = item->attr.uid == stoker_uid_of (stoker_rights_creds (stage, creds, item));
    gboolean by_mode = stoker_item_permits_locked (stage, item, creds, R_OK);
    if (is_owner || (!creds && by_mode))
      return by_mode ? 0 : -EACCES;
  }
  return call ? stoker_back_may_read (stage, call, request->node) : -EAGAIN;
}

/* Reads */

typedef struct {
  guint64 from, to;
  StokerStep *layer; /* a reference; NULL for the source's file */
} Piece;

static void
add_piece (GArray *pieces, guint64 from, guint64 to, StokerStep *layer)
{
  Piece piece = { from, to, layer };
  if (from >= to)
    return;
  if (layer)
    stoker_step_ref_locked (layer);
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
    add_piece (pieces, from, to, span ? span->layer : NULL);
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
      & ~stoker_chunks_read (cache->chunks, &content, first, wanted, buffer, &(StokerEvictionHint){ 0 }))
    return FALSE;
  memcpy (data, buffer + piece->from % STOKER_UNIT_SIZE, piece->to - piece->from);
  return TRUE;
}

static int
read_base (StokerStage *stage, const StokerCall *call, StokerItem *item, const Piece *piece, guint8 *data)
{
  StokerCache *cache = stage->vfs->cache;
  g_autoptr (StokerSourceFile) base = NULL;
  int result = call ? stoker_item_open_base (stage, call, item, &base) : -EAGAIN;
  if (result < 0)
    return result;
  gsize lead = piece->from % STOKER_BLOCK, size = lead + piece->to - piece->from;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (size);
  gssize got = stoker_source_file_read (base, call, buffer, size, size, piece->from - lead);
  if (got < (gssize)size)
    return got < 0 ? (int)got : -ESTALE;
  cache->stats.source_read += got;
  memcpy (data, buffer + lead, size - lead);
  return 0;
}

/* A whole file that is being truncated may be short. */
static int
read_layer (StokerStage *stage, const StokerCall *call, const Piece *piece, guint8 *data)
{
  g_autoptr (StokerDescriptor) file = stoker_data_file_get (stage, piece->layer->id);
  gsize size = piece->to - piece->from;
  gssize got = file->fd;
  if (stoker_step_is_direct (piece->layer) && !call)
    return -EAGAIN;
  if (stoker_step_is_direct (piece->layer))
    got = stoker_direct_read (stage, piece->layer, data, size, piece->from);
  else if (file->fd >= 0)
    got = stoker_pread_full (file->fd, data, size, piece->from);
  gboolean is_short = got < 0 || ((gsize)got < size && stoker_step_is_sealed (piece->layer));
  return is_short || stoker_layer_is_unstored (piece->layer) ? -EIO : 0;
}

static int
attempt_read (StokerRequest *request, const StokerCall *call)
{
  StokerStage *stage = stoker_stage_of (request->vfs);
  const StokerReadRequest *read = (StokerReadRequest *)request;
  int result = stoker_stage_await (stage, call);
  if (result < 0)
    return result;
  g_auto (StokerCast) cast = { .stage = stage };
  g_autoptr (GArray) pieces = g_array_new (FALSE, FALSE, sizeof (Piece));
  gsize size = 0;
  StokerAttr base = { 0 };
  {
    STOKER_LOCK_GUARD (&stage->lock);
    StokerItem *item = stoker_item_find_locked (stage, request->node);
    if (item && item->is_lost)
      return -ESTALE;
    if (item && item->covers) {
      cast.item = stoker_item_ref_locked (item);
      size = MIN (read->size, item->attr.size - MIN (read->offset, item->attr.size));
      base = item->on_share;
      gather_locked (item, read->offset, read->offset + size, pieces);
    }
  }
  if (!cast.item) {
    stoker_read_elsewhere (request, STOKER_LAYER_STAGED, read->offset, read->size);
    return 0;
  }

  g_autofree guint8 *data = g_malloc0 (size + 1);
  const Piece *first = (Piece *)pieces->data, *end = first + pieces->len;
  for (const Piece *piece = first; result == 0 && piece < end; piece++) {
    guint8 *place = data + (piece->from - read->offset);
    if (piece->layer)
      result = read_layer (stage, call, piece, place);
    else if (!read_cached (request->vfs->cache, &base, piece, place))
      result = read_base (stage, call, cast.item, piece, place);
  }
  if (result == 0 && stoker_request_unpark (request)) {
    *(call ? &request->vfs->cache->stats.miss : &request->vfs->cache->stats.hit) += size;
    stoker_request_reply_data (request, data, size);
  }
  STOKER_LOCK_GUARD (&stage->lock);
  for (const Piece *piece = first; piece < end; piece++)
    if (piece->layer)
      stoker_step_unref_locked (stage, piece->layer);
  return result;
}

static void
read_staged (const StokerRequest *request, guint64 offset, gsize size)
{
  stoker_read_run (request, offset, size, attempt_read);
}

const StokerProvider stoker_staged_provider = {
  .lookup = lookup,
  .list = list,
  .describe = describe,
  .open = open_to_read,
  .read = read_staged,
  .change = stoker_back_change,
};
