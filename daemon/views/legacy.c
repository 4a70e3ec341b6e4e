#include "daemon/views/legacy.h"

#include "daemon/service/kept.h"
#include "daemon/service/roster.h"

#define KIND "view-draft"
#define RECORD_VERSION 1

enum { FACT_NODE, FACT_CREDS, FACT_COUNT };

typedef struct {
  guint64 version;
  StokerStep base, follows;
  guint64 lags;
} Record;

typedef struct {
  StokerDeposit deposit;
  GPtrArray *writers; /* of StokerOpenFile, holding references */
} Legacy;

struct StokerLegacies {
  GHashTable *by_key; /* guarded by the views' recovery_lock */
};

/* Leaving */

void
stoker_legacy_update (StokerViewFile *file)
{
  const StokerViewDraft *draft = file->draft;
  STOKER_HOLD (&file->draft->lock);
  Record record = {
    RECORD_VERSION, { draft->base->generation, draft->base->id }, draft->follows, draft->lags
  };
  stoker_pwrite_full (stoker_pages_fd (draft->pages), &record, sizeof record, 0);
}

/* The kernel may forget the node before the last commit has ended, and only the node tells the draft's place.
 */
void
stoker_legacy_leave (StokerViewFile *file)
{
  StokerViewDraft *draft = file->draft;
  const guint64 facts[FACT_COUNT] = { file->node, stoker_roster_number (draft->creds) };
  if (draft->is_left)
    return;
  draft->is_left = TRUE;
  stoker_nodes_keep (file->place.root->views->daemon->nodes, file->node);
  stoker_legacy_update (file);
  stoker_kept_put (KIND, file->key, stoker_pages_fd (draft->pages), facts, FACT_COUNT);
}

static void
withdraw (StokerDaemon *daemon, guint64 key, guint64 node)
{
  stoker_kept_drop (KIND, key);
  stoker_nodes_forget (daemon->nodes, node, 1);
}

void
stoker_legacy_withdraw (StokerViewFile *file)
{
  if (file->draft->is_left)
    withdraw (file->place.root->views->daemon, file->key, file->node);
  file->draft->is_left = FALSE;
}

/* Inheriting */

static void
free_legacy (void *data)
{
  g_autofree Legacy *legacy = data;
  close ((int)legacy->deposit.fd);
  g_ptr_array_unref (legacy->writers);
}

static int
rebuild (const Legacy *legacy, StokerViewPlace *place, const StokerCall *call, StokerViewFile **file)
{
  const StokerDeposit *deposit = &legacy->deposit;
  Record record;
  if (stoker_pread_full ((int)deposit->fd, &record, sizeof record, 0) != sizeof record
      || record.version != RECORD_VERSION)
    return -ESTALE;
  int result =
      stoker_root_edition (place->root, call, record.base.generation, stoker_now (), &place->edition);
  if (result < 0 || place->edition->id != record.base.id)
    return result < 0 && result != -ENOENT ? result : -ESTALE;
  result = stoker_view_draft_new (place, deposit->key, stoker_roster_creds (deposit->facts[FACT_CREDS]),
                                  stoker_result (fcntl ((int)deposit->fd, F_DUPFD_CLOEXEC, 0)), file);
  if (result < 0)
    return result;

  StokerViewDraft *draft = (*file)->draft;
  (*file)->node = deposit->facts[FACT_NODE];
  draft->follows = record.follows;
  draft->lags = record.lags != 0;
  draft->is_left = TRUE;
  for (guint i = 0; i < legacy->writers->len; i++)
    draft->writers += !*(atomic_bool *)((StokerOpenFile *)legacy->writers->pdata[i])->state;
  STOKER_HOLD (&place->root->lock);
  g_ptr_array_add (place->root->drafts, stoker_view_file_ref (*file));
  return 0;
}

int
stoker_legacies_revive (StokerViewPlace *place, const StokerCall *call, guint64 key, StokerViewFile **file)
{
  StokerViews *views = place->root->views;
  const Legacy *legacy = g_hash_table_lookup (views->legacies->by_key, &key);
  int result = legacy ? rebuild (legacy, place, call, file) : STOKER_PASS;
  if (result == -ESTALE) {
    g_autofree char *path = stoker_view_place_on_source (place, place->path);
    g_autofree char *message =
        g_strdup_printf ("%s/%s: rows that were not committed are lost: the daemon was restarted, and the "
                         "generation that they changed has gone",
                         views->daemon->places->mountpoint, path ? path : place->path);
    stoker_views_complain (views, message);
    withdraw (views->daemon, key, legacy->deposit.facts[FACT_NODE]);
  }
  if (result == 0 || result == -ESTALE)
    g_hash_table_remove (views->legacies->by_key, &key);
  return result;
}

typedef struct {
  StokerViews *views;
  guint64 node;
  const StokerCreds *creds;
} Revival;

static void
revive_unasked (void *data)
{
  g_autofree Revival *revival = data;
  g_autoptr (StokerViewFile) file = NULL;
  for (;;) {
    StokerCall call = stoker_cache_call (revival->views->daemon->cache, revival->creds);
    int result = stoker_view_file_of (revival->views, &call, revival->node, &file);
    if (result == 0 || result == -ESTALE)
      break;
    g_usleep (STOKER_SECOND);
  }
  if (file && file->draft && !stoker_view_draft_has_writers (file))
    stoker_view_draft_commit (file, TRUE);
}

void
stoker_legacies_inherit (StokerViews *views)
{
  g_autoptr (GArray) deposits = stoker_kept_take (KIND);
  g_autoptr (GPtrArray) writers = stoker_open_files_of_layer (views->daemon, STOKER_LAYER_VIEW);
  STOKER_HOLD (&views->recovery_lock);
  views->legacies = g_new (StokerLegacies, 1);
  views->legacies->by_key = g_hash_table_new_full (g_int64_hash, g_int64_equal, NULL, free_legacy);

  for (guint i = 0; i < deposits->len; i++) {
    Legacy *legacy = g_new (Legacy, 1);
    *legacy = (Legacy){ g_array_index (deposits, StokerDeposit, i),
                        g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_open_file_unref) };
    Revival revival = { views, legacy->deposit.facts[FACT_NODE],
                        stoker_roster_creds (legacy->deposit.facts[FACT_CREDS]) };
    for (guint j = 0; j < writers->len; j++) {
      StokerOpenFile *writer = writers->pdata[j];
      if (writer->node != revival.node)
        continue;
      stoker_view_draft_own (writer);
      writer->refs++;
      g_ptr_array_add (legacy->writers, writer);
    }
    g_hash_table_insert (views->legacies->by_key, &legacy->deposit.key, legacy);
    stoker_pool_push (views->readers, revive_unasked, g_memdup2 (&revival, sizeof revival));
  }
}
