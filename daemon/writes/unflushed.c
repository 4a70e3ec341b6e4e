#include "daemon/writes/unflushed.h"

#include "daemon/protocol/wire.h"
#include "daemon/writes/journal/frames.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/overlay/overlay.h"
#include "lib/base/path.h"

static gboolean
has_unheard_incident (int dir)
{
  g_autoptr (json_t) record = stoker_record_load (dir, STOKER_INCIDENTS_RECORD);
  const json_t *incidents = json_object_get (record, "incidents");
  for (gsize i = 0; i < json_array_size (incidents); i++)
    if (!json_is_true (json_object_get (json_array_get (incidents, i), "has_reached_owner")))
      return TRUE;
  return FALSE;
}

gboolean
stoker_check_flushed (const char *cache_dir, GError **error)
{
  g_autofree char *path = stoker_path_join (cache_dir, STOKER_STAGING_DIR);
  g_auto (StokerJournalContent) content = { 0 };
  stoker_autofd int dir = stoker_result (open (path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW));
  int result = dir < 0 ? dir : stoker_journal_read (dir, &content);
  if (result < 0)
    return result == -ENOENT || stoker_fail_errno (error, path, "cannot read the unflushed writes", result);
  if (!content.is_damaged && content.format <= STOKER_JOURNAL_FORMAT && !stoker_journal_has_steps (&content)
      && !has_unheard_incident (dir))
    return TRUE;
  return stoker_fail (
      error, STOKER_ERROR_FAILED, cache_dir,
      "the daemon has died, and left changes here that are not on the share; mount the source "
      "with this cache directory again, and run `stoker sync`");
}
