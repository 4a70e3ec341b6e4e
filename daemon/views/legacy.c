#include "daemon/views/legacy.h"

#include "daemon/state/creds-table.h"
#include "daemon/state/fdstore.h"
#include "daemon/views/refusals.h"

#define KIND "view-draft"
#define RECORD_VERSION 1

enum { FACT_NODE, FACT_CREDS, FACT_COUNT };

typedef struct {
  guint64 version;
  StokerStep base, follows;
  guint64 lags;
  guint64 view_size;
} Record;

typedef struct {
  StokerStoredFd deposit;
  Record record;
  StokerPages *pages; /* NULL if the deposit cannot be read */
  char *path;         /* of the view, with the mountpoint */
  GPtrArray *writers; /* of StokerOpenFile, holding references */
} Legacy;

struct StokerLegacies {
  pthread_mutex_t lock; /* taken after the views' recovery_lock, and never held across calls to the source */
  GHashTable *by_key;   /* changes only under both */
};

/* Leaving */

void
stoker_legacy_update (StokerViewFile *file)
{
  const StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&file->draft->lock);
  Record record = {
    RECORD_VERSION, { draft->base->generation, draft->base->id }, draft->follows, draft->lags, file->size
  };
  stoker_pwrite_full (stoker_pages_fd (draft->pages), &record, sizeof record, 0);
}

/* The kernel may forget the node before the last commit has ended, and only the node tells the draft's place.
 */
void
stoker_legacy_leave (StokerViewFile *file)
{
  StokerViewDraft *draft = file->draft;
  const guint64 facts[FACT_COUNT] = { file->node, stoker_creds_table_number (draft->creds) };
  if (draft->is_left)
    return;
  draft->is_left = TRUE;
  stoker_nodes_add_lookup (file->place.root->views->vfs->nodes, file->node);
  stoker_legacy_update (file);
  stoker_fdstore_put (KIND, file->key, stoker_pages_fd (draft->pages), facts, FACT_COUNT);
}

static void
withdraw (StokerVfs *vfs, guint64 key, guint64 node)
{
  stoker_fdstore_drop (KIND, key);
  stoker_nodes_forget (vfs->nodes, node, 1);
}

void
stoker_legacy_withdraw (StokerViewFile *file)
{
  if (file->draft->is_left)
    withdraw (file->place.root->views->vfs, file->key, file->node);
  file->draft->is_left = FALSE;
}

/* Inheriting */

static void
free_legacy (void *data)
{
  g_autofree Legacy *legacy = data;
  close ((int)legacy->deposit.fd);
  g_clear_pointer (&legacy->pages, stoker_pages_free);
  g_free (legacy->path);
  g_ptr_array_unref (legacy->writers);
}

static int
reopen (const Legacy *legacy)
{
  return stoker_result (fcntl ((int)legacy->deposit.fd, F_DUPFD_CLOEXEC, 0));
}

static Legacy *
new_legacy (StokerVfs *vfs, const StokerStoredFd *deposit)
{
  g_autofree char *inside = stoker_nodes_path (vfs->nodes, deposit->facts[FACT_NODE]);
  Legacy *legacy = g_new (Legacy, 1);
  *legacy = (Legacy){ *deposit, .path = g_build_filename (vfs->places->mountpoint, inside, NULL),
                      .writers = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_open_file_unref) };
  if (stoker_pread_full ((int)deposit->fd, &legacy->record, sizeof (Record), 0) == sizeof (Record)
      && legacy->record.version == RECORD_VERSION)
    legacy->pages = stoker_pages_new (reopen (legacy), legacy->record.view_size);
  return legacy;
}

static guint
count_writers (const Legacy *legacy)
{
  guint count = 0;
  for (guint i = 0; i < legacy->writers->len; i++)
    count += !*(atomic_bool *)((StokerOpenFile *)legacy->writers->pdata[i])->state;
  return count;
}

static gboolean
has_pages (const Legacy *legacy)
{
  return !legacy->pages || stoker_pages_count (legacy->pages);
}

/* Returns the lot's name, or NULL. */
static char *
rescue (StokerViews *views, const Legacy *legacy, const char *cause)
{
  g_auto (StokerChangedRows) pages = { 0 };
  if (!has_pages (legacy))
    return NULL;
  if (legacy->pages)
    stoker_changed_rows_take_pages (&pages, views->vfs, legacy->pages);
  return stoker_refusals_keep_pages (views, legacy->path, legacy->record.base.generation, &pages, cause);
}

/* The caller of these two holds the views' recovery_lock. */
static void
forget (StokerViews *views, guint64 key)
{
  STOKER_LOCK_GUARD (&views->legacies->lock);
  g_hash_table_remove (views->legacies->by_key, &key);
}

static void
give_up (StokerViews *views, guint64 key)
{
  const Legacy *legacy = g_hash_table_lookup (views->legacies->by_key, &key);
  if (!legacy)
    return;
  g_free (rescue (views, legacy, "the daemon was restarted, and the generation that they changed has gone"));
  withdraw (views->vfs, key, legacy->deposit.facts[FACT_NODE]);
  forget (views, key);
}

