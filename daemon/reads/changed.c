#include "daemon/reads/changed.h"

#include "daemon/reads/backing.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/notify.h"
#include "lib/base/hash.h"

/* From the weakest evidence to the strongest, which compare_samples() relies on. */
typedef enum { NO_SAMPLE, SAMPLE_DIFFERS, SAMPLE_MATCHES, SAMPLE_MATCHES_ON_TEXT } Comparison;

static Comparison
compare_sample (StokerVfs *vfs, const StokerSample *sample, const StokerRead *read,
                const StokerResolution *change)
{
  if (!sample->size)
    return NO_SAMPLE;
  g_autoptr (StokerBuffer) buffer = NULL;
  gssize got = stoker_cache_read_through (vfs->cache, &read->call, change->path, change->backing,
                                          &change->found.attr, sample->offset, sample->size, &buffer);
  if (got != sample->size || stoker_hash (buffer + sample->offset % STOKER_BLOCK, got, 0) != sample->hash)
    return SAMPLE_DIFFERS;
  for (const guint8 *byte = buffer + sample->offset % STOKER_BLOCK; got-- > 0; byte++)
    if (*byte < '\a')
      return SAMPLE_MATCHES;
  return SAMPLE_MATCHES_ON_TEXT;
}

/* Are the first and the last bytes that the kernel was given still the same on the source? */
static Comparison
compare_samples (StokerVfs *vfs, const StokerNode *node, const StokerRead *read,
                 const StokerResolution *change)
{
  g_autoptr (StokerFile) file = stoker_files_find (stoker_cache_files (vfs->cache), node->content.id);
  StokerSample first = { 0 }, last = { 0 };
  if (file) {
    STOKER_LOCK_GUARD (&file->lock);
    first = file->first_served;
    last = file->last_served;
  }
  Comparison of_first = compare_sample (vfs, &first, read, change);
  Comparison of_last = compare_sample (vfs, &last, read, change);
  return MIN (of_first, of_last);
}

static StokerSwitch
choose_switch (StokerVfs *vfs, const StokerNode *node, const StokerRead *read, const StokerResolution *change)
{
  const StokerAttr *now = &change->found.attr;
  if (!node->has_pages && !node->switching)
    return STOKER_SWITCH_IF_UNREAD;
  /* Text grows at its end alone. A binary format also rewrites its header or its index. */
  if (now->size > node->content.size
      && (node->klass == STOKER_CLASS_LOG
          || compare_samples (vfs, node, read, change) == SAMPLE_MATCHES_ON_TEXT))
    return STOKER_SWITCH_APPEND;

  /* The share would go on with the new bytes. A reader at the start of a small file has had nothing yet. */
  if (stoker_recheck_is_strict (vfs, change->path)
      || (read->offset == 0 && node->content.size <= STOKER_CHUNK_SIZE))
    return STOKER_SWITCH_INVALIDATE;
  /* chmod, chown and link change the ctime alone. */
  gboolean looks_unwritten = now->size == node->content.size && stoker_mtime_hash (now) == node->mtime_hash;
  return looks_unwritten && compare_samples (vfs, node, read, change) != SAMPLE_DIFFERS
             ? STOKER_SWITCH_INVALIDATE
             : STOKER_SWITCH_TORN;
}

static StokerReadAction
make_switch (StokerVfs *vfs, const StokerNode *node, const StokerRead *read, const StokerReaderRange *asked,
             const StokerResolution *change)
{
  StokerSwitch how = choose_switch (vfs, node, read, change);
  StokerContent old;
  if (how == STOKER_SWITCH_TORN) /* before the reader can ask for a page of the new version */
    stoker_sticky_errors_set (vfs->sticky_errors, asked, ESTALE);
  if (!stoker_nodes_begin_switch (vfs->nodes, node->id, &change->found, how, &old))
    return how == STOKER_SWITCH_TORN ? STOKER_ACTION_TORN : STOKER_ACTION_RETRY;
  stoker_cache_forget (vfs->cache, &old);

  /* At once, so that the next read() asks for them, and with that waits until the old pages have gone. */
  stoker_notify_attributes (vfs->notifier, node->id);
  if (how == STOKER_SWITCH_IF_UNREAD || how == STOKER_SWITCH_APPEND)
    return change->found.attr.size < old.size ? STOKER_ACTION_REFUSE : STOKER_ACTION_READ_THROUGH;
  stoker_notify_switch_soon (vfs->notifier, node->id, asked->offset + asked->size,
                             how == STOKER_SWITCH_TORN ? 0 : stoker_now () + STOKER_NOTICE_TIMEOUT);
  return how == STOKER_SWITCH_TORN ? STOKER_ACTION_TORN : STOKER_ACTION_RETRY;
}

StokerResolution
stoker_changed_resolve (StokerVfs *vfs, const StokerReaderRange *asked, const StokerRead *read)
{
  StokerResolution change = { .action = STOKER_ACTION_REFUSE, .error = -ESTALE };
  gint64 now = stoker_now ();
  StokerNode node;

  change.backing = stoker_backing_find (vfs, asked->node);
  int result = change.backing ? stoker_recheck_backing (vfs, &read->call, asked->node, change.backing, TRUE,
                                                        &change.found)
                              : -ESTALE;
  if (result == 0) {
    change.path = g_strdup (read->file->info.path);
    stoker_nodes_match (vfs->nodes, asked->node, &change.found); /* knows its bytes under a new path */
  } else if (result == -ESTALE) {
    g_clear_pointer (&change.backing, stoker_source_file_unref);
    result = stoker_recheck_locate (vfs, &read->call, asked->node, now, FALSE, now + STOKER_NOTICE_TIMEOUT,
                                    &change.found, &change.path);
  }
  if (result < 0 || !stoker_nodes_get (vfs->nodes, asked->node, &node)) {
    change.error = result < 0 ? result : -ESTALE;
  } else if (node.layer != STOKER_LAYER_SOURCE) {
    change.action = STOKER_ACTION_RETRY;
  } else if (node.torn) {
    change.action = STOKER_ACTION_TORN;
  } else if (stoker_content_equal (stoker_attr_content (&change.found.attr), node.content.id)) {
    /* Another thread has dealt with it, or only the file's path was old. */
    if (stoker_content_equal (node.content.id, read->file->info.content.id))
      stoker_files_forget (stoker_cache_files (vfs->cache), node.content.id);
    change.action = STOKER_ACTION_RETRY;
  } else if (node.switching && !node.has_pages && change.found.attr.size >= node.content.size) {
    change.action = STOKER_ACTION_READ_THROUGH; /* all that the kernel has is being dropped */
  } else {
    change.action = make_switch (vfs, &node, read, asked, &change);
  }
  return change;
}
