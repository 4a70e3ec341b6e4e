/* Gathers neighbouring ranges, because each append to a log may be a data step of its own. */
#include "daemon/writes/flush/edits.h"

#include "daemon/writes/flush/upload.h"
#include "daemon/writes/journal/digest.h"
#include "daemon/writes/journal/spans.h"

typedef struct {
  const StokerWork *work;
  int fd;
  StokerBuffer *buffer;
  guint64 offset;
  gsize size;
  StokerBuffer *theirs;  /* if there is one, the bytes are compared and not written; -EEXIST if they differ */
  gboolean allows_zeros; /* in their place */
} Sink;

static int
compare (const Sink *sink, gsize size)
{
  gssize got = stoker_pread_full (sink->fd, sink->theirs, size, sink->offset);
  stoker_work_note_progress (sink->work, 1);
  for (gssize at = 0; at < got; at++)
    if (sink->theirs[at] != sink->buffer[at] && (sink->theirs[at] || !sink->allows_zeros))
      return -EEXIST;
  return got < 0 ? (int)got : (gsize)got < size && !sink->allows_zeros ? -EEXIST : 0;
}

static int
drain_sink (Sink *sink)
{
  gsize size = sink->size;
  sink->size = 0;
  if (!size || sink->theirs)
    return size ? compare (sink, size) : 0;
  return stoker_upload_send (sink->work, sink->fd, sink->buffer, size, sink->offset);
}

/* With a negative @from, zeros. @digest may be NULL. */
static int
copy_range (Sink *sink, int from, guint64 offset, guint64 end, StokerDigest *digest)
{
  while (offset < end) {
    int result =
        sink->size == STOKER_CHUNK_SIZE || sink->offset + sink->size != offset ? drain_sink (sink) : 0;
    if (result < 0)
      return result;
    gsize size = MIN (end - offset, STOKER_CHUNK_SIZE - sink->size);
    gssize got = from < 0 ? (gssize)size : stoker_pread_full (from, sink->buffer + sink->size, size, offset);
    if (got != (gssize)size)
      return got < 0 ? (int)got : -EBADMSG;
    if (from < 0)
      memset (sink->buffer + sink->size, 0, size);
    if (digest)
      stoker_digest_append (digest, sink->buffer + sink->size, size);
    sink->offset = offset - sink->size;
    sink->size += size;
    offset += size;
  }
  return 0;
}

static int
resize (Sink *sink, guint64 size)
{
  int result = drain_sink (sink);
  return result < 0 ? result
                    : stoker_source_set_attrs (sink->work->step.creds, sink->fd,
                                               &(StokerAttrChange){ STOKER_SET_SIZE, { .size = size } });
}

/* Many sources find that they cannot store the bytes only at a close. */
static int
finish (Sink *sink, const StokerWork *last)
{
  int result = drain_sink (sink);
  if (result < 0)
    return result;
  /* Only the owner may set a time, and then the source's own will do. */
  result = stoker_source_set_attrs (last->step.creds, sink->fd,
                                    &(StokerAttrChange){ STOKER_SET_MTIME, last->attrs.to });
  if (result == 0 || stoker_is_unsupported (result))
    result = stoker_source_sync (sink->fd, FALSE);
  return result < 0 ? result : stoker_source_flush (sink->fd);
}

/* One after the other */

static int
write_step (Sink *sink, const StokerWork *step)
{
  int result = step->step.cut == STOKER_NO_CUT ? 0 : resize (sink, step->step.cut);
  stoker_autofd int from = step->step.spans->len ? stoker_work_open_data (step, O_RDONLY) : -1;
  if (step->step.spans->len && from < 0)
    return from;
  g_autofree StokerDigest *digest =
      step->step.flags & STOKER_STEP_HAS_DIGEST ? g_new0 (StokerDigest, 1) : NULL;
  for (guint i = 0; result == 0 && i < step->step.spans->len; i++) {
    const StokerSpan *span = stoker_span_at (step->step.spans, i);
    result = copy_range (sink, from, span->from, span->to, digest);
  }
  return result == 0 && digest && stoker_digest_value (digest) != step->step.digest ? -EBADMSG : result;
}

