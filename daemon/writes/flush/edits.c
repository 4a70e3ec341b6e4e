#include "daemon/writes/flush/edits.h"

/* Gathers neighbouring ranges, because each append to a log may be a layer of its own. */
typedef struct {
  const StokerLanding *landing;
  int fd;
  StokerBuffer *buffer;
  guint64 offset;
  gsize size;
  StokerBuffer *theirs;  /* if there is one, the bytes are compared and not written; -EEXIST if they differ */
  gboolean allows_zeros; /* in their place */
} Pen;

static int
compare (const Pen *pen, gsize size)
{
  gssize got = stoker_pread_full (pen->fd, pen->theirs, size, pen->offset);
  stoker_flusher_note_progress (pen->landing->stage);
  for (gssize at = 0; at < got; at++)
    if (pen->theirs[at] != pen->buffer[at] && (pen->theirs[at] || !pen->allows_zeros))
      return -EEXIST;
  return got < 0 ? (int)got : (gsize)got < size && !pen->allows_zeros ? -EEXIST : 0;
}

static int
lift (Pen *pen)
{
  gsize size = pen->size;
  pen->size = 0;
  if (!size || pen->theirs)
    return size ? compare (pen, size) : 0;
  return stoker_flusher_send (pen->landing->stage, pen->landing->step, pen->fd, pen->buffer, size,
                              pen->offset);
}

/* With a negative @from, zeros. @digest may be NULL. */
static int
copy_range (Pen *pen, int from, guint64 offset, guint64 end, StokerDigest *digest)
{
  while (offset < end) {
    int result = pen->size == STOKER_CHUNK_SIZE || pen->offset + pen->size != offset ? lift (pen) : 0;
    if (result < 0)
      return result;
    gsize size = MIN (end - offset, STOKER_CHUNK_SIZE - pen->size);
    gssize got = from < 0 ? (gssize)size : stoker_pread_full (from, pen->buffer + pen->size, size, offset);
    if (got != (gssize)size)
      return got < 0 ? (int)got : -EBADMSG;
    if (from < 0)
      memset (pen->buffer + pen->size, 0, size);
    if (digest)
      stoker_digest_append (digest, pen->buffer + pen->size, size);
    pen->offset = offset - pen->size;
    pen->size += size;
    offset += size;
  }
  return 0;
}

static int
resize (Pen *pen, guint64 size)
{
  int result = lift (pen);
  return result < 0 ? result
                    : stoker_source_set_attrs (pen->landing->step->creds, pen->fd,
                                               &(StokerAttrChange){ STOKER_SET_SIZE, { .size = size } });
}

static int
open_layer (const Pen *pen, const StokerStep *layer)
{
  int fd = stoker_staging_open (pen->landing->stage, layer->id, O_RDONLY);
  return fd == -ENOENT ? -EBADMSG : fd;
}

/* Many sources find that they cannot store the bytes only at a close. */
static int
finish (Pen *pen, const StokerStep *last)
{
  int result = lift (pen);
  if (result < 0)
    return result;
  /* Only the owner may set a time, and then the source's own will do. */
  result =
      stoker_source_set_attrs (last->creds, pen->fd, &(StokerAttrChange){ STOKER_SET_MTIME, last->attrs.to });
  if (result == 0 || stoker_is_unsupported (result))
    result = stoker_source_sync (pen->fd, FALSE);
  return result < 0 ? result : stoker_source_flush (pen->fd);
}

/* One after the other */

static int
write_layer (Pen *pen, const StokerStep *layer)
{
  int result = layer->cut == STOKER_NO_CUT ? 0 : resize (pen, layer->cut);
  stoker_autofd int from = layer->spans->len ? open_layer (pen, layer) : -1;
  if (layer->spans->len && from < 0)
    return from;
  g_autofree StokerDigest *digest = layer->flags & STOKER_STEP_HAS_DIGEST ? g_new0 (StokerDigest, 1) : NULL;
  for (guint i = 0; result == 0 && i < layer->spans->len; i++) {
    const StokerSpan *span = stoker_span_at (layer->spans, i);
    result = copy_range (pen, from, span->from, span->to, digest);
  }
  return result == 0 && digest && stoker_digest_value (digest) != layer->digest ? -EBADMSG : result;
}

int
stoker_edits_write_in_place (const StokerLanding *landings, guint count, int fd)
{
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  Pen pen = { .landing = landings, .fd = fd, .buffer = buffer };
  int result = 0;
  for (guint i = 0; result == 0 && i < count; i++)
    result = write_layer (&pen, landings[i].step);
  return result < 0 ? result : finish (&pen, landings[count - 1].step);
}

