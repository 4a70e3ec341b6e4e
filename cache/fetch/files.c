#include "cache/fetch/files.h"

#include "cache/model/racy.h"
#include "cache/model/units.h"
#include "lib/base/box.h"
#include "lib/base/path.h"
#include "lib/base/pools.h"

#define IDLE_SOURCE_FILE_LIFE STOKER_SECOND
#define JUST_OPENED (100 * STOKER_MS)

struct StokerFiles {
  guint limit;
  gint64 idle_timeout;
  atomic_ullong class_counts[STOKER_CLASS_COUNT];

  pthread_mutex_t lock; /* guards the rest; taken before a file's own */
  GHashTable *by_id;    /* StokerContentId -> StokerFile, holding a reference */
  GQueue order;         /* the least recently used first */
};

StokerFile *
stoker_file_new (const StokerFileInfo *info)
{
  gsize path_size = strlen (info->path) + 1;
  StokerFile *file = stoker_box_alloc (sizeof *file + path_size);
  file->info = *info;
  file->info.path = memcpy (file + 1, info->path, path_size);
  file->link.data = file;
  file->klass = info->klass;
  if (info->content.size > STOKER_CHUNK_SIZE / 2)
    file->is_columnar = stoker_is_columnar (&(StokerFileFacts){ .path = info->path });
  file->is_library = stoker_is_library (&(StokerFileFacts){ .path = info->path });
  return file;
}

StokerFile *
stoker_file_ref (StokerFile *file)
{
  return stoker_box_acquire (file);
}

static void
clear_file (void *data)
{
  StokerFile *file = data;
  stoker_source_file_unref (file->opened);
  stoker_source_file_unref (file->backing);
  g_free (file->readahead);
  pthread_cond_destroy (&file->checked);
  pthread_cond_destroy (&file->fetches_ended);
  pthread_mutex_destroy (&file->open_lock);
  pthread_mutex_destroy (&file->lock);
}

void
stoker_file_unref (StokerFile *file)
{
  stoker_box_release (file, clear_file);
}

/* A new open would decide which file has its version. */
static gboolean
is_due_to_reopen (StokerSourceFile *opened)
{
  return stoker_source_file_version (opened)->is_provisional
         && stoker_racy_for (&stoker_source_file_version (opened)->attr) <= STOKER_SHORT_TICK;
}

static gboolean
has_version (StokerSourceFile *opened, const StokerFile *file)
{
  return stoker_content_equal (stoker_attr_content (&stoker_source_file_version (opened)->attr),
                               file->info.content.id);
}

static int
open_version (StokerFile *file, StokerSource *source, const StokerCall *call, StokerSourceFile *backing,
              StokerSourceFile **opened)
{
  g_autoptr (StokerSourceFile) found = NULL;
  int result = 0;
  if (!backing) {
    result = stoker_source_open (source, call, file->info.path, &found);
  } else if (has_version (backing, file)) {
    found = stoker_source_file_ref (backing);
  } else {
    result = stoker_source_file_renew (backing, call, &found);
  }
  if (result < 0 || !has_version (found, file))
    return result == 0 || result == -ENOENT || result == -ENOTDIR || result == -ELOOP ? -ESTALE : result;
  *opened = g_steal_pointer (&found);
  return 0;
}

/* If the name has lost the version by then, no other file can come by it any more. */
static void
reopen (StokerFile *file, StokerSource *source, const StokerCall *call, StokerSourceFile **opened)
{
  g_autoptr (StokerSourceFile) provisional = g_steal_pointer (opened);
  if (open_version (file, source, call, NULL, opened) == 0)
    return;
  *opened = stoker_source_file_confirm (provisional);
}

