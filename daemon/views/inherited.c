#include "daemon/views/inherited.h"

#include "daemon/state/creds-table.h"
#include "daemon/state/fdstore.h"
#include "daemon/views/commit.h"
#include "daemon/views/recovery.h"
#include "daemon/views/refusals.h"

typedef struct {
  StokerStoredFd stored;
  StokerDraftRecord record;
  StokerPages *pages; /* NULL if the descriptor cannot be read */
  char *path;         /* of the view, with the mountpoint */
  GPtrArray *writers; /* of StokerOpenFile, holding references */
} Inherited;

struct StokerInheritedDrafts {
  pthread_mutex_t lock; /* taken after the views' recovery_lock, and never held across calls to the source */
  GHashTable *by_key;   /* changes only under both of those */
};

static void
free_inherited (void *data)
{
  g_autofree Inherited *inherited = data;
  close ((int)inherited->stored.fd);
  g_clear_pointer (&inherited->pages, stoker_pages_free);
  g_free (inherited->path);
  g_ptr_array_unref (inherited->writers);
}

static int
reopen (const Inherited *inherited)
{
  return stoker_result (fcntl ((int)inherited->stored.fd, F_DUPFD_CLOEXEC, 0));
}

static Inherited *
new_inherited (StokerVfs *vfs, const StokerStoredFd *stored)
{
  g_autofree char *inside = stoker_nodes_path (vfs->nodes, stored->facts[STOKER_DRAFT_FACT_NODE]);
  Inherited *inherited = g_new (Inherited, 1);
  *inherited =
      (Inherited){ *stored, .path = g_build_filename (vfs->places->mountpoint, inside, NULL),
                   .writers = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_open_file_unref) };
  if (stoker_pread_full ((int)stored->fd, &inherited->record, sizeof (StokerDraftRecord), 0)
          == sizeof (StokerDraftRecord)
      && inherited->record.version == STOKER_DRAFT_RECORD_VERSION)
    inherited->pages = stoker_pages_new (reopen (inherited), inherited->record.view_size);
  return inherited;
}

static guint
count_writers (const Inherited *inherited)
{
  guint count = 0;
  for (guint i = 0; i < inherited->writers->len; i++)
    count += !*(atomic_bool *)((StokerOpenFile *)inherited->writers->pdata[i])->state;
  return count;
}

static gboolean
has_pages (const Inherited *inherited)
{
  return !inherited->pages || stoker_pages_count (inherited->pages);
}

/* Returns the refusal's name, or NULL. */
static char *
save_pages (StokerViews *views, const Inherited *inherited, const char *cause)
{
  g_auto (StokerChangedRows) pages = { 0 };
  if (!has_pages (inherited))
    return NULL;
  if (inherited->pages)
    stoker_changed_rows_take_pages (&pages, views->vfs, inherited->pages);
  return stoker_refusals_save_pages (views, inherited->path, inherited->record.base.generation, &pages,
                                     cause);
}

/* The caller of forget() and give_up() holds the views' recovery_lock. */
static void
forget (StokerViews *views, guint64 key)
{
  STOKER_LOCK_GUARD (&views->inherited->lock);
  g_hash_table_remove (views->inherited->by_key, &key);
}

static void
give_up (StokerViews *views, guint64 key)
{
  const Inherited *inherited = g_hash_table_lookup (views->inherited->by_key, &key);
  if (!inherited)
    return;
  g_free (save_pages (views, inherited,
                      "the daemon was restarted, and the generation that they changed has gone"));
  stoker_view_drafts_unstore (views->vfs, key, inherited->stored.facts[STOKER_DRAFT_FACT_NODE]);
  forget (views, key);
}

static int
rebuild (const Inherited *inherited, StokerViewPlace *place, const StokerCall *call, StokerViewFile **file)
{
  const StokerStoredFd *stored = &inherited->stored;
  StokerDraftRecord record = inherited->record;
  if (!inherited->pages)
    return -ESTALE;
  int result =
      stoker_root_version (place->root, call, record.base.generation, stoker_now (), &place->version);
  if (result < 0 || place->version->id != record.base.id)
    return result < 0 && result != -ENOENT ? result : -ESTALE;
  result = stoker_view_draft_new (place, stored->key,
                                  stoker_creds_table_creds (stored->facts[STOKER_DRAFT_FACT_CREDS]),
                                  reopen (inherited), file);
  if (result < 0)
    return result;

  StokerViewDraft *draft = (*file)->draft;
  (*file)->node = stored->facts[STOKER_DRAFT_FACT_NODE];
  draft->follows = record.follows;
  draft->base_is_stale = record.base_is_stale != 0;
  draft->is_stored = TRUE;
  draft->writers = count_writers (inherited);
  STOKER_LOCK_GUARD (&place->root->lock);
  g_ptr_array_add (place->root->drafts, stoker_view_file_ref (*file));
  return 0;
}

