#include "daemon/vfs/provider.h"

#define MAX_HANDOVERS 8

/* Leaves @state as it is if the node has gone. */
static StokerLayer
find_layer (StokerVfs *vfs, guint64 node, StokerNode *state)
{
  return stoker_nodes_get (vfs->nodes, node, state) && vfs->providers[state->layer] ? state->layer
                                                                                    : STOKER_LAYER_SOURCE;
}

StokerLayer
stoker_layer_of (StokerVfs *vfs, guint64 node)
{
  StokerNode state;
  return find_layer (vfs, node, &state);
}

int
stoker_lookup_in_overlays (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name,
                           StokerFound *found, guint64 *node)
{
  int result = STOKER_PASS;
  for (int layer = STOKER_LAYER_COUNT - 1; result == STOKER_PASS && layer > STOKER_LAYER_SOURCE; layer--)
    if (vfs->providers[layer] && vfs->providers[layer]->lookup)
      result = vfs->providers[layer]->lookup (vfs, call, parent, name, found, node);
  return result;
}

int
stoker_lookup (StokerVfs *vfs, const StokerCall *call, guint64 parent, const char *name, StokerFound *found,
               guint64 *node)
{
  int result = stoker_lookup_in_overlays (vfs, call, parent, name, found, node);
  return result == STOKER_PASS
             ? vfs->providers[STOKER_LAYER_SOURCE]->lookup (vfs, call, parent, name, found, node)
             : result;
}

static void
clear_overlay_name (void *name)
{
  g_free (((StokerOverlayName *)name)->name);
}

int
stoker_list_overlays (StokerVfs *vfs, const StokerCall *call, guint64 dir, GArray **names)
{
  g_autoptr (GArray) all = g_array_new (FALSE, FALSE, sizeof (StokerOverlayName));
  g_array_set_clear_func (all, clear_overlay_name);
  int result = 0;
  for (int layer = STOKER_LAYER_COUNT - 1; result == 0 && layer > STOKER_LAYER_SOURCE; layer--)
    if (vfs->providers[layer] && vfs->providers[layer]->list)
      result = vfs->providers[layer]->list (vfs, call, dir, all);
  if (result >= 0)
    *names = g_steal_pointer (&all);
  return result;
}

int
stoker_admit (StokerRequest *request, const StokerCall *call, gboolean opens)
{
  const StokerProvider *const *providers = request->vfs->providers;
  int result = 0;
  for (int layer = STOKER_LAYER_COUNT - 1; result == 0 && layer > STOKER_LAYER_SOURCE; layer--)
    if (providers[layer] && providers[layer]->admit)
      result = providers[layer]->admit (request, call, opens);
  return result;
}

/* A node can change hands while it is asked about, and then the answer is the wrong one's. */
int
stoker_describe (StokerVfs *vfs, const StokerCall *call, guint64 node, gint64 since, StokerFound *found)
{
  int result = -ESTALE;
  for (int tries = 0; tries < MAX_HANDOVERS; tries++) {
    StokerLayer layer = stoker_layer_of (vfs, node);
    result = vfs->providers[layer]->describe (vfs, call, node, since, found);
    if (result != STOKER_PASS && layer == stoker_layer_of (vfs, node))
      break;
  }
  return result == STOKER_PASS ? -ESTALE : result;
}

void
stoker_read (StokerRequest *request, guint64 offset, gsize size)
{
  StokerNode node = { 0 };
  StokerLayer layer = find_layer (request->vfs, request->node, &node);
  if (size > STOKER_CHUNK_SIZE)
    stoker_request_finish (request, -EINVAL);
  else
    request->vfs->providers[layer]->read (request, &node, offset, size);
}

void
stoker_read_elsewhere (StokerRequest *request, StokerLayer not_here, guint64 offset, gsize size)
{
  enum { TOO_OFTEN = 16 };
  StokerNode node = { 0 };
  StokerLayer layer = find_layer (request->vfs, request->node, &node);
  if (!stoker_request_unpark (request))
    return;
  request->on_timeout = NULL;
  if (layer == not_here && ++request->handovers >= TOO_OFTEN)
    stoker_request_finish (request, -ESTALE);
  else
    request->vfs->providers[layer]->read (request, &node, offset, size);
  request->reply = NULL;
}

void
stoker_read_run (const StokerRequest *request, guint64 offset, gsize size, StokerAttempt attempt)
{
  StokerReadRequest read = { *request, offset, size };
  stoker_request_run (&read.request, sizeof read, attempt, stoker_pool (STOKER_POOL_TRANSFER));
}
