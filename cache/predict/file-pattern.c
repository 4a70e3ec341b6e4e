#include "cache/predict/file-pattern.h"

#include "cache/model/units.h"
#include "lib/base/base.h"

#define PAGE (4 * STOKER_KIB)
/* Headers and indexes live in the margins, and the kernel reads a little past whatever is asked. */
#define MARGIN (512 * STOKER_KIB)
#define JUMPS_FOR_RANDOM 8
#define JUMPS_FOR_WHOLE 32
#define EXPECTED_WINDOW (8 * STOKER_MIB)
#define LARGEST_PROBE (64 * STOKER_KIB)
#define MAX_STRIDES_AHEAD 64
#define BULK_RUN STOKER_MIB
#define BULK_READS 6
#define JUMP_PRICE ((gint64)BULK_RUN * 3 / 4)
#define RUNS_FOR_LENGTH 3
/* A longer row is much to fetch again with its unit, which is worth that only where units would fill the
 * link. */
#define LARGEST_ROW (2 * PAGE)
#define LARGEST_ROW_OF_A_CROWD (STOKER_UNIT_SIZE / 2)
#define CROWD 8
#define LARGEST_ROUNDING_DEBT ((double)STOKER_MIB)
#define TOLERATED_ROUNDING 0.04
#define STREAM_LIFE 256 /* reads of others after which a stream no longer shares the window */

static gboolean
is_active (const StokerFileDetector *detector, const StokerStream *stream)
{
  return stream->ahead && detector->reads - stream->touched < STREAM_LIFE;
}

/* Requests overtake each other, and what was pushed ahead is read without any. */
static int
find_stream (const StokerFileDetector *detector, guint64 offset, guint64 length)
{
  int best = -1;
  for (int i = 0; i < STOKER_MAX_STREAMS; i++) {
    const StokerStream *stream = &detector->streams[i];
    gboolean in_reach =
        offset + 3 * length >= stream->next && offset <= MAX (stream->next, stream->ahead) + length;
    if (stream->touched && in_reach && offset + length >= stream->start
        && (best < 0 || stream->start > detector->streams[best].start))
      best = i;
  }
  return best;
}

guint64
stoker_file_detector_run_start (const StokerFileDetector *detector, guint64 offset, guint64 length)
{
  int stream = find_stream (detector, offset, length);
  return stream < 0 ? offset : MIN (detector->streams[stream].start, offset);
}

static StokerStream *
stream_to_replace (StokerFileDetector *detector)
{
  StokerStream *victim = detector->streams;
  for (StokerStream *stream = victim + 1; stream < detector->streams + STOKER_MAX_STREAMS; stream++) {
    gboolean active = is_active (detector, stream), victim_active = is_active (detector, victim);
    if (active != victim_active ? victim_active : stream->touched < victim->touched)
      victim = stream;
  }
  return victim;
}

static gboolean
is_from_head (const StokerFileShape *shape, const StokerStream *stream)
{
  return stream->start < MARGIN / 2 && !shape->is_partial && !shape->is_library;
}

/* A stream may end at any time, and its window is then waste. One from the head most likely goes on to the
 * end of the file; one in a columnar file most likely ends with its column. */
static guint64
window_earned (const StokerFileShape *shape, const StokerStream *stream)
{
  guint64 run = stream->next - stream->start;
  if (shape->expected_end && !shape->is_columnar)
    return run > LARGEST_PROBE ? MAX (2 * run, EXPECTED_WINDOW) : 0;
  if (shape->is_columnar)
    return run >= 8 * STOKER_MIB ? run / 8 : 0;
  if (is_from_head (shape, stream))
    return run >= MARGIN ? 2 * run : 0;
  if (shape->piece_size > STOKER_MIB) /* there a wait costs more than waste */
    return run >= 2 * MARGIN ? run / 2 : 0;
  return run >= STOKER_LONG_RUN ? run / 4 : 0;
}

