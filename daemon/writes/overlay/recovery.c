#include "daemon/writes/overlay/recovery.h"

#include "daemon/state/fdstore.h"
#include "daemon/writes/journal/frames.h"
#include "daemon/writes/journal/spans.h"
#include "daemon/writes/overlay/commit.h"
#include "daemon/writes/overlay/data-files.h"
#include "daemon/writes/overlay/ends.h"
#include "daemon/writes/overlay/integrity.h"
#include "daemon/writes/overlay/items.h"
#include "daemon/writes/overlay/notes.h"
#include "daemon/writes/overlay/room.h"
#include "daemon/writes/overlay/schedule.h"
#include "daemon/writes/overlay/steps.h"
#include "daemon/writes/overlay/withhold.h"
#include "lib/base/path.h"

#include <sys/random.h>

typedef struct {
  StokerOverlay *overlay;
  gboolean is_same_boot; /* so even what was not synced is still there */
  GHashTable *written;   /* the nodes that have writers still, in a mount that has outlived its process */
} Recovery;

/* Loading */

typedef struct {
  StokerOverlay *overlay;
  GHashTable *items; /* by ID, each with its first reference */
} Loader;

/* Until it is laid over the source, it has no node. */
static StokerItem *
load_item_locked (const Loader *loader, const StokerItemRecord *record)
{
  StokerItem *item = g_hash_table_lookup (loader->items, GSIZE_TO_POINTER (record->id));
  if (item)
    return item;
  item = stoker_item_new_locked (loader->overlay, record->id, &record->shown);
  item->on_share = record->on_share;
  item->base_size = item->on_share.size;
  item->aside = g_strdup (record->aside);
  item->is_ours = record->is_ours;
  item->covers = record->covers;
  item->has_own_mode = record->has_own_mode;
  item->former_node = record->node;
  item->number = stoker_is_successor () ? record->shown.ino : 0;
  g_hash_table_insert (loader->items, GSIZE_TO_POINTER (record->id), item);
  return item;
}

static void
load_step_locked (const StokerStepRecord *record, const StokerItemRecord *item_record,
                  const StokerItemRecord *victim, void *data)
{
  const Loader *loader = data;
  StokerItem *item = load_item_locked (loader, item_record);
  StokerStep *step = stoker_step_new_locked (loader->overlay, record->id, record->kind, item, record->creds,
                                             g_strdup (record->path));
  stoker_step_restore_locked (loader->overlay, step, record->state, record->seq);
  step->flags = record->flags;
  step->made_at = record->made_at;
  step->was_tried = TRUE;
  step->new_path = g_strdup (record->new_path);
  step->victim = victim ? stoker_item_ref_locked (load_item_locked (loader, victim)) : NULL;
  step->attrs = (StokerAttrChange){ record->which_attrs, record->attrs };
  step->uploaded = record->uploaded;
  step->cut = record->cut;
  step->digest = record->digest;
  step->bytes = g_bytes_ref (record->bytes);
  if (step->kind != STOKER_STEP_XATTR && !S_ISLNK (item->attr.mode) && g_bytes_get_size (step->bytes)
      && !item->acl)
    item->acl = g_bytes_new (g_bytes_get_data (step->bytes, NULL), g_bytes_get_size (step->bytes));
  const GArray *spans = record->spans;
  for (guint i = 0; spans && i < spans->len; i++)
    stoker_spans_put (step->spans, stoker_span_at (spans, i)->from, stoker_span_at (spans, i)->to, step);
}

/* Makes the steps and items of a journal, with no nodes or names. Adds the IDs of ended steps to @ended. */
static void
load_locked (StokerOverlay *overlay, const StokerJournalContent *content, GHashTable *ended)
{
  g_autoptr (GHashTable) by_id = g_hash_table_new (NULL, NULL);
  guint64 last_id = stoker_journal_replay (content, ended, load_step_locked, &(Loader){ overlay, by_id });
  g_autoptr (GList) items = g_hash_table_get_values (by_id);
  for (const GList *link = items; link; link = link->next)
    stoker_item_unref_locked (overlay, link->data);
  overlay->next_id = MAX (MAX (overlay->next_id, content->header.first_id), last_id + 1);
}

/* What can still land */

