/* Reaching the daemon behind a path. */
#include "tools/client/client.h"

#include <poll.h>

#define MAX_TRIES 4
#define SILENCE (2 * STOKER_SECOND)

StokerMount *
stoker_cli_find_mount (const char *path, gboolean exactly, GError **error)
{
  g_autofree char *resolved = stoker_mount_resolve_path (path);
  g_autoptr (StokerMount) mount = stoker_mount_find (resolved);
  if (mount && mount->is_stoker && (!exactly || g_str_equal (mount->mountpoint, resolved)))
    return g_steal_pointer (&mount);
  stoker_fail (error, STOKER_ERROR_FAILED, path,
               exactly ? "not a Stoker mountpoint" : "not on a Stoker mount");
  return NULL;
}

const char *
stoker_cli_job_mount (void)
{
  const char *path = g_getenv ("STOKER_MOUNT");
  return path && *path ? path : NULL;
}

/* Has the serving process been replaced since @time? */
static gboolean
has_restarted (const StokerMount *mount, gint64 time)
{
  stoker_autofd int fd = stoker_mount_connect (mount, NULL);
  g_autoptr (json_t) ping = json_pack ("{s:s}", "command", "ping");
  stoker_wire_set_timeout (fd, SILENCE);
  g_autoptr (json_t) answer =
      stoker_wire_send (fd, ping) ? stoker_wire_receive (fd, STOKER_WIRE_LARGEST_REQUEST) : NULL;
  const json_t *age = json_object_get (answer, "age");
  return age && stoker_now () - json_integer_value (age) > time + STOKER_MS;
}

/* A killed process keeps its connections open for as long as a share that hangs keeps it from exiting. */
static gboolean
await_answer (const StokerMount *mount, int fd, const json_t *request, gint64 asked_at)
{
  gboolean restarts = !g_strcmp0 (json_string_value (json_object_get (request, "command")), "reload");
  while (poll (&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, SILENCE / STOKER_MS) <= 0)
    if (!restarts && has_restarted (mount, asked_at))
      return FALSE;
  return TRUE;
}

/* NULL if the connection ends first. */
static json_t *
converse (const StokerMount *mount, int fd, const json_t *request, const GPtrArray *paths)
{
  gint64 asked_at = stoker_now ();
  /* A refusal comes before the request is read, so a failure to send is left for the answer to explain. */
  if (stoker_wire_send (fd, request) && paths && !stoker_wire_send_paths (fd, paths))
    shutdown (fd, SHUT_WR);

  for (gboolean drew = FALSE;; drew = TRUE) {
    g_autoptr (json_t) answer = await_answer (mount, fd, request, asked_at)
                                    ? stoker_wire_receive (fd, STOKER_WIRE_LARGEST_FRAME)
                                    : NULL;
    const json_t *progress = json_object_get (answer, "progress");
    if (!progress && drew)
      stoker_cli_clear_progress ();
    if (!progress)
      return g_steal_pointer (&answer);
    stoker_cli_draw_progress (json_integer_value (progress),
                              json_integer_value (json_object_get (answer, "total")));
  }
}

/* A serving process that dies takes the connection with it. Every command may be asked again. */
json_t *
stoker_cli_ask (const StokerMount *mount, json_t *request, const GPtrArray *paths, GError **error)
{
  g_autoptr (json_t) owned = request;
  g_autoptr (json_t) answer = NULL;
  for (int tries = 0; !answer && tries < MAX_TRIES; tries++) {
    stoker_autofd int fd = stoker_mount_reach (mount, error);
    if (fd < 0)
      return NULL;
    answer = converse (mount, fd, owned, paths);
  }
  const char *refusal =
      answer ? json_string_value (json_object_get (answer, "error")) : "the daemon ended without an answer";
  if (!refusal)
    return g_steal_pointer (&answer);
  stoker_fail (error, STOKER_ERROR_FAILED, mount->mountpoint, "%s", refusal);
  return NULL;
}

gboolean
stoker_cli_tell_of_notes (const StokerMount *mount, const json_t *report)
{
  const json_t *notes = json_object_get (report, "notes");
  for (gsize i = 0; i < json_array_size (notes); i++)
    fprintf (stderr, "stoker: %s\n", json_string_value (json_array_get (notes, i)));
  if (mount && json_array_size (notes))
    json_decref (stoker_cli_ask (
        mount,
        json_pack ("{s:s, s:O*}", "command", "confirm", "last_note", json_object_get (report, "last_note")),
        NULL, NULL));
  return !json_integer_value (json_object_get (report, "incident_count"));
}
