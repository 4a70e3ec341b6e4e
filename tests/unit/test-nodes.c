#include "daemon/protocol/link.h"
#include "daemon/state/fdstore.h"
#include "daemon/state/handles.h"
#include "daemon/state/node-versions.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define ROOT STOKER_ROOT_NODE

static StokerFound
found (mode_t type, guint64 ino, guint64 version)
{
  return (StokerFound){ .attr = { .ino = ino,
                                  .size = version,
                                  .mtime = version,
                                  .nlink = 1,
                                  .incarnation = 1,
                                  .mode = type | 0644 },
                        .checked_at = (gint64)version };
}

static guint64
enter (StokerNodes *nodes, guint64 parent, const char *name, StokerFound what)
{
  guint64 id = 0;
  g_assert_cmpint (stoker_nodes_enter (nodes, parent, name, &what, &id), ==, STOKER_NODE_CURRENT);
  return id;
}

static void
assert_path (StokerNodes *nodes, guint64 id, const char *expected)
{
  g_autofree char *path = stoker_nodes_path (nodes, id);
  g_assert_cmpstr (path, ==, expected);
}

static gboolean
exists (StokerNodes *nodes, guint64 id)
{
  return stoker_nodes_get (nodes, id, &(StokerNode){ 0 });
}

static void
test_a_node_lives_while_it_has_a_lookup_or_a_child (StokerNodes *nodes)
{
  guint64 dir = enter (nodes, ROOT, "dir", found (S_IFDIR, 2, 1));
  guint64 file = enter (nodes, dir, "file", found (S_IFREG, 3, 1));
  g_assert_cmpuint (enter (nodes, dir, "file", found (S_IFREG, 3, 1)), ==, file);

  stoker_nodes_forget (nodes, dir, 1);
  stoker_nodes_forget (nodes, file, 1);
  assert_path (nodes, file, "dir/file");
  stoker_nodes_forget (nodes, file, 1);
  g_assert_cmpuint (stoker_nodes_count (nodes), ==, 0);

  guint64 later = enter (nodes, ROOT, "dir", found (S_IFDIR, 2, 1));
  g_assert_true (later != dir && later != file);
  g_assert_false (exists (nodes, dir) || exists (nodes, file));
}

static void
test_a_file_has_many_names_and_a_directory_one (StokerNodes *nodes)
{
  guint64 dir = enter (nodes, ROOT, "old", found (S_IFDIR, 2, 1));
  guint64 file = enter (nodes, dir, "a", found (S_IFREG, 3, 1));
  g_assert_cmpuint (enter (nodes, ROOT, "b", found (S_IFREG, 3, 1)), ==, file);
  stoker_nodes_add_name (nodes, dir, ROOT, "new");
  stoker_nodes_drop_name (nodes, file, ROOT, "b");
  assert_path (nodes, file, "new/a");

  guint64 below = enter (nodes, dir, "below", found (S_IFDIR, 4, 1));
  stoker_nodes_add_name (nodes, dir, below, "loop");
  assert_path (nodes, below, "new/below");
  stoker_nodes_drop_name (nodes, dir, ROOT, "new");
  assert_path (nodes, file, NULL);
}

static void
test_a_reused_inode_number_is_another_node (StokerNodes *nodes)
{
  guint64 first = enter (nodes, ROOT, "file", found (S_IFREG, 3, 1));
  StokerFound second = found (S_IFREG, 3, 2);
  second.attr.incarnation++;
  g_assert_cmpint (stoker_nodes_match (nodes, first, &second), ==, STOKER_NODE_OTHER);
  g_assert_cmpuint (enter (nodes, ROOT, "file", second), !=, first);
}

