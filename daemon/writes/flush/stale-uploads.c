#include "daemon/writes/flush/stale-uploads.h"

#include "daemon/writes/writes.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <dirent.h>

#define MOST_NAMES 20000 /* to read more of a directory would hold up the upload that asks */

static guint64 node_hash;

static void
find_node_hash (void)
{
  char host[HOST_NAME_MAX + 1] = "";
  g_autofree char *machine = NULL;
  gsize size = 0;
  gethostname (host, sizeof host - 1);
  g_file_get_contents ("/etc/machine-id", &machine, &size, NULL);
  node_hash = stoker_hash (host, strlen (host), stoker_hash (machine ? machine : "", size, 0));
}

char *
stoker_upload_name (const char *what)
{
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once (&once, find_node_hash);
  if (g_str_has_suffix (what, STOKER_ONLY_COPY)) /* it must be found again even if the node is renamed */
    return g_strconcat (STOKER_UPLOAD_PREFIX, what, NULL);
  return g_strdup_printf (STOKER_UPLOAD_PREFIX "%s.%016" G_GINT64_MODIFIER "x", what, node_hash);
}

/* Fails while a daemon has the journal. */
static int
claim (guint64 journal)
{
  g_autofree char *name = g_strdup_printf ("stoker-uploads:%" G_GINT64_MODIFIER "x", journal);
  return stoker_wire_listen (name);
}

void
stoker_uploads_claim (StokerStage *stage)
{
  static int held = -1; /* guarded by the lock; the process before may keep it for a while */
  STOKER_LOCK_GUARD (&stage->lock);
  if (held < 0)
    held = claim (stage->next_id >> 32);
}

static gboolean
has_step_locked (const StokerStage *stage, guint64 id)
{
  const GQueue *queues[] = { &stage->queue, &stage->open_layers };
  for (gsize i = 0; i < G_N_ELEMENTS (queues); i++)
    for (const GList *link = queues[i]->head; link; link = link->next)
      if (((const StokerStep *)link->data)->id == id)
        return TRUE;
  return FALSE;
}

static gboolean
is_stale (StokerStage *stage, const char *name)
{
  const char *start = name + strlen (STOKER_UPLOAD_PREFIX);
  g_autofree char *what = g_strndup (start, strcspn (start, "."));
  g_autofree char *ours = stoker_upload_name (what);
  gboolean is_dir = strchr (what, '-') != NULL, is_ours = g_str_equal (name, ours);
  guint64 id = g_ascii_strtoull (what, NULL, 16), journal = is_dir ? id : id >> 32;
  if (stage) {
    STOKER_LOCK_GUARD (&stage->lock);
    /* Before names had a node, a journal was all that told whose they were. */
    if (journal == stage->next_id >> 32)
      return is_ours ? !is_dir && id < stage->next_id && !stage->disposals && !has_step_locked (stage, id)
                     : !strchr (start, '.');
  }
  stoker_autofd int unclaimed = is_ours && !g_str_has_suffix (what, STOKER_ONLY_COPY) ? claim (journal) : -1;
  return unclaimed >= 0;
}

static GPtrArray *
list_uploads (StokerSource *source, const StokerCreds *creds, const char *dir)
{
  GPtrArray *names = g_ptr_array_new_with_free_func (g_free);
  int fd = stoker_source_open_as (source, creds, dir, O_RDONLY | O_DIRECTORY, 0, NULL);
  DIR *stream = fd < 0 ? NULL : fdopendir (fd);
  if (!stream) {
    stoker_close (&fd);
    return names;
  }
  const struct dirent *entry = NULL;
  for (guint count = 0; count < MOST_NAMES && (entry = readdir (stream)); count++)
    if (g_str_has_prefix (entry->d_name, STOKER_UPLOAD_PREFIX))
      g_ptr_array_add (names, g_strdup (entry->d_name));
  closedir (stream);
  return names;
}

static int
remove_temp_dir (StokerSource *source, const StokerCreds *creds, const char *dir)
{
  g_autoptr (GPtrArray) names = list_uploads (source, creds, dir);
  for (guint i = 0; i < names->len; i++) {
    g_autofree char *path = stoker_path_join (dir, names->pdata[i]);
    stoker_source_remove (source, creds, path, FALSE);
  }
  return stoker_source_remove (source, creds, dir, TRUE);
}

gboolean
stoker_uploads_remove_stale (StokerVfs *vfs, const StokerCreds *creds, const char *dir)
{
  StokerSource *source = vfs->cache->source;
  g_autoptr (GPtrArray) names = list_uploads (source, creds, dir);
  gboolean has_removed = FALSE;
  for (guint i = 0; i < names->len; i++) {
    const char *name = names->pdata[i];
    if (!is_stale (stoker_stage_of (vfs), name))
      continue;
    g_autofree char *path = stoker_path_join (dir, name);
    int result = strchr (name + strlen (STOKER_UPLOAD_PREFIX), '-')
                     ? remove_temp_dir (source, creds, path)
                     : stoker_source_remove (source, creds, path, FALSE);
    has_removed |= result == 0;
  }
  return has_removed;
}
