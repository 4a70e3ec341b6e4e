#include "daemon/control.h"

#include "daemon/cluster/cluster.h"
#include "daemon/commands.h"
#include "daemon/status.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#define MAX_CLIENTS 2048
#define CLIENT_PATIENCE (30 * STOKER_SECOND)

struct StokerControl {
  StokerDaemon *daemon;
  int listener;
  gboolean is_shared;
  guint64 share_key;
  StokerPool *clients;

  pthread_mutex_t lock; /* innermost; guards the rest */
  guint holders;
  gboolean stopping, finished;
  GArray *mourners; /* descriptors of the clients that wait for the end */
};

typedef struct {
  StokerControl *control;
  int fd;
} Client;

static void
answer (int fd, json_t *message)
{
  stoker_wire_send (fd, message);
  json_decref (message);
}

static json_t *
refusal (const char *why)
{
  return json_pack ("{s:s}", "error", why);
}

/* Answers the client once the daemon has let go of everything. */
static void
stop_for_locked (StokerControl *control, int fd)
{
  int copy = fd < 0 || control->finished ? -1 : fcntl (fd, F_DUPFD_CLOEXEC, 0);
  if (copy >= 0)
    g_array_append_val (control->mourners, copy);
  control->stopping = TRUE;
  eventfd_write (control->daemon->stop_event, 1);
}

void
stoker_control_finish (StokerControl *control)
{
  STOKER_HOLD (&control->lock);
  control->finished = TRUE;
  for (guint i = 0; i < control->mourners->len; i++)
    answer (g_array_index (control->mourners, int, i), json_object ());
}

/* Sharing */

/* The holder may name its command's process, which keeps the mount if the holder itself is killed. Returns
 * TRUE if it let go in good order. */
static gboolean
await_release (int fd)
{
  stoker_autofd int command = -1;
  stoker_wire_set_timeout (fd, 0);
  for (;;) {
    g_autoptr (json_t) message = stoker_wire_receive (fd, STOKER_WIRE_LARGEST_REQUEST);
    if (!message)
      break;
    json_int_t pid = json_integer_value (json_object_get (message, "process"));
    if (!pid)
      return TRUE;
    stoker_close (&command);
    command = (int)syscall (SYS_pidfd_open, (pid_t)pid, 0);
  }
  if (command >= 0)
    TEMP_FAILURE_RETRY (poll (&(struct pollfd){ .fd = command, .events = POLLIN }, 1, -1));
  return FALSE;
}

/* The client has been counted among the holders. */
static void
keep_held (StokerControl *control, int fd)
{
  gboolean waits = await_release (fd);
  {
    STOKER_HOLD (&control->lock);
    if (--control->holders == 0) {
      stop_for_locked (control, waits ? fd : -1);
      return;
    }
  }
  answer (fd, json_object ());
}

static void
hold (StokerControl *control, int fd, const json_t *request)
{
  if (!control->is_shared
      || (guint64)json_integer_value (json_object_get (request, "key")) != control->share_key) {
    answer (
        fd,
        refusal (
            "the mountpoint is busy: Stoker is mounted there already, with another source or other options"));
    return;
  }
  {
    STOKER_HOLD (&control->lock);
    if (control->stopping) {
      stop_for_locked (control, fd);
      return;
    }
    control->holders++;
  }
  answer (fd, json_pack ("{s:b}", "held", TRUE));
  keep_held (control, fd);
}

/* Commands */

/* Nothing that a client sends may lead out of the source. */
static gboolean
is_plain_path (const char *path)
{
  g_auto (GStrv) parts = g_strsplit (path, "/", -1);
  for (char **part = parts; *part; part++)
    if (!**part || g_str_equal (*part, ".") || g_str_equal (*part, ".."))
      return FALSE;
  return TRUE;
}

