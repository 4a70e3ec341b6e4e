/* Takes up the journal of an earlier process, and decides what of it can still land. */
#include "daemon/state/fdstore.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/room.h"
#include "lib/base/path.h"

#include <sys/random.h>

typedef struct {
  StokerStage *stage;
  gboolean is_same_boot; /* so even what was not synced is still there */
  GHashTable *written;   /* the nodes that have writers still, in a mount that has outlived its process */
} Recovery;

/* Is the data file as the journal describes it? */
static gboolean
is_as_recorded (const Recovery *recovery, const StokerStep *layer, int fd, const struct stat *st)
{
  guint count = layer->spans ? layer->spans->len : 0;
  guint64 end =
      layer->spans ? (count ? stoker_span_at (layer->spans, count - 1)->to : 0) : layer->attrs.to.size;
  if (end == 0 || fd < 0 || (guint64)st->st_size < end)
    return end == 0;
  if (layer->flags & STOKER_STEP_DURABLE || stoker_is_successor ())
    return TRUE;
  return layer->flags & STOKER_STEP_HAS_DIGEST ? stoker_layer_check_digest (recovery->stage, layer) == 0
                                               : recovery->is_same_boot;
}

static void
take_as_it_stands (StokerStep *layer, const struct stat *st)
{
  layer->flags &= ~STOKER_STEP_HAS_DIGEST;
  layer->attrs.to.mtime = stoker_time_pack (st->st_mtim.tv_sec, st->st_mtim.tv_nsec);
  if (layer->kind == STOKER_STEP_PUT)
    layer->attrs.to.size = st->st_size;
  else if (layer->cut != STOKER_NO_CUT)
    layer->attrs.to.size = layer->cut;
  for (guint i = 0; layer->spans && i < layer->spans->len; i++)
    layer->attrs.to.size = MAX (layer->attrs.to.size, stoker_span_at (layer->spans, i)->to);
}

typedef enum { WHOLE, STILL_OPEN, PARTLY_SYNCED, UNFINISHED, LOST, NEVER_WANTED } Verdict;

/* Negative if the disk fails, which says nothing of the data. */
static int
judge_locked (const Recovery *recovery, StokerStep *layer)
{
  StokerStage *stage = recovery->stage;
  struct stat st = { 0 };
  guint32 flags = layer->flags;
  gboolean is_sealed = stoker_step_is_sealed (layer), is_nameless = layer->state == STOKER_STEP_NAMELESS;
  stoker_autofd int fd = stoker_staging_open (stage, layer->id, O_RDONLY);
  if ((fd < 0 && fd != -ENOENT) || (fd >= 0 && fstat (fd, &st) != 0))
    return fd < 0 ? fd : -errno;
  stoker_room_charge_locked (stage, layer, st.st_blocks * 512);

  guint64 node = layer->item->former_node;
  gboolean is_described = is_sealed || flags & STOKER_STEP_AT_REST;
  gboolean is_open = !is_sealed && g_hash_table_contains (recovery->written, GSIZE_TO_POINTER (node));
  if (is_nameless)
    is_open = stoker_is_successor () && stoker_handles_count (stage->vfs->handles, node);
  if (!is_described && !stoker_step_is_direct (layer))
    take_as_it_stands (layer, &st);
  if (is_open || is_nameless)
    return is_open ? STILL_OPEN : layer->item->attr.nlink ? UNFINISHED : NEVER_WANTED;
  if (stoker_layer_has_failed (layer))
    return UNFINISHED;
  if (stoker_step_is_direct (layer)) /* its upload checks the size */
    return is_described && (flags & STOKER_STEP_DURABLE || recovery->is_same_boot) ? WHOLE
           : flags & STOKER_STEP_WAS_SYNCED                                        ? PARTLY_SYNCED
                                                                                   : UNFINISHED;

  gboolean is_sound = is_as_recorded (recovery, layer, fd, &st);
  if (is_sound && fd < 0) /* an empty one */
    fd = stoker_staging_open (stage, layer->id, O_WRONLY | O_CREAT);
  /* A shell closes a copy of the descriptor before its command has written anything. */
  if (layer->kind == STOKER_STEP_PUT && !is_sealed && !(flags & STOKER_STEP_STREAM) && !st.st_size)
    layer->flags |= STOKER_STEP_CAUTIOUS;
  gboolean is_new_and_empty =
      flags & STOKER_STEP_SYNCED_EMPTY && !st.st_size && !stoker_item_is_on_share (layer->item);
  if (is_sound
      && (is_described || is_new_and_empty || layer->kind == STOKER_STEP_EDIT || flags & STOKER_STEP_STREAM))
    return WHOLE;
  if (layer->kind == STOKER_STEP_PUT && flags & STOKER_STEP_WAS_SYNCED && fd >= 0
      && !(is_described && flags & STOKER_STEP_DURABLE)) {
    take_as_it_stands (layer, &st);
    return PARTLY_SYNCED;
  }
  if (is_described || layer->kind == STOKER_STEP_EDIT)
    return LOST;
  return st.st_size || layer->rank ? UNFINISHED : NEVER_WANTED;
}

