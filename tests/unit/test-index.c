#include "cache/index/gather.h"
#include "cache/index/walk-ahead.h"
#include "lib/base/base.h"
#include "tests/unit/memory-source.h"

static const StokerFreshness immutable = { .ttl = 60 * STOKER_SECOND, .read_only = TRUE, .immutable = TRUE };
static const StokerFreshness strict = { .ttl = 60 * STOKER_SECOND };
static const StokerCall *const call = &(const StokerCall){ .deadline = STOKER_FOREVER };

typedef struct {
  StokerSource *source;
  StokerIndex *index;
  StokerResolver *resolver;
  StokerWalkAhead *ahead;
  atomic_size_t size;
} Rig;

static char *
load_no_link (void *data, const StokerContent *link)
{
  return NULL;
}

static void
save_no_link (void *data, const StokerContent *link, const char *target)
{
}

static void
note_size (void *rig, gsize size)
{
  ((Rig *)rig)->size = size;
}

/* An index is never freed, so its rig is not either. */
static Rig *
new_rig (const StokerFreshness *freshness, gsize memory)
{
  static GSList *all;
  Rig *rig = g_new0 (Rig, 1);
  all = g_slist_prepend (all, rig);
  rig->source = memory_source_new ();
  rig->index = stoker_index_new (rig->source, freshness, NULL, (StokerIndexMemory){ memory, note_size, rig });
  rig->resolver =
      stoker_resolver_new (rig->source, rig->index, (StokerLinkStore){ load_no_link, save_no_link, NULL });
  rig->ahead = stoker_walk_ahead_new (rig->index);
  return rig;
}

static void
write_text (const Rig *rig, const char *path, const char *text)
{
  memory_source_write (rig->source, path, text, strlen (text));
}

/* The file's size, or a negative errno. */
static gint64
look_up (const Rig *rig, const StokerCall *with, const char *path)
{
  StokerFound found;
  int result = stoker_index_lookup (rig->index, with, path, 0, &found);
  return result < 0 ? result : (gint64)found.attr.size;
}

static guint
count_names (const Rig *rig, const char *path)
{
  g_autoptr (StokerListing) listing = NULL;
  g_assert_cmpint (stoker_index_list (rig->index, call, path, 0, STOKER_LIST_NAMES, &listing), ==, 0);
  return listing->count;
}

static void
test_a_check_holds_until_a_refresh (void)
{
  Rig *rig = new_rig (&immutable, STOKER_MIB);
  write_text (rig, "a/b", "old");
  g_assert_cmpint (look_up (rig, NULL, "a/b"), ==, -EAGAIN);
  g_assert_cmpint (look_up (rig, call, "a/b"), ==, 3);
  write_text (rig, "a/b", "newer");
  g_assert_cmpint (look_up (rig, call, "a/b"), ==, 3);
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_STAT), ==, 1);

  stoker_index_refresh (rig->index, "a");
  g_assert_cmpint (look_up (rig, NULL, "a/b"), ==, -EAGAIN);
  g_assert_cmpint (look_up (rig, call, "a/b"), ==, 5);
}

static void
test_a_listing_shows_absence_only_where_stable (void)
{
  Rig *stable = new_rig (&immutable, STOKER_MIB), *other = new_rig (&strict, STOKER_MIB);
  write_text (stable, "a/b", "");
  write_text (other, "a/b", "");
  g_assert_cmpuint (count_names (stable, "a"), ==, 1);
  g_assert_cmpuint (count_names (other, "a"), ==, 1);
  g_assert_cmpint (look_up (stable, NULL, "a/c"), ==, -ENOENT);
  g_assert_cmpint (look_up (other, NULL, "a/c"), ==, -EAGAIN);
}

static int
change_meanwhile (StokerSource *source, MemoryCall kind, const char *path, void *rig)
{
  stoker_index_forget (((Rig *)rig)->index, path, TRUE);
  return 0;
}