static void
advise_stream (StokerFileDetector *detector, const StokerFileShape *shape, StokerStream *stream,
               StokerFileAdvice *advice)
{
  guint64 window = window_earned (shape, stream);
  if (!window)
    return;
  guint sharing = !stream->ahead;
  for (int i = 0; i < STOKER_MAX_STREAMS; i++)
    sharing += is_active (detector, &detector->streams[i]);
  window = MIN (window, MAX (shape->window_limit / MAX (sharing, 1), MARGIN));

  /* Ending on a round offset keeps the fetches large. */
  guint64 from = MAX (stream->ahead, stream->next);
  guint64 step = window >= 2 * STOKER_MIB ? STOKER_MIB : MARGIN / 2;
  guint64 to = (stream->next + window) / step * step;
  if (shape->piece_size > STOKER_MIB && window >= STOKER_MIB)
    to = stoker_round_up (to, shape->piece_size);
  to = MIN (to, shape->expected_end ? shape->expected_end : shape->size);
  detector->pattern = STOKER_PATTERN_SEQUENTIAL;
  detector->scatter /= 2;
  stream->ahead = MAX (from, to);
  if (to > from)
    *advice = (StokerFileAdvice){ .offset = from, .length = to - from, .count = 1 };
}

/* A miss brings the next MiB in one call. Prefetch is checked before it is used, which takes longer, so it
 * takes only what lies beyond. */
static void
advise_record (const StokerFileShape *shape, StokerStream *stream, guint64 offset, StokerFileAdvice *advice)
{
  guint64 from = MAX (stream->ahead, offset + STOKER_MIB);
  guint64 to = MIN (shape->likely_end, stream->next + MIN (EXPECTED_WINDOW, shape->window_limit));
  if (shape->likely_end > stream->next)
    advice->run_end = shape->likely_end;
  if (to < from + MARGIN)
    return;
  stream->ahead = to;
  advice->offset = from;
  advice->length = to - from;
  advice->count = 1;
}

static const guint64 *
run_start_near (const StokerFileDetector *detector, guint64 wanted)
{
  for (guint i = 0; i < MIN (detector->runs, STOKER_STRIDE_HISTORY); i++)
    if (detector->run_starts[i] + PAGE >= wanted && detector->run_starts[i] <= wanted + PAGE)
      return &detector->run_starts[i];
  return NULL;
}

/* Looks for three earlier runs at equal gaps below @offset, give or take the kernel's rounding to pages. */
static guint64
find_stride (const StokerFileDetector *detector, guint64 offset)
{
  guint64 best = 0;
  for (guint i = 0; i < MIN (detector->runs, STOKER_STRIDE_HISTORY); i++) {
    if (detector->run_starts[i] + 6 * PAGE >= offset)
      continue;
    guint64 stride = (offset - detector->run_starts[i]) / 3;
    if ((!best || stride < best) && run_start_near (detector, offset - stride)
        && run_start_near (detector, offset - 2 * stride))
      best = stride;
  }
  return best;
}

/* Rounding to pages blurs each gap, and the error adds up in the strides far ahead. The mean of all is
 * sharper. */
static guint64
refine_stride (StokerFileDetector *detector, guint64 offset, guint64 stride)
{
  guint64 expected = detector->stride_from + stride;
  if (detector->stride_count && offset > detector->stride_from && offset + 2 * PAGE >= expected
      && offset <= expected + 2 * PAGE) {
    detector->stride_count++;
  } else {
    detector->stride_origin = offset - 3 * stride;
    detector->stride_count = 3;
  }
  return (offset - detector->stride_origin) / MAX (detector->stride_count, 1);
}

static void
advise_strides (StokerFileDetector *detector, const StokerFileShape *shape, guint64 offset, guint64 stride,
                StokerFileAdvice *advice)
{
  guint64 length = MIN (detector->record_size, stride);
  detector->stride_hits++;
  guint64 depth = MIN (4 * (guint64)detector->stride_hits, MAX_STRIDES_AHEAD);
  depth = CLAMP (shape->window_limit / MAX (length, 16 * PAGE), 1, depth);

  gboolean goes_on = offset >= detector->stride_from && offset < detector->stride_ahead;
  guint64 done = goes_on ? (detector->stride_ahead - offset + stride / 2) / stride : 0;
  /* The far ones are guesses until the stride is known exactly, so ask again for the next one too. */
  guint64 skip = stride % PAGE ? MIN (done, depth / 4 * 3) : done;
  detector->pattern = STOKER_PATTERN_STRIDED;
  detector->scatter /= 2;
  detector->stride_from = offset;
  detector->stride_ahead = offset + MAX (depth, done) * stride;
  if (depth > skip)
    *advice = (StokerFileAdvice){
      .offset = offset + (skip + 1) * stride, .length = length, .stride = stride, .count = depth - skip
    };
}

