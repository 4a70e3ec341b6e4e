/* The overlay over a source in memory. Each test plays the kernel and the flusher, in a process of its own.
 */
#include "cache/source/posix/change.h"
#include "daemon/reads/reads.h"
#include "daemon/vfs/change.h"
#include "daemon/writes/overlay/work.h"
#include "daemon/writes/through/open-inode.h"
#include "tests/unit/memory-source.h"

#include <sys/wait.h>

static char *cache_dir;
static StokerVfs vfs;
static StokerSource *source;
static StokerOverlay *overlay;

/* A source in memory is no filesystem, so the linker sends these calls here. It lets anybody write, and opens
 * nothing, which must not stop a save. */

/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__ (stoker_source_look_at) __wrap_stoker_source_look_at;
__typeof__ (stoker_source_open_as) __wrap_stoker_source_open_as;
__typeof__ (stoker_source_access) __wrap_stoker_source_access;

int
__wrap_stoker_source_look_at (StokerSource *from, const StokerCreds *creds, const char *path,
                              gboolean asks_server, StokerAttr *attr)
{
  StokerEntry entry = { 0 };
  int result = stoker_source_stat (from, &(StokerCall){ creds, 0 }, path, STOKER_ASK_NOTHING, &entry);
  *attr = entry.attr;
  return result;
}

int
__wrap_stoker_source_open_as (StokerSource *from, const StokerCreds *creds, const char *path, int flags,
                              mode_t mode, StokerAttr *attr)
{
  return -EIO;
}