static int
give_up_locked (StokerStage *stage, StokerStep *step, const char *why)
{
  if (stoker_step_has_upload (step))
    g_ptr_array_add (stage->litter, stoker_step_ref_locked (step));
  return stoker_step_set_aside_locked (stage, step, why);
}

/* With it go the steps that build on it: those of its file, up to the next that replaces all of that. */
static int
give_up_with_sequel_locked (StokerStage *stage, StokerStep *step, const char *why)
{
  GList *link = step->in_item.next;
  int result = give_up_locked (stage, step, why);
  for (GList *next; result == 0 && link; link = next) {
    StokerStep *later = link->data;
    next = link->next;
    if (later->kind == STOKER_STEP_PUT || later->kind == STOKER_STEP_REMOVE)
      break;
    result =
        give_up_locked (stage, later, "a change was not made, because the file's data had not been saved");
  }
  return result;
}

/* What was never synced after a loss is given up too: it may be a marker of any name. */
static int
doubt_the_rest_locked (StokerStage *stage, guint64 first_loss)
{
  guint64 last_durable = 0;
  for (const GList *link = stage->queue.head; link; link = link->next) {
    StokerStep *step = link->data;
    last_durable = step->flags & (STOKER_STEP_DURABLE | STOKER_STEP_WAS_SYNCED) ? step->rank : last_durable;
  }
  int result = 0;
  for (GList *link = stage->queue.head, *next; result == 0 && link; link = next) {
    StokerStep *step = link->data;
    next = link->next;
    if (step->rank > MAX (first_loss, last_durable) && !(step->flags & STOKER_STEP_LOG)
        && step->item->open_layer != step)
      result = give_up_locked (stage, step, "not sent, because a change before it is lost");
  }
  return result;
}

static int
judge_all_locked (const Recovery *recovery)
{
  StokerStage *stage = recovery->stage;
  g_autoptr (GPtrArray) layers = g_ptr_array_new ();
  g_autoptr (GArray) verdicts = g_array_new (FALSE, FALSE, sizeof (int));
  const GQueue *queues[] = { &stage->queue, &stage->open_layers };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next) {
      StokerStep *step = link->data;
      if (!stoker_step_is_layer (step) || (i > 0 && step->rank))
        continue;
      int verdict = judge_locked (recovery, step);
      if (verdict < 0)
        return verdict;
      g_ptr_array_add (layers, stoker_step_ref_locked (step));
      g_array_append_val (verdicts, verdict);
    }

  guint64 first_loss = G_MAXUINT64;
  int result = 0;
  for (guint i = 0; i < layers->len; i++) {
    StokerStep *layer = layers->pdata[i];
    Verdict verdict = stoker_step_has_ended (layer) || result < 0 ? WHOLE : g_array_index (verdicts, int, i);
    if (layer->rank && verdict == LOST)
      first_loss = MIN (first_loss, layer->rank);
    if (verdict == PARTLY_SYNCED) {
      layer->flags |= STOKER_STEP_CAUTIOUS;
      stoker_stage_incident_locked (
          stage, layer->creds, layer->path,
          "was still open at a crash; it is sent as it stood, and replaces nothing; check that it is whole");
      stoker_stage_note_loss_locked (stage, layer);
    }
    if (verdict == STILL_OPEN)
      layer->item->open_layer = layer;
    else if (verdict == NEVER_WANTED)
      stoker_step_end_locked (stage, layer);
    else if (verdict == UNFINISHED || verdict == LOST)
      result = give_up_with_sequel_locked (stage, layer,
                                           verdict == LOST
                                               ? "not sent, because its staged data is not whole"
                                               : "not sent, because it was still being written at a crash");
    else if (!stoker_step_has_ended (layer))
      stoker_step_seal_locked (stage, layer);
    stoker_step_unref_locked (stage, layer);
  }
  return result < 0 ? result : doubt_the_rest_locked (stage, first_loss);
}

