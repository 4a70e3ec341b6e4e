/* Traces on a fake clock. Every item is one byte, so a capacity is a count of items. */
#include "cache/chunks/eviction.h"
#include "tests/unit/shuffle.h"

enum { ITEMS = 800, EPOCHS = 4, SLOTS = 16 * ITEMS, READ_MS = 10 };

typedef struct {
  StokerEviction *policy;
  GRand *random;
  guint capacity;
  gint64 now_ms;
  gboolean cached[SLOTS];
} Cache;

typedef struct {
  guint first, count;
  StokerEvictionHint hint;
  guint *order;
  guint position, misses; /* in this epoch */
} Job;

static Cache *
cache_new (guint capacity)
{
  Cache *cache = g_new0 (Cache, 1);
  cache->policy = stoker_eviction_new ();
  cache->random = g_rand_new_with_seed (1);
  cache->capacity = capacity;
  cache->now_ms = 1000000;
  return cache;
}

static void
cache_free (Cache *cache)
{
  stoker_eviction_free (cache->policy);
  g_rand_free (cache->random);
  g_free (cache);
}
G_DEFINE_AUTOPTR_CLEANUP_FUNC (Cache, cache_free)

static gboolean
misses (Cache *cache, guint slot, const StokerEvictionHint *hint)
{
  cache->now_ms += READ_MS;
  stoker_eviction_note_read (cache->policy, hint, cache->now_ms);
  if (cache->cached[slot]) {
    stoker_eviction_touch (cache->policy, slot, hint, cache->now_ms);
    return FALSE;
  }
  if (stoker_eviction_total_bytes (cache->policy) == cache->capacity) {
    guint32 victim = stoker_eviction_victim (cache->policy, hint, FALSE, cache->now_ms);
    if (!victim)
      return TRUE;
    g_assert_true (cache->cached[victim]);
    stoker_eviction_remove (cache->policy, victim);
    cache->cached[victim] = FALSE;
  }
  stoker_eviction_insert (cache->policy, slot, 1, hint, cache->now_ms);
  cache->cached[slot] = TRUE;
  return TRUE;
}

static Job
job_new (guint number, guint count)
{
  return (Job){ 1 + number * ITEMS, count,
                .hint = { .set = STOKER_SET_FIRST_DATASET + number, .shuffled = TRUE } };
}

static void
step (Cache *cache, Job *job)
{
  if (!job->order) {
    job->order = shuffled (cache->random, job->count);
    job->position = job->misses = 0;
    job->hint.epoch++;
  }
  job->misses += misses (cache, job->first + job->order[job->position], &job->hint);
  if (++job->position == job->count)
    g_clear_pointer (&job->order, g_free);
}

static void
run_epochs (Cache *cache, Job *job, guint epochs)
{
  for (guint i = 0; i < epochs * job->count; i++)
    step (cache, job);
}

/* Shuffled epochs, with the place of each read's next use. */
enum { LENGTH = EPOCHS * ITEMS };
typedef struct {
  guint slot[LENGTH], next[LENGTH];
} Trace;

static Trace *
trace_new (void)
{
  g_autoptr (GRand) random = g_rand_new_with_seed (2);
  Trace *trace = g_new0 (Trace, 1);
  guint upcoming[ITEMS + 1] = { 0 };
  for (guint epoch = EPOCHS; epoch-- > 0;) {
    g_autofree guint *order = shuffled (random, ITEMS);
    for (guint i = 0; i < ITEMS; i++) {
      guint at = epoch * ITEMS + i, slot = order[i] + 1;
      trace->slot[at] = slot;
      trace->next[at] = upcoming[slot] ? upcoming[slot] : LENGTH;
      upcoming[slot] = at;
    }
  }
  return trace;
}

/* Misses after the first epoch, under LRU or under Belady's policy with bypass. */
static guint
reference_misses (const Trace *trace, guint capacity, gboolean optimal)
{
  guint worth[ITEMS + 1] = { 0 }, held = 0, missed = 0; /* a worth of 0: not cached */
  for (guint at = 0; at < LENGTH; at++) {
    gboolean miss = !worth[trace->slot[at]];
    worth[trace->slot[at]] = optimal ? LENGTH + 1 - trace->next[at] : at + 1;
    missed += miss && at >= ITEMS;
    if (!miss || ++held <= capacity)
      continue;
    guint least = trace->slot[at];
    for (guint slot = 1; slot <= ITEMS; slot++)
      least = worth[slot] && worth[slot] < worth[least] ? slot : least;
    worth[least] = 0;
    held--;
  }
  return missed;
}

static guint
policy_misses (const Trace *trace, guint capacity, StokerEvictionHint hint)
{
  g_autoptr (Cache) cache = cache_new (capacity);
  guint missed = 0;
  for (guint at = 0; at < LENGTH; at++) {
    hint.epoch = hint.shuffled ? 1 + at / ITEMS : 0;
    hint.due = hint.planned ? trace->next[at] : 0;
    missed += misses (cache, trace->slot[at], &hint) && at >= ITEMS;
  }
  return missed;
}

static void
test_shuffled_epochs_are_near_optimal (void)
{
  g_autofree Trace *trace = trace_new ();
  for (guint capacity = ITEMS / 4; capacity < ITEMS; capacity += ITEMS / 4) {
    guint missed = policy_misses (trace, capacity,
                                  (StokerEvictionHint){ .set = STOKER_SET_FIRST_DATASET, .shuffled = TRUE });
    g_assert_cmpuint (missed, <=, reference_misses (trace, capacity, TRUE) + LENGTH / 100);
    g_assert_cmpuint (missed + LENGTH / 8, <, reference_misses (trace, capacity, FALSE));
  }
}

