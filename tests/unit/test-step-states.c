#include "daemon/writes/journal/step.h"

static void
test_a_state_comes_back_from_the_journal (void)
{
  static const struct {
    StokerStepState state;
    gboolean has_rank;
    guint32 stored; /* by format 1 */
  } all[] = {
    { STOKER_STEP_OPEN, FALSE, 0 },        { STOKER_STEP_CLOSING, TRUE, 0 },
    { STOKER_STEP_PINNED, TRUE, 0x2 },     { STOKER_STEP_FAILED, FALSE, 0x10000 },
    { STOKER_STEP_FAILED, TRUE, 0x10002 }, { STOKER_STEP_NAMELESS, FALSE, 0x20 },
    { STOKER_STEP_SEALED, TRUE, 0x1 },     { STOKER_STEP_UPLOADING, TRUE, 0x201 },
    { STOKER_STEP_UPLOADED, TRUE, 0xa01 },
  };
  const guint32 others = ~0x10a23U;
  for (gsize i = 0; i < G_N_ELEMENTS (all); i++) {
    guint32 flags = all[i].stored | others;
    g_assert_cmphex (stoker_state_to_flags (all[i].state, all[i].has_rank), ==, all[i].stored);
    g_assert_cmpint (stoker_state_from_flags (&flags, all[i].has_rank, TRUE), ==, all[i].state);
    g_assert_cmphex (flags, ==, others);
  }
}

static void
test_any_flags_give_a_state_that_fits_the_rank (void)
{
  for (guint32 bits = 0; bits < 1 << 19; bits++) {
    guint32 flags = bits >> 2;
    gboolean has_rank = (bits & 1) != 0, is_put = (bits & 2) != 0;
    StokerStepState state = stoker_state_from_flags (&flags, has_rank, is_put);
    if (state != STOKER_STEP_FAILED)
      g_assert_cmpint (has_rank, ==, state != STOKER_STEP_OPEN && state != STOKER_STEP_NAMELESS);
    g_assert_true (is_put || state == STOKER_STEP_OPEN || state == STOKER_STEP_NAMELESS
                   || state == STOKER_STEP_SEALED);
  }
}

static void
test_only_whole_sealed_data_goes_to_the_share (void)
{
  g_assert_false (stoker_state_may_follow (STOKER_STEP_FAILED, STOKER_STEP_SEALED, TRUE));
  g_assert_false (stoker_state_may_follow (STOKER_STEP_SEALED, STOKER_STEP_UPLOADING, FALSE));
  for (StokerStepState other = STOKER_STEP_OPEN; other < STOKER_STEP_SEALED; other++) {
    g_assert_false (stoker_state_may_follow (other, STOKER_STEP_UPLOADING, TRUE));
    g_assert_false (stoker_state_may_follow (STOKER_STEP_UPLOADING, other, TRUE));
    g_assert_false (stoker_state_may_follow (STOKER_STEP_DONE, other, TRUE));
    g_assert_true (stoker_state_may_follow (other, STOKER_STEP_DONE, TRUE));
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/states/stored", test_a_state_comes_back_from_the_journal);
  g_test_add_func ("/states/any-flags", test_any_flags_give_a_state_that_fits_the_rank);
  g_test_add_func ("/states/table", test_only_whole_sealed_data_goes_to_the_share);
  return g_test_run ();
}
