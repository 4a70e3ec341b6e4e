/* Asks a joined node for a range that it owns. */
#include "cache/fetch/fetch-private.h"
#include "cache/fetch/question.h"
#include "cache/model/racy.h"
#include "lib/base/pools.h"

#define MOST_GROUPS 1024
#define BUSY_PAUSE (100 * STOKER_MS)
#define BUSY_TRIES 300

gboolean
stoker_fetcher_can_share (const StokerFetcher *fetcher)
{
  return fetcher->joint.peers
         && (!fetcher->joint.freshness->lacks_ctime || fetcher->joint.freshness->immutable);
}

gboolean
stoker_fetcher_owns (const StokerFetcher *fetcher, const StokerFileInfo *file, guint64 offset)
{
  return !stoker_fetcher_can_share (fetcher) || file->klass == STOKER_CLASS_LOG
         || stoker_peers_own (fetcher->joint.peers, file->path, offset);
}

gboolean
stoker_fetcher_fills (const StokerFetcher *fetcher, const char *path, guint64 offset, guint64 size)
{
  return !stoker_fetcher_can_share (fetcher) || stoker_peers_fill (fetcher->joint.peers, path, offset, size);
}

/* The time that the source takes */

typedef struct {
  StokerFetcher *fetcher;
  StokerProbe *probe;
  StokerFile *file;
  StokerCall call;
  guint64 offset;
} Probing;

static void
run_probe (void *data)
{
  g_autofree Probing *self = data;
  StokerFetcher *fetcher = self->fetcher;
  g_autoptr (StokerFile) file = self->file;
  g_autoptr (StokerSourceFile) opened = NULL;
  g_autoptr (StokerBuffer) block = stoker_buffer_new (STOKER_BLOCK);
  gboolean just_checked = FALSE;
  gssize got = stoker_file_open (file, fetcher->source, &self->call, &opened, &just_checked);
  if (got == 0)
    got = stoker_source_file_read (opened, &self->call, block, 1, STOKER_BLOCK, self->offset);
  fetcher->stats->source_read += MAX (got, 0);
  STOKER_LOCK_GUARD (&fetcher->probe_lock);
  stoker_fetcher_note_duration (fetcher, stoker_now () - self->probe->began_at);
  self->probe->began_at = 0;
}

typedef struct {
  const StokerFetch *fetch;
  gboolean has_probed;
} Asking;

/* This node's own reads and answers show how the source is doing, and a probe shows it of this file. Where
 * all probes are out for other files, the youngest stands in. */
static gint64
time_source (void *data)
{
  Asking *asking = data;
  const StokerFetch *fetch = asking->fetch;
  StokerFetcher *fetcher = fetch->fetcher;
  guint64 key = fetch->file->info.content.id.key;
  StokerProbe *idle = NULL;
  gint64 now = stoker_now (), began_at = 0;
  gboolean has_probed = asking->has_probed;
  asking->has_probed = TRUE;
  {
    STOKER_LOCK_GUARD (&fetcher->probe_lock);
    for (StokerProbe *probe = fetcher->probes; probe < fetcher->probes + STOKER_PROBES; probe++) {
      if (probe->began_at && probe->key == key)
        return MAX (now - probe->began_at, fetcher->slowest_read);
      idle = probe->began_at ? idle : probe;
      began_at = MAX (began_at, probe->began_at);
    }
    if (!idle || has_probed)
      return MAX (idle ? 0 : now - began_at, fetcher->slowest_read);
    *idle = (StokerProbe){ key, now };
  }
  Probing probing = { fetcher, idle, stoker_file_ref (fetch->file), fetch->call,
                      stoker_fetch_offset (fetch) };
  stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), run_probe, g_memdup2 (&probing, sizeof probing));
  return fetcher->slowest_read;
}

/* Asking */

/* A file that all may read, and that this node has looked up, needs no open by the user who has it cached.
 * For any other the source decides, exactly as if it were then read. */
