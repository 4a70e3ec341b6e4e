#include "daemon/vfs/provider.h"

#define MAX_HANDOVERS 8

StokerLayer
stoker_layer_of (StokerDaemon *daemon, guint64 node)
{
  StokerNode state = { 0 };
  stoker_nodes_get (daemon->nodes, node, &state);
  return daemon->providers[state.layer] ? state.layer : STOKER_LAYER_SOURCE;
}

int
stoker_lookup_in_overlays (StokerDaemon *daemon, const StokerCall *call, guint64 parent, const char *name,
                           StokerFound *found, guint64 *node)
{
  int result = STOKER_PASS;
  for (int layer = STOKER_LAYER_COUNT - 1; result == STOKER_PASS && layer > STOKER_LAYER_SOURCE; layer--)
    if (daemon->providers[layer] && daemon->providers[layer]->lookup)
      result = daemon->providers[layer]->lookup (daemon, call, parent, name, found, node);
  return result;
}

int
stoker_lookup (StokerDaemon *daemon, const StokerCall *call, guint64 parent, const char *name,
               StokerFound *found, guint64 *node)
{
  int result = stoker_lookup_in_overlays (daemon, call, parent, name, found, node);
  return result == STOKER_PASS ? stoker_source_provider.lookup (daemon, call, parent, name, found, node)
                               : result;
}

static void
clear_overlay_name (void *name)
{
  g_free (((StokerOverlayName *)name)->name);
}

int
stoker_list_overlays (StokerDaemon *daemon, const StokerCall *call, guint64 dir, GArray **names)
{
  g_autoptr (GArray) all = g_array_new (FALSE, FALSE, sizeof (StokerOverlayName));
  g_array_set_clear_func (all, clear_overlay_name);
  int result = 0;
  for (int layer = STOKER_LAYER_COUNT - 1; result == 0 && layer > STOKER_LAYER_SOURCE; layer--)
    if (daemon->providers[layer] && daemon->providers[layer]->list)
      result = daemon->providers[layer]->list (daemon, call, dir, all);
  if (result >= 0)
    *names = g_steal_pointer (&all);
  return result;
}

/* A node can change hands while it is asked about, and then the answer is the wrong one's. */
int
stoker_describe (StokerDaemon *daemon, const StokerCall *call, guint64 node, gint64 since, StokerFound *found)
{
  int result = -ESTALE;
  for (int tries = 0; tries < MAX_HANDOVERS; tries++) {
    StokerLayer layer = stoker_layer_of (daemon, node);
    result = daemon->providers[layer]->describe (daemon, call, node, since, found);
    if (result != STOKER_PASS && layer == stoker_layer_of (daemon, node))
      break;
  }
  return result == STOKER_PASS ? -ESTALE : result;
}

void
stoker_read_elsewhere (StokerRequest *request, StokerLayer not_here, guint64 offset, gsize size)
{
  enum { TOO_OFTEN = 16 };
  StokerLayer layer = stoker_layer_of (request->daemon, request->node);
  if (!stoker_request_unpark (request))
    return;
  request->on_timeout = NULL;
  if (layer == not_here && ++request->handovers >= TOO_OFTEN)
    stoker_request_finish (request, -ESTALE);
  else
    request->daemon->providers[layer]->read (request, offset, size);
  request->req = NULL;
}

void
stoker_read_run (const StokerRequest *request, guint64 offset, gsize size, StokerAttempt attempt)
{
  StokerReadRequest read = { *request, offset, size };
  stoker_request_run (&read.request, sizeof read, attempt, request->daemon->transfers);
}