/* Is the data file as the journal describes it? */
static gboolean
is_as_recorded (const Recovery *recovery, const StokerStep *step, int fd, const struct stat *st)
{
  guint count = step->spans ? step->spans->len : 0;
  guint64 end = step->spans ? (count ? stoker_span_at (step->spans, count - 1)->to : 0) : step->attrs.to.size;
  if (end == 0 || fd < 0 || (guint64)st->st_size < end)
    return end == 0;
  if (step->flags & STOKER_STEP_DURABLE || stoker_is_successor ())
    return TRUE;
  return step->flags & STOKER_STEP_HAS_DIGEST ? stoker_data_step_check_digest (recovery->overlay, step) == 0
                                              : recovery->is_same_boot;
}

static void
take_as_it_stands (StokerStep *step, const struct stat *st)
{
  step->flags &= ~STOKER_STEP_HAS_DIGEST;
  step->attrs.to.mtime = stoker_time_pack (st->st_mtim.tv_sec, st->st_mtim.tv_nsec);
  if (step->kind == STOKER_STEP_PUT)
    step->attrs.to.size = st->st_size;
  else if (step->cut != STOKER_NO_CUT)
    step->attrs.to.size = step->cut;
  for (guint i = 0; step->spans && i < step->spans->len; i++)
    step->attrs.to.size = MAX (step->attrs.to.size, stoker_span_at (step->spans, i)->to);
}

typedef enum { WHOLE, STILL_OPEN, PARTLY_SYNCED, UNFINISHED, LOST, NEVER_WANTED } Condition;

/* Negative if the disk fails, which says nothing of the data. */
static int
assess_locked (const Recovery *recovery, StokerStep *step)
{
  StokerOverlay *overlay = recovery->overlay;
  struct stat st = { 0 };
  guint32 flags = step->flags;
  gboolean is_sealed = stoker_step_is_sealed (step), is_nameless = step->state == STOKER_STEP_NAMELESS;
  stoker_autofd int fd = stoker_staging_open (overlay, step->id, O_RDONLY);
  if ((fd < 0 && fd != -ENOENT) || (fd >= 0 && fstat (fd, &st) != 0))
    return fd < 0 ? fd : -errno;
  stoker_room_charge_locked (overlay, step, st.st_blocks * 512);

  guint64 node = step->item->former_node;
  gboolean is_described = is_sealed || flags & STOKER_STEP_AT_REST;
  gboolean is_open = !is_sealed && g_hash_table_contains (recovery->written, GSIZE_TO_POINTER (node));
  if (is_nameless)
    is_open = stoker_is_successor () && stoker_handles_count (overlay->vfs->handles, node);
  if (!is_described && !stoker_step_is_direct (step))
    take_as_it_stands (step, &st);
  if (is_open || is_nameless)
    return is_open ? STILL_OPEN : step->item->attr.nlink ? UNFINISHED : NEVER_WANTED;
  if (stoker_data_step_has_failed (step))
    return UNFINISHED;
  if (stoker_step_is_direct (step)) /* its upload checks the size */
    return is_described && (flags & STOKER_STEP_DURABLE || recovery->is_same_boot) ? WHOLE
           : flags & STOKER_STEP_WAS_SYNCED                                        ? PARTLY_SYNCED
                                                                                   : UNFINISHED;

  gboolean is_sound = is_as_recorded (recovery, step, fd, &st);
  if (is_sound && fd < 0) /* an empty one */
    fd = stoker_staging_open (overlay, step->id, O_WRONLY | O_CREAT);
  /* A shell closes a copy of the descriptor before its command has written anything. */
  if (step->kind == STOKER_STEP_PUT && !is_sealed && !(flags & STOKER_STEP_STREAM) && !st.st_size)
    step->flags |= STOKER_STEP_CAUTIOUS;
  gboolean is_new_and_empty =
      flags & STOKER_STEP_SYNCED_EMPTY && !st.st_size && !stoker_item_is_on_share (step->item);
  if (is_sound
      && (is_described || is_new_and_empty || step->kind == STOKER_STEP_EDIT || flags & STOKER_STEP_STREAM))
    return WHOLE;
  if (step->kind == STOKER_STEP_PUT && flags & STOKER_STEP_WAS_SYNCED && fd >= 0
      && !(is_described && flags & STOKER_STEP_DURABLE)) {
    take_as_it_stands (step, &st);
    return PARTLY_SYNCED;
  }
  if (is_described || step->kind == STOKER_STEP_EDIT)
    return LOST;
  return st.st_size || step->seq ? UNFINISHED : NEVER_WANTED;
}