static void
test_other_data_is_lru (void)
{
  g_autofree Trace *trace = trace_new ();
  g_assert_cmpuint (policy_misses (trace, ITEMS / 2, (StokerEvictionHint){ 0 }), ==,
                    reference_misses (trace, ITEMS / 2, FALSE));
}

static void
test_a_plan_is_optimal (void)
{
  g_autofree Trace *trace = trace_new ();
  g_assert_cmpuint (policy_misses (trace, ITEMS / 2, (StokerEvictionHint){ .planned = TRUE }), ==,
                    reference_misses (trace, ITEMS / 2, TRUE));
}

static void
test_two_jobs_share_fairly (void)
{
  g_autoptr (Cache) cache = cache_new (ITEMS / 2);
  Job early = job_new (0, ITEMS), late = job_new (1, ITEMS);
  run_epochs (cache, &early, 2);
  for (guint i = 0; i < 3 * ITEMS; i++) {
    step (cache, &early);
    step (cache, &late);
  }
  g_assert_cmpfloat_with_epsilon (early.misses, 0.75 * ITEMS, 0.02 * ITEMS);
  g_assert_cmpfloat_with_epsilon (late.misses, 0.75 * ITEMS, 0.02 * ITEMS);
}

static void
test_an_idle_set_yields (void)
{
  g_autoptr (Cache) cache = cache_new (ITEMS / 2);
  Job idle = job_new (0, ITEMS), busy = job_new (1, ITEMS);
  run_epochs (cache, &idle, 3);
  run_epochs (cache, &busy, 3);
  g_assert_cmpuint (stoker_eviction_set_bytes (cache->policy, idle.hint.set), ==, 0);
  g_assert_cmpuint (busy.misses, ==, ITEMS / 2);
}

static void
test_one_huge_pass_spares_a_set_in_use (void)
{
  for (guint kind = 0; kind < 3; kind++) {
    g_autoptr (Cache) cache = cache_new (ITEMS);
    Job training = job_new (0, ITEMS * 3 / 4), scan = job_new (1, 12 * ITEMS);
    scan.hint.shuffled = kind == 2;
    scan.hint.set = kind ? scan.hint.set : STOKER_SET_GENERAL;
    run_epochs (cache, &training, 2);
    for (guint i = 0; i < scan.count; i++) {
      step (cache, &scan);
      if (i % 8 == 0)
        step (cache, &training);
      g_assert_cmpuint (training.misses, ==, 0);
    }
  }
}

static void
test_pinned_data_stays (void)
{
  g_autoptr (Cache) cache = cache_new (10);
  misses (cache, 1, &(StokerEvictionHint){ .set = STOKER_SET_PINNED });
  misses (cache, 1, &(StokerEvictionHint){ .set = STOKER_SET_FIRST_DATASET, .due = 5 });
  for (guint slot = 2; slot < 100; slot++)
    misses (cache, slot, &(StokerEvictionHint){ .forced = slot % 2 == 1 });
  g_assert_true (cache->cached[1] && cache->cached[99]);
  g_assert_cmpuint (stoker_eviction_set_of (cache->policy, 1), ==, STOKER_SET_PINNED);
}

static void
test_favoured_data_outlasts_its_peers (void)
{
  g_autoptr (Cache) cache = cache_new (10);
  misses (cache, 1, &(StokerEvictionHint){ .set = STOKER_SET_FAVOURED });
  for (guint slot = 2; slot < 100; slot++) {
    misses (cache, slot, &(StokerEvictionHint){ 0 });
    g_assert_true (slot != 25 || (cache->cached[1] && !cache->cached[2]));
  }
  g_assert_false (cache->cached[1]);
}

static void
test_copies_make_way_and_take_nothing_in_use (void)
{
  g_autoptr (Cache) cache = cache_new (100);
  StokerEvictionHint own = { .set = 9, .epoch = 1, .shuffled = TRUE, .holding = STOKER_HOLDS_OWN },
                     copy = own;
  copy.holding = STOKER_HOLDS_COPY;
  for (guint slot = 1; slot <= 320; slot++)
    misses (cache, slot, slot % 4 ? &copy : &own);
  for (guint slot = 4; slot <= 320; slot += 4)
    g_assert_true (cache->cached[slot]);
  g_assert_cmpuint (stoker_eviction_set_bytes (cache->policy, STOKER_SET_COPIES), ==, 20);

  /* In the next job, other nodes own all that. */
  for (guint slot = 4; slot <= 320; slot += 4)
    misses (cache, slot, &copy);
  for (guint slot = 401; slot <= 500; slot++)
    misses (cache, slot, &own);
  g_assert_cmpuint (stoker_eviction_set_bytes (cache->policy, own.set), ==, 100);
  g_assert_true (cache->cached[401] && cache->cached[500]);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/eviction/shuffled-epochs-are-near-optimal", test_shuffled_epochs_are_near_optimal);
  g_test_add_func ("/eviction/other-data-is-lru", test_other_data_is_lru);
  g_test_add_func ("/eviction/a-plan-is-optimal", test_a_plan_is_optimal);
  g_test_add_func ("/eviction/two-jobs-share-fairly", test_two_jobs_share_fairly);
  g_test_add_func ("/eviction/an-idle-set-yields", test_an_idle_set_yields);
  g_test_add_func ("/eviction/one-huge-pass-spares-a-set-in-use", test_one_huge_pass_spares_a_set_in_use);
  g_test_add_func ("/eviction/pinned-data-stays", test_pinned_data_stays);
  g_test_add_func ("/eviction/favoured-data-outlasts-its-peers", test_favoured_data_outlasts_its_peers);
  g_test_add_func ("/eviction/copies-make-way-and-take-nothing-in-use",
                   test_copies_make_way_and_take_nothing_in_use);
  return g_test_run ();
}
