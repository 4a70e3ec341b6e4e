/* Steps and items in the journal. A frame has the whole state of those that a change has touched, so the last
 * word on each counts, and a rewrite is the same as touching all. */
#include "daemon/state/fdstore.h"
#include "daemon/writes/overlay/room.h"

#define ATTR_TYPE "(ttttttuuuuqq)"
#define ITEM_TYPE "(ttu" ATTR_TYPE ATTR_TYPE "ay)"
#define STEP_TYPE "(ttuuxauayayttu" ATTR_TYPE ATTR_TYPE "ttay)"
#define FRAME_TYPE "(a" ITEM_TYPE "a" STEP_TYPE "atat)"

enum { ITEM_IS_OURS = 1, ITEM_COVERS = 2, ITEM_HAS_OWN_MODE = 4 };

/* Writing */

/* A tuple of numbers is laid out like a struct, and to make one from its members takes far longer. */
static GVariant *
pack_attr (const StokerAttr *a)
{
  typedef struct {
    guint64 wide[6];
    guint32 narrow[4];
    guint16 mode, device;
    guint32 padding;
  } Packed;
  Packed packed = { { a->ino, a->size, a->blocks, a->atime, a->mtime, a->ctime },
                    { a->nlink, a->uid, a->gid, a->incarnation },
                    a->mode,
                    a->device,
                    0 };
  void *copy = g_memdup2 (&packed, sizeof packed);
  return g_variant_new_from_data (G_VARIANT_TYPE (ATTR_TYPE), copy, sizeof packed, TRUE, g_free, copy);
}

static GVariant *
pack_array (const char *type, const void *elements, gsize count, gsize size)
{
  return g_variant_new_fixed_array (G_VARIANT_TYPE (type), elements, count, size);
}

/* GLib works a type's layout out anew whenever the last value of that type has gone. */
static void
hold_types (void)
{
  static GVariant *held;
  if (!held)
    held = g_variant_ref_sink (
        g_variant_new_from_data (G_VARIANT_TYPE (FRAME_TYPE), NULL, 0, FALSE, NULL, NULL));
}

static GVariant *
pack_item (const StokerItem *item)
{
  guint32 flags =
      item->is_ours * ITEM_IS_OURS | item->covers * ITEM_COVERS | item->has_own_mode * ITEM_HAS_OWN_MODE;
  StokerAttr shown = item->attr;
  shown.ino = item->number;
  return g_variant_new ("(ttu@" ATTR_TYPE "@" ATTR_TYPE "^ay)", item->id,
                        item->node ? item->node : item->former_node, flags, pack_attr (&shown),
                        pack_attr (&item->on_share), item->aside ? item->aside : "");
}

/* The user, the group and the other groups; nothing for the daemon's own. */
static GVariant *
pack_creds (const StokerCreds *creds)
{
  g_autoptr (GArray) ids = g_array_new (FALSE, FALSE, sizeof (guint32));
  if (creds) {
    g_array_append_vals (ids, (const guint32[]){ creds->uid, creds->gid }, 2);
    g_array_append_vals (ids, creds->groups, creds->group_count);
  }
  return pack_array ("u", ids->data, ids->len, sizeof (guint32));
}

static GVariant *
pack_step (const StokerStep *step)
{
  gsize size = 0;
  const void *bytes = step->bytes ? g_bytes_get_data (step->bytes, &size) : NULL;
  guint32 flags = step->flags | stoker_state_to_flags (step->state, step->rank != 0);
  return g_variant_new (
      "(ttuux@au^ay^ayttu@" ATTR_TYPE "@" ATTR_TYPE "tt@ay)", step->id, step->rank, step->kind, flags,
      step->made_at, pack_creds (step->creds), step->path, step->new_path ? step->new_path : "",
      step->item->id, step->victim ? step->victim->id : 0, step->attrs.which, pack_attr (&step->attrs.to),
      pack_attr (&step->uploaded), step->cut, step->digest, pack_array ("y", bytes, size, 1));
}

