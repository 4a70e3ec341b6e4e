#include "cache/files.h"

#define CLOSERS 8

struct StokerFiles {
  guint limit;
  gint64 idle_timeout;
  StokerPool *closers;
  atomic_ullong class_counts[STOKER_CLASS_COUNT];

  pthread_mutex_t lock; /* guards the rest; innermost but for the pool's */
  GHashTable *by_id;    /* StokerContentId -> StokerFile, holding a reference */
  GQueue order;         /* the least recently used first */
};

StokerFileInfo
stoker_file_info (const char *path, const StokerFound *found)
{
  return (StokerFileInfo){ path,
                           { stoker_attr_content (&found->attr), found->attr.size },
                           found->attr.ino,
                           found->attr.device,
                           found->klass };
}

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
  g_clear_pointer (&file->descriptor, stoker_descriptor_unref);
  pthread_mutex_destroy (&file->open_lock);
  pthread_mutex_destroy (&file->lock);
  g_free (file);
}

void
stoker_descriptor_unref (StokerDescriptor *descriptor)
{
  if (--descriptor->refs > 0)
    return;
  stoker_close (&descriptor->fd);
  g_free (descriptor);
}

static int
open_locked (StokerFile *file, StokerSource *source, const StokerCall *call, gboolean *just_checked)
{
  g_autoptr (StokerDescriptor) opened = g_new0 (StokerDescriptor, 1);
  opened->refs = 1;
  opened->fd = stoker_source_open (source, call, file->info.path, &opened->attr);
  if (opened->fd < 0)
    return opened->fd == -ENOENT || opened->fd == -ENOTDIR || opened->fd == -ELOOP ? -ESTALE : opened->fd;
  if (!stoker_content_equal (stoker_attr_content (&opened->attr), file->info.content.id))
    return -ESTALE;

  /* Bytes read within the tick of the last change could change again under the same version. A log may never
   * be still for that long, so it is read at once, and not kept. */
  gint64 unsettled = stoker_attr_unsettled_for (&opened->attr, g_get_real_time ());
  gboolean waits = unsettled && file->info.klass != STOKER_CLASS_LOG;
  if (waits)
    g_usleep (unsettled);
  else if (unsettled)
    opened->settles_at = stoker_now () + unsettled;
  *just_checked = !waits;
  file->descriptor = g_steal_pointer (&opened);
  return 0;
}

int
stoker_file_open (StokerFile *file, StokerSource *source, const StokerCall *call,
                  StokerDescriptor **descriptor, gboolean *just_checked)
{
  STOKER_HOLD (&file->open_lock);
  *just_checked = FALSE;
  int result = file->descriptor ? 0 : open_locked (file, source, call, just_checked);
  if (result < 0)
    return result;
  file->descriptor->refs++;
  *descriptor = file->descriptor;
  return 0;
}

void
stoker_file_discard_descriptor (StokerFile *file)
{
  g_autoptr (StokerDescriptor) descriptor = NULL;
  STOKER_HOLD (&file->open_lock);
  descriptor = g_steal_pointer (&file->descriptor);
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
  if (file->refs == 1 && !file->descriptor)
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
  STOKER_HOLD (&files->lock);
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
  STOKER_HOLD (&files->lock);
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
  STOKER_HOLD (&files->lock);
  StokerFile *file = g_hash_table_lookup (files->by_id, &id);
  if (file)
    remove_locked (files, file);
}

void
stoker_files_expire (StokerFiles *files, gint64 now)
{
  STOKER_HOLD (&files->lock);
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
  STOKER_HOLD (&files->lock);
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