/* A data file that no step has is deleted if its step has ended, and else kept. */
static int
clear_orphans_locked (StokerStage *stage, const StokerJournalContent *content, GHashTable *ended)
{
  g_autoptr (GHashTable) known = g_hash_table_new (NULL, NULL);
  const GQueue *queues[] = { &stage->queue, &stage->open_layers };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next)
      g_hash_table_add (known, GSIZE_TO_POINTER (((StokerStep *)link->data)->id));

  g_autoptr (GArray) ids = stoker_staging_list (stage);
  for (guint i = 0; i < ids->len; i++) {
    guint64 id = g_array_index (ids, guint64, i);
    g_autofree char *name = stoker_staging_name (id);
    g_autofree char *kept_as = NULL;
    struct stat st = { 0 };
    stage->next_id = MAX (stage->next_id, id + 1); /* or a later file could be kept under the same name */
    if (g_hash_table_contains (known, GSIZE_TO_POINTER (id)))
      continue;
    gboolean has_ended = g_hash_table_contains (ended, GSIZE_TO_POINTER (id))
                         || (!content->is_damaged && id < content->header.first_id);
    int result = has_ended ? 0 : stoker_result (fstatat (stage->dir, name, &st, 0));
    if (result == 0 && st.st_size)
      result = stoker_staging_keep_locked (stage, name, id, "", &kept_as);
    if (result < 0)
      return result;
    if (kept_as)
      stoker_stage_incident_locked (
          stage, NULL, kept_as,
          "is staged data of which the journal says nothing; copy it to its place, or delete it");
    unlinkat (stage->dir, name, 0);
  }
  return 0;
}

static int
keep_damaged_journal_locked (StokerStage *stage)
{
  g_autofree char *kept_as = NULL;
  int result = stoker_staging_keep_locked (stage, STOKER_JOURNAL_NAME, stage->next_id++, "", &kept_as);
  if (result == 0)
    stoker_stage_incident_locked (
        stage, NULL, kept_as,
        "the journal was damaged, and is kept here; what could be read of it is sent, "
        "and replaces nothing; check the files that were written last");
  /* The steps that were heard of after the damage have been made cautious. */
  for (const GList *link = stage->queue.head; link; link = link->next)
    if (((StokerStep *)link->data)->flags & STOKER_STEP_CAUTIOUS)
      stoker_step_distrust_locked (stage, link->data, NULL, NULL);
  return result;
}

static int
recover_locked (StokerStage *stage, const StokerJournalContent *content)
{
  g_autoptr (GHashTable) ended = g_hash_table_new (NULL, NULL), written = g_hash_table_new (NULL, NULL);
  g_autoptr (GPtrArray) writers = stoker_open_files_of_layer (stage->vfs->handles, STOKER_LAYER_STAGED);
  for (guint i = 0; i < writers->len; i++)
    g_hash_table_add (written, GSIZE_TO_POINTER (((StokerOpenFile *)writers->pdata[i])->node));
  Recovery recovery = { stage, !g_strcmp0 (content->header.boot_id, stoker_boot_id ()), written };

  stoker_stage_load_locked (stage, content, ended);
  /* IDs name temporary files on a source that other nodes write to as well. */
  guint32 random[1] = { 0 };
  if (stage->next_id <= 1 && getrandom (random, sizeof random, 0) == sizeof random)
    stage->next_id = ((guint64)(random[0] >> 3) + 1) << 32;
  int result = content->is_damaged ? keep_damaged_journal_locked (stage) : 0;
  if (result == 0)
    result = clear_orphans_locked (stage, content, ended);
  if (result == 0)
    result = judge_all_locked (&recovery);
  if (result < 0)
    return result;

  for (const GList *link = stage->queue.head; link; link = link->next)
    ((StokerStep *)link->data)->item->is_lost = FALSE; /* what is left of a file is laid out anew */
  stage->last_destructive_rank = stage->last_rank;
  stage->files_made++;
  stage->kept = stoker_staging_kept_bytes (stage);
  if (content->has_header || content->is_damaged)
    stoker_stage_rewrite_locked (stage);
  if (stage->vfs->options->writes != STOKER_WRITES_COLLECTIVE)
    stoker_stage_flush_alone_locked (stage, FALSE);
  return 0;
}

gboolean
stoker_stage_recover (StokerStage *stage, GError **error)
{
  g_auto (StokerJournalContent) content = { 0 };
  g_autofree char *path = stoker_path_join (stage->cache_dir, STOKER_STAGING_DIR);
  int result = stoker_journal_read (stage->dir, &content);
  STOKER_LOCK_GUARD (&stage->lock);
  stoker_notes_load_locked (stage);
  if (result == 0)
    result = recover_locked (stage, &content);
  stage->is_ready = !stage->queue.length && !stage->open_layers.length && !stoker_is_successor ();
  return result == 0 || stoker_fail_errno (error, path, "cannot recover the unflushed writes", result);
}