static GBytes *
pack_frame (StokerItem *const *items, guint item_count, StokerStep *const *steps, guint step_count,
            const GArray *ranges)
{
  GVariantBuilder packed_items, packed_steps;
  hold_types ();
  g_autoptr (GArray) ended = g_array_new (FALSE, FALSE, sizeof (guint64));
  g_variant_builder_init (&packed_items, G_VARIANT_TYPE ("a" ITEM_TYPE));
  g_variant_builder_init (&packed_steps, G_VARIANT_TYPE ("a" STEP_TYPE));
  for (guint i = 0; i < item_count; i++)
    g_variant_builder_add_value (&packed_items, pack_item (items[i]));
  for (guint i = 0; i < step_count; i++)
    if (stoker_step_has_ended (steps[i]))
      g_array_append_val (ended, steps[i]->id);
    else
      g_variant_builder_add_value (&packed_steps, pack_step (steps[i]));

  GVariant *parts[] = { g_variant_builder_end (&packed_items), g_variant_builder_end (&packed_steps),
                        pack_array ("t", ranges->data, ranges->len, sizeof (guint64)),
                        pack_array ("t", ended->data, ended->len, sizeof (guint64)) };
  g_autoptr (GVariant) frame = g_variant_ref_sink (g_variant_new_tuple (parts, G_N_ELEMENTS (parts)));
  return g_variant_get_data_as_bytes (frame);
}

static void
add_range (GArray *ranges, const StokerStep *layer, guint64 from, guint64 to)
{
  g_array_append_vals (ranges, (const guint64[]){ layer->id, from, to }, 3);
}

void
stoker_touch_range_locked (StokerStage *stage, const StokerStep *layer, guint64 from, guint64 to)
{
  add_range (stage->new_ranges, layer, from, to);
}

void
stoker_touch_item_locked (StokerStage *stage, StokerItem *item)
{
  if (!item || item->is_touched)
    return;
  item->is_touched = TRUE;
  g_ptr_array_add (stage->touched_items, stoker_item_ref_locked (item));
}

void
stoker_touch_step_locked (StokerStage *stage, StokerStep *step)
{
  if (!step->is_touched)
    g_ptr_array_add (stage->touched_steps, stoker_step_ref_locked (step));
  step->is_touched = TRUE;
}

static void
untouch_all_locked (StokerStage *stage)
{
  for (guint i = 0; i < stage->touched_steps->len; i++) {
    StokerStep *step = stage->touched_steps->pdata[i];
    step->is_touched = FALSE;
    stoker_step_unref_locked (stage, step);
  }
  for (guint i = 0; i < stage->touched_items->len; i++) {
    StokerItem *item = stage->touched_items->pdata[i];
    item->is_touched = FALSE;
    stoker_item_unref_locked (stage, item);
  }
  g_ptr_array_set_size (stage->touched_steps, 0);
  g_ptr_array_set_size (stage->touched_items, 0);
  g_array_set_size (stage->new_ranges, 0);
}

static void
add_whole_step (GPtrArray *frames, StokerStep *step)
{
  g_autoptr (GArray) ranges = g_array_new (FALSE, FALSE, sizeof (guint64));
  for (guint i = 0; step->spans && i < step->spans->len; i++)
    add_range (ranges, step, stoker_span_at (step->spans, i)->from, stoker_span_at (step->spans, i)->to);
  StokerItem *items[] = { step->item, step->victim };
  g_ptr_array_add (frames, pack_frame (items, step->victim ? 2 : 1, &step, 1, ranges));
}

static int
note_result_locked (StokerStage *stage, int result)
{
  if (result < 0) {
    g_autofree char *path =
        g_build_filename (stage->cache_dir, STOKER_STAGING_DIR, STOKER_JOURNAL_NAME, NULL);
    stoker_stage_set_error_locked (stage, path, result);
  }
  return result;
}

static int
rewrite_locked (StokerStage *stage, gboolean lets_go)
{
  g_autoptr (GPtrArray) frames = g_ptr_array_new_with_free_func ((GDestroyNotify)g_bytes_unref);
  int result = stoker_staging_repair_dir_locked (stage);
  for (const GList *link = stage->queue.head; link; link = link->next)
    add_whole_step (frames, link->data);
  for (const GList *link = stage->open_layers.head; link; link = link->next)
    if (!((StokerStep *)link->data)->rank)
      add_whole_step (frames, link->data);

  const StokerSource *source = stage->vfs->cache->source;
  StokerJournalHeader header = { stoker_source_fingerprint (source), stage->next_id,
                                 stoker_source_places (source)->source, (char *)stoker_boot_id () };
  untouch_all_locked (stage);
  stage->is_behind = FALSE;
  if (result == 0)
    result = stoker_journal_rewrite (&stage->journal, &header, frames, lets_go ? &stage->lock : NULL);
  /* With no journal and no steps, there is nothing to catch up with. */
  stage->is_behind |= result < 0 && (stage->journal.file || stage->queue.length || stage->open_layers.length);
  stage->journal_lacks_room = stage->is_behind && stoker_disk_result (result) == STOKER_DISK_FULL;
  stage->rewritten_size = stage->journal.size;
  return note_result_locked (stage, result);
}