int
stoker_file_open (StokerFile *file, StokerSource *source, const StokerCall *call, StokerSourceFile **opened,
                  gboolean *just_checked)
{
  g_autoptr (StokerSourceFile) backing = NULL;
  g_autoptr (StokerSourceFile) former = NULL;
  STOKER_LOCK_GUARD (&file->open_lock);
  *just_checked = FALSE;
  {
    STOKER_LOCK_GUARD (&file->lock);
    file->fetched_at = stoker_now ();
    if (file->opened && !is_due_to_reopen (file->opened)) {
      *opened = stoker_source_file_ref (file->opened);
      return 0;
    }
    former = g_steal_pointer (&file->opened);
    backing = file->backing ? stoker_source_file_ref (file->backing) : NULL;
  }
  int result = open_version (file, source, call, backing, opened);
  if (result < 0)
    return result;
  gboolean reopens = is_due_to_reopen (*opened);
  *just_checked = !reopens
                  && (*opened != backing
                      || stoker_now () - stoker_source_file_version (backing)->checked_at < JUST_OPENED);
  if (reopens)
    reopen (file, source, call, opened);
  STOKER_LOCK_GUARD (&file->lock);
  file->opened = stoker_source_file_ref (*opened);
  return 0;
}

void
stoker_file_set_backing (StokerFile *file, StokerSourceFile *backing)
{
  STOKER_LOCK_GUARD (&file->lock);
  if (!file->backing)
    file->backing = stoker_source_file_ref (backing);
  file->has_backing = TRUE;
}

StokerSourceFile *
stoker_file_peek_source (StokerFile *file)
{
  STOKER_LOCK_GUARD (&file->lock);
  StokerSourceFile *opened = file->backing ? file->backing : file->opened;
  return opened ? stoker_source_file_ref (opened) : NULL;
}

void
stoker_file_discard_source (StokerFile *file)
{
  g_autoptr (StokerSourceFile) opened = NULL;
  STOKER_LOCK_GUARD (&file->lock);
  opened = g_steal_pointer (&file->opened);
}

void
stoker_file_close (StokerFile *file)
{
  g_autoptr (StokerSourceFile) opened = NULL;
  g_autoptr (StokerSourceFile) backing = NULL;
  STOKER_LOCK_GUARD (&file->lock);
  opened = g_steal_pointer (&file->opened);
  backing = g_steal_pointer (&file->backing);
  file->has_backing = FALSE;
}

StokerFileUse *
stoker_file_use (StokerFile *file)
{
  STOKER_LOCK_GUARD (&file->lock);
  file->fetches++;
  return file;
}

void
stoker_file_end_use (StokerFileUse *use)
{
  STOKER_LOCK_GUARD (&use->lock);
  if (--use->fetches == 0)
    pthread_cond_broadcast (&use->fetches_ended);
}

void
stoker_file_quiesce (StokerFile *file, gint64 deadline)
{
  file->quiet_until = deadline;
  {
    STOKER_LOCK_GUARD (&file->lock);
    while (file->fetches && stoker_wait_until (&file->fetches_ended, &file->lock, deadline))
      continue;
  }
  stoker_file_close (file);
}

static guint
hash_id (const void *id)
{
  return (guint)((const StokerContentId *)id)->key;
}

static gboolean
equal_ids (const void *a, const void *b)
{
  return stoker_content_equal (*(const StokerContentId *)a, *(const StokerContentId *)b);
}

StokerFiles *
stoker_files_new (guint limit, gint64 idle_timeout)
{
  StokerFiles *files = g_new0 (StokerFiles, 1);
  files->limit = limit;
  files->idle_timeout = idle_timeout;
  files->by_id = g_hash_table_new (hash_id, equal_ids);
  return files;
}

static void
touch_locked (StokerFiles *files, StokerFile *file, gint64 now)
{
  file->used_at = now;
  g_queue_unlink (&files->order, &file->link);
  g_queue_push_tail_link (&files->order, &file->link);
}

static void
remove_locked (StokerFiles *files, StokerFile *file)
{
  g_hash_table_remove (files->by_id, &file->info.content.id);
  g_queue_unlink (&files->order, &file->link);
  /* With the only reference, nobody else can be at its source file. Closing one may be a round trip. */
  if (!stoker_box_is_shared (file) && !file->opened && !file->backing)
    stoker_file_unref (file);
  else
    stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), (StokerJob)stoker_file_unref, file);
}