/* With it go the steps that build on it: those of its file, up to the next that replaces all of that. */
static int
give_up_with_dependents_locked (StokerOverlay *overlay, StokerStep *step, const char *why)
{
  GList *link = step->in_item.next;
  int result = stoker_schedule_abandon_locked (overlay, step, why);
  for (GList *next; result == 0 && link; link = next) {
    StokerStep *later = link->data;
    next = link->next;
    if (later->kind == STOKER_STEP_PUT || later->kind == STOKER_STEP_REMOVE)
      break;
    result = stoker_schedule_abandon_locked (
        overlay, later, "a change was not made, because the file's data had not been saved");
  }
  return result;
}

/* What was never synced after a loss is given up too: it may be a marker of any name. */
static int
give_up_unsynced_locked (StokerOverlay *overlay, guint64 first_loss)
{
  guint64 last_durable = 0;
  for (const GList *link = overlay->queue.head; link; link = link->next) {
    StokerStep *step = link->data;
    last_durable = step->flags & (STOKER_STEP_DURABLE | STOKER_STEP_WAS_SYNCED) ? step->seq : last_durable;
  }
  int result = 0;
  for (GList *link = overlay->queue.head, *next; result == 0 && link; link = next) {
    StokerStep *step = link->data;
    next = link->next;
    if (step->seq > MAX (first_loss, last_durable) && !(step->flags & STOKER_STEP_LOG)
        && step->item->open_step != step)
      result = stoker_schedule_abandon_locked (overlay, step, "not sent, because a change before it is lost");
  }
  return result;
}

static int
assess_all_locked (const Recovery *recovery)
{
  StokerOverlay *overlay = recovery->overlay;
  g_autoptr (GPtrArray) data_steps = g_ptr_array_new ();
  g_autoptr (GArray) conditions = g_array_new (FALSE, FALSE, sizeof (int));
  const GQueue *queues[] = { &overlay->queue, &overlay->open_steps };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next) {
      StokerStep *step = link->data;
      if (!stoker_step_has_data (step) || (i > 0 && step->seq))
        continue;
      int condition = assess_locked (recovery, step);
      if (condition < 0)
        return condition;
      g_ptr_array_add (data_steps, stoker_step_ref_locked (step));
      g_array_append_val (conditions, condition);
    }

  guint64 first_loss = G_MAXUINT64;
  int result = 0;
  for (guint i = 0; i < data_steps->len; i++) {
    StokerStep *data_step = data_steps->pdata[i];
    Condition condition =
        stoker_step_has_ended (data_step) || result < 0 ? WHOLE : g_array_index (conditions, int, i);
    if (data_step->seq && condition == LOST)
      first_loss = MIN (first_loss, data_step->seq);
    if (condition == PARTLY_SYNCED) {
      data_step->flags |= STOKER_STEP_CAUTIOUS;
      stoker_incident_locked (
          overlay, data_step->creds, data_step->path,
          "was still open at a crash; it is sent as it stood, and replaces nothing; check that it is whole");
      stoker_step_note_loss_locked (overlay, data_step);
    }
    if (condition == STILL_OPEN)
      data_step->item->open_step = data_step;
    else if (condition == NEVER_WANTED)
      stoker_step_end_locked (overlay, data_step);
    else if (condition == UNFINISHED || condition == LOST)
      result = give_up_with_dependents_locked (
          overlay, data_step,
          condition == LOST ? "not sent, because its staged data is not whole"
                            : "not sent, because it was still being written at a crash");
    else if (!stoker_step_has_ended (data_step))
      stoker_step_seal_locked (overlay, data_step);
    stoker_step_unref_locked (overlay, data_step);
  }
  return result < 0 ? result : give_up_unsynced_locked (overlay, first_loss);
}