static int
rebuild (const Legacy *legacy, StokerViewPlace *place, const StokerCall *call, StokerViewFile **file)
{
  const StokerStoredFd *deposit = &legacy->deposit;
  Record record = legacy->record;
  if (!legacy->pages)
    return -ESTALE;
  int result =
      stoker_root_edition (place->root, call, record.base.generation, stoker_now (), &place->edition);
  if (result < 0 || place->edition->id != record.base.id)
    return result < 0 && result != -ENOENT ? result : -ESTALE;
  result = stoker_view_draft_new (place, deposit->key, stoker_creds_table_creds (deposit->facts[FACT_CREDS]),
                                  reopen (legacy), file);
  if (result < 0)
    return result;

  StokerViewDraft *draft = (*file)->draft;
  (*file)->node = deposit->facts[FACT_NODE];
  draft->follows = record.follows;
  draft->lags = record.lags != 0;
  draft->is_left = TRUE;
  draft->writers = count_writers (legacy);
  STOKER_LOCK_GUARD (&place->root->lock);
  g_ptr_array_add (place->root->drafts, stoker_view_file_ref (*file));
  return 0;
}

int
stoker_legacies_revive (StokerViewPlace *place, const StokerCall *call, guint64 key, StokerViewFile **file)
{
  StokerViews *views = place->root->views;
  const Legacy *legacy = g_hash_table_lookup (views->legacies->by_key, &key);
  int result = legacy ? rebuild (legacy, place, call, file) : STOKER_PASS;
  if (result == 0)
    forget (views, key);
  if (result == -ESTALE)
    give_up (views, key);
  return result;
}

gboolean
stoker_legacies_are_due (StokerViews *views, gboolean is_ending)
{
  STOKER_LOCK_GUARD (&views->legacies->lock);
  GHashTableIter each;
  g_hash_table_iter_init (&each, views->legacies->by_key);
  for (const Legacy *legacy = NULL; g_hash_table_iter_next (&each, NULL, (void **)&legacy);)
    if (has_pages (legacy) && (is_ending || !count_writers (legacy)))
      return TRUE;
  return FALSE;
}

GPtrArray *
stoker_legacies_rescue (StokerViews *views, const char *cause)
{
  GPtrArray *lots = g_ptr_array_new_with_free_func (g_free);
  STOKER_LOCK_GUARD (&views->legacies->lock);
  GHashTableIter each;
  g_hash_table_iter_init (&each, views->legacies->by_key);
  for (const Legacy *legacy = NULL; g_hash_table_iter_next (&each, NULL, (void **)&legacy);) {
    char *lot = rescue (views, legacy, cause);
    if (lot)
      g_ptr_array_add (lots, lot);
  }
  return lots;
}

typedef struct {
  StokerViews *views;
  guint64 key, node;
  const StokerCreds *creds;
} Revival;

static void
revive_unasked (void *data)
{
  g_autofree Revival *revival = data;
  g_autoptr (StokerViewFile) file = NULL;
  for (;;) {
    StokerCall call = stoker_source_call (revival->views->vfs->cache->source, revival->creds);
    int result = stoker_view_file_of (revival->views, &call, revival->node, &file);
    if (result == 0 || result == -ESTALE)
      break;
    g_usleep (STOKER_SECOND);
  }
  if (file && file->draft && !stoker_view_draft_has_writers (file))
    stoker_view_draft_commit (file, TRUE);
  if (file)
    return;
  /* Its whole store may have gone. */
  STOKER_LOCK_GUARD (&revival->views->recovery_lock);
  give_up (revival->views, revival->key);
}

void
stoker_legacies_inherit (StokerViews *views)
{
  g_autoptr (GArray) deposits = stoker_fdstore_take (KIND);
  g_autoptr (GPtrArray) writers = stoker_open_files_of_layer (views->vfs->handles, STOKER_LAYER_VIEW);
  STOKER_LOCK_GUARD (&views->recovery_lock);
  views->legacies = g_new0 (StokerLegacies, 1);
  views->legacies->by_key = g_hash_table_new_full (g_int64_hash, g_int64_equal, NULL, free_legacy);

  for (guint i = 0; i < deposits->len; i++) {
    Legacy *legacy = new_legacy (views->vfs, &g_array_index (deposits, StokerStoredFd, i));
    Revival revival = { views, legacy->deposit.key, legacy->deposit.facts[FACT_NODE],
                        stoker_creds_table_creds (legacy->deposit.facts[FACT_CREDS]) };
    for (guint j = 0; j < writers->len; j++) {
      StokerOpenFile *writer = writers->pdata[j];
      if (writer->node != revival.node)
        continue;
      stoker_view_draft_own (writer);
      stoker_open_file_ref (writer);
      g_ptr_array_add (legacy->writers, writer);
    }
    g_hash_table_insert (views->legacies->by_key, &legacy->deposit.key, legacy);
    stoker_pool_push (views->readers, revive_unasked, g_memdup2 (&revival, sizeof revival));
  }
}
