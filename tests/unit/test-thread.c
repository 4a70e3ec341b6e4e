#include "lib/base/thread.h"

#include "lib/base/parallel.h"
#include "lib/base/pool.h"

static guint calls_back;

static void
call_back (void)
{
  calls_back++;
}

static void *
run (void *data)
{
  return NULL;
}

static void
run_job (void *data)
{
}

static gboolean
take_turn (gsize index, void *data, GError **error)
{
  return TRUE;
}

static void
test_a_starter_is_called_back (void)
{
  static StokerPool *pool;
  pool = stoker_pool_new ("test", 1);
  stoker_before_new_thread = call_back;
  pthread_join (stoker_thread_start ("test", run, NULL), NULL);
  stoker_pool_push (pool, run_job, NULL);
  stoker_parallel (2, 2, take_turn, NULL, NULL);
  stoker_before_new_thread = NULL;
  g_assert_cmpuint (calls_back, ==, 3);
}

static void
test_fields_are_counted_past_any_name (void)
{
  const char *stat = "12 (a) b (c)) S 7 8";
  g_assert_cmpstr (stoker_thread_field (stat, 3), ==, "S 7 8");
  g_assert_cmpstr (stoker_thread_field (stat, 5), ==, "8");
  g_assert_null (stoker_thread_field (stat, 6));
  g_assert_null (stoker_thread_field ("", 3));
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/thread/a-starter-is-called-back", test_a_starter_is_called_back);
  g_test_add_func ("/thread/fields-are-counted-past-any-name", test_fields_are_counted_past_any_name);
  return g_test_run ();
}
