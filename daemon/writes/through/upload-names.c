#include "daemon/writes/through/upload-names.h"

#include "cache/source/posix/change.h"
#include "daemon/protocol/wire.h"
#include "lib/base/base.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"

#include <dirent.h>

#define MOST_NAMES 20000 /* to read more of a directory would hold up the upload that asks */

/* Ends the name of a file that is not staged as well. Only its own journal can tell if that is stale. */
#define ONLY_COPY "+"

static guint64 node_hash;
static struct {
  StokerUploadUseFunc use_of;
  void *data;
} owner;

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
  if (g_str_has_suffix (what, ONLY_COPY)) /* it must be found again even if the node is renamed */
    return g_strconcat (STOKER_UPLOAD_PREFIX, what, NULL);
  return g_strdup_printf (STOKER_UPLOAD_PREFIX "%s.%016" G_GINT64_MODIFIER "x", what, node_hash);
}

char *
stoker_direct_path (guint64 id, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  g_autofree char *what = g_strdup_printf ("%" G_GINT64_MODIFIER "x" ONLY_COPY, id);
  g_autofree char *name = stoker_upload_name (what);
  return stoker_path_join (dir, name);
}

char *
stoker_conflict_path (guint64 id, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  g_autofree char *suffix = g_strdup_printf (".stoker-conflict-%" G_GINT64_MODIFIER "x", id);
  const char *old = stoker_path_name (path);
  gsize length = MIN (strlen (old), NAME_MAX - strlen (suffix));
  while (length && (old[length] & 0xc0) == 0x80) /* not in the middle of a letter */
    length--;
  g_autofree char *name = g_strdup_printf ("%.*s%s", (int)length, old, suffix);
  return stoker_path_join (dir, name);
}

/* Fails while a daemon has the journal. */
static int
claim (guint64 journal)
{
  g_autofree char *name = g_strdup_printf ("stoker-uploads:%" G_GINT64_MODIFIER "x", journal);
  return stoker_wire_listen (name);
}

void
stoker_uploads_claim (guint64 id)
{
  static pthread_mutex_t lock; /* innermost; guards listener */
  static int listener = -1;    /* the process before may have the name for a while */
  STOKER_LOCK_GUARD (&lock);
  if (listener < 0)
    listener = claim (id >> 32);
}

void
stoker_uploads_set_owner (StokerUploadUseFunc use_of, void *data)
{
  owner.use_of = use_of;
  owner.data = data;
}

static gboolean
is_stale (const char *name)
{
  const char *start = name + strlen (STOKER_UPLOAD_PREFIX);
  g_autofree char *what = g_strndup (start, strcspn (start, "."));
  g_autofree char *ours = stoker_upload_name (what);
  gboolean is_dir = strchr (what, '-') != NULL, is_ours = g_str_equal (name, ours);
  guint64 id = g_ascii_strtoull (what, NULL, 16), journal = is_dir ? id : id >> 32;
  StokerUploadUse use =
      owner.use_of ? owner.use_of (is_dir ? id << 32 : id, owner.data) : STOKER_UPLOAD_FOREIGN;
  /* A journal of the first release has left names without a node. */
  if (use != STOKER_UPLOAD_FOREIGN)
    return is_ours ? !is_dir && use == STOKER_UPLOAD_ENDED : !strchr (start, '.');
  stoker_autofd int unclaimed = is_ours && !g_str_has_suffix (what, ONLY_COPY) ? claim (journal) : -1;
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
stoker_uploads_remove_stale (StokerSource *source, const StokerCreds *creds, const char *dir)
{
  g_autoptr (GPtrArray) names = list_uploads (source, creds, dir);
  gboolean has_removed = FALSE;
  for (guint i = 0; i < names->len; i++) {
    const char *name = names->pdata[i];
    if (!is_stale (name))
      continue;
    g_autofree char *path = stoker_path_join (dir, name);
    int result = strchr (name + strlen (STOKER_UPLOAD_PREFIX), '-')
                     ? remove_temp_dir (source, creds, path)
                     : stoker_source_remove (source, creds, path, FALSE);
    has_removed |= result == 0;
  }
  return has_removed;
}
