#include "daemon/vfs/vfs.h"

#include "daemon/state/creds-table.h"
#include "daemon/vfs/locks.h"
#include "daemon/vfs/moves.h"
#include "daemon/vfs/notify.h"
#include "daemon/vfs/resent.h"
#include "daemon/vfs/sticky-errors.h"

void
stoker_vfs_start (StokerVfs *vfs)
{
  vfs->started_at = stoker_now ();
  stoker_creds_table_open ();
  vfs->nodes = stoker_nodes_new (!vfs->options->read_only);
  vfs->handles = stoker_handles_new ();
  stoker_open_files_inherit (vfs->handles);
  stoker_resent_start (vfs->handles);
  vfs->waits = stoker_waits_new (vfs->kernel);
  vfs->notifier = stoker_notifier_new (vfs);
  vfs->sticky_errors = stoker_sticky_errors_new ();
  vfs->locks = stoker_locks_new ();
  vfs->moves = stoker_moves_new ();
}
