#include "cache/source/source-ops.h"

#include "cache/model/racy.h"
#include "cache/source/permits.h"
#include "lib/base/box.h"
#include "lib/base/path.h"
#include "lib/base/text.h"

#define ERROR_RETRY_TIME (30 * STOKER_SECOND) /* for a call that has no deadline */

void
stoker_source_init (StokerSource *source, const StokerSourceOps *ops, const StokerPlaces *places,
                    guint64 fingerprint)
{
  source->ops = ops;
  source->places = *places;
  source->fingerprint = fingerprint;
  source->timeout = STOKER_FOREVER;
}

void
stoker_source_configure (StokerSource *source, const StokerFreshness *freshness, gint64 timeout)
{
  source->freshness = freshness;
  source->timeout = timeout;
}

StokerCall
stoker_source_call (const StokerSource *source, const StokerCreds *creds)
{
  return (StokerCall){ creds, stoker_now () + source->timeout };
}

const StokerPlaces *
stoker_source_places (const StokerSource *source)
{
  return &source->places;
}

guint64
stoker_source_fingerprint (const StokerSource *source)
{
  return source->fingerprint;
}

guint
stoker_source_epoch (const StokerSource *source)
{
  return source->epoch;
}

gsize
stoker_source_best_read_size (const StokerSource *source)
{
  return source->ops->best_read_size;
}

/* Errors */

char *
stoker_source_last_error (StokerSource *source)
{
  STOKER_LOCK_GUARD (&source->lock);
  return g_strdup (source->last_error);
}

void
stoker_source_note_error (StokerSource *source, const char *message)
{
  STOKER_LOCK_GUARD (&source->lock);
  g_free (source->last_error);
  source->last_error = stoker_text_printable (message);
}

static void
note_error (StokerSource *source, const char *path, int errnum)
{
  g_autofree char *whole = stoker_path_join (source->places.source, path);
  g_autofree char *message = g_strdup_printf ("%s: %s", whole, g_strerror (errnum));
  stoker_source_note_error (source, message);
}

gboolean
stoker_source_is_plain_answer (int result)
{
  static const int answers[] = { ENOENT, ENOTDIR, EACCES, EPERM,     ELOOP, ENAMETOOLONG, EISDIR,
                                 ESTALE, EINVAL,  EROFS,  EOVERFLOW, ENXIO, ENOKEY,       EKEYEXPIRED };
  for (gsize i = 0; i < G_N_ELEMENTS (answers); i++)
    if (result == -answers[i])
      return TRUE;
  return FALSE;
}

/* The kernel would take some errors for the daemon's own, or for a request to try again. */
static gssize
error_to_pass_on (gssize result)
{
  gboolean misleads = result == -EAGAIN || result == -EINTR || result == -ENOSYS || result == -ENOTCONN
                      || result == -ECONNABORTED;
  return misleads ? -EIO : result;
}

gboolean
stoker_source_should_retry (StokerRetry *retry, gssize *result)
{
  if (retry->path)
    note_error (retry->source, retry->path, (int)-*result);
  gboolean has_deadline = retry->call->deadline < STOKER_FOREVER / 2;
  if (!retry->pause)
    retry->give_up_at = has_deadline ? retry->call->deadline : stoker_now () + ERROR_RETRY_TIME;
  gint64 left = retry->give_up_at - stoker_now ();
  *result = has_deadline ? -EIO : error_to_pass_on (*result);
  if (left <= 0)
    return FALSE;
  retry->pause = CLAMP (retry->pause * 2, 10 * STOKER_MS, STOKER_SECOND / 2);
  g_usleep (MIN (retry->pause, left));
  return TRUE;
}

/* Names */

int
stoker_source_stat (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask,
                    StokerEntry *entry)
{
  return source->ops->stat (source, call, path, ask, entry);
}

int
stoker_source_list (StokerSource *source, const StokerCall *call, const char *path, StokerListing **listing)
{
  return source->ops->list (source, call, path, FALSE, listing);
}

int
stoker_source_list_anew (StokerSource *source, const StokerCall *call, const char *path,
                         StokerListing **listing)
{
  return source->ops->list (source, call, path, TRUE, listing);
}

/* Files */

StokerSourceFile *
stoker_source_file_new (StokerSource *source, const char *path, void *handle)
{
  gsize path_size = strlen (path) + 1;
  StokerSourceFile *file = stoker_box_alloc (sizeof *file + path_size);
  file->source = source;
  file->handle = handle;
  memcpy (file->path, path, path_size);
  return file;
}

StokerSourceFile *
stoker_source_file_ref (StokerSourceFile *file)
{
  return stoker_box_acquire (file);
}

static void
clear_file (void *data)
{
  StokerSourceFile *file = data;
  if (file->owner)
    stoker_box_release (file->owner, clear_file);
  else
    file->source->ops->close (file->handle);
}

void
stoker_source_file_unref (StokerSourceFile *file)
{
  if (file)
    stoker_box_release (file, clear_file);
}

static StokerOpenVersion
version_as_of (const StokerAttr *attr, gint64 checked_at)
{
  gboolean is_provisional =
      attr->place && stoker_racy_for_at (attr, checked_at, g_get_real_time ()) > STOKER_SHORT_TICK;
  return (StokerOpenVersion){ *attr, checked_at, is_provisional };
}

int
stoker_source_open (StokerSource *source, const StokerCall *call, const char *path, StokerSourceFile **file)
{
  gint64 began = stoker_now ();
  StokerAttr attr = { 0 };
  void *handle = NULL;
  int result = source->ops->open (source, call, path, &attr, &handle);
  if (result < 0)
    return result;
  *file = stoker_source_file_new (source, path, handle);
  (*file)->version = version_as_of (&attr, began);
  return 0;
}

