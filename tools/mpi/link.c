#include "tools/mpi/link.h"

#include <poll.h>

void
stoker_link_free (StokerLink *link)
{
  stoker_close (&link->fd);
  g_free (link->mountpoint);
  g_free (link);
}

void
stoker_link_send (StokerLink *link, json_t *step)
{
  stoker_wire_send (link->fd, step);
  json_decref (step);
  link->unanswered++;
}

static json_t *
receive_message (StokerLink *link, GError **error)
{
  gint64 deadline = stoker_now () + link->rank->timeout;
  gboolean is_ready = link->fd < 0;
  while (!is_ready && stoker_now () < deadline) {
    is_ready =
        poll (&(struct pollfd){ .fd = link->fd, .events = POLLIN }, 1, STOKER_CLUSTER_PULSE / STOKER_MS) > 0;
    stoker_heartbeat_tick (link->rank);
  }
  json_t *message = is_ready ? stoker_wire_receive (link->fd, STOKER_WIRE_LARGEST_FRAME) : NULL;
  if (message)
    return message;
  stoker_close (&link->fd);
  if (is_ready)
    stoker_fail (error, STOKER_ERROR_FAILED, link->mountpoint, "its daemon has ended");
  else
    stoker_fail (error, STOKER_ERROR_FAILED, link->mountpoint, "its daemon has been silent for %g s",
                 (double)link->rank->timeout / STOKER_SECOND);
  return NULL;
}

json_t *
stoker_link_receive (StokerLink *link, GError **error)
{
  link->unanswered--;
  for (;;) {
    g_autoptr (json_t) message = receive_message (link, error);
    if (!message)
      return NULL;
    const char *refusal = json_string_value (json_object_get (message, "error"));
    if (refusal) {
      g_autofree char *printable = stoker_text_printable (refusal);
      g_set_error_literal (error, STOKER_ERROR, STOKER_ERROR_FAILED, printable);
      return NULL;
    }
    if (!json_object_get (message, "progress"))
      return g_steal_pointer (&message);
    if (link->total && link->rank->team.rank == 0)
      stoker_cli_draw_progress (stoker_answer_number (message, "progress"), link->total);
  }
}

json_t *
stoker_link_ask (StokerLink *link, json_t *step, GError **error)
{
  stoker_link_send (link, step);
  for (;;) {
    g_autoptr (json_t) answer = stoker_link_receive (link, error);
    if (!answer || !link->unanswered)
      return g_steal_pointer (&answer);
  }
}

static json_t *
greet (StokerLink *link, const StokerMount *mount, json_t *request, const GPtrArray *paths, GError **error)
{
  link->mountpoint = g_strdup (mount->mountpoint);
  link->fd = stoker_mount_connect (mount, error);
  if (link->fd < 0)
    return NULL;
  stoker_wire_set_timeout (link->fd, link->rank->timeout);
  json_object_update_new (
      request, json_pack ("{s:s, s:i}", "command", "cluster", "protocol", STOKER_CLUSTER_PROTOCOL));
  stoker_link_send (link, json_incref (request));
  stoker_wire_send_paths (link->fd, paths);

  g_autoptr (GError) refusal = NULL;
  json_t *greeting = stoker_link_receive (link, &refusal);
  if (refusal && link->fd >= 0)
    stoker_fail (error, STOKER_ERROR_FAILED, link->mountpoint, "%s", refusal->message);
  else if (refusal)
    g_propagate_error (error, g_steal_pointer (&refusal));
  return greeting;
}

static gboolean
check_distinct (StokerLink *link, guint64 identity, GError **error)
{
  StokerTeam *team = &link->rank->team;
  g_autofree guint64 *identities = stoker_team_collect (team, &identity, 1);
  g_autoptr (GError) failure = NULL;
  for (int other = 0; other < team->rank && !failure; other++)
    if (identities[other] == identity)
      stoker_fail (
          &failure, STOKER_ERROR_USAGE, link->mountpoint,
          "rank %d is on this mount too; start one rank for each mount, as with `mpirun -npernode 1`", other);
  return stoker_team_agree (team, failure, error);
}

StokerLink *
stoker_link_open (StokerRank *rank, const GError *failure, const StokerMount *mount, json_t *request,
                  const GPtrArray *paths, const char *terms, GError **error)
{
  g_autoptr (json_t) owned = request;
  g_autoptr (StokerLink) link = g_memdup2 (&(StokerLink){ .rank = rank, .fd = -1 }, sizeof (StokerLink));
  g_autoptr (GError) refusal = NULL;
  g_autoptr (json_t) greeting = failure ? NULL : greet (link, mount, owned, paths, &refusal);
  g_autofree char *source = stoker_cli_text (greeting, "source");
  g_autofree char *all_terms =
      g_strdup_printf ("a mount of %s\na source with the fingerprint %" G_GINT64_MODIFIER "x\n%s", source,
                       stoker_answer_number (greeting, "fingerprint"), terms);
  if (!stoker_team_agree_on (&rank->team, failure ? failure : refusal, all_terms, error)
      || !check_distinct (link, stoker_answer_number (greeting, "identity"), error))
    return NULL;
  return g_steal_pointer (&link);
}
