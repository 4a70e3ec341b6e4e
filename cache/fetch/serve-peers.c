/* Answers a joined node's question for a range, from the cache or else from the source. */
#include "cache/fetch/fetch-private.h"
#include "cache/fetch/question.h"
#include "lib/base/path.h"

#define MOST_LOADS 64 /* that wait in the throttle; the pool's other threads are left for readers */

typedef struct {
  StokerRead read;
  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t ended;
  gboolean has_ended;
  int result;
  GBytes *bytes;
} Serving;

static void
will_wait (StokerRead *read)
{
}

static void
keep_bytes (StokerRead *read, const guint8 *bytes, int result)
{
  Serving *serving = (Serving *)read;
  STOKER_LOCK_GUARD (&serving->lock);
  if (result == 0)
    serving->bytes = g_bytes_new_with_free_func (bytes, read->size, (GDestroyNotify)stoker_buffer_free,
                                                 stoker_buffer_ref (read->buffer));
  serving->result = result;
  serving->has_ended = TRUE;
  pthread_cond_signal (&serving->ended);
}

static int
read_for_peer (StokerFetcher *fetcher, const StokerPrefetch *like, const Question *question, const char *path,
               GBytes **answer)
{
  Serving serving = { .read = { .file = like->file,
                                .call = like->call,
                                .offset = question->offset,
                                .size = question->size,
                                .admission = like->admission,
                                .extent = question->extent,
                                .coverage = question->coverage,
                                .is_for_peer = TRUE,
                                .peer_path = path,
                                .will_wait = will_wait,
                                .done = keep_bytes } };
  serving.read.admission.delivered = TRUE;
  stoker_fetch (fetcher, &serving.read);
  {
    STOKER_LOCK_GUARD (&serving.lock);
    while (!serving.has_ended)
      pthread_cond_wait (&serving.ended, &serving.lock);
  }
  pthread_cond_destroy (&serving.ended);
  pthread_mutex_destroy (&serving.lock);
  *answer = serving.bytes;
  if (serving.result < 0 || serving.read.is_racy)
    return serving.result < 0 ? serving.result : -EAGAIN;
  fetcher->stats->peer_served += question->size;
  return serving.read.is_unconfirmed ? UNCONFIRMED : CONFIRMED;
}

/* Another node's prefetch waits its turn in this node's throttle. */
static int
load_for_peer (StokerFetcher *fetcher, const StokerPrefetch *prefetch, const Question *question)
{
  guint64 end =
      CLAMP (question->reach, question->offset + question->size, question->offset + STOKER_STRIPE_SIZE);
  fetcher->loads_for_peers++;
  gssize result =
      question->extent == STOKER_EXTENT_SLICE
          ? stoker_fetch_head_ahead (fetcher, prefetch, question->size)
          : stoker_fetch_range_ahead (fetcher, prefetch, question->offset, end - question->offset);
  fetcher->loads_for_peers--;
  return (int)MIN (result, 0);
}

/* The asker vouches that its version is recent, so however old this node's knowledge of it is, it will do. */
static int
find_file (StokerFetcher *fetcher, const StokerCall *call, const char *path, guint64 version,
           StokerFile **file)
{
  StokerFound found;
  gboolean is_known = stoker_index_peek (fetcher->joint.index, path, &found) && !found.bare;
  int result = 0;
  if (!is_known)
    result = stoker_index_lookup (fetcher->joint.index, call, path, stoker_now (), &found);
  if (result == -ENOENT || (result == 0 && portable_version (&found.attr) != version))
    result =
        stoker_index_check (fetcher->joint.index, call, path, STOKER_ASK_NAME | STOKER_ASK_ATTRS, &found);
  if (result < 0 || !S_ISREG (found.attr.mode) || portable_version (&found.attr) != version)
    return result < 0 ? result : -ESTALE;
  StokerFileInfo info = stoker_file_info (path, &found);
  /* Bytes that were written here are for this node alone to trust. */
  if (!stoker_content_equal (info.content.id, stoker_attr_own_content (&found.attr)))
    return -ENODATA;
  /* The chunks of a large file share one open. */
  *file = info.content.size > STOKER_CHUNK_SIZE ? stoker_files_add (fetcher->joint.files, &info)
                                                : stoker_file_new (&info);
  return 0;
}

/* Returns the path, or NULL if the question is malformed. */
static const char *
read_question (GBytes *bytes, Question *question, const StokerCreds **creds)
{
  gsize size = 0;
  const char *data = g_bytes_get_data (bytes, &size);
  if (size <= sizeof *question || data[size - 1])
    return NULL;
  memcpy (question, data, sizeof *question);
  gsize path_at = sizeof *question + question->group_count * sizeof (gid_t);
  if (path_at >= size || !stoker_path_is_plain (data + path_at) || !question->size
      || question->size > STOKER_CHUNK_SIZE)
    return NULL;
  if (question->has_creds && stoker_creds_can_assume ())
    *creds = stoker_creds_intern (question->uid, question->gid, (const void *)(data + sizeof *question),
                                  question->group_count);
  return data + path_at;
}

/* Errors are not retried here: the asker has a source of its own. */
static int
find_answer (StokerFetcher *fetcher, GBytes *bytes, GBytes **answer)
{
  Question question;
  StokerCall call = { 0 };
  const char *path = read_question (bytes, &question, &call.creds);
  g_autoptr (StokerFile) file = NULL;
  int result = path ? find_file (fetcher, &call, path, question.version, &file) : -EINVAL;
  if (result < 0)
    return result;
  guint64 size = file->info.content.size;
  if (question.offset >= size || question.size > size - question.offset)
    return -EINVAL;

  StokerPrefetch prefetch = { .file = file,
                              .call = call,
                              .priority = STOKER_PRIORITY_AHEAD,
                              .admission = { .hint = { .set = question.set,
                                                       .epoch = question.epoch,
                                                       .shuffled = question.shuffled,
                                                       .plain_lru = question.plain_lru,
                                                       .forced = question.forced },
                                             .compress = question.compress,
                                             .transient = question.transient },
                              .is_for_peer = TRUE };
  if (question.set >= STOKER_SET_FIRST_DATASET)
    stoker_chunks_note_read (fetcher->chunks, &prefetch.admission.hint);
  gint64 began = stoker_now ();
  gboolean is_busy = fetcher->loads_for_peers >= MOST_LOADS;
  if (is_busy && !question.wants_bytes)
    return -EBUSY;
  result = question.is_demand || is_busy ? 0 : load_for_peer (fetcher, &prefetch, &question);
  if (result < 0 || !question.wants_bytes)
    return result;
  result = read_for_peer (fetcher, &prefetch, &question, path, answer);
  stoker_fetcher_note_duration (fetcher, stoker_now () - began);
  return result;
}

static int
answer_peer (void *fetcher, guint from, GBytes *question, GBytes **answer)
{
  int result = stoker_fetcher_can_share (fetcher) ? find_answer (fetcher, question, answer) : -ENODATA;
  /* Any other node would come to these too. */
  gboolean is_final =
      result >= 0 || result == -ESTALE || result == -ENOENT || result == -EAGAIN || result == -EBUSY;
  return is_final ? result : -ENODATA;
}

void
stoker_fetcher_join (StokerFetcher *fetcher, const StokerFetcherPeers *joint)
{
  fetcher->joint = *joint;
  stoker_peers_handle (joint->peers, STOKER_CALL_RANGE, answer_peer, fetcher);
}