int
stoker_stage_rewrite_locked (StokerStage *stage)
{
  return rewrite_locked (stage, FALSE);
}

static void
await_renewal_locked (StokerStage *stage)
{
  while (stage->is_renewing)
    pthread_cond_wait (&stage->changed, &stage->lock);
}

int
stoker_stage_renew_journal_locked (StokerStage *stage)
{
  int result = stage->is_renewing ? 0 : stoker_stage_commit_locked (stage);
  if (stage->is_renewing || result < 0)
    return result;
  /* Nothing can be appended to one that is behind, so everybody has to wait. */
  stage->is_renewing = TRUE;
  result = rewrite_locked (stage, !stage->is_behind);
  stage->is_renewing = FALSE;
  pthread_cond_broadcast (&stage->changed);
  return result;
}

int
stoker_stage_begin_journal_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call)
{
  if (stage->journal.file || stage->is_behind || stage->is_closed)
    return 0;
  if (!call) {
    change->request.extra_time = STOKER_FOREVER; /* it waits for this node's disk alone */
    return -EAGAIN;
  }
  await_renewal_locked (stage);
  return stage->journal.file || stage->is_closed
             ? 0
             : stoker_disk_result (stoker_stage_renew_journal_locked (stage));
}

int
stoker_stage_prepare_locked (StokerStage *stage)
{
  int result = stage->is_behind || !stage->journal.file ? stoker_stage_rewrite_locked (stage) : 0;
  guint64 headroom = CLAMP (stage->vfs->cache->settings.disk_limit / 128, 16 * STOKER_KIB, STOKER_MIB);
  return result < 0 ? result : note_result_locked (stage, stoker_journal_reserve (&stage->journal, headroom));
}

int
stoker_stage_commit_locked (StokerStage *stage)
{
  if (!stage->touched_steps->len && !stage->touched_items->len && !stage->new_ranges->len)
    return 0;
  if (stage->is_behind || !stage->journal.file)
    return stoker_stage_rewrite_locked (stage);
  for (guint i = 0; i < stage->touched_steps->len; i++) {
    const StokerStep *step = stage->touched_steps->pdata[i];
    stoker_touch_item_locked (stage, step->item);
    stoker_touch_item_locked (stage, step->victim);
  }
  g_autoptr (GBytes) frame =
      pack_frame ((StokerItem **)stage->touched_items->pdata, stage->touched_items->len,
                  (StokerStep **)stage->touched_steps->pdata, stage->touched_steps->len, stage->new_ranges);
  if (note_result_locked (stage, stoker_journal_append (&stage->journal, frame)) < 0)
    return stoker_stage_rewrite_locked (stage);
  untouch_all_locked (stage);
  return 0;
}

int
stoker_stage_sync_journal_locked (StokerStage *stage)
{
  await_renewal_locked (stage);
  int result = stoker_stage_commit_locked (stage);
  if (stage->is_behind)
    return result < 0 ? result : stoker_stage_rewrite_locked (stage);
  g_autoptr (StokerDescriptor) file = stage->journal.file;
  if (!file)
    return 0;
  stoker_descriptor_ref (file);
  if (note_result_locked (stage, stoker_journal_mark (&stage->journal)) < 0)
    return stoker_stage_rewrite_locked (stage);
  pthread_mutex_unlock (&stage->lock);
  result = stoker_result (fdatasync (file->fd));
  pthread_mutex_lock (&stage->lock);
  /* The kernel has forgotten which pages failed, so to sync again would prove nothing. */
  return note_result_locked (stage, result) < 0 ? stoker_stage_rewrite_locked (stage)
                                                : stoker_staging_repair_journal_locked (stage);
}

/* Reading */

typedef struct {
  GHashTable *items, *steps; /* ID -> GVariant, the latest */
  GHashTable *ranges;        /* step ID -> GArray of StokerSpan */
  GHashTable *doubted;       /* IDs of the steps that were heard of after some damage */
  GHashTable *ended;
  guint64 last_id;
} Words;

static void
hear_all (Words *words, GHashTable *table, GVariant *array, gboolean doubts)
{
  for (gsize i = 0; i < g_variant_n_children (array); i++) {
    GVariant *value = g_variant_get_child_value (array, i);
    guint64 id = 0;
    g_variant_get_child (value, 0, "t", &id);
    g_hash_table_insert (table, GSIZE_TO_POINTER (id), value);
    if (doubts)
      g_hash_table_add (words->doubted, GSIZE_TO_POINTER (id));
    words->last_id = MAX (words->last_id, id);
  }
}

