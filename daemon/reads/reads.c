#include "daemon/reads/reads-private.h"

#include "daemon/reads/recheck.h"

const StokerProvider stoker_source_provider = {
  .lookup = stoker_reads_lookup,
  .describe = stoker_recheck_describe,
  .open = stoker_reads_open,
  .read = stoker_reads_read,
};

void
stoker_reads_start (StokerVfs *vfs, StokerSource *source)
{
  gboolean has_predecessor = stoker_nodes_count (vfs->nodes) > 1;
  StokerReads *reads = g_new (StokerReads, 1);
  *reads = (StokerReads){ stoker_backings_new (source), stoker_openers_new (), stoker_check_costs_new (),
                          stoker_processes_new (), has_predecessor ? stoker_now () : 0 };
  vfs->layer_state[STOKER_LAYER_SOURCE] = reads;
}

void
stoker_reads_keep_house (StokerVfs *vfs)
{
  stoker_backings_keep_house (vfs);
  stoker_processes_expire (stoker_reads_of (vfs)->processes);
  stoker_openers_expire (stoker_reads_of (vfs)->openers, stoker_pool (STOKER_POOL_NAMES));
}

StokerCheckCosts *
stoker_check_costs_of (const StokerVfs *vfs)
{
  return stoker_reads_of (vfs)->check_costs;
}