static void
test_a_check_that_a_change_overtakes_is_not_kept (void)
{
  Rig *rig = new_rig (&immutable, STOKER_MIB);
  write_text (rig, "a/b", "old");
  memory_source_set_hook (rig->source, change_meanwhile, rig);
  g_assert_cmpint (look_up (rig, call, "a/b"), ==, 3);
  g_assert_cmpint (look_up (rig, NULL, "a/b"), ==, -EAGAIN);
}

static void
test_links_are_followed_inside_the_source (void)
{
  Rig *rig = new_rig (&immutable, STOKER_MIB);
  write_text (rig, "blobs/1", "bytes");
  memory_source_symlink (rig->source, "farm/one", "../current/1");
  memory_source_symlink (rig->source, "current", "/source/blobs");
  memory_source_symlink (rig->source, "out", "/elsewhere");
  memory_source_symlink (rig->source, "loop", "loop");

  g_autoptr (GPtrArray) paths = g_ptr_array_new ();
  const char *const named[] = { "farm", "out", "loop", "blobs/1/x" };
  for (gsize i = 0; i < G_N_ELEMENTS (named); i++)
    g_ptr_array_add (paths, (void *)named[i]);
  g_autoptr (StokerGathered) gathered = stoker_gather (rig->resolver, NULL, paths);
  g_assert_cmpuint (gathered->files->len, ==, 1);
  g_assert_cmpstr (g_array_index (gathered->files, StokerFileInfo, 0).path, ==, "blobs/1");
  g_assert_cmpuint (gathered->bytes, ==, 5);
  g_assert_cmpuint (gathered->failures->len, ==, 3);
  const StokerGatherFailure *failures = &g_array_index (gathered->failures, StokerGatherFailure, 0);
  g_assert_cmpint (failures[0].errnum, ==, EXDEV);
  g_assert_cmpint (failures[1].errnum, ==, ELOOP);
  g_assert_cmpint (failures[2].errnum, ==, ENOTDIR);
}

static void
test_memory_levels_off (void)
{
  enum { DIRS = 150, FILES = 100 };
  const gsize limit = 600 * STOKER_KIB; /* a third of what all would take */
  Rig *rig = new_rig (&immutable, limit);
  char path[32];
  for (guint i = 0; i < DIRS * FILES; i++) {
    g_snprintf (path, sizeof path, "set/%u/%u", i / FILES, i);
    write_text (rig, path, "x");
  }
  write_text (rig, "pinned/file", "pinned");
  stoker_index_pin (rig->index, "pinned");
  g_assert_cmpint (look_up (rig, call, "pinned/file"), ==, 6);

  for (guint i = 0; i < DIRS; i++) {
    g_snprintf (path, sizeof path, "set/%u", i);
    g_assert_cmpuint (count_names (rig, path), ==, FILES);
    g_assert_cmpint (look_up (rig, NULL, "set/0/absent"), ==, -ENOENT); /* in use, so never forgotten */
    g_assert_cmpuint (rig->size, <=, limit);
  }
  g_assert_cmpuint (rig->size, >, limit / 2);
  g_assert_cmpint (look_up (rig, NULL, "pinned/file"), ==, 6);
  g_assert_cmpint (look_up (rig, NULL, "set/1/absent"), ==, -EAGAIN);

  guint listings = memory_source_calls (rig->source, MEMORY_LIST);
  for (guint i = FILES; i < 10 * FILES; i++) {
    g_snprintf (path, sizeof path, "set/%u/%u", i / FILES, i);
    g_assert_cmpint (look_up (rig, call, path), ==, 1);
  }
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_LIST), ==, listings);
}