static void
test_nothing_is_pushed_during_a_switch (StokerNodes *nodes)
{
  StokerFound old = found (S_IFREG, 3, 1), new = found (S_IFREG, 3, 2);
  StokerFileInfo old_file = stoker_file_info ("file", &old), new_file = stoker_file_info ("file", &new);
  guint64 id = enter (nodes, ROOT, "file", old);
  StokerNode node;
  StokerContent before;
  g_assert_true (stoker_nodes_serve (nodes, id, old_file.content.id, FALSE, &node));
  g_assert_cmpint (stoker_nodes_match (nodes, id, &new), ==, STOKER_NODE_OUTDATED);
  g_assert_false (stoker_nodes_begin_switch (nodes, id, &new, STOKER_SWITCH_IF_UNREAD, &before));

  g_assert_true (stoker_nodes_begin_switch (nodes, id, &new, STOKER_SWITCH_INVALIDATE, &before));
  g_assert_true (stoker_content_equal (before.id, old_file.content.id));
  g_assert_false (stoker_nodes_serve (nodes, id, old_file.content.id, FALSE, &node));
  g_assert_cmpint (stoker_nodes_match (nodes, id, &new), ==, STOKER_NODE_SWITCHING);
  g_assert_cmpuint (stoker_nodes_begin_push (nodes, &new_file), ==, 0);

  stoker_nodes_end_switch (nodes, id);
  g_assert_cmpint (stoker_nodes_match (nodes, id, &old), ==, STOKER_NODE_AHEAD);
  g_assert_cmpuint (stoker_nodes_begin_push (nodes, &old_file), ==, 0);
  g_assert_cmpuint (stoker_nodes_begin_push (nodes, &new_file), ==, id);
}

static void
test_a_covered_node_serves_none_of_the_sources_bytes (StokerNodes *nodes)
{
  StokerFound file = found (S_IFREG, 3, 1), landed = found (S_IFREG, 9, 2);
  guint64 id = enter (nodes, ROOT, "file", file);
  StokerNode node;
  stoker_nodes_cover (nodes, id, STOKER_LAYER_STAGED);
  g_assert_cmpint (stoker_nodes_match (nodes, id, &file), ==, STOKER_NODE_COVERED);
  g_assert_false (stoker_nodes_serve (nodes, id, stoker_attr_content (&file.attr), FALSE, &node));
  stoker_nodes_rebind (nodes, id, &landed, STOKER_LAYER_SOURCE);
  g_assert_cmpuint (enter (nodes, ROOT, "file", landed), ==, id);
}

static gint64
resident_kib (void)
{
  g_autofree char *text = NULL;
  g_assert_true (g_file_get_contents ("/proc/self/smaps_rollup", &text, NULL, NULL));
  return g_ascii_strtoll (strstr (text, "Pss_Shmem:") + strlen ("Pss_Shmem:"), NULL, 10);
}

static void
test_forgotten_nodes_give_back_their_memory_but_not_their_ids (StokerNodes *nodes)
{
  enum { FILES = 20000, KEPT_EVERY = 1000 };
  g_autoptr (GHashTable) given = g_hash_table_new (g_int64_hash, g_int64_equal);
  g_autofree guint64 *ids = g_new (guint64, (gsize)3 * FILES);
  char name[16];
  for (guint first = 0; first < 3 * FILES; first += FILES) {
    for (guint i = first; i < first + FILES; i++) {
      g_snprintf (name, sizeof name, "%u", i);
      ids[i] = enter (nodes, ROOT, name, found (S_IFREG, 2 + i, 1));
      g_assert_true (g_hash_table_add (given, &ids[i]));
      g_assert_cmpuint ((guint32)ids[i], <, FILES + FILES / 10); /* so the slots are used again */
    }
    for (guint i = first; i < first + FILES; i++)
      stoker_nodes_forget (nodes, ids[i], i % KEPT_EVERY != 0);
    gint64 before = resident_kib ();
    stoker_nodes_trim (nodes);
    g_assert_cmpint (resident_kib (), <, before - FILES * 40 / 1024);
  }
  for (guint i = 0; i < 3 * FILES; i++) {
    g_snprintf (name, sizeof name, "%u", i);
    assert_path (nodes, ids[i], i % KEPT_EVERY ? NULL : name);
    g_assert_cmpuint (stoker_nodes_child (nodes, ROOT, name), ==, i % KEPT_EVERY ? 0 : ids[i]);
  }
}

/* Kills */

