/* Nodes in one process, whose carrier hands a message straight to its node. */
#include "cache/peer/carrier.h"
#include "cache/peer/ranges.h"

enum { MOST_NODES = 4, FILES = 20000 };

typedef struct {
  StokerPeers *peers;
  guint number;
  atomic_int to_damage, to_drop; /* of the next messages that it sends */
  atomic_bool hangs, fails;
  atomic_uint answered;
} Node;

/* Handlers may outlast their test. */
static Node all_nodes[8 * MOST_NODES], *nodes = all_nodes;

static int
hand_on (void *data, guint to, const void *head, gsize head_size, const void *body, gsize size,
         gint64 deadline)
{
  Node *self = data, *other = self - self->number + to;
  g_autofree guint8 *message = memcpy (g_malloc (head_size + size), head, head_size);
  if (size)
    memcpy (message + head_size, body, size);
  if (size && self->to_damage-- > 0)
    message[head_size + size / 2] ^= 1;
  if (size && self->to_drop-- > 0)
    stoker_peers_note_gap (other->peers, self->number);
  else
    stoker_peers_receive (other->peers, self->number, message, head_size + size);
  return 0;
}

static gboolean
is_stalled (void *data, gint64 time)
{
  return FALSE;
}

static int
echo (void *data, guint from, GBytes *question, GBytes **answer)
{
  Node *self = data;
  while (self->hangs)
    g_usleep (STOKER_MS);
  self->answered++;
  *answer = g_bytes_ref (question);
  return self->fails ? -ENODATA : 0;
}

static void
join (const StokerMember *members, guint count)
{
  nodes += MOST_NODES;
  for (guint i = 0; i < count; i++) {
    nodes[i].peers = stoker_peers_new ();
    nodes[i].number = i;
    stoker_peers_handle (nodes[i].peers, STOKER_CALL_RANGE, echo, &nodes[i]);
    stoker_peers_handle (nodes[i].peers, STOKER_CALL_NAMES, echo, &nodes[i]);
    stoker_peers_begin (nodes[i].peers, &(StokerJoinTerms){ .join = { 7, count, i }, .members = members },
                        &(StokerCarrier){ .send = hand_on, .is_stalled = is_stalled, .data = &nodes[i] });
    stoker_peers_tell (nodes[i].peers, STOKER_PEERS_JOINED);
  }
}

static char *
name_of (guint file)
{
  return g_strdup_printf ("train/%u.jpg", file);
}

/* The identity of each file's one owner. */
static guint64 *
find_owners (const StokerMember *members, guint count)
{
  join (members, count);
  guint64 *owners = g_new0 (guint64, FILES);
  for (guint file = 0; file < FILES; file++) {
    g_autofree char *name = name_of (file);
    for (guint i = 0; i < count; i++)
      owners[file] += stoker_peers_own (nodes[i].peers, name, 0) ? members[i].identity : 0;
  }
  return owners;
}

static void
test_parts_follow_weights_and_identities (void)
{
  const StokerMember a = { 1, 100 }, b = { 10, 100 }, c = { 100, 200 }, d = { 1000, 400 };
  g_autofree guint64 *first = find_owners ((StokerMember[]){ a, b, c, d }, 4);
  g_autofree guint64 *reordered = find_owners ((StokerMember[]){ d, a, c, b }, 4);
  g_autofree guint64 *fewer = find_owners ((StokerMember[]){ b, d, a }, 3);
  guint parts[1001] = { 0 };
  for (guint file = 0; file < FILES; file++) {
    g_assert_cmpuint (first[file], <=, d.identity);
    g_assert_cmpuint (reordered[file], ==, first[file]);
    g_assert_true (first[file] == c.identity || fewer[file] == first[file]);
    parts[first[file]]++;
  }
  g_assert_cmpuint (parts[1] + parts[10] + parts[100] + parts[1000], ==, FILES);
  g_assert_cmpfloat_with_epsilon ((double)parts[1] / FILES, 0.125, 0.01);
  g_assert_cmpfloat_with_epsilon ((double)parts[100] / FILES, 0.25, 0.01);
  g_assert_cmpfloat_with_epsilon ((double)parts[1000] / FILES, 0.5, 0.01);
}

static const StokerMember equals[] = { { 1, 1 }, { 2, 1 }, { 3, 1 } };