static void
hear_frame (Words *words, GBytes *bytes, gboolean doubts)
{
  g_autoptr (GVariant) frame =
      g_variant_ref_sink (g_variant_new_from_bytes (G_VARIANT_TYPE (FRAME_TYPE), bytes, FALSE));
  g_autoptr (GVariant) items = g_variant_get_child_value (frame, 0),
                       steps = g_variant_get_child_value (frame, 1);
  g_autoptr (GVariant) ranges = g_variant_get_child_value (frame, 2),
                       ended = g_variant_get_child_value (frame, 3);
  hear_all (words, words->items, items, FALSE);
  hear_all (words, words->steps, steps, doubts);

  gsize count = 0;
  const guint64 *numbers = g_variant_get_fixed_array (ranges, &count, sizeof (guint64));
  for (gsize i = 0; i + 3 <= count; i += 3) {
    GArray *spans = g_hash_table_lookup (words->ranges, GSIZE_TO_POINTER (numbers[i]));
    if (!spans)
      g_hash_table_insert (words->ranges, GSIZE_TO_POINTER (numbers[i]), spans = stoker_spans_new ());
    stoker_spans_put (spans, numbers[i + 1], numbers[i + 2], words);
  }
  numbers = g_variant_get_fixed_array (ended, &count, sizeof (guint64));
  for (gsize i = 0; i < count; i++) {
    g_hash_table_remove (words->steps, GSIZE_TO_POINTER (numbers[i]));
    g_hash_table_remove (words->ranges, GSIZE_TO_POINTER (numbers[i]));
    g_hash_table_add (words->ended, GSIZE_TO_POINTER (numbers[i]));
    words->last_id = MAX (words->last_id, numbers[i]);
  }
}

static Words
hear (const StokerJournalContent *content, GHashTable *ended)
{
  Words words = { g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)g_variant_unref),
                  g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)g_variant_unref),
                  g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)g_array_unref),
                  g_hash_table_new (NULL, NULL),
                  g_hash_table_ref (ended),
                  0 };
  gboolean doubts = FALSE;
  for (guint i = 0; i < content->frames->len; i++) {
    doubts |= !content->frames->pdata[i];
    if (content->frames->pdata[i])
      hear_frame (&words, content->frames->pdata[i], doubts);
  }
  return words;
}

static void
clear_words (Words *words)
{
  GHashTable *tables[] = { words->items, words->steps, words->ranges, words->doubted, words->ended };
  for (gsize i = 0; i < G_N_ELEMENTS (tables); i++)
    g_hash_table_unref (tables[i]);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Words, clear_words)

gboolean
stoker_journal_has_steps (const StokerJournalContent *content)
{
  g_autoptr (GHashTable) ended = g_hash_table_new (NULL, NULL);
  g_auto (Words) words = hear (content, ended);
  return g_hash_table_size (words.steps) > 0;
}

static StokerAttr
unpack_attr (GVariant *packed)
{
  guint64 wide[6];
  guint32 narrow[4];
  guint16 mode = 0, device = 0;
  g_variant_get (packed, ATTR_TYPE, &wide[0], &wide[1], &wide[2], &wide[3], &wide[4], &wide[5], &narrow[0],
                 &narrow[1], &narrow[2], &narrow[3], &mode, &device);
  return (StokerAttr){ .ino = wide[0],
                       .size = wide[1],
                       .blocks = wide[2],
                       .atime = wide[3],
                       .mtime = wide[4],
                       .ctime = wide[5],
                       .nlink = narrow[0],
                       .uid = narrow[1],
                       .gid = narrow[2],
                       .incarnation = narrow[3],
                       .mode = mode,
                       .device = device };
}

/* @made holds the first reference. Until it is laid over the source, its node is the one that it had. */
static StokerItem *
load_item_locked (StokerStage *stage, const Words *words, GHashTable *made, guint64 id)
{
  StokerItem *item = g_hash_table_lookup (made, GSIZE_TO_POINTER (id));
  GVariant *packed = g_hash_table_lookup (words->items, GSIZE_TO_POINTER (id));
  if (item || !packed)
    return item;
  g_autoptr (GVariant) attr = NULL, on_share = NULL;
  guint64 node = 0;
  guint32 flags = 0;
  const char *aside = NULL;
  g_variant_get (packed, "(ttu@" ATTR_TYPE "@" ATTR_TYPE "^&ay)", &id, &node, &flags, &attr, &on_share,
                 &aside);
  StokerAttr shown = unpack_attr (attr);
  item = stoker_item_new_locked (stage, id, &shown);
  item->on_share = unpack_attr (on_share);
  item->base_size = item->on_share.size;
  item->aside = *aside ? g_strdup (aside) : NULL;
  item->is_ours = (flags & ITEM_IS_OURS) != 0;
  item->covers = (flags & ITEM_COVERS) != 0;
  item->has_own_mode = (flags & ITEM_HAS_OWN_MODE) != 0;
  item->former_node = node;
  item->number = stoker_is_successor () ? shown.ino : 0;
  g_hash_table_insert (made, GSIZE_TO_POINTER (id), item);
  return item;
}