int
stoker_inherited_restore (StokerViewPlace *place, const StokerCall *call, guint64 key, StokerViewFile **file)
{
  StokerViews *views = place->root->views;
  const Inherited *inherited = g_hash_table_lookup (views->inherited->by_key, &key);
  int result = inherited ? rebuild (inherited, place, call, file) : STOKER_PASS;
  if (result == 0)
    forget (views, key);
  if (result == -ESTALE)
    give_up (views, key);
  return result;
}

gboolean
stoker_inherited_are_due (StokerViews *views, gboolean is_ending)
{
  STOKER_LOCK_GUARD (&views->inherited->lock);
  GHashTableIter each;
  g_hash_table_iter_init (&each, views->inherited->by_key);
  for (const Inherited *inherited = NULL; g_hash_table_iter_next (&each, NULL, (void **)&inherited);)
    if (has_pages (inherited) && (is_ending || !count_writers (inherited)))
      return TRUE;
  return FALSE;
}

GPtrArray *
stoker_inherited_save_pages (StokerViews *views, const char *cause)
{
  GPtrArray *names = g_ptr_array_new_with_free_func (g_free);
  STOKER_LOCK_GUARD (&views->inherited->lock);
  GHashTableIter each;
  g_hash_table_iter_init (&each, views->inherited->by_key);
  for (const Inherited *inherited = NULL; g_hash_table_iter_next (&each, NULL, (void **)&inherited);) {
    char *name = save_pages (views, inherited, cause);
    if (name)
      g_ptr_array_add (names, name);
  }
  return names;
}

typedef struct {
  StokerViews *views;
  guint64 key, node;
  const StokerCreds *creds;
} Restoration;

static void
restore_unasked (void *data)
{
  g_autofree Restoration *restoration = data;
  g_autoptr (StokerViewFile) file = NULL;
  for (;;) {
    StokerCall call =
        stoker_source_call (stoker_cache_source (restoration->views->vfs->cache), restoration->creds);
    int result = stoker_view_file_of (restoration->views, &call, restoration->node, &file);
    if (result == 0 || result == -ESTALE)
      break;
    g_usleep (STOKER_SECOND);
  }
  if (file && file->draft && !stoker_view_draft_has_writers (file))
    stoker_view_draft_commit (file, TRUE);
  if (file)
    return;
  /* The draft's whole store may have gone. */
  STOKER_LOCK_GUARD (&restoration->views->recovery_lock);
  give_up (restoration->views, restoration->key);
}

void
stoker_inherited_load (StokerViews *views)
{
  g_autoptr (GArray) storeds = stoker_fdstore_take (STOKER_DRAFT_FD_KIND);
  g_autoptr (GPtrArray) writers = stoker_open_files_of_layer (views->vfs->handles, STOKER_LAYER_VIEW);
  STOKER_LOCK_GUARD (&views->recovery_lock);
  views->inherited = g_new0 (StokerInheritedDrafts, 1);
  views->inherited->by_key = g_hash_table_new_full (g_int64_hash, g_int64_equal, NULL, free_inherited);

  for (guint i = 0; i < storeds->len; i++) {
    Inherited *inherited = new_inherited (views->vfs, &g_array_index (storeds, StokerStoredFd, i));
    Restoration restoration = { views, inherited->stored.key, inherited->stored.facts[STOKER_DRAFT_FACT_NODE],
                                stoker_creds_table_creds (inherited->stored.facts[STOKER_DRAFT_FACT_CREDS]) };
    for (guint j = 0; j < writers->len; j++) {
      StokerOpenFile *writer = writers->pdata[j];
      if (writer->node != restoration.node)
        continue;
      stoker_view_draft_init_writer (writer);
      stoker_open_file_ref (writer);
      g_ptr_array_add (inherited->writers, writer);
    }
    g_hash_table_insert (views->inherited->by_key, &inherited->stored.key, inherited);
    stoker_pool_push (stoker_pool (STOKER_POOL_READ), restore_unasked,
                      g_memdup2 (&restoration, sizeof restoration));
  }
}
