#include "cache/fetch/validate.h"

#include "cache/model/racy.h"

#define VOUCHER_LIFE (100 * STOKER_MS) /* a check does not speak for a read that took longer */

int
stoker_validate_check (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                       StokerSourceFile *descriptor)
{
  StokerAttr attr;
  int result = stoker_source_file_stat (descriptor, call, TRUE, &attr);
  if (result < 0)
    return result == -ENOENT ? -ESTALE : result;
  /* To lose its last name changes a file's ctime, and none of its bytes. */
  gboolean is_same = attr.nlink
                         ? stoker_attr_same_version (&attr, &stoker_source_file_version (descriptor)->attr)
                         : stoker_attr_same_bytes (&attr, &stoker_source_file_version (descriptor)->attr);
  return is_same ? 0 : -ESTALE;
}

gint64
stoker_validate_await_tick (StokerSourceFile *descriptor)
{
  gint64 left = stoker_racy_for (&stoker_source_file_version (descriptor)->attr);
  if (left > STOKER_SHORT_TICK || stoker_source_file_version (descriptor)->is_provisional)
    return MAX (left, 1);
  if (left)
    g_usleep (left);
  return 0;
}

/* A small file that is read in one call, after the open has vouched for it, has no other chunks to
 * be mixed with. A write between the two gives what it would give a reader of the source. */
static gboolean
is_read_at_once (const StokerFile *file, gsize size)
{
  return size == file->info.content.size && size < STOKER_CHUNK_SIZE;
}

gsize
stoker_validate_room (const StokerFile *file, gsize size)
{
  return size + is_read_at_once (file, size);
}

int
stoker_validate_read_unchecked (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                                StokerSourceFile *descriptor, guint8 *buffer, gsize size, guint64 offset)
{
  ssize_t got =
      stoker_source_file_read (descriptor, call, buffer, size, stoker_validate_room (file, size), offset);
  if (got < 0)
    return (int)got;
  voucher->stats->source_read += got;
  return (gsize)got >= size && offset + got <= file->info.content.size ? 0 : -ESTALE;
}

typedef struct {
  const StokerValidator *voucher;
  StokerFile *file;
  const StokerCall *call;
  StokerSourceFile *descriptor;
  pthread_mutex_t lock;
  pthread_cond_t finished;
  int result; /* 1 until then */
} Check;

static void
run_check (void *data)
{
  Check *check = data;
  int result = stoker_validate_check (check->voucher, check->file, check->call, check->descriptor);
  STOKER_LOCK_GUARD (&check->lock);
  check->result = result;
  pthread_cond_signal (&check->finished);
}

static int
await_check (Check *check)
{
  {
    STOKER_LOCK_GUARD (&check->lock);
    while (check->result > 0)
      pthread_cond_wait (&check->finished, &check->lock);
  }
  pthread_cond_destroy (&check->finished);
  pthread_mutex_destroy (&check->lock);
  return check->result;
}

int
stoker_validate_read (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                      guint8 *buffer, gsize size, guint64 offset, StokerSourceFile **descriptor,
                      gboolean *is_racy)
{
  gboolean just_checked = FALSE;
  int result = stoker_file_open (file, voucher->source, call, descriptor, &just_checked);
  if (result < 0)
    return result;

  /* A reader does not wait for a file that is being written all the time. */
  gboolean waits = file->info.klass != STOKER_CLASS_LOG;
  *is_racy = stoker_source_file_version (*descriptor)->is_provisional
             || (waits ? stoker_validate_await_tick (*descriptor)
                       : stoker_racy_for (&stoker_source_file_version (*descriptor)->attr))
                    > 0;
  gint64 began = stoker_now ();
  Check check = {
    .voucher = voucher, .file = file, .call = call, .descriptor = *descriptor, .result = !just_checked
  };
  if (!just_checked)
    stoker_pool_push (voucher->checks, run_check, &check);
  result = stoker_validate_read_unchecked (voucher, file, call, *descriptor, buffer, size, offset);
  int verdict = await_check (&check);
  if (result == 0 && verdict == 0 && !is_read_at_once (file, size) && stoker_now () - began > VOUCHER_LIFE)
    verdict = stoker_validate_check (voucher, file, call, *descriptor);
  if (result < 0 || verdict < 0 || size == file->info.content.size)
    stoker_file_discard_descriptor (file);
  return verdict < 0 ? verdict : result;
}

int
stoker_validate_after (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                       StokerSourceFile *descriptor, gsize size)
{
  return is_read_at_once (file, size) ? 0 : stoker_validate_check (voucher, file, call, descriptor);
}

gboolean
stoker_validate_open_will_do (const StokerFile *file, gsize size)
{
  return is_read_at_once (file, size);
}
