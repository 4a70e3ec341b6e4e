#include "cache/fetch/files.h"

#include "cache/model/racy.h"

#define CLOSERS 8
#define IDLE_DESCRIPTOR_LIFE STOKER_SECOND
#define JUST_OPENED (100 * STOKER_MS)

struct StokerFiles {
  guint limit;
  gint64 idle_timeout;
  StokerPool *closers;
  atomic_ullong class_counts[STOKER_CLASS_COUNT];

  pthread_mutex_t lock; /* guards the rest; taken before a file's own */
  GHashTable *by_id;    /* StokerContentId -> StokerFile, holding a reference */
  GQueue order;         /* the least recently used first */
};

StokerFile *
stoker_file_new (const StokerFileInfo *info)
{
  gsize path_size = strlen (info->path) + 1;
  StokerFile *file = g_malloc (sizeof *file + path_size);
  *file = (StokerFile){ .refs = 1, .info = *info, .link.data = file, .klass = info->klass };
  file->info.path = memcpy (file + 1, info->path, path_size);
  return file;
}

StokerFile *
stoker_file_ref (StokerFile *file)
{
  file->refs++;
  return file;
}

void
stoker_file_unref (StokerFile *file)
{
  if (--file->refs > 0)
    return;
  g_clear_pointer (&file->descriptor, stoker_source_file_unref);
  g_clear_pointer (&file->backing, stoker_source_file_unref);
  pthread_mutex_destroy (&file->open_lock);
  pthread_mutex_destroy (&file->lock);
  g_free (file);
}

/* A new open would settle which file has its version. */
static gboolean
is_due_to_reopen (StokerSourceFile *descriptor)
{
  return stoker_source_file_version (descriptor)->is_provisional
         && stoker_racy_for (&stoker_source_file_version (descriptor)->attr) <= STOKER_SHORT_TICK;
}

static gboolean
has_version (StokerSourceFile *descriptor, const StokerFile *file)
{
  return stoker_content_equal (stoker_attr_content (&stoker_source_file_version (descriptor)->attr),
                               file->info.content.id);
}

static int
open_version (StokerFile *file, StokerSource *source, const StokerCall *call, StokerSourceFile *backing,
              StokerSourceFile **descriptor)
{
  g_autoptr (StokerSourceFile) opened = NULL;
  int result = 0;
  if (!backing) {
    result = stoker_source_open (source, call, file->info.path, &opened);
  } else if (has_version (backing, file)) {
    opened = stoker_source_file_ref (backing);
  } else {
    result = stoker_source_file_renew (backing, call, &opened);
  }
  if (result < 0 || !has_version (opened, file))
    return result == 0 || result == -ENOENT || result == -ENOTDIR || result == -ELOOP ? -ESTALE : result;
  *descriptor = g_steal_pointer (&opened);
  return 0;
}

/* If the name has lost the version by then, no other file can come by it any more. */
static void
reopen (StokerFile *file, StokerSource *source, const StokerCall *call, StokerSourceFile **descriptor)
{
  g_autoptr (StokerSourceFile) provisional = g_steal_pointer (descriptor);
  if (open_version (file, source, call, NULL, descriptor) == 0)
    return;
  *descriptor = stoker_source_file_confirm (provisional);
}

int
stoker_file_open (StokerFile *file, StokerSource *source, const StokerCall *call,
                  StokerSourceFile **descriptor, gboolean *just_checked)
{
  g_autoptr (StokerSourceFile) backing = NULL;
  g_autoptr (StokerSourceFile) former = NULL;
  STOKER_LOCK_GUARD (&file->open_lock);
  *just_checked = FALSE;
  {
    STOKER_LOCK_GUARD (&file->lock);
    file->fetched_at = stoker_now ();
    if (file->descriptor && !is_due_to_reopen (file->descriptor)) {
      *descriptor = stoker_source_file_ref (file->descriptor);
      return 0;
    }
    former = g_steal_pointer (&file->descriptor);
    backing = file->backing ? stoker_source_file_ref (file->backing) : NULL;
  }
  int result = open_version (file, source, call, backing, descriptor);
  if (result < 0)
    return result;
  gboolean reopens = is_due_to_reopen (*descriptor);
  *just_checked = !reopens
                  && (*descriptor != backing
                      || stoker_now () - stoker_source_file_version (backing)->checked_at < JUST_OPENED);
  if (reopens)
    reopen (file, source, call, descriptor);
  STOKER_LOCK_GUARD (&file->lock);
  file->descriptor = stoker_source_file_ref (*descriptor);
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
stoker_file_peek_descriptor (StokerFile *file)
{
  STOKER_LOCK_GUARD (&file->lock);
  StokerSourceFile *descriptor = file->backing ? file->backing : file->descriptor;
  return descriptor ? stoker_source_file_ref (descriptor) : NULL;
}

void
stoker_file_discard_descriptor (StokerFile *file)
{
  g_autoptr (StokerSourceFile) descriptor = NULL;
  STOKER_LOCK_GUARD (&file->lock);
  descriptor = g_steal_pointer (&file->descriptor);
}

void
stoker_file_close (StokerFile *file)
{
  g_autoptr (StokerSourceFile) descriptor = NULL;
  g_autoptr (StokerSourceFile) backing = NULL;
  STOKER_LOCK_GUARD (&file->lock);
  descriptor = g_steal_pointer (&file->descriptor);
  backing = g_steal_pointer (&file->backing);
  file->has_backing = FALSE;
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
  files->closers = stoker_pool_new ("close", CLOSERS);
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
  /* With the only reference, nobody else can be at the descriptor. Closing one may be a round trip. */
  if (file->refs == 1 && !file->descriptor && !file->backing)
    stoker_file_unref (file);
  else
    stoker_pool_push (files->closers, (StokerJob)stoker_file_unref, file);
}

/* A file in use goes to the back of the line instead. */
static void
retire_oldest_locked (StokerFiles *files, gint64 now)
{
  StokerFile *oldest = g_queue_peek_head (&files->order);
  if (oldest->refs > 1)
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
  if (file->descriptor && now - file->fetched_at >= IDLE_DESCRIPTOR_LIFE)
    stoker_pool_push (files->closers, (StokerJob)stoker_source_file_unref,
                      g_steal_pointer (&file->descriptor));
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