static void
test_a_shuffle_that_does_not_fit_keeps_the_listings_that_do (void)
{
  enum { DIRS = 40, FILES = 200 };
  Rig *rig = new_rig (&immutable, 600 * STOKER_KIB); /* three quarters of what all would take */
  char path[32];
  for (guint i = 0; i < DIRS * FILES; i++) {
    g_snprintf (path, sizeof path, "set/%u/%u", i % DIRS, i);
    write_text (rig, path, "x");
  }
  for (guint i = 0; i < DIRS; i++) {
    g_snprintf (path, sizeof path, "set/%u", i);
    count_names (rig, path);
  }
  g_autoptr (GRand) random = g_rand_new_with_seed (1);
  for (guint n = 0; n < 2 * DIRS * FILES; n++) {
    guint i = g_rand_int_range (random, 0, DIRS * FILES);
    g_snprintf (path, sizeof path, "set/%u/%u", i % DIRS, i);
    g_assert_cmpint (look_up (rig, call, path), ==, 1);
  }
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_STAT), <, DIRS * FILES * 3 / 4);
  g_auto (GStrv) listed = stoker_index_listed_below (rig->index, "set");
  g_assert_cmpuint (g_strv_length (listed), >, DIRS / 2);
}

static void
write_classes (const Rig *rig, guint count)
{
  char path[32];
  for (guint i = 0; i < count; i++) {
    g_snprintf (path, sizeof path, "set/%05u/file", i);
    write_text (rig, path, "x");
  }
}

/* A stall may make the parent seem unused, so a few may be lost. */
static void
test_small_directories_are_kept_beside_an_oversized_one (void)
{
  enum { DIRS = 2000, TRIED = 20 };
  Rig *rig = new_rig (&immutable, 128 * STOKER_KIB);
  write_classes (rig, DIRS);
  g_assert_cmpuint (count_names (rig, "set"), ==, DIRS);
  guint kept = 0;
  for (guint i = 0; i < TRIED; i++) {
    char path[32];
    g_snprintf (path, sizeof path, "set/%05u", i);
    g_assert_cmpuint (count_names (rig, path), ==, 1);
    g_strlcat (path, "/file", sizeof path);
    kept += look_up (rig, NULL, path) == 1;
  }
  g_assert_cmpuint (kept, >, TRIED / 2);
}

static void
open_directory (const Rig *rig, const char *path)
{
  g_autoptr (StokerListing) listing = NULL;
  g_assert_cmpint (stoker_index_list (rig->index, call, path, 0, STOKER_LIST_NAMES, &listing), ==, 0);
  stoker_walk_ahead_note (rig->ahead, NULL, path, listing, STOKER_SECOND);
}

static void
test_a_tree_that_does_not_fit_is_listed_just_ahead_of_its_walker (void)
{
  enum { DIRS = 1500, STEPS = 50 };
  Rig *rig = new_rig (&immutable, 400 * STOKER_KIB);
  write_classes (rig, DIRS);
  char path[32];
  for (guint i = 0; i < DIRS; i++) { /* which crowds the first ones out */
    g_snprintf (path, sizeof path, "set/%05u", i);
    count_names (rig, path);
  }

  guint before = memory_source_calls (rig->source, MEMORY_LIST);
  open_directory (rig, "set");
  for (guint i = 0; i < STEPS; i++) {
    g_snprintf (path, sizeof path, "set/%05u", i);
    open_directory (rig, path);
  }
  g_snprintf (path, sizeof path, "set/%05u/file", STEPS + 10);
  while (look_up (rig, NULL, path) != 1)
    g_usleep (STOKER_MS);
  g_assert_cmpuint (memory_source_calls (rig->source, MEMORY_LIST) - before, <, 3 * STEPS);
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/index/check-holds", test_a_check_holds_until_a_refresh);
  g_test_add_func ("/index/absence", test_a_listing_shows_absence_only_where_stable);
  g_test_add_func ("/index/overtaken", test_a_check_that_a_change_overtakes_is_not_kept);
  g_test_add_func ("/index/links", test_links_are_followed_inside_the_source);
  g_test_add_func ("/index/memory", test_memory_levels_off);
  g_test_add_func ("/index/shuffle", test_a_shuffle_that_does_not_fit_keeps_the_listings_that_do);
  g_test_add_func ("/index/oversized", test_small_directories_are_kept_beside_an_oversized_one);
  g_test_add_func ("/index/crowded-walk", test_a_tree_that_does_not_fit_is_listed_just_ahead_of_its_walker);
  return g_test_run ();
}