static void
note_jump (StokerFileDetector *detector, const StokerFileShape *shape, guint64 offset, guint64 length,
           StokerFileAdvice *advice)
{
  guint64 stride = find_stride (detector, offset);
  /* So few strides are workers, each starting on its share of the file, unless they are row groups. */
  if ((stride > shape->size / (STOKER_MAX_STREAMS + 1) && !shape->is_columnar) || shape->is_library)
    stride = 0;
  detector->run_starts[detector->runs++ % STOKER_STRIDE_HISTORY] = offset;
  detector->record_size = length;
  for (int i = 0; stride && i < STOKER_MAX_STREAMS; i++) {
    const StokerStream *earlier = &detector->streams[i];
    if (earlier->touched && earlier->start + stride + PAGE >= offset
        && earlier->start + stride <= offset + PAGE)
      detector->record_size = MIN (MAX (earlier->next - earlier->start, length), G_MAXUINT32);
  }
  StokerStream *stream = stream_to_replace (detector);
  *stream =
      (StokerStream){ .start = offset, .next = offset + length, .reads = 1, .touched = detector->reads };
  if (shape->expected_end && length > LARGEST_PROBE && !stride) {
    advise_stream (detector, shape, stream, advice);
    return;
  }

  /* Among scattered reads, four fall in line by chance now and then. */
  if (stride && (detector->scatter < JUMPS_FOR_RANDOM || detector->stride_hits++ >= 2)) {
    advise_strides (detector, shape, offset, refine_stride (detector, offset, stride), advice);
    return;
  }
  detector->stride_hits = stride ? detector->stride_hits : detector->stride_hits / 2;
  detector->scatter = MIN (detector->scatter + 1, 2 * JUMPS_FOR_WHOLE);
  if (detector->scatter >= JUMPS_FOR_RANDOM)
    detector->pattern = STOKER_PATTERN_RANDOM;
}

static void
extend_stream (const StokerFileDetector *detector, StokerStream *stream, guint64 offset, guint64 length)
{
  stream->start = MIN (stream->start, offset);
  stream->next = MAX (stream->next, offset + length);
  stream->touched = detector->reads;
  stream->reads++;
}

/* The kernel feels its way into a mapped record with several reads in turn, and one call can bring what they
 * will ask for. So a run is taken to go as far as two in three of those that came as far as it has.
 * That rounds to units, which is waste in a file that does not fit. */
static guint64
expected_run_end (const StokerFileDetector *detector, const StokerFileShape *shape)
{
  const StokerStream *end = detector->streams + STOKER_MAX_STREAMS, *own = detector->streams;
  while (own < end && own->touched != detector->reads)
    own++;
  if (own == end || !shape->fits || shape->is_columnar || shape->is_library)
    return 0;
  guint64 lengths[STOKER_MAX_STREAMS];
  guint count = 0;
  for (const StokerStream *other = detector->streams; other < end; other++) {
    guint64 length = other->next - other->start;
    if (other == own || length < own->next - own->start)
      continue;
    guint at = count++;
    for (; at && lengths[at - 1] > length; at--)
      lengths[at] = lengths[at - 1];
    lengths[at] = length;
  }
  guint64 expected = count >= RUNS_FOR_LENGTH ? MIN (own->start + lengths[count / 3], shape->size) : 0;
  return expected > own->next + 2 * PAGE ? expected : 0;
}

/* The rest of a row's unit can be fifteen times the row, and a few readers fill the link with that. So until
 * half of the file is cached, a miss brings it only out of what hits save, and a little more. */