/* Starts a process that inherits the @stored descriptors, as a supervisor would. */
static pid_t
start_process (const GArray *stored, int link, void (*run) (int ready), int ready)
{
  pid_t pid = fork ();
  if (pid)
    return pid;
  int status = memfd_create ("status", 0), handoff = memfd_create ("handoff", 0);
  StokerHandoff head = { STOKER_LINK_VERSION, link, status, -1 };
  g_assert_cmpint (ftruncate (status, sizeof (StokerSharedStatus)), ==, 0);
  stoker_pwrite_full (handoff, &head, sizeof head, 0);
  stoker_pwrite_full (handoff, stored->data, stored->len * sizeof (StokerStoredFd), sizeof head);
  g_assert_true (stoker_fdstore_inherit (handoff, NULL));
  run (ready);
  _exit (1);
}

/* Finds the node and the handle that the first process made, and then makes and drops others until killed. */
static void
check_and_churn (int ready)
{
  StokerNodes *nodes = stoker_nodes_new (FALSE);
  StokerHandles *handles = stoker_handles_new ();
  StokerHandleFacts facts;
  guint64 handle = 0;
  if (!stoker_handles_next (handles, &handle, &facts)) {
    guint64 dir = enter (nodes, ROOT, "a", found (S_IFDIR, 2, 1));
    facts = (StokerHandleFacts){ .node = enter (nodes, dir, "file", found (S_IFREG, 3, 1)), .mark = dir };
    stoker_handles_open (handles, &facts, NULL);
  }
  g_autofree char *path = stoker_nodes_path (nodes, facts.node);
  g_assert_true (!g_strcmp0 (path, "a/file") || !g_strcmp0 (path, "b/file"));
  g_assert_cmpuint (enter (nodes, facts.mark, "file", found (S_IFREG, 3, 1)), ==, facts.node);
  g_assert_cmpint (write (ready, "", 1), ==, 1);

  for (guint64 turn = 0;; turn++) {
    guint64 other = enter (nodes, facts.mark, "other", found (S_IFREG, 4 + turn % 100, 1));
    stoker_nodes_add_name (nodes, facts.mark, ROOT, turn % 2 ? "a" : "b");
    stoker_handles_close (handles, other,
                          stoker_handles_open (handles, &(StokerHandleFacts){ .node = other }, NULL));
    stoker_nodes_forget (nodes, other, G_MAXUINT32);
  }
}

static void
test_the_tables_outlive_a_kill_at_any_point (void)
{
  g_autoptr (GArray) stored = g_array_new (FALSE, FALSE, sizeof (StokerStoredFd));
  for (int life = 0; life < 40; life++) {
    int link[2], ready[2];
    char byte = 0;
    g_assert_true (socketpair (AF_UNIX, SOCK_SEQPACKET, 0, link) == 0 && pipe (ready) == 0);
    pid_t pid = start_process (stored, link[1], check_and_churn, ready[1]);
    close (link[1]);
    close (ready[1]);
    g_assert_cmpint (read (ready[0], &byte, 1), ==, 1);
    g_usleep (g_test_rand_int_range (0, 500));
    kill (pid, SIGKILL);
    waitpid (pid, NULL, 0);
    for (StokerLinkMessage message; stoker_link_receive (link[0], &message) > 0;)
      g_array_append_val (stored, message.stored);
    close (link[0]);
    close (ready[0]);
  }
}

static void
run_on_new_table (const void *test)
{
  static StokerNodes *tables[8]; /* a table lasts as long as its process */
  static guint count;
  ((void (*) (StokerNodes *))test) (tables[count++] = stoker_nodes_new (FALSE));
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
#define ADD(name) g_test_add_data_func ("/nodes/" #name, test_##name, run_on_new_table)
  ADD (a_node_lives_while_it_has_a_lookup_or_a_child);
  ADD (a_file_has_many_names_and_a_directory_one);
  ADD (a_reused_inode_number_is_another_node);
  ADD (nothing_is_pushed_during_a_switch);
  ADD (a_covered_node_serves_none_of_the_sources_bytes);
  ADD (forgotten_nodes_give_back_their_memory_but_not_their_ids);
  g_test_add_func ("/nodes/the_tables_outlive_a_kill_at_any_point",
                   test_the_tables_outlive_a_kill_at_any_point);
  return g_test_run ();
}
