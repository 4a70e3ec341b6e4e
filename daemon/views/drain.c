/* Waiting for commits: for `stoker sync`, a reload and the end of a mount. The source may hang, so threads
 * make the commits, and are not waited for without end. */
#include "daemon/views/commit.h"
#include "daemon/views/inherited.h"
#include "daemon/views/refusals.h"
#include "daemon/views/views.h"
#include "lib/base/thread.h"

#define TICK (10 * STOKER_MS)
/* Whoever ends a mount may soon kill it, so pages are saved long before their commit is given up. */
#define SAVE_PAGES_AFTER (3 * STOKER_SECOND)
#define CAUSE "the mount ended before the share had answered their commit"

static gboolean
is_due (StokerViewFile *file, gboolean is_ending)
{
  return file->draft->page_count && !file->draft->refusal
         && (is_ending || !stoker_view_draft_has_writers (file));
}

static void *
commit_last (void *data)
{
  g_autoptr (StokerViewFile) file = data;
  stoker_view_draft_commit (file, TRUE);
  return NULL;
}

static gboolean
join_until (pthread_t thread, gint64 deadline)
{
  gint64 until = g_get_real_time () + deadline - stoker_now ();
  struct timespec time = { until / STOKER_SECOND, until % STOKER_SECOND * 1000 };
  if (pthread_timedjoin_np (thread, NULL, &time) == 0)
    return TRUE;
  pthread_detach (thread);
  return FALSE;
}

/* Returns FALSE if some have not ended by the @deadline, which moves with their size if it @allows_for_size.
 */
static gboolean
commit_all (StokerViews *views, gboolean is_ending, gint64 deadline, gboolean allows_for_size)
{
  while (stoker_inherited_are_due (views, is_ending) && stoker_now () < deadline)
    g_usleep (TICK);
  gboolean have_ended = !stoker_inherited_are_due (views, is_ending);

  g_autoptr (GPtrArray) files = stoker_view_drafts_all (views);
  g_autofree pthread_t *threads = g_new (pthread_t, files->len);
  guint count = 0;
  for (guint i = 0; i < files->len; i++) {
    StokerViewFile *file = files->pdata[i];
    if (!is_due (file, is_ending))
      continue;
    deadline += allows_for_size ? stoker_view_draft_commit_time (file->draft) : 0;
    threads[count++] = stoker_thread_start ("commit", commit_last, stoker_view_file_ref (file));
  }
  for (guint i = 0; i < count; i++)
    have_ended &= join_until (threads[i], deadline);
  return have_ended;
}

/* The commit that hangs has the draft's write_lock, so it is the draft's other lock that stops the pages from
 * changing. Returns the refusal's name, or NULL if there is no need for one. */
static char *
save_pages (StokerViewFile *file)
{
  StokerViews *views = file->place.root->views;
  g_auto (StokerChangedRows) pages = { 0 };
  guint64 base_generation = 0;
  {
    STOKER_LOCK_GUARD (&file->draft->lock);
    if (!file->draft->page_count || file->draft->refusal)
      return NULL;
    stoker_changed_rows_take_pages (&pages, views->vfs, file->draft->pages);
    base_generation = file->draft->base->generation;
  }
  g_autofree char *path = stoker_view_file_path (file);
  return stoker_refusals_save_pages (views, path, base_generation, &pages, CAUSE);
}

/* An inherited draft is among the others before it leaves its own table. */
static gboolean
are_all_committed (StokerViews *views)
{
  if (stoker_inherited_are_due (views, TRUE))
    return FALSE;
  g_autoptr (GPtrArray) files = stoker_view_drafts_all (views);
  for (guint i = 0; i < files->len; i++)
    if (((StokerViewFile *)files->pdata[i])->draft->page_count)
      return FALSE;
  return TRUE;
}

static void
end_commits (StokerViews *views, gint64 deadline)
{
  /* An unmount has just waited, while the mount was still there. */
  gboolean has_waited = views->given_up_at && stoker_now () - views->given_up_at < 2 * STOKER_SECOND;
  if (commit_all (views, TRUE, MIN (deadline, stoker_now () + SAVE_PAGES_AFTER), FALSE))
    return;

  /* The inherited ones come first, as any of them may become an ordinary draft meanwhile. */
  g_autoptr (GPtrArray) inherited_names = stoker_inherited_save_pages (views, CAUSE);
  g_autoptr (GPtrArray) files = stoker_view_drafts_all (views);
  g_autoptr (GPtrArray) names = g_ptr_array_new_with_free_func (g_free);
  for (guint i = 0; i < files->len; i++)
    g_ptr_array_add (names, save_pages (files->pdata[i]));

  if (!has_waited)
    commit_all (views, TRUE, deadline, TRUE);
  for (guint i = 0; i < files->len; i++)
    if (names->pdata[i] && !((StokerViewFile *)files->pdata[i])->draft->page_count)
      stoker_refusals_withdraw (views, names->pdata[i]);
  if (are_all_committed (views))
    for (guint i = 0; i < inherited_names->len; i++)
      stoker_refusals_withdraw (views, inherited_names->pdata[i]);
}

gboolean
stoker_views_await_commits (StokerVfs *vfs, gint64 timeout)
{
  return commit_all (stoker_views_of (vfs), FALSE, stoker_now () + timeout, FALSE);
}

gboolean
stoker_views_drain (StokerVfs *vfs, gboolean is_ending)
{
  StokerViews *views = stoker_views_of (vfs);
  gint64 deadline =
      stoker_now () + MIN (vfs->options->drain_timeout, 2 * vfs->options->source_timeout) + STOKER_SECOND;
  if (is_ending) {
    end_commits (views, deadline);
    return are_all_committed (views);
  }
  gboolean have_ended = commit_all (views, FALSE, deadline, TRUE);
  if (!have_ended)
    views->given_up_at = stoker_now ();
  return have_ended;
}