static gboolean
takes_row_alone (StokerFileDetector *detector, const StokerFileShape *shape, const StokerFileAdvice *advice,
                 guint64 length)
{
  if (shape->missing <= 0.5 || length > (shape->readers >= CROWD ? LARGEST_ROW_OF_A_CROWD : LARGEST_ROW)
      || detector->scatter < JUMPS_FOR_RANDOM || advice->run || advice->run_end || advice->stride)
    return FALSE;
  double earned = (double)length * ((1 + TOLERATED_ROUNDING) / shape->missing - 1);
  detector->rounding_debt = MAX (detector->rounding_debt - earned, 0);
  if (detector->rounding_debt > LARGEST_ROUNDING_DEBT)
    return TRUE;
  detector->rounding_debt += (double)(STOKER_UNIT_SIZE - length);
  return FALSE;
}

/* Its streams get no window, as all of it is on its way. Slices at a stride cannot wait for that. */
static StokerFileAdvice
note_in_model (StokerFileDetector *detector, const StokerFileShape *shape, int found, guint64 offset,
               guint64 length)
{
  StokerFileAdvice advice = { 0 };
  if (found < 0) {
    if (detector->pattern == STOKER_PATTERN_MODEL)
      detector->bulk_bytes = MAX (detector->bulk_bytes - JUMP_PRICE, -JUMP_PRICE);
    note_jump (detector, shape, offset, length, &advice);
  } else {
    StokerStream *stream = &detector->streams[found];
    extend_stream (detector, stream, offset, length);
    advice.run = stream->next - stream->start;
    advice.is_bulk =
        stream->reads >= BULK_READS && advice.run >= BULK_RUN && detector->bulk_bytes >= (gint64)BULK_RUN;
  }
  detector->bulk_bytes += (gint64)length;
  advice.is_bulk |= shape->piece_size > STOKER_MIB; /* there a miss has a connection to itself */
  advice.pattern = detector->pattern = STOKER_PATTERN_MODEL;
  return advice;
}

StokerFileAdvice
stoker_file_detector_note (StokerFileDetector *detector, const StokerFileShape *shape, guint64 offset,
                           guint64 length)
{
  gboolean in_body = offset >= MARGIN && offset + length + MARGIN / 2 <= shape->size;
  int found = find_stream (detector, offset, length);
  detector->reads++;
  if (shape->is_model && shape->fits && (in_body || detector->pattern == STOKER_PATTERN_MODEL)) {
    StokerFileAdvice advice = note_in_model (detector, shape, found, offset, length);
    advice.whole = in_body;
    advice.run_end = advice.stride ? 0 : expected_run_end (detector, shape);
    advice.exact = takes_row_alone (detector, shape, &advice, length);
    return advice;
  }

  StokerFileAdvice advice = { 0 };
  if (found >= 0) {
    StokerStream *stream = &detector->streams[found];
    extend_stream (detector, stream, offset, length);
    if (shape->likely_end && !shape->expected_end && !shape->is_columnar && !is_from_head (shape, stream))
      advise_record (shape, stream, offset, &advice);
    else
      advise_stream (detector, shape, stream, &advice);
    advice.run = stream->next - stream->start;
    if (stream->next >= shape->size) /* so that a second pass starts afresh */
      *stream = (StokerStream){ 0 };
  } else {
    note_jump (detector, shape, offset, length, &advice);
  }

  advice.pattern = detector->pattern;
  if (detector->pattern == STOKER_PATTERN_RANDOM) {
    advice.whole =
        shape->fits && !shape->is_columnar && !shape->is_library && detector->scatter >= JUMPS_FOR_WHOLE;
    advice.run_end = advice.run_end ? advice.run_end : expected_run_end (detector, shape);
    advice.exact = !shape->fits || takes_row_alone (detector, shape, &advice, length);
  } else if (advice.run_end) {
    advice.pattern = STOKER_PATTERN_SEQUENTIAL;
  }
  return advice;
}

gboolean
stoker_file_detector_awaits (const StokerFileDetector *detector, guint64 end)
{
  for (const StokerStream *stream = detector->streams; stream < detector->streams + STOKER_MAX_STREAMS;
       stream++)
    if (stream->next < end && end <= stoker_round_up (stream->ahead, STOKER_MIB))
      return TRUE;
  return FALSE;
}