/* A file in use goes to the back of the line instead. */
static void
retire_oldest_locked (StokerFiles *files, gint64 now)
{
  StokerFile *oldest = g_queue_peek_head (&files->order);
  if (stoker_box_is_shared (oldest))
    touch_locked (files, oldest, now);
  else
    remove_locked (files, oldest);
}

StokerFile *
stoker_files_find (StokerFiles *files, StokerContentId id)
{
  STOKER_LOCK_GUARD (&files->lock);
  StokerFile *file = g_hash_table_lookup (files->by_id, &id);
  if (!file)
    return NULL;
  touch_locked (files, file, stoker_now ());
  return stoker_file_ref (file);
}

StokerFile *
stoker_files_add (StokerFiles *files, const StokerFileInfo *info)
{
  enum { MAX_TRIES = 16 };
  g_autoptr (StokerFile) file = stoker_file_new (info);
  STOKER_LOCK_GUARD (&files->lock);
  StokerFile *raced = g_hash_table_lookup (files->by_id, &info->content.id);
  if (raced)
    return stoker_file_ref (raced);

  file->used_at = stoker_now ();
  for (int tries = 0; tries < MAX_TRIES && files->order.length >= files->limit; tries++)
    retire_oldest_locked (files, file->used_at);
  g_hash_table_insert (files->by_id, &file->info.content.id, stoker_file_ref (file));
  g_queue_push_tail_link (&files->order, &file->link);
  files->class_counts[info->klass]++;
  return g_steal_pointer (&file);
}

void
stoker_files_forget (StokerFiles *files, StokerContentId id)
{
  STOKER_LOCK_GUARD (&files->lock);
  StokerFile *file = g_hash_table_lookup (files->by_id, &id);
  if (file)
    remove_locked (files, file);
}

static void
close_if_idle_locked (StokerFiles *files, StokerFile *file, gint64 now)
{
  STOKER_LOCK_GUARD (&file->lock);
  if (file->opened && now - file->fetched_at >= IDLE_SOURCE_FILE_LIFE)
    stoker_pool_push (stoker_pool (STOKER_POOL_BACKGROUND), (StokerJob)stoker_source_file_unref,
                      g_steal_pointer (&file->opened));
}

void
stoker_files_expire (StokerFiles *files, gint64 now)
{
  STOKER_LOCK_GUARD (&files->lock);
  for (GList *link = files->order.head; link; link = link->next)
    close_if_idle_locked (files, link->data, now);
  for (guint left = files->order.length; left > 0; left--) {
    const StokerFile *oldest = g_queue_peek_head (&files->order);
    if (files->order.length <= files->limit && now - oldest->used_at < files->idle_timeout)
      break;
    retire_oldest_locked (files, now);
  }
}

void
stoker_files_close_below (StokerFiles *files, const char *dir)
{
  g_autoptr (GPtrArray) below = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_file_unref);
  {
    STOKER_LOCK_GUARD (&files->lock);
    for (const GList *link = files->order.head; link; link = link->next)
      if (stoker_path_below (((const StokerFile *)link->data)->info.path, dir))
        g_ptr_array_add (below, stoker_file_ref (link->data));
  }
  for (guint i = 0; i < below->len; i++)
    stoker_file_discard_source (below->pdata[i]);
}

guint
stoker_files_count (StokerFiles *files)
{
  STOKER_LOCK_GUARD (&files->lock);
  return files->order.length;
}

guint64
stoker_files_class_count (StokerFiles *files, StokerClass klass)
{
  return files->class_counts[klass];
}

void
stoker_files_reclassify (StokerFiles *files, StokerClass from, StokerClass to)
{
  files->class_counts[from]--;
  files->class_counts[to]++;
}