static const StokerCreds *
unpack_creds (GVariant *packed)
{
  gsize count = 0;
  const guint32 *ids = g_variant_get_fixed_array (packed, &count, sizeof (guint32));
  return count >= 2 ? stoker_creds_intern (ids[0], ids[1], ids + 2, count - 2) : NULL;
}

static void
load_step_locked (StokerStage *stage, const Words *words, GHashTable *made, GVariant *packed)
{
  g_autoptr (GVariant) creds = NULL, attrs = NULL, uploaded = NULL, bytes = NULL;
  guint64 id = 0, rank = 0, item_id = 0, victim_id = 0, cut = 0, digest = 0;
  guint32 kind = 0, flags = 0, which = 0;
  gint64 made_at = 0;
  const char *path = NULL, *new_path = NULL;
  g_variant_get (packed, "(ttuux@au^&ay^&ayttu@" ATTR_TYPE "@" ATTR_TYPE "tt@ay)", &id, &rank, &kind, &flags,
                 &made_at, &creds, &path, &new_path, &item_id, &victim_id, &which, &attrs, &uploaded, &cut,
                 &digest, &bytes);
  StokerItem *item = load_item_locked (stage, words, made, item_id);
  if (!item || kind < STOKER_STEP_PUT || kind > STOKER_STEP_XATTR)
    return;

  StokerStep *step = stoker_step_new_locked (stage, id, kind, item, unpack_creds (creds), g_strdup (path));
  stoker_step_restore_locked (stage, step,
                              stoker_state_from_flags (&flags, rank != 0, kind == STOKER_STEP_PUT), rank);
  step->flags =
      flags | (g_hash_table_contains (words->doubted, GSIZE_TO_POINTER (id)) ? STOKER_STEP_CAUTIOUS : 0);
  step->made_at = made_at;
  step->was_tried = TRUE;
  step->new_path = *new_path ? g_strdup (new_path) : NULL;
  step->victim = stoker_item_ref_locked (load_item_locked (stage, words, made, victim_id));
  step->attrs = (StokerAttrChange){ which, unpack_attr (attrs) };
  step->uploaded = unpack_attr (uploaded);
  step->cut = cut;
  step->digest = digest;
  step->bytes = g_variant_get_data_as_bytes (bytes);
  if (kind != STOKER_STEP_XATTR && !S_ISLNK (item->attr.mode) && g_bytes_get_size (step->bytes) && !item->acl)
    item->acl = g_bytes_new (g_bytes_get_data (step->bytes, NULL), g_bytes_get_size (step->bytes));
  const GArray *spans = step->spans ? g_hash_table_lookup (words->ranges, GSIZE_TO_POINTER (id)) : NULL;
  for (guint i = 0; spans && i < spans->len; i++)
    stoker_spans_put (step->spans, stoker_span_at (spans, i)->from, stoker_span_at (spans, i)->to, step);
}

/* By rank, and those without one last, by age. */
static int
compare_steps (const void *left, const void *right)
{
  guint64 keys[2][2];
  for (int side = 0; side < 2; side++) {
    GVariant *step = (GVariant *)(side ? right : left);
    g_variant_get_child (step, 1, "t", &keys[side][0]);
    g_variant_get_child (step, 0, "t", &keys[side][1]);
    keys[side][0]--;
  }
  int field = keys[0][0] == keys[1][0];
  return (keys[0][field] > keys[1][field]) - (keys[0][field] < keys[1][field]);
}

void
stoker_stage_load_locked (StokerStage *stage, const StokerJournalContent *content, GHashTable *ended)
{
  g_auto (Words) words = hear (content, ended);
  g_autoptr (GHashTable) made = g_hash_table_new (NULL, NULL);
  g_autoptr (GList) steps = g_list_sort (g_hash_table_get_values (words.steps), compare_steps);
  for (const GList *link = steps; link; link = link->next)
    load_step_locked (stage, &words, made, link->data);
  g_autoptr (GList) items = g_hash_table_get_values (made);
  for (const GList *link = items; link; link = link->next)
    stoker_item_unref_locked (stage, link->data);
  stage->next_id = MAX (MAX (stage->next_id, content->header.first_id), words.last_id + 1);
}