/* All at once */

/* What the edits come to. */
typedef struct {
  GArray *spans;
  guint64 base_size; /* so much of the file shows between those; the rest is zeros */
  guint64 size;
  gboolean only_appends;
} Sum;

static void
clear_sum (Sum *sum)
{
  g_array_unref (sum->spans);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Sum, clear_sum)

static Sum
add_up (const StokerLanding *landings, guint count)
{
  Sum sum = { stoker_spans_new (), landings->item.on_share.size, landings->item.on_share.size, TRUE };
  for (guint i = 0; i < count; i++) {
    StokerStep *layer = landings[i].step;
    if (layer->cut != STOKER_NO_CUT) {
      stoker_spans_put (sum.spans, layer->cut, G_MAXUINT64, NULL);
      sum = (Sum){ sum.spans, MIN (sum.base_size, layer->cut), layer->cut, FALSE };
    }
    for (guint j = 0; j < layer->spans->len; j++) {
      const StokerSpan *span = stoker_span_at (layer->spans, j);
      stoker_spans_put (sum.spans, span->from, span->to, layer);
      sum.only_appends &= span->from == sum.size;
      sum.size = MAX (sum.size, span->to);
    }
  }
  return sum;
}

/* With a negative @base, what it would give is left out. */
static int
trace_sum (Pen *pen, const Sum *sum, int base, gboolean is_dense)
{
  int result = 0;
  guint64 at = 0;
  for (guint i = 0; result == 0 && i <= sum->spans->len; i++) {
    const StokerSpan *span = i < sum->spans->len ? stoker_span_at (sum->spans, i) : NULL;
    guint64 next = span ? span->from : sum->size, base_end = CLAMP (sum->base_size, at, next);
    if (base >= 0)
      result = copy_range (pen, base, at, base_end, NULL);
    result = result == -EBADMSG ? -ESTALE : result; /* it has shrunk */
    if (result == 0 && is_dense)
      result = copy_range (pen, -1, base_end, next, NULL);
    if (result < 0 || !span)
      break;
    stoker_autofd int from = open_layer (pen, span->layer);
    result = from < 0 ? from : copy_range (pen, from, span->from, span->to, NULL);
    at = span->to;
  }
  return result < 0 ? result : lift (pen);
}

static int
open_to_read (const StokerLanding *landing, const char *path, StokerAttr *attr)
{
  return stoker_source_open_as (landing->source, landing->step->creds, path, O_RDONLY | O_NONBLOCK, 0, attr);
}

int
stoker_edits_write_copy (const StokerLanding *landings, guint count, const char *base, int fd,
                         gboolean is_dense)
{
  StokerAttr attr = { 0 };
  stoker_autofd int from = open_to_read (landings, base, &attr);
  if (from < 0 && from != -ENOENT && from != -ELOOP && from != -ENOTDIR && from != -EACCES && from != -ENXIO)
    return from;
  g_auto (Sum) sum = add_up (landings, count);
  sum.base_size = MIN (sum.base_size, from >= 0 && S_ISREG (attr.mode) ? attr.size : 0);

  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  Pen pen = { .landing = landings, .fd = fd, .buffer = buffer };
  int result = trace_sum (&pen, &sum, from, is_dense);
  if (result == 0 && !is_dense)
    result = resize (&pen, sum.size);
  return result < 0 ? result : finish (&pen, landings[count - 1].step);
}

static int
matches (const StokerLanding *landings, const Sum *sum, const char *path, gboolean allows_zeros)
{
  stoker_autofd int fd = open_to_read (landings, path, NULL);
  if (fd < 0)
    return fd == -EACCES ? allows_zeros : fd;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE),
                           theirs = stoker_buffer_new (STOKER_CHUNK_SIZE);
  Pen pen = {
    .landing = landings, .fd = fd, .buffer = buffer, .theirs = theirs, .allows_zeros = allows_zeros
  };
  int result = trace_sum (&pen, sum, -1, TRUE);
  return result == -EEXIST ? 0 : result < 0 ? result : 1;
}

int
stoker_edits_are_there (const StokerLanding *landings, guint count, const char *path, const StokerAttr *seen)
{
  g_auto (Sum) sum = add_up (landings, count);
  return S_ISREG (seen->mode) && seen->size == sum.size ? matches (landings, &sum, path, FALSE) : 0;
}

int
stoker_edits_spare_others_appends (const StokerLanding *landings, guint count, const char *path,
                                   const StokerAttr *seen)
{
  g_auto (Sum) sum = add_up (landings, count);
  return sum.only_appends && seen->size > sum.base_size ? matches (landings, &sum, path, TRUE) : 1;
}
