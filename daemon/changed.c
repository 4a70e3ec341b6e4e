#include "daemon/changed.h"

#include "daemon/notify.h"
#include "daemon/recheck.h"
#include "lib/base/hash.h"

typedef enum { NO_WITNESS, WITNESS_DIFFERS, WITNESS_AGREES, WITNESS_AGREES_ON_TEXT } Testimony;

/* Are the last bytes that the kernel was given still the same on the source? */
static Testimony
hear_witness (StokerDaemon *daemon, const StokerRead *read, const StokerChange *change)
{
  StokerWitness witness;
  {
    STOKER_HOLD (&read->file->lock);
    witness = read->file->witness;
  }
  if (!witness.size)
    return NO_WITNESS;
  g_autoptr (StokerBuffer) buffer = NULL;
  gssize got = stoker_cache_read_through (daemon->cache, &read->call, change->path, &change->found.attr,
                                          witness.offset, witness.size, &buffer);
  if (got != witness.size || stoker_hash (buffer + witness.offset % STOKER_BLOCK, got, 0) != witness.hash)
    return WITNESS_DIFFERS;
  for (const guint8 *byte = buffer + witness.offset % STOKER_BLOCK; got-- > 0; byte++)
    if (*byte < '\a')
      return WITNESS_AGREES;
  return WITNESS_AGREES_ON_TEXT;
}

static StokerSwitch
choose_switch (StokerDaemon *daemon, const StokerNode *node, const StokerRead *read,
               const StokerChange *change)
{
  const StokerAttr *now = &change->found.attr;
  if (!node->has_pages && !node->switching)
    return STOKER_SWITCH_IF_UNREAD;
  /* Text grows at its end alone. A binary format also rewrites its header or its index. */
  if (now->size > node->content.size
      && (node->klass == STOKER_CLASS_LOG || hear_witness (daemon, read, change) == WITNESS_AGREES_ON_TEXT))
    return STOKER_SWITCH_APPEND;

  /* A reader at the start of a small file has had nothing of it yet. */
  if (read->offset == 0 && node->content.size <= STOKER_CHUNK_SIZE)
    return STOKER_SWITCH_INVALIDATE;
  /* chmod, chown and link change the ctime alone. */
  gboolean looks_unwritten = now->size == node->content.size && stoker_mtime_hash (now) == node->mtime_hash;
  return looks_unwritten && hear_witness (daemon, read, change) != WITNESS_DIFFERS ? STOKER_SWITCH_INVALIDATE
                                                                                   : STOKER_SWITCH_TORN;
}

static StokerChangeVerdict
make_switch (StokerDaemon *daemon, const StokerNode *node, const StokerRead *read,
             const StokerFencedRead *asked, const StokerChange *change)
{
  StokerSwitch how = choose_switch (daemon, node, read, change);
  StokerContent old;
  if (how == STOKER_SWITCH_TORN) /* before the reader can ask for a page of the new version */
    stoker_fences_raise (daemon->fences, asked, ESTALE);
  if (!stoker_nodes_begin_switch (daemon->nodes, node->id, &change->found, how, &old))
    return how == STOKER_SWITCH_TORN ? STOKER_CHANGE_TORN : STOKER_CHANGE_RETRY;
  stoker_cache_forget (daemon->cache, &old);

  if (how == STOKER_SWITCH_IF_UNREAD || how == STOKER_SWITCH_APPEND) {
    stoker_notify_attributes (daemon->notifier, node->id);
    return change->found.attr.size < old.size ? STOKER_CHANGE_REFUSE : STOKER_CHANGE_READ_THROUGH;
  }
  stoker_notify_switch_soon (daemon->notifier, node->id, asked->offset + asked->size,
                             how == STOKER_SWITCH_TORN ? 0 : stoker_now () + STOKER_NOTICE_PATIENCE);
  return how == STOKER_SWITCH_TORN ? STOKER_CHANGE_TORN : STOKER_CHANGE_RETRY;
}

StokerChange
stoker_change_judge (StokerDaemon *daemon, const StokerFencedRead *asked, const StokerRead *read)
{
  guint64 id = asked->node;
  StokerChange change = { .verdict = STOKER_CHANGE_REFUSE, .error = -ESTALE };
  StokerContentId wanted = read->file->info.content.id;
  gint64 now = stoker_now ();
  StokerNode node;

  int result = stoker_recheck_locate (daemon, &read->call, id, now, FALSE, now + STOKER_NOTICE_PATIENCE,
                                      &change.found, &change.path);
  if (result < 0 || !stoker_nodes_get (daemon->nodes, id, &node)) {
    change.error = result < 0 ? result : -ESTALE;
  } else if (!stoker_content_equal (node.content.id, wanted)) { /* another thread has dealt with it */
    change.verdict = node.torn ? STOKER_CHANGE_TORN : STOKER_CHANGE_RETRY;
  } else if (stoker_content_equal (stoker_attr_content (&change.found.attr),
                                   wanted)) { /* only its path was old */
    stoker_files_forget (daemon->cache->files, wanted);
    change.verdict = STOKER_CHANGE_RETRY;
  } else {
    change.verdict = make_switch (daemon, &node, read, asked, &change);
  }
  return change;
}