/* A data file that no step has is deleted if its step has ended, and else kept. */
static int
clear_orphans_locked (StokerOverlay *overlay, const StokerJournalContent *content, GHashTable *ended)
{
  g_autoptr (GHashTable) known = g_hash_table_new (NULL, NULL);
  const GQueue *queues[] = { &overlay->queue, &overlay->open_steps };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next)
      g_hash_table_add (known, GSIZE_TO_POINTER (((StokerStep *)link->data)->id));

  g_autoptr (GArray) ids = stoker_staging_list (overlay);
  for (guint i = 0; i < ids->len; i++) {
    guint64 id = g_array_index (ids, guint64, i);
    g_autofree char *name = stoker_staging_name (id);
    g_autofree char *saved_as = NULL;
    struct stat st = { 0 };
    overlay->next_id = MAX (overlay->next_id, id + 1); /* or a later file could be kept under the same name */
    if (g_hash_table_contains (known, GSIZE_TO_POINTER (id)))
      continue;
    gboolean has_ended = g_hash_table_contains (ended, GSIZE_TO_POINTER (id))
                         || (!content->is_damaged && id < content->header.first_id);
    int result = has_ended ? 0 : stoker_result (fstatat (overlay->dir, name, &st, 0));
    if (result == 0 && st.st_size)
      result = stoker_staging_set_aside_locked (overlay, name, id, "", &saved_as);
    if (result < 0)
      return result;
    if (saved_as)
      stoker_incident_locked (
          overlay, NULL, saved_as,
          "is staged data of which the journal says nothing; copy it to its place, or delete it");
    unlinkat (overlay->dir, name, 0);
  }
  return 0;
}

static int
set_journal_aside_locked (StokerOverlay *overlay)
{
  g_autofree char *saved_as = NULL;
  int result =
      stoker_staging_set_aside_locked (overlay, STOKER_JOURNAL_NAME, overlay->next_id++, "", &saved_as);
  if (result == 0)
    stoker_incident_locked (overlay, NULL, saved_as,
                            "the journal was damaged, and is kept here; what could be read of it is sent, "
                            "and replaces nothing; check the files that were written last");
  /* The steps that were heard of after the damage have been made cautious. */
  for (const GList *link = overlay->queue.head; link; link = link->next)
    if (((StokerStep *)link->data)->flags & STOKER_STEP_CAUTIOUS)
      stoker_step_distrust_locked (overlay, link->data, NULL, NULL);
  return result;
}

static int
recover_locked (StokerOverlay *overlay, const StokerJournalContent *content)
{
  g_autoptr (GHashTable) ended = g_hash_table_new (NULL, NULL), written = g_hash_table_new (NULL, NULL);
  g_autoptr (GPtrArray) writers = stoker_open_files_of_layer (overlay->vfs->handles, STOKER_LAYER_STAGED);
  for (guint i = 0; i < writers->len; i++)
    g_hash_table_add (written, GSIZE_TO_POINTER (((StokerOpenFile *)writers->pdata[i])->node));
  Recovery recovery = { overlay, !g_strcmp0 (content->header.boot_id, stoker_boot_id ()), written };

  load_locked (overlay, content, ended);
  /* IDs name temporary files on a source that other nodes write to as well. */
  guint32 random[1] = { 0 };
  if (overlay->next_id <= 1 && getrandom (random, sizeof random, 0) == sizeof random)
    overlay->next_id = ((guint64)(random[0] >> 3) + 1) << 32;
  int result = content->is_damaged ? set_journal_aside_locked (overlay) : 0;
  if (result == 0)
    result = clear_orphans_locked (overlay, content, ended);
  if (result == 0)
    result = assess_all_locked (&recovery);
  if (result < 0)
    return result;

  for (const GList *link = overlay->queue.head; link; link = link->next)
    ((StokerStep *)link->data)->item->is_lost = FALSE; /* what is left of a file is laid out anew */
  overlay->last_destructive_seq = overlay->last_seq;
  overlay->files_made++;
  overlay->set_aside = stoker_staging_set_aside_bytes (overlay);
  if (content->has_header || content->is_damaged)
    stoker_commit_rewrite_locked (overlay);
  if (overlay->vfs->options->writes != STOKER_WRITES_COLLECTIVE)
    stoker_schedule_flush_alone_locked (overlay, FALSE);
  return 0;
}

gboolean
stoker_overlay_recover (StokerOverlay *overlay, GError **error)
{
  g_auto (StokerJournalContent) content = { 0 };
  g_autofree char *path = stoker_path_join (overlay->cache_dir, STOKER_STAGING_DIR);
  int result = stoker_journal_read (overlay->dir, &content);
  STOKER_LOCK_GUARD (&overlay->lock);
  stoker_notes_load_locked (overlay);
  if (result == 0)
    result = recover_locked (overlay, &content);
  overlay->is_ready = !overlay->queue.length && !overlay->open_steps.length && !stoker_is_successor ();
  return result == 0 || stoker_fail_errno (error, path, "cannot recover the unflushed writes", result);
}
