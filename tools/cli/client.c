/* Reaching the daemon behind a path. */
#include "tools/cli/cli.h"

#define MAX_TRIES 4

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

/* NULL if the connection ends first. */
static json_t *
converse (int fd, const json_t *request, const GPtrArray *paths)
{
  /* A refusal comes before the request is read, so a failure to send is left for the answer to explain. */
  if (stoker_wire_send (fd, request) && paths && !stoker_wire_send_paths (fd, paths))
    shutdown (fd, SHUT_WR);

  for (gboolean drew = FALSE;; drew = TRUE) {
    g_autoptr (json_t) answer = stoker_wire_receive (fd, STOKER_WIRE_LARGEST_FRAME);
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
    answer = converse (fd, owned, paths);
  }
  const char *refusal =
      answer ? json_string_value (json_object_get (answer, "error")) : "the daemon ended without an answer";
  if (!refusal)
    return g_steal_pointer (&answer);
  stoker_fail (error, STOKER_ERROR_FAILED, mount->mountpoint, "%s", refusal);
  return NULL;
}