static json_t *
run_on_paths (StokerDaemon *daemon, int fd, const json_t *request, const char *name)
{
  static const struct {
    const char *name;
    json_t *(*run) (const StokerCommand *command);
  } commands[] = {
    { "refresh", stoker_command_refresh }, { "inspect", stoker_command_inspect },
    { "warm", stoker_command_warm },       { "evict", stoker_command_evict },
    { "plan", stoker_command_plan },       { "cluster", stoker_command_cluster },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (commands); i++) {
    if (!g_str_equal (name, commands[i].name))
      continue;
    g_autoptr (GPtrArray) paths = stoker_wire_receive_paths (fd);
    gboolean valid = paths != NULL;
    for (guint j = 0; valid && j < paths->len; j++)
      valid = is_plain_path (paths->pdata[j]);
    return valid ? commands[i].run (&(StokerCommand){ daemon, fd, request, paths })
                 : refusal ("malformed list of paths");
  }
  return refusal ("the daemon does not know this command");
}

/* Base64, because these are for programs, and must be the very bytes. */
static json_t *
describe_places (const StokerPlaces *places)
{
  g_autofree char *source = g_base64_encode ((const guchar *)places->source, strlen (places->source) + 1);
  g_autofree char *as_given =
      g_base64_encode ((const guchar *)places->source_as_given, strlen (places->source_as_given) + 1);
  return json_pack ("{s:[s, s]}", "sources", source, as_given);
}

static void
serve_client (void *data)
{
  g_autofree Client *client = data;
  stoker_autofd int fd = client->fd;
  StokerControl *control = client->control;
  stoker_wire_set_timeout (fd, CLIENT_PATIENCE);
  g_autoptr (json_t) request = stoker_wire_receive (fd, STOKER_WIRE_LARGEST_REQUEST);
  const char *name = json_string_value (json_object_get (request, "command"));
  if (!name)
    return;

  g_debug ("control: %.32s", name);
  if (g_str_equal (name, "ping")) {
    answer (fd, describe_places (control->daemon->places));
  } else if (g_str_equal (name, "status")) {
    answer (fd, stoker_status_report (control->daemon));
  } else if (g_str_equal (name, "hold")) {
    hold (control, fd, request);
  } else if (g_str_equal (name, "stop")) {
    STOKER_HOLD (&control->lock);
    stop_for_locked (control, fd);
  } else {
    answer (fd, run_on_paths (control->daemon, fd, request, name));
  }
}

static void
serve_first_holder (void *data)
{
  g_autofree Client *client = data;
  stoker_autofd int fd = client->fd;
  keep_held (client->control, fd);
}

static void
dispatch (StokerControl *control, StokerJob serve, int fd)
{
  stoker_pool_push (control->clients, serve, g_memdup2 (&(Client){ control, fd }, sizeof (Client)));
}

static void *
accept_clients (void *data)
{
  StokerControl *control = data;
  for (;;) {
    struct ucred peer = { 0 };
    int fd = accept4 (control->listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0) {
      g_usleep (10 * STOKER_MS); /* out of descriptors, most likely */
    } else if (stoker_wire_peer (fd, &peer) && (peer.uid == geteuid () || peer.uid == 0)) {
      dispatch (control, serve_client, fd);
    } else {
      answer (fd, refusal ("only the user who mounted it, or root, may control it"));
      close (fd);
    }
  }
  return NULL;
}

StokerControl *
stoker_control_start (StokerDaemon *daemon, int listener, int holder, guint64 share_key)
{
  StokerControl *control = g_new (StokerControl, 1);
  *control = (StokerControl){ .daemon = daemon,
                              .listener = listener,
                              .is_shared = holder >= 0,
                              .share_key = share_key,
                              .holders = holder >= 0 };
  control->clients = stoker_pool_new ("control", MAX_CLIENTS);
  control->mourners = g_array_new (FALSE, FALSE, sizeof (int));
  if (holder >= 0)
    dispatch (control, serve_first_holder, holder);
  pthread_detach (stoker_thread_start ("control", accept_clients, control));
  return control;
}
