#include "daemon/writes/journal/frames.h"

#include "daemon/writes/journal/spans.h"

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
cache_types (void)
{
  static GVariant *cached;
  if (!cached)
    cached = g_variant_ref_sink (
        g_variant_new_from_data (G_VARIANT_TYPE (FRAME_TYPE), NULL, 0, FALSE, NULL, NULL));
}

static GVariant *
pack_item (const StokerItemRecord *item)
{
  guint32 flags =
      item->is_ours * ITEM_IS_OURS | item->covers * ITEM_COVERS | item->has_own_mode * ITEM_HAS_OWN_MODE;
  return g_variant_new ("(ttu@" ATTR_TYPE "@" ATTR_TYPE "^ay)", item->id, item->node, flags,
                        pack_attr (&item->shown), pack_attr (&item->on_share),
                        item->aside ? item->aside : "");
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
pack_step (const StokerStepRecord *step)
{
  gsize size = 0;
  const void *bytes = step->bytes ? g_bytes_get_data (step->bytes, &size) : NULL;
  guint32 flags = step->flags | stoker_state_to_flags (step->state, step->seq != 0);
  return g_variant_new ("(ttuux@au^ay^ayttu@" ATTR_TYPE "@" ATTR_TYPE "tt@ay)", step->id, step->seq,
                        step->kind, flags, step->made_at, pack_creds (step->creds), step->path,
                        step->new_path ? step->new_path : "", step->item_id, step->victim_id,
                        step->which_attrs, pack_attr (&step->attrs), pack_attr (&step->uploaded), step->cut,
                        step->digest, pack_array ("y", bytes, size, 1));
}

GBytes *
stoker_frame_encode (const StokerJournalFrame *frame)
{
  GVariantBuilder items, steps;
  cache_types ();
  g_autoptr (GArray) ended = g_array_new (FALSE, FALSE, sizeof (guint64));
  g_variant_builder_init (&items, G_VARIANT_TYPE ("a" ITEM_TYPE));
  g_variant_builder_init (&steps, G_VARIANT_TYPE ("a" STEP_TYPE));
  for (gsize i = 0; i < frame->item_count; i++)
    g_variant_builder_add_value (&items, pack_item (&frame->items[i]));
  for (gsize i = 0; i < frame->step_count; i++)
    if (frame->steps[i].state == STOKER_STEP_DONE)
      g_array_append_val (ended, frame->steps[i].id);
    else
      g_variant_builder_add_value (&steps, pack_step (&frame->steps[i]));

  G_STATIC_ASSERT (sizeof (StokerRangeRecord) == 3 * sizeof (guint64));
  GVariant *parts[] = { g_variant_builder_end (&items), g_variant_builder_end (&steps),
                        pack_array ("t", frame->ranges, 3 * frame->range_count, sizeof (guint64)),
                        pack_array ("t", ended->data, ended->len, sizeof (guint64)) };
  g_autoptr (GVariant) packed = g_variant_ref_sink (g_variant_new_tuple (parts, G_N_ELEMENTS (parts)));
  return g_variant_get_data_as_bytes (packed);
}

/* Reading */

typedef struct {
  GHashTable *items, *steps; /* ID -> GVariant, the latest */
  GHashTable *ranges;        /* step ID -> GArray of StokerSpan */
  GHashTable *after_damage;  /* IDs of the steps that have a record after some damage */
  GHashTable *ended;
  guint64 last_id;
} Latest;

static void
read_records (Latest *latest, GHashTable *table, GVariant *array, gboolean follows_damage)
{
  for (gsize i = 0; i < g_variant_n_children (array); i++) {
    GVariant *value = g_variant_get_child_value (array, i);
    guint64 id = 0;
    g_variant_get_child (value, 0, "t", &id);
    g_hash_table_insert (table, GSIZE_TO_POINTER (id), value);
    if (follows_damage)
      g_hash_table_add (latest->after_damage, GSIZE_TO_POINTER (id));
    latest->last_id = MAX (latest->last_id, id);
  }
}

static void
read_frame (Latest *latest, GBytes *bytes, gboolean follows_damage)
{
  g_autoptr (GVariant) frame =
      g_variant_ref_sink (g_variant_new_from_bytes (G_VARIANT_TYPE (FRAME_TYPE), bytes, FALSE));
  g_autoptr (GVariant) items = g_variant_get_child_value (frame, 0),
                       steps = g_variant_get_child_value (frame, 1);
  g_autoptr (GVariant) ranges = g_variant_get_child_value (frame, 2),
                       ended = g_variant_get_child_value (frame, 3);
  read_records (latest, latest->items, items, FALSE);
  read_records (latest, latest->steps, steps, follows_damage);

  gsize count = 0;
  const guint64 *numbers = g_variant_get_fixed_array (ranges, &count, sizeof (guint64));
  for (gsize i = 0; i + 3 <= count; i += 3) {
    GArray *spans = g_hash_table_lookup (latest->ranges, GSIZE_TO_POINTER (numbers[i]));
    if (!spans)
      g_hash_table_insert (latest->ranges, GSIZE_TO_POINTER (numbers[i]), spans = stoker_spans_new ());
    stoker_spans_put (spans, numbers[i + 1], numbers[i + 2], latest);
  }
  numbers = g_variant_get_fixed_array (ended, &count, sizeof (guint64));
  for (gsize i = 0; i < count; i++) {
    g_hash_table_remove (latest->steps, GSIZE_TO_POINTER (numbers[i]));
    g_hash_table_remove (latest->ranges, GSIZE_TO_POINTER (numbers[i]));
    g_hash_table_add (latest->ended, GSIZE_TO_POINTER (numbers[i]));
    latest->last_id = MAX (latest->last_id, numbers[i]);
  }
}

static Latest
read_all (const StokerJournalContent *content, GHashTable *ended)
{
  Latest latest = { g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)g_variant_unref),
                    g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)g_variant_unref),
                    g_hash_table_new_full (NULL, NULL, NULL, (GDestroyNotify)g_array_unref),
                    g_hash_table_new (NULL, NULL),
                    g_hash_table_ref (ended),
                    0 };
  gboolean follows_damage = FALSE;
  for (guint i = 0; i < content->frames->len; i++) {
    follows_damage |= !content->frames->pdata[i];
    if (content->frames->pdata[i])
      read_frame (&latest, content->frames->pdata[i], follows_damage);
  }
  return latest;
}