static void
test_damage_is_an_error_and_a_gap_is_made_up (void)
{
  join (equals, 2);
  g_autoptr (GBytes) question = g_bytes_new_static ("question", 8);
  g_autoptr (GBytes) answer = NULL;
  gint64 deadline = stoker_now () + 60 * STOKER_SECOND;
  for (guint i = 0; i < 2; i++) {
    nodes[i].to_damage = 1;
    g_assert_cmpint (stoker_peers_call (nodes[0].peers, 1, STOKER_CALL_NAMES, question, deadline, &answer),
                     ==, -EBADMSG);
    g_assert_null (answer);
    g_assert_cmpuint (nodes[1].answered, ==, i);
  }
  nodes[1].to_drop = 1;
  g_assert_cmpint (stoker_peers_call (nodes[0].peers, 1, STOKER_CALL_NAMES, question, deadline, &answer), ==,
                   0);
  g_assert_true (g_bytes_equal (answer, question));
}

static gint64
time_quick_source (void *data)
{
  return STOKER_MS;
}

static void
test_an_owner_that_lives_but_hangs_is_passed_over (void)
{
  join (equals, 3);
  nodes[2].hangs = TRUE;
  g_autoptr (GBytes) question = g_bytes_new_static ("question", 8);
  guint taken = 0;
  for (guint file = 0; file < 100; file++) {
    g_autofree char *name = name_of (file);
    g_autoptr (GBytes) answer = NULL;
    int result = stoker_peers_ask_range (
        nodes[0].peers, &(StokerRangeAsk){ name, 0, question, time_quick_source, NULL }, &answer);
    g_assert_cmpint (result, ==, stoker_peers_own (nodes[0].peers, name, 0) ? -ENOTCONN : 0);
    taken += result == 0;
  }
  g_assert_cmpuint (stoker_peers_count (nodes[0].peers), ==, 1);
  g_assert_cmpuint (taken, >, 40);
  nodes[2].hangs = FALSE;
}

static void
test_what_an_owner_cannot_give_goes_to_the_next (void)
{
  join (equals, 3);
  nodes[2].fails = TRUE;
  g_autoptr (GBytes) question = g_bytes_new_static ("question", 8);
  for (guint file = 0; file < 100; file++) {
    g_autofree char *name = name_of (file);
    guint readers = 0;
    for (guint i = 0; i < 2; i++) {
      g_autoptr (GBytes) answer = NULL;
      StokerRangeAsk ask = { name, 0, question, time_quick_source, NULL };
      readers += stoker_peers_ask_range (nodes[i].peers, &ask, &answer) < 0;
    }
    g_assert_cmpuint (readers, ==, 1);
  }
  g_assert_cmpuint (stoker_peers_count (nodes[0].peers), ==, 2);
}

static void
test_a_fill_keeps_to_its_part_only_after_a_loss (void)
{
  join (equals, 2);
  gboolean owned[100];
  for (guint file = 0; file < G_N_ELEMENTS (owned); file++) {
    g_autofree char *name = name_of (file);
    owned[file] = stoker_peers_fill (nodes[0].peers, name, 0, 1);
    g_assert_cmpint (owned[file], !=, stoker_peers_fill (nodes[1].peers, name, 0, 1));
  }
  stoker_peers_end (nodes[0].peers, TRUE);
  stoker_peers_end (nodes[1].peers, FALSE);
  for (guint file = 0; file < G_N_ELEMENTS (owned); file++) {
    g_autofree char *name = name_of (file);
    g_assert_true (stoker_peers_own (nodes[0].peers, name, 0));
    g_assert_cmpint (stoker_peers_fill (nodes[0].peers, name, 0, 1), ==, owned[file]);
    g_assert_true (stoker_peers_fill (nodes[1].peers, name, 0, 1));
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_log_set_always_fatal (G_LOG_LEVEL_CRITICAL); /* the faults are warned of */
  g_test_add_func ("/peers/parts-follow-weights-and-identities", test_parts_follow_weights_and_identities);
  g_test_add_func ("/peers/damage-is-an-error-and-a-gap-is-made-up",
                   test_damage_is_an_error_and_a_gap_is_made_up);
  g_test_add_func ("/peers/an-owner-that-lives-but-hangs-is-passed-over",
                   test_an_owner_that_lives_but_hangs_is_passed_over);
  g_test_add_func ("/peers/a-fill-keeps-to-its-part-only-after-a-loss",
                   test_a_fill_keeps_to_its_part_only_after_a_loss);
  g_test_add_func ("/peers/what-an-owner-cannot-give-goes-to-the-next",
                   test_what_an_owner_cannot_give_goes_to_the_next);
  return g_test_run ();
}
