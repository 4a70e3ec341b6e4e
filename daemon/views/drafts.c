/* A function whose name ends in _locked needs the lock of the draft's root. */
#include "daemon/views/drafts.h"

#include "daemon/state/creds-table.h"
#include "daemon/state/fdstore.h"
#include "daemon/views/commit-io.h"
#include "lib/base/hash.h"

#define WRITER_TIMEOUT (10 * STOKER_SECOND)

/* The supervisor's copy */

static void
write_record_locked (StokerViewFile *file)
{
  const StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&file->draft->lock);
  StokerDraftRecord record = { STOKER_DRAFT_RECORD_VERSION,
                               { draft->base->generation, draft->base->id },
                               draft->follows,
                               draft->base_is_stale,
                               file->size };
  stoker_pwrite_full (stoker_pages_fd (draft->pages), &record, sizeof record, 0);
}

/* The kernel may forget the node before the last commit has ended, and only the node tells the draft's place.
 */
static void
store_locked (StokerViewFile *file)
{
  StokerViewDraft *draft = file->draft;
  const guint64 facts[STOKER_DRAFT_FACT_COUNT] = { file->node, stoker_creds_table_number (draft->creds) };
  if (draft->is_stored)
    return;
  draft->is_stored = TRUE;
  stoker_nodes_add_lookup (file->place.root->views->vfs->nodes, file->node);
  write_record_locked (file);
  stoker_fdstore_put (STOKER_DRAFT_FD_KIND, file->key, stoker_pages_fd (draft->pages), facts,
                      STOKER_DRAFT_FACT_COUNT);
}

void
stoker_view_drafts_unstore (StokerVfs *vfs, guint64 key, guint64 node)
{
  stoker_fdstore_drop (STOKER_DRAFT_FD_KIND, key);
  stoker_nodes_forget (vfs->nodes, node, 1);
}

static void
unstore_locked (StokerViewFile *file)
{
  if (file->draft->is_stored)
    stoker_view_drafts_unstore (file->place.root->views->vfs, file->key, file->node);
  file->draft->is_stored = FALSE;
}

/* Making and ending */

int
stoker_view_draft_new (const StokerViewPlace *place, guint64 key, const StokerCreds *creds, int fd,
                       StokerViewFile **result)
{
  g_autoptr (StokerViewFile) file = NULL;
  int made = fd < 0 ? fd : stoker_view_file_new (place, key, &file);
  if (made < 0) {
    stoker_close (&fd);
    return made;
  }
  StokerPages *pages = stoker_pages_new (fd, file->size);
  if (!pages)
    return -EIO;

  file->draft = stoker_draft_state_new (place->version, file->view, creds, pages);
  *result = g_steal_pointer (&file);
  return 0;
}

static gboolean
expects_locked (const StokerViewDraft *draft)
{
  return draft->expected && stoker_now () < draft->expected_until;
}

void
stoker_view_draft_end_if_unused (StokerViewFile *file)
{
  StokerRoot *root = file->place.root;
  const StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&root->lock);
  if (draft->writers || expects_locked (draft) || (draft->page_count && !draft->refusal)
      || !g_ptr_array_remove (root->drafts, file))
    return;
  unstore_locked (file);
  stoker_view_file_unref (file); /* The caller has another reference, so nothing is freed under the lock. */
}

gboolean
stoker_view_draft_has_writers (StokerViewFile *file)
{
  STOKER_LOCK_GUARD (&file->place.root->lock);
  return file->draft->writers > 0;
}

GPtrArray *
stoker_view_drafts_all (StokerViews *views)
{
  GPtrArray *files = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_view_file_unref);
  STOKER_LOCK_GUARD (&views->lock);
  GHashTableIter each;
  g_hash_table_iter_init (&each, views->roots);
  for (StokerRoot *root = NULL; g_hash_table_iter_next (&each, NULL, (void **)&root);) {
    STOKER_LOCK_GUARD (&root->lock);
    for (guint i = 0; i < root->drafts->len; i++)
      g_ptr_array_add (files, stoker_view_file_ref (root->drafts->pdata[i]));
  }
  return files;
}

void
stoker_view_drafts_expire (StokerViews *views)
{
  g_autoptr (GPtrArray) files = stoker_view_drafts_all (views);
  for (guint i = 0; i < files->len; i++)
    stoker_view_draft_end_if_unused (files->pdata[i]);
}

/* Where the name leads */

/* This mount's commits may be further than the caller has seen, and one may be on the share before it is
 * noted. */
static gboolean
is_current_locked (const StokerViewFile *file, guint64 generation)
{
  return !file->draft->is_refused
         && file->draft->follows.generation + file->place.root->is_committing >= generation;
}

gboolean
stoker_view_draft_is_current (StokerViewFile *file, guint64 generation)
{
  StokerRoot *root = file->place.root;
  STOKER_LOCK_GUARD (&root->lock);
  return is_current_locked (file, generation) && g_ptr_array_find (root->drafts, file, NULL);
}