int
stoker_edits_write_in_place (const StokerWork *works, guint count, int fd)
{
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  Sink sink = { .work = works, .fd = fd, .buffer = buffer };
  int result = 0;
  for (guint i = 0; result == 0 && i < count; i++)
    result = write_step (&sink, &works[i]);
  return result < 0 ? result : finish (&sink, &works[count - 1]);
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
add_up (const StokerWork *works, guint count)
{
  Sum sum = { stoker_spans_new (), works->item.on_share.size, works->item.on_share.size, TRUE };
  for (guint i = 0; i < count; i++) {
    const StokerWork *step = &works[i];
    if (step->step.cut != STOKER_NO_CUT) {
      stoker_spans_put (sum.spans, step->step.cut, G_MAXUINT64, NULL);
      sum = (Sum){ sum.spans, MIN (sum.base_size, step->step.cut), step->step.cut, FALSE };
    }
    for (guint j = 0; j < step->step.spans->len; j++) {
      const StokerSpan *span = stoker_span_at (step->step.spans, j);
      stoker_spans_put (sum.spans, span->from, span->to, (void *)step);
      sum.only_appends &= span->from == sum.size;
      sum.size = MAX (sum.size, span->to);
    }
  }
  return sum;
}

/* With a negative @base, what it would give is left out. */
static int
write_sum (Sink *sink, const Sum *sum, int base, gboolean is_dense)
{
  int result = 0;
  guint64 at = 0;
  for (guint i = 0; result == 0 && i <= sum->spans->len; i++) {
    const StokerSpan *span = i < sum->spans->len ? stoker_span_at (sum->spans, i) : NULL;
    guint64 next = span ? span->from : sum->size, base_end = CLAMP (sum->base_size, at, next);
    if (base >= 0)
      result = copy_range (sink, base, at, base_end, NULL);
    result = result == -EBADMSG ? -ESTALE : result; /* it has shrunk */
    if (result == 0 && is_dense)
      result = copy_range (sink, -1, base_end, next, NULL);
    if (result < 0 || !span)
      break;
    stoker_autofd int from = stoker_work_open_data (span->owner, O_RDONLY);
    result = from < 0 ? from : copy_range (sink, from, span->from, span->to, NULL);
    at = span->to;
  }
  return result < 0 ? result : drain_sink (sink);
}

static int
open_to_read (const StokerWork *work, const char *path, StokerAttr *attr)
{
  return stoker_source_open_as (work->source, work->step.creds, path, O_RDONLY | O_NONBLOCK, 0, attr);
}

int
stoker_edits_write_copy (const StokerWork *works, guint count, const char *base, int fd, gboolean is_dense)
{
  StokerAttr attr = { 0 };
  stoker_autofd int from = open_to_read (works, base, &attr);
  if (from < 0 && from != -ENOENT && from != -ELOOP && from != -ENOTDIR && from != -EACCES && from != -ENXIO)
    return from;
  g_auto (Sum) sum = add_up (works, count);
  sum.base_size = MIN (sum.base_size, from >= 0 && S_ISREG (attr.mode) ? attr.size : 0);

  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE);
  Sink sink = { .work = works, .fd = fd, .buffer = buffer };
  int result = write_sum (&sink, &sum, from, is_dense);
  if (result == 0 && !is_dense)
    result = resize (&sink, sum.size);
  return result < 0 ? result : finish (&sink, &works[count - 1]);
}

static int
matches (const StokerWork *works, const Sum *sum, const char *path, gboolean allows_zeros)
{
  stoker_autofd int fd = open_to_read (works, path, NULL);
  if (fd < 0)
    return fd == -EACCES ? allows_zeros : fd;
  g_autoptr (StokerBuffer) buffer = stoker_buffer_new (STOKER_CHUNK_SIZE),
                           theirs = stoker_buffer_new (STOKER_CHUNK_SIZE);
  Sink sink = { .work = works, .fd = fd, .buffer = buffer, .theirs = theirs, .allows_zeros = allows_zeros };
  int result = write_sum (&sink, sum, -1, TRUE);
  return result == -EEXIST ? 0 : result < 0 ? result : 1;
}

int
stoker_edits_are_there (const StokerWork *works, guint count, const char *path, const StokerAttr *seen)
{
  g_auto (Sum) sum = add_up (works, count);
  return S_ISREG (seen->mode) && seen->size == sum.size ? matches (works, &sum, path, FALSE) : 0;
}

int
stoker_edits_spare_others_appends (const StokerWork *works, guint count, const char *path,
                                   const StokerAttr *seen)
{
  g_auto (Sum) sum = add_up (works, count);
  return sum.only_appends && seen->size > sum.base_size ? matches (works, &sum, path, TRUE) : 1;
}