static int
find_version (const StokerFetch *fetch, guint64 *version)
{
  StokerFetcher *fetcher = fetch->fetcher;
  StokerFile *file = fetch->file;
  StokerFound found;
  if (!fetch->call.creds && !file->has_backing
      && stoker_index_peek (fetcher->joint.index, file->info.path, &found) && !found.bare
      && found.attr.mode & S_IROTH && stoker_racy_for (&found.attr) <= STOKER_SHORT_TICK
      && stoker_content_equal (stoker_attr_content (&found.attr), file->info.content.id)) {
    *version = portable_version (&found.attr);
    return 0;
  }
  g_autoptr (StokerSourceFile) opened = NULL;
  gboolean just_checked = FALSE;
  int result = stoker_file_open (file, fetcher->source, &fetch->call, &opened, &just_checked);
  if (result < 0)
    return result;
  const StokerOpenVersion *open = stoker_source_file_version (opened);
  *version = portable_version (&open->attr);
  return open->is_provisional || stoker_racy_for (&open->attr) > STOKER_SHORT_TICK ? -EAGAIN : 0;
}

/* A pin or a place in a plan is the asker's own affair. */
static GBytes *
write_question (const StokerFetch *fetch, guint64 version, gboolean wants_bytes)
{
  const StokerEvictionHint *hint = &fetch->admission.hint;
  const StokerCreds *creds = fetch->call.creds;
  Question question;
  memset (&question, 0, sizeof question);
  question.version = version;
  question.offset = stoker_fetch_offset (fetch);
  question.size = stoker_fetch_size (fetch);
  question.reach = fetch->reach;
  question.coverage = fetch->coverage;
  question.set = hint->set == STOKER_SET_PINNED ? STOKER_SET_GENERAL : hint->set;
  question.epoch = hint->epoch;
  question.has_creds = creds != NULL;
  question.uid = creds ? creds->uid : 0;
  question.gid = creds ? creds->gid : 0;
  question.group_count = creds ? MIN (creds->group_count, MOST_GROUPS) : 0;
  question.extent = fetch->extent == STOKER_EXTENT_CHUNK ? STOKER_EXTENT_UNITS : fetch->extent;
  question.is_demand = fetch->asked_at != 0;
  question.wants_bytes = wants_bytes;
  question.shuffled = !!hint->shuffled;
  question.plain_lru = !!hint->plain_lru;
  question.forced = !!hint->forced;
  question.compress = !!fetch->admission.compress;
  question.transient = !!fetch->admission.transient;

  GByteArray *bytes = g_byte_array_new ();
  g_byte_array_append (bytes, (const guint8 *)&question, sizeof question);
  if (creds)
    g_byte_array_append (bytes, (const guint8 *)creds->groups, question.group_count * sizeof (gid_t));
  g_byte_array_append (bytes, (const guint8 *)fetch->file->info.path, strlen (fetch->file->info.path) + 1);
  return g_byte_array_free_to_bytes (bytes);
}

/* Without @answer, the owner only loads the range. */
static int
ask_owner (const StokerFetch *fetch, GBytes **answer)
{
  guint64 version = 0;
  int result = find_version (fetch, &version);
  if (result < 0)
    return result;
  g_autoptr (GBytes) question = write_question (fetch, version, answer != NULL);
  StokerRangeAsk ask = { fetch->file->info.path, stoker_fetch_offset (fetch), question,
                         answer ? time_source : NULL, &(Asking){ .fetch = fetch } };
  return stoker_peers_ask_range (fetch->fetcher->joint.peers, &ask, answer);
}

void
stoker_fetch_prepare_peer (const StokerFetch *model)
{
  for (guint tries = 0; tries < BUSY_TRIES && ask_owner (model, NULL) == -EBUSY; tries++)
    g_usleep (BUSY_PAUSE);
}

gboolean
stoker_fetch_read_peer (StokerFetch *fetch)
{
  g_autoptr (GBytes) answer = NULL;
  int result = ask_owner (fetch, &answer);
  if (result < 0 || g_bytes_get_size (answer) != stoker_fetch_size (fetch))
    return FALSE;
  fetch->buffer = stoker_buffer_ref ((StokerBuffer *)g_bytes_get_data (answer, NULL));
  fetch->is_unconfirmed = result == UNCONFIRMED;
  fetch->fetcher->stats->peer_read += stoker_fetch_size (fetch);
  return TRUE;
}