static StokerViewFile *
latest_locked (const StokerViewPlace *place)
{
  const GPtrArray *drafts = place->root->drafts;
  for (guint i = drafts->len; i-- > 0;)
    if (g_str_equal (((StokerViewFile *)drafts->pdata[i])->place.path, place->path))
      return drafts->pdata[i];
  return NULL;
}

StokerViewFile *
stoker_view_drafts_find (const StokerViewPlace *place)
{
  STOKER_LOCK_GUARD (&place->root->lock);
  StokerViewFile *file = latest_locked (place);
  gboolean leads = file
                   && (expects_locked (file->draft)
                       || (file->draft->page_count && is_current_locked (file, place->version->generation)));
  return leads ? stoker_view_file_ref (file) : NULL;
}

/* Commits */

static guint64
tensor_of (const StokerViewFile *file)
{
  return stoker_hash (file->place.name, strlen (file->place.name), 0);
}

/* Moves the draft on past the commits of other drafts that have not touched its rows. */
static void
catch_up_locked (StokerViewFile *file)
{
  const StokerRoot *root = file->place.root;
  StokerViewDraft *draft = file->draft;
  for (guint64 i = root->commit_count - MIN (root->commit_count, STOKER_OWN_COMMITS); i < root->commit_count;
       i++) {
    const StokerOwnCommit *commit = &root->commits[i % STOKER_OWN_COMMITS];
    gboolean overlaps = commit->tensor == tensor_of (file) && commit->first_row < draft->end_row
                        && draft->first_row < commit->end_row;
    if (!overlaps && commit->from.generation == draft->follows.generation
        && commit->from.id == draft->follows.id)
      draft->follows = commit->to;
  }
}

StokerGenerationRef
stoker_view_draft_begin_commit (StokerViewFile *file)
{
  STOKER_LOCK_GUARD (&file->place.root->lock);
  file->place.root->is_committing = TRUE;
  return file->draft->follows;
}

void
stoker_view_draft_end_commit (StokerViewFile *file, StokerGenerationRef from, StokerGenerationRef to)
{
  StokerRoot *root = file->place.root;
  StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&root->lock);
  root->is_committing = FALSE;
  if (!to.generation)
    return;
  draft->follows = to;
  draft->is_refused = FALSE;
  root->commits[root->commit_count++ % STOKER_OWN_COMMITS] =
      (StokerOwnCommit){ from, to, tensor_of (file), draft->first_row, draft->end_row };
  for (guint i = 0; i < root->drafts->len; i++) {
    catch_up_locked (root->drafts->pdata[i]);
    write_record_locked (root->drafts->pdata[i]);
  }
}

/* The daemon does not know the writer's umask, so what it makes is like what the store has. */
StokerCachedIo *
stoker_view_draft_io (StokerViewFile *file, const char *below)
{
  StokerViewVersion *base = file->draft->base;
  g_autofree char *manifests = stoker_cached_io_path (base->io, STOKER_MANIFESTS);
  StokerCall call = stoker_source_call (stoker_cache_source (base->io->vfs->cache), file->draft->creds);
  StokerFound dir;
  if (stoker_index_lookup (stoker_cache_index (base->io->vfs->cache), &call, manifests, 0, &dir) < 0)
    dir.attr.mode = S_IRWXU;
  return stoker_commit_io_new (base->io, below, file->draft->creds, stoker_view_version_rights (base).mode,
                               dir.attr.mode);
}

/* Writers */

gboolean
stoker_view_draft_admit (StokerViewFile *file, guint64 generation)
{
  StokerRoot *root = file->place.root;
  StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&root->lock);
  if (!draft || !g_ptr_array_find (root->drafts, file, NULL)
      || !(expects_locked (draft) || is_current_locked (file, generation)))
    return FALSE;
  draft->expected -= draft->expected > 0;
  draft->writers++;
  store_locked (file);
  return TRUE;
}

int
stoker_view_drafts_expect_writer (const StokerViewPlace *place, const StokerCreds *creds)
{
  g_autoptr (StokerViewFile) fresh = NULL;
  int result = stoker_view_draft_new (place, (guint64)g_random_int () << 32 | g_random_int (), creds,
                                      stoker_scratch_file (place->root->views->vfs), &fresh);
  if (result < 0)
    return result;
  STOKER_LOCK_GUARD (&place->root->lock);
  StokerViewFile *file = latest_locked (place);
  if (!file || !is_current_locked (file, place->version->generation)) {
    file = g_steal_pointer (&fresh);
    g_ptr_array_add (place->root->drafts, file);
    catch_up_locked (file);
  }
  file->draft->expected = expects_locked (file->draft) ? file->draft->expected + 1 : 1;
  file->draft->expected_until = stoker_now () + WRITER_TIMEOUT;
  return 0;
}

void
stoker_view_draft_init_writer (StokerOpenFile *writer)
{
  writer->layer = STOKER_LAYER_VIEW;
  writer->state = g_new0 (atomic_bool, 1);
  writer->free_state = g_free;
}

gboolean
stoker_view_draft_note_close (StokerViewFile *file, atomic_bool *is_counted)
{
  STOKER_LOCK_GUARD (&file->place.root->lock);
  file->draft->writers -= !atomic_exchange (is_counted, TRUE);
  return !file->draft->writers;
}