const StokerOpenVersion *
stoker_source_file_version (const StokerSourceFile *file)
{
  return &file->version;
}

gssize
stoker_source_file_read (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size,
                         gsize room, guint64 offset)
{
  return file->source->ops->read (file, call, buffer, size, room, offset);
}

int
stoker_source_file_stat (StokerSourceFile *file, const StokerCall *call, gboolean asks_server,
                         StokerAttr *attr)
{
  if (file->source->ops->validate)
    return file->source->ops->validate (file, call, asks_server, attr);
  *attr = file->version.attr;
  return 0;
}

static StokerSourceFile *
share_handle (StokerSourceFile *file, StokerOpenVersion version)
{
  StokerSourceFile *other = stoker_source_file_new (file->source, file->path, file->handle);
  other->owner = stoker_source_file_ref (file->owner ? file->owner : file);
  other->version = version;
  return other;
}

int
stoker_source_file_renew (StokerSourceFile *file, const StokerCall *call, StokerSourceFile **renewed)
{
  gint64 began = stoker_now ();
  StokerAttr attr;
  int result = stoker_source_file_stat (file, call, TRUE, &attr);
  if (result == 0)
    *renewed = share_handle (file, version_as_of (&attr, began));
  return result;
}

StokerSourceFile *
stoker_source_file_confirm (StokerSourceFile *file)
{
  return share_handle (file, (StokerOpenVersion){ .attr = file->version.attr });
}

/* What only a bucket has */

gboolean
stoker_source_is_bucket (const StokerSource *source)
{
  return source->ops->bucket != NULL;
}

int
stoker_source_list_run (StokerSource *source, const StokerCall *call, const StokerSiblings *run,
                        GHashTable *listings)
{
  return source->ops->bucket ? source->ops->bucket->list_run (source, call, run, listings) : -EOPNOTSUPP;
}

void
stoker_source_set_recall (StokerSource *source, StokerRecall recall, void *data)
{
  source->recall = recall;
  source->recall_data = data;
}

StokerRecalled
stoker_source_recall (StokerSource *source, const char *path)
{
  return source->recall ? source->recall (source->recall_data, path) : (StokerRecalled){ 0 };
}

int
stoker_source_permit (StokerSource *source, const StokerCall *call, const char *path)
{
  return source->ops->bucket ? source->ops->bucket->permit (source, call, path) : 0;
}

void
stoker_source_permit_ahead (StokerSource *source, const char *path)
{
  if (source->ops->bucket)
    source->ops->bucket->permit_ahead (source, path);
}

GBytes *
stoker_source_save_permits (StokerSource *source)
{
  return source->ops->bucket ? source->ops->bucket->save_permits (source) : NULL;
}

void
stoker_source_restore_permits (StokerSource *source, GBytes *note)
{
  if (source->ops->bucket)
    source->ops->bucket->restore_permits (source, note);
}

StokerRequestCounts
stoker_source_request_counts (StokerSource *source)
{
  return source->ops->bucket ? source->ops->bucket->request_counts (source) : (StokerRequestCounts){ 0 };
}

/* What only a filesystem has */

#define HAS(source, operation) ((source)->ops->posix && (source)->ops->posix->operation)

int
stoker_source_readlink (StokerSource *source, const StokerCall *call, const char *path, char **target)
{
  return HAS (source, readlink) ? source->ops->posix->readlink (source, call, path, target) : -EINVAL;
}

int
stoker_source_may_read (StokerSource *source, const StokerCall *call, const char *path,
                        StokerContentId content)
{
  return HAS (source, may_read) ? source->ops->posix->may_read (source, call, path, content) : 0;
}

int
stoker_source_read_acl (StokerSource *source, const StokerCall *call, const char *path,
                        const StokerAttr *attr, GBytes **acl)
{
  return HAS (source, read_acl) ? source->ops->posix->read_acl (source, call, path, attr, acl) : 0;
}

int
stoker_source_access (StokerSource *source, const StokerCall *call, const char *path, int mode)
{
  if (HAS (source, access))
    return source->ops->posix->access (source, call, path, mode);
  return mode & W_OK ? -EROFS : 0;
}

gboolean
stoker_source_is_public (StokerSource *source, const char *path)
{
  return HAS (source, is_public) && source->ops->posix->is_public (source, path);
}

gboolean
stoker_source_keeps_name (StokerSource *source, const char *path)
{
  return HAS (source, keeps_name) && source->ops->posix->keeps_name (source, path);
}

gboolean
stoker_source_keeps_attributes (const StokerSource *source)
{
  return !HAS (source, keeps_name) || source->keeps_attributes;
}

gboolean
stoker_source_lacks_ctime (StokerSource *source)
{
  return HAS (source, lacks_ctime) && source->ops->posix->lacks_ctime (source);
}

int
stoker_source_statfs (StokerSource *source, const StokerCall *call, struct statvfs *result)
{
  if (HAS (source, statfs))
    return source->ops->posix->statfs (source, call, result);
  *result = (struct statvfs){ .f_bsize = STOKER_BLOCK, .f_frsize = STOKER_BLOCK, .f_namemax = NAME_MAX };
  return 0;
}

char *
stoker_source_probed_mount (StokerSource *source)
{
  return HAS (source, probed_mount) ? source->ops->posix->probed_mount (source) : NULL;
}

void
stoker_source_skip_probe (StokerSource *source, const char *mount)
{
  if (HAS (source, skip_probe))
    source->ops->posix->skip_probe (source, mount);
}