static void
clear_latest (Latest *latest)
{
  GHashTable *tables[] = { latest->items, latest->steps, latest->ranges, latest->after_damage,
                           latest->ended };
  for (gsize i = 0; i < G_N_ELEMENTS (tables); i++)
    g_hash_table_unref (tables[i]);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Latest, clear_latest)

gboolean
stoker_journal_has_steps (const StokerJournalContent *content)
{
  g_autoptr (GHashTable) ended = g_hash_table_new (NULL, NULL);
  g_auto (Latest) latest = read_all (content, ended);
  return g_hash_table_size (latest.steps) > 0;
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

static const StokerCreds *
unpack_creds (GVariant *packed)
{
  gsize count = 0;
  const guint32 *ids = g_variant_get_fixed_array (packed, &count, sizeof (guint32));
  return count >= 2 ? stoker_creds_intern (ids[0], ids[1], ids + 2, count - 2) : NULL;
}

/* By sequence number, and those without one last, by age. */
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

static gboolean
unpack_item (const Latest *latest, guint64 id, StokerItemRecord *item)
{
  GVariant *packed = g_hash_table_lookup (latest->items, GSIZE_TO_POINTER (id));
  g_autoptr (GVariant) shown = NULL, on_share = NULL;
  guint32 flags = 0;
  if (!packed)
    return FALSE;
  g_variant_get (packed, "(ttu@" ATTR_TYPE "@" ATTR_TYPE "^&ay)", &item->id, &item->node, &flags, &shown,
                 &on_share, &item->aside);
  item->is_ours = (flags & ITEM_IS_OURS) != 0;
  item->covers = (flags & ITEM_COVERS) != 0;
  item->has_own_mode = (flags & ITEM_HAS_OWN_MODE) != 0;
  item->shown = unpack_attr (shown);
  item->on_share = unpack_attr (on_share);
  item->aside = *item->aside ? item->aside : NULL;
  return TRUE;
}

static void
replay_step (const Latest *latest, GVariant *packed, StokerReplayFunc func, void *data)
{
  g_autoptr (GVariant) creds = NULL, attrs = NULL, uploaded = NULL, bytes = NULL;
  StokerStepRecord step = { 0 };
  StokerItemRecord item, victim;
  guint32 kind = 0;
  g_variant_get (packed, "(ttuux@au^&ay^&ayttu@" ATTR_TYPE "@" ATTR_TYPE "tt@ay)", &step.id, &step.seq, &kind,
                 &step.flags, &step.made_at, &creds, &step.path, &step.new_path, &step.item_id,
                 &step.victim_id, &step.which_attrs, &attrs, &uploaded, &step.cut, &step.digest, &bytes);
  if (!unpack_item (latest, step.item_id, &item) || kind < STOKER_STEP_PUT || kind > STOKER_STEP_XATTR)
    return;

  g_autoptr (GBytes) unpacked = step.bytes = g_variant_get_data_as_bytes (bytes);
  step.kind = kind;
  step.state = stoker_state_from_flags (&step.flags, step.seq != 0, kind == STOKER_STEP_PUT);
  step.flags |=
      g_hash_table_contains (latest->after_damage, GSIZE_TO_POINTER (step.id)) ? STOKER_STEP_CAUTIOUS : 0;
  step.creds = unpack_creds (creds);
  step.new_path = *step.new_path ? step.new_path : NULL;
  step.attrs = unpack_attr (attrs);
  step.uploaded = unpack_attr (uploaded);
  step.spans =
      kind == STOKER_STEP_EDIT ? g_hash_table_lookup (latest->ranges, GSIZE_TO_POINTER (step.id)) : NULL;
  func (&step, &item, unpack_item (latest, step.victim_id, &victim) ? &victim : NULL, data);
}

guint64
stoker_journal_replay (const StokerJournalContent *content, GHashTable *ended, StokerReplayFunc func,
                       void *data)
{
  g_auto (Latest) latest = read_all (content, ended);
  g_autoptr (GList) steps = g_list_sort (g_hash_table_get_values (latest.steps), compare_steps);
  for (const GList *link = steps; link; link = link->next)
    replay_step (&latest, link->data, func, data);
  return latest.last_id;
}
