#include "cache/fetch/validate.h"

#include "cache/model/racy.h"
#include "cache/model/units.h"
#include "lib/base/pools.h"

gboolean
stoker_is_read_at_once (const StokerFile *file, gsize size)
{
  return size == file->info.content.size && size < STOKER_CHUNK_SIZE;
}

gsize
stoker_read_room (const StokerFile *file, gsize size)
{
  return size + stoker_is_read_at_once (file, size);
}

gint64
stoker_await_tick (const StokerSourceFile *opened)
{
  const StokerOpenVersion *version = stoker_source_file_version (opened);
  gint64 left = stoker_racy_for (&version->attr);
  if (left > STOKER_SHORT_TICK || version->is_provisional)
    return MAX (left, 1);
  if (left)
    g_usleep (left);
  return 0;
}

static int
ask_source (StokerSourceFile *opened, const StokerCall *call)
{
  const StokerAttr *version = &stoker_source_file_version (opened)->attr;
  StokerAttr attr;
  int result = stoker_source_file_stat (opened, call, TRUE, &attr);
  if (result < 0)
    return result == -ENOENT ? -ESTALE : result;
  /* To lose its last name changes a file's ctime, and none of its bytes. */
  gboolean is_same =
      attr.nlink ? stoker_attr_same_version (&attr, version) : stoker_attr_same_bytes (&attr, version);
  return is_same ? 0 : -ESTALE;
}

/* The caller has had @opened from before @since, so no other open file can have had its address since. */
static gboolean
speaks_for (const StokerCheck *check, const StokerSourceFile *opened, gint64 since)
{
  return check->opened == opened && check->began_at > since;
}

/* Each is woken only by a check that speaks for it. Many readers of a file end thousands of checks a second.
 */
typedef struct {
  GList link;
  pthread_cond_t ended;
  const StokerSourceFile *opened;
  gint64 since;
} Waiter;

static void
wake_waiters_locked (StokerFile *file, const StokerCheck *ended)
{
  for (const GList *link = file->check_waiters.head; link; link = link->next) {
    Waiter *waiter = link->data;
    if (speaks_for (ended, waiter->opened, waiter->since))
      pthread_cond_signal (&waiter->ended);
  }
  pthread_cond_broadcast (&file->checked);
}

/* Returns TRUE if another thread's check has passed. Otherwise @own has begun. A failure is not shared,
 * because it may be the other caller's alone. */
static gboolean
await_or_begin (StokerFile *file, StokerCheck *own, gint64 since, gint64 patient_until)
{
  Waiter self = { .link.data = &self, .opened = own->opened, .since = since };
  STOKER_LOCK_GUARD (&file->lock);
  g_queue_push_tail_link (&file->check_waiters, &self.link);
  while (!own->began_at && !speaks_for (&file->passed_check, own->opened, since)) {
    if (speaks_for (&file->running_check, own->opened, since)) {
      pthread_cond_wait (&self.ended, &file->lock);
    } else if (stoker_now () < patient_until) {
      stoker_wait_until (&self.ended, &file->lock, patient_until);
    } else {
      own->began_at = stoker_now ();
      file->running_check = *own;
    }
  }
  g_queue_unlink (&file->check_waiters, &self.link);
  pthread_cond_destroy (&self.ended);
  return !own->began_at;
}

int
stoker_validate (StokerFile *file, StokerSourceFile *opened, const StokerCall *call, gint64 since,
                 gint64 patient_until)
{
  StokerCheck own = { opened, 0 };
  if (await_or_begin (file, &own, since, patient_until))
    return 0;
  int result = ask_source (opened, call);

  STOKER_LOCK_GUARD (&file->lock);
  if (file->running_check.began_at == own.began_at)
    file->running_check = (StokerCheck){ 0 };
  if (result == 0 && own.began_at > file->passed_check.began_at)
    file->passed_check = own;
  wake_waiters_locked (file, &own);
  return result;
}

int
stoker_validate_in_turn (StokerFile *file, StokerSourceFile *opened, const StokerCall *call)
{
  gint64 since = stoker_now ();
  {
    STOKER_LOCK_GUARD (&file->lock);
    while (file->running_check.opened && file->running_check.began_at <= since
           && stoker_wait_until (&file->checked, &file->lock, since + STOKER_CHECK_LIFE))
      continue;
  }
  return stoker_validate (file, opened, call, since, 0);
}

struct StokerValidation {
  StokerFile *file;
  StokerSourceFile *opened;
  const StokerCall *call;
  gint64 since;
  int result; /* 1 until it has finished; guarded by the file's lock */
  pthread_cond_t finished;
};

static void
run_validation (void *data)
{
  StokerValidation *validation = data;
  g_autoptr (StokerFile) file = stoker_file_ref (validation->file);
  int result = stoker_validate (file, validation->opened, validation->call, validation->since, 0);
  STOKER_LOCK_GUARD (&file->lock);
  validation->result = result;
  pthread_cond_signal (&validation->finished);
}

StokerValidation *
stoker_validation_start (StokerFile *file, StokerSourceFile *opened, const StokerCall *call, gint64 since)
{
  StokerValidation *validation = g_new (StokerValidation, 1);
  *validation = (StokerValidation){ file, opened, call, since, 1, PTHREAD_COND_INITIALIZER };
  stoker_pool_push (stoker_pool (STOKER_POOL_CHECK), run_validation, validation);
  return validation;
}

int
stoker_validation_finish (StokerValidation *validation)
{
  g_autofree StokerValidation *self = validation;
  STOKER_LOCK_GUARD (&self->file->lock);
  while (self->result > 0)
    pthread_cond_wait (&self->finished, &self->file->lock);
  pthread_cond_destroy (&self->finished);
  return self->result;
}