int
__wrap_stoker_source_access (StokerSource *from, const StokerCall *call, const char *path, int mode)
{
  return 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* The kernel */

struct StokerReply {
  char *_Atomic text; /* NULL until the read is answered */
};

static gboolean
reply_status (StokerReply *reply, int result)
{
  g_error ("a read has failed: %s", g_strerror (-result));
  return FALSE;
}

static gboolean
reply_data (StokerReply *reply, const void *bytes, gsize size)
{
  reply->text = g_strndup (bytes, size);
  return TRUE;
}

static gboolean
is_interrupted (StokerReply *reply)
{
  return FALSE;
}

static int
drop_pages (guint64 node, gint64 offset, guint64 size)
{
  return 0;
}

static int
drop_name (guint64 parent, const char *name)
{
  return 0;
}

static void
start (void)
{
  static const StokerKernel kernel = { .reply_status = reply_status,
                                       .reply_data = reply_data,
                                       .is_interrupted = is_interrupted,
                                       .drop_pages = drop_pages,
                                       .drop_name = drop_name };
  g_log_set_always_fatal (G_LOG_LEVEL_CRITICAL); /* an incident is logged as a warning */
  source = memory_source_new ();
  memory_source_write (source, "old.pt", "0123456789", 10);
  StokerOptions *options = stoker_options_new ();
  options->writes = STOKER_WRITES_BACK;
  static StokerCacheDisk disk = { .limit = 64 * STOKER_MIB };
  disk.dir = stoker_cache_dir_open (cache_dir, &(StokerCacheSource){ "/source", 1 }, -1, NULL);
  stoker_cache_dir_set_journal (disk.dir, 1);
  StokerCacheSettings settings = { .disks = &disk,
                                   .disk_count = 1,
                                   .dir = disk.dir,
                                   .disk_limit = disk.limit,
                                   .memory_limit = 64 * STOKER_MIB,
                                   .ttl = options->ttl,
                                   .source_timeout = options->source_timeout,
                                   .fetchers = 2,
                                   .max_open_files = 16,
                                   .class_rules = options->class_rules };
  vfs = (StokerVfs){ .options = options, .places = stoker_source_places (source), .kernel = &kernel };
  stoker_pools_configure (settings.fetchers);
  stoker_vfs_start (&vfs);
  vfs.cache = stoker_cache_new (source, &settings);
  stoker_reads_start (&vfs, source);
  vfs.providers[STOKER_LAYER_SOURCE] = &stoker_source_provider;
  vfs.layer_state[STOKER_LAYER_OPEN_INODE] = stoker_through_new ();
  vfs.await_names = stoker_overlay_await_names;

  overlay = vfs.layer_state[STOKER_LAYER_STAGED] = stoker_overlay_open (&vfs, cache_dir, NULL, NULL);
  g_assert_nonnull (overlay);
  vfs.providers[STOKER_LAYER_STAGED] = &stoker_overlay_provider;
  stoker_overlay_replay (overlay);
}

/* Returns the node that it has made, if any. */
static guint64
change (guint64 node, StokerChangeRequest request)
{
  StokerCall call = stoker_source_call (source, NULL);
  request.request = (StokerRequest){ .vfs = &vfs, .node = node, .arrived_at = stoker_now () };
  g_assert_cmpint (stoker_overlay_provider.change (&request, &call), ==, 0);
  return request.entry;
}

/* 0 if nothing has the name. */
static guint64
look_up (const char *name)
{
  StokerCall call = stoker_source_call (source, NULL);
  StokerFound found;
  guint64 node = 0;
  int result = stoker_lookup (&vfs, &call, STOKER_ROOT_NODE, name, &found, &node);
  g_assert_true (result == 0 || result == -ENOENT);
  return result == 0 ? node : 0;
}

static void
assert_holds (const char *name, const char *expected)
{
  StokerReply reply = { NULL };
  StokerRequest request = {
    .vfs = &vfs, .node = look_up (name), .arrived_at = stoker_now (), .reply = &reply
  };
  g_assert_cmpint (stoker_layer_of (&vfs, request.node), ==, STOKER_LAYER_STAGED);
  stoker_overlay_provider.read (&request, &(StokerNode){ .id = request.node }, 0, STOKER_BLOCK);
  while (!reply.text)
    g_usleep (STOKER_MS);
  g_autofree char *text = reply.text;
  g_assert_cmpstr (text, ==, expected);
}

static StokerOpenFile *
open_file (const char *name)
{
  StokerOpenFile *file = stoker_open_file_new (look_up (name), NULL, O_WRONLY);
  file->is_writer = TRUE;
  if (file->node)
    change (file->node, (StokerChangeRequest){ .verb = STOKER_VERB_OPEN, .file = file });
  else
    file->node =
        change (STOKER_ROOT_NODE,
                (StokerChangeRequest){
                    .verb = STOKER_VERB_CREATE, .name = name, .mode = S_IFREG | 0644, .file = file });
  return file;
}

static void
write_at (StokerOpenFile *file, guint64 offset, const char *text)
{
  change (
      file->node,
      (StokerChangeRequest){
          .verb = STOKER_VERB_WRITE, .file = file, .offset = offset, .data = text, .size = strlen (text) });
}

static void
close_file (StokerOpenFile *file)
{
  change (file->node, (StokerChangeRequest){ .verb = STOKER_VERB_FLUSH, .file = file });
  change (file->node, (StokerChangeRequest){ .verb = STOKER_VERB_RELEASE, .file = file });
  stoker_open_file_unref (file);
}

static void
save (const char *name, const char *text)
{
  StokerOpenFile *file = open_file (name);
  write_at (file, 0, text);
  close_file (file);
}

static void
remove_name (const char *name)
{
  change (STOKER_ROOT_NODE, (StokerChangeRequest){ .verb = STOKER_VERB_REMOVE, .name = name });
}

/* The flusher */

/* @paths has those of the works, with spaces between. */
static GArray *
take (StokerPhase phase, StokerTask task, const char *paths)
{
  GArray *works = stoker_overlay_take (overlay, phase);
  g_autoptr (GString) taken = g_string_new (NULL);
  for (guint i = 0; i < works->len; i++)
    g_string_append_printf (taken, i ? " %s" : "%s", g_array_index (works, StokerWork, i).to.path);
  g_assert_cmpstr (taken->str, ==, paths);
  g_assert_cmpint (g_array_index (works, StokerWork, 0).task, ==, task);
  return works;
}

static const StokerWork *
first (const GArray *works)
{
  return (const void *)works->data;
}

/* With an @error, the first has failed. Frees @works. */
static void
finish (GArray *works, int error)
{
  stoker_overlay_finish (overlay, first (works), works->len, (StokerResult){ error ? 0 : works->len, error });
  g_array_unref (works);
}

static void
upload (const char *path, const char *expected)
{
  GArray *works = take (STOKER_PHASE_UPLOAD, STOKER_TASK_UPLOAD, path);
  char text[64] = "";
  stoker_autofd int fd = stoker_work_open_data (first (works), O_RDONLY);
  g_assert_cmpint (read (fd, text, sizeof text - 1), ==, first (works)->attrs.to.size);
  g_assert_cmpstr (text, ==, expected);
  g_assert_cmpint (stoker_work_check_digest (first (works)), ==, 0);
  stoker_work_end_upload (first (works), &first (works)->attrs.to);
  finish (works, 0);
}

static guint64
count_dirty (void)
{
  StokerOverlayStatus status = stoker_overlay_status (overlay);
  g_free (status.last_error);
  return status.dirty_changes;
}

/* Tests */

static void
test_shows_changes (void)
{
  save ("new.pt", "weights");
  assert_holds ("new.pt", "weights");
  StokerOpenFile *file = open_file ("old.pt");
  write_at (file, 3, "abc");
  write_at (file, 10, "!");
  close_file (file);
  assert_holds ("old.pt", "012abc6789!");
  remove_name ("old.pt");
  g_assert_cmpuint (look_up ("old.pt"), ==, 0);
  g_assert_cmpuint (count_dirty (), ==, 3);
}

static void
test_folds (void)
{
  save ("scratch", "gone");
  remove_name ("scratch");
  save ("model.tmp", "weights");
  change (STOKER_ROOT_NODE, (StokerChangeRequest){ .verb = STOKER_VERB_RENAME,
                                                   .name = "model.tmp",
                                                   .other = STOKER_ROOT_NODE,
                                                   .new_name = "old.pt" });
  g_assert_cmpuint (count_dirty (), ==, 1);
  upload ("old.pt", "weights");
  GArray *works = take (STOKER_PHASE_LAND, STOKER_TASK_LAND, "old.pt");
  g_assert_cmpuint (first (works)->victim.on_share.size, ==, 10);
  finish (works, 0);
  g_assert_cmpuint (count_dirty (), ==, 0);
}

static void
test_lands_in_order_of_closes (void)
{
  StokerOpenFile *marker = open_file ("DONE");
  write_at (marker, 0, "1");
  save ("shard", "weights");
  close_file (marker);
  remove_name ("old.pt");
  upload ("shard", "weights");
  upload ("DONE", "1");
  finish (take (STOKER_PHASE_LAND, STOKER_TASK_LAND, "shard DONE"), 0);
  finish (take (STOKER_PHASE_LAND, STOKER_TASK_LAND, "old.pt"), 0);
  g_assert_cmpuint (count_dirty (), ==, 0);
}

static void
test_nothing_passes_a_failure (void)
{
  save ("shard", "weights");
  save ("DONE", "1");
  finish (take (STOKER_PHASE_UPLOAD, STOKER_TASK_UPLOAD, "shard"), -EIO);
  GArray *works = take (STOKER_PHASE_UPLOAD, STOKER_TASK_UPLOAD, "shard");
  g_assert_cmpuint (first (works)->failures, ==, 1);
  finish (works, 0);
  finish (take (STOKER_PHASE_LAND, STOKER_TASK_LAND, "shard"), 0);
  g_assert_cmpuint (count_dirty (), ==, 1);
}

static void
test_a_loss_spares_the_old_checkpoint (void)
{
  save ("shard", "weights");
  save ("DONE", "1");
  remove_name ("old.pt");
  upload ("shard", "weights");
  g_autoptr (GPtrArray) paths = g_ptr_array_new ();
  g_ptr_array_add (paths, "shard");
  json_t *report = stoker_overlay_sync (overlay, &(StokerSync){ .set_aside = paths });
  g_assert_cmpint (json_integer_value (json_object_get (report, "incident_count")), ==, 1);
  json_decref (report);

  finish (take (STOKER_PHASE_LAND, STOKER_TASK_CLEAN_UP, "shard"), 0);
  finish (take (STOKER_PHASE_LAND, STOKER_TASK_GIVE_UP, "DONE"), 0);
  g_assert_cmpuint (look_up ("DONE"), ==, 0);
  g_assert_true (first (take (STOKER_PHASE_LAND, STOKER_TASK_LAND, "old.pt"))->is_cautious);
}

static void
save_and_die (void)
{
  save ("shard", "weights");
  remove_name ("old.pt");
  write_at (open_file ("unfinished"), 0, "half");
}

static void
test_replays (void)
{
  assert_holds ("shard", "weights");
  g_assert_cmpuint (look_up ("old.pt"), ==, 0);
  g_assert_cmpuint (look_up ("unfinished"), ==, 0);
  g_assert_cmpuint (stoker_overlay_status (overlay).set_aside_bytes, >, 0);
  upload ("shard", "weights");
  finish (take (STOKER_PHASE_LAND, STOKER_TASK_LAND, "shard"), 0);
  finish (take (STOKER_PHASE_LAND, STOKER_TASK_LAND, "old.pt"), 0);
}

typedef struct {
  const char *name;
  GTestFunc lives[2]; /* one after the other, on one cache directory */
} Test;

static void
run (const void *data)
{
  const Test *test = data;
  g_autofree char *dir = cache_dir = g_dir_make_tmp ("stoker-overlay-XXXXXX", NULL);
  int status = 0;
  for (gsize i = 0; status == 0 && i < G_N_ELEMENTS (test->lives) && test->lives[i]; i++) {
    pid_t child = fork ();
    if (child == 0) {
      alarm (20); /* a take waits for ever for work that does not come */
      start ();
      test->lives[i]();
      _exit (0);
    }
    g_assert_cmpint (waitpid (child, &status, 0), ==, child);
  }
  g_assert_true (g_spawn_sync (NULL, (char *[]){ "rm", "-r", dir, NULL }, NULL, G_SPAWN_SEARCH_PATH, NULL,
                               NULL, NULL, NULL, NULL, NULL));
  g_assert_cmpint (status, ==, 0);
}

int
main (int argc, char **argv)
{
  static const Test tests[] = {
    { "/overlay/shows-changes", { test_shows_changes } },
    { "/overlay/folds", { test_folds } },
    { "/overlay/lands-in-order-of-closes", { test_lands_in_order_of_closes } },
    { "/overlay/nothing-passes-a-failure", { test_nothing_passes_a_failure } },
    { "/overlay/a-loss-spares-the-old-checkpoint", { test_a_loss_spares_the_old_checkpoint } },
    { "/overlay/replays", { save_and_die, test_replays } },
  };
  g_test_init (&argc, &argv, NULL);
  for (gsize i = 0; i < G_N_ELEMENTS (tests); i++)
    g_test_add_data_func (tests[i].name, &tests[i], run);
  return g_test_run ();
}
