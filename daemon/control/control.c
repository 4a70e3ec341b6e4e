#include "daemon/control/control.h"

#include "daemon/control/cluster/cluster.h"
#include "daemon/control/commands.h"
#include "daemon/control/reload.h"
#include "daemon/state/fdstore.h"
#include "daemon/writes/writes.h"
#include "lib/base/path.h"
#include "lib/base/thread.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#define CLIENTS_A_GUEST 32 /* a guest is a user other than the mount's owner and root */
#define GUEST_CLIENTS (STOKER_MAX_CLIENTS / 2)
#define LARGEST_GUEST_LIST ((gsize)256 << 20)
#define STORED_COMMAND "command"
#define STORED_END_WAITER "end-waiter"
#define CLIENT_TIMEOUT (30 * STOKER_SECOND)

struct StokerControl {
  StokerVfs *vfs;
  int stop_event;
  const StokerSetup *setup;
  int listener;

  pthread_mutex_t lock; /* innermost; guards the rest */
  guint holders;
  gboolean stopping, finished, hands_over;
  GArray *guests;      /* the uid of each client that is one */
  GArray *end_waiters; /* descriptors of the clients that wait for the end */
};

typedef struct {
  StokerControl *control;
  int fd;
  StokerCaller caller;
  guint64 key; /* of a holder, under which the supervisor keeps it */
  int command; /* a pidfd, or -1 */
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
  control->stopping = TRUE;
  stoker_shared_status ()->stopping = TRUE;
  if (copy >= 0) {
    g_array_append_val (control->end_waiters, copy);
    stoker_fdstore_put (STORED_END_WAITER, stoker_fdstore_new_key (), copy, NULL, 0);
  }
  eventfd_write (control->stop_event, 1);
}

gboolean
stoker_control_is_end_awaited (StokerControl *control)
{
  STOKER_LOCK_GUARD (&control->lock);
  for (guint i = 0; i < control->end_waiters->len; i++)
    if (poll (&(struct pollfd){ .fd = g_array_index (control->end_waiters, int, i) }, 1, 0)
        == 0) /* no hang-up */
      return TRUE;
  return FALSE;
}

void
stoker_control_finish (StokerControl *control, const json_t *report)
{
  STOKER_LOCK_GUARD (&control->lock);
  control->finished = TRUE;
  for (guint i = 0; i < control->end_waiters->len; i++)
    stoker_wire_send (g_array_index (control->end_waiters, int, i), report);
}

/* Sharing */

/* The holder may name its command's process, which keeps the mount if the holder itself is killed. Returns
 * TRUE if it let go in good order. */
static gboolean
await_release (Client *client)
{
  int fd = client->fd;
  stoker_autofd int command = client->command;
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
    stoker_fdstore_put (STORED_COMMAND, client->key, command, NULL, 0);
  }
  if (command >= 0)
    TEMP_FAILURE_RETRY (poll (&(struct pollfd){ .fd = command, .events = POLLIN }, 1, -1));
  return FALSE;
}

/* The client has been counted among the holders. */
static void
serve_holder (Client *client)
{
  StokerControl *control = client->control;
  int fd = client->fd;
  gboolean waits = await_release (client);
  stoker_fdstore_drop (STOKER_STORED_HOLDER, client->key);
  stoker_fdstore_drop (STORED_COMMAND, client->key);
  {
    STOKER_LOCK_GUARD (&control->lock);
    if (--control->holders == 0) {
      stop_for_locked (control, waits ? fd : -1);
      return;
    }
  }
  answer (fd, json_object ());
}

static void
hold (Client *client, const json_t *request)
{
  StokerControl *control = client->control;
  int fd = client->fd;
  if (!control->setup->is_shared
      || (guint64)json_integer_value (json_object_get (request, "key")) != control->setup->share_key) {
    answer (
        fd,
        refusal (
            "the mountpoint is busy: Stoker is mounted there already, for another Slurm job or with another "
            "source or other options"));
    return;
  }
  {
    STOKER_LOCK_GUARD (&control->lock);
    if (control->stopping) {
      stop_for_locked (control, fd);
      return;
    }
    control->holders++;
  }
  client->key = stoker_fdstore_new_key ();
  stoker_fdstore_put (STOKER_STORED_HOLDER, client->key, fd, NULL, 0);
  answer (fd, json_pack ("{s:b}", "held", TRUE));
  serve_holder (client);
}

/* Commands */

/* Every other command looks at each file for itself. */
static json_t *
refresh (const StokerCommand *command)
{
  const char *refused = stoker_caller_first_refused (command->vfs->cache, command->creds, command->paths);
  if (!refused)
    return stoker_command_refresh (command);
  g_autofree char *shown = stoker_path_join (command->vfs->places->mountpoint, refused);
  return json_pack ("{s:[{s:o, s:s}]}", "failures", "path", stoker_json_text (shown), "cause",
                    g_strerror (EACCES));
}

/* A guest may wait for the flush. That sends no open file as it stands, and names no other user's. */
static json_t *
sync_writes (const StokerCommand *command)
{
  if (!command->creds)
    return stoker_command_sync (command);
  if (command->paths->len || json_is_true (json_object_get (command->request, "alone"))
      || json_is_true (json_object_get (command->request, "force")))
    return refusal ("only the user who mounted it, or root, may do more than wait for the flush");
  g_autoptr (json_t) request =
      json_pack ("{s:b, s:O*}", "leaves", TRUE, "timeout", json_object_get (command->request, "timeout"));
  StokerCommand waiting = *command;
  waiting.request = request;
  return stoker_command_sync (&waiting);
}

static json_t *
run_on_paths (const Client *client, const json_t *request, const char *name)
{
  const StokerCreds *creds = client->caller.creds;
  int fd = client->fd;
  static const struct {
    const char *name;
    json_t *(*run) (const StokerCommand *command);
  } commands[] = {
    { "refresh", refresh },          { "inspect", stoker_command_inspect },
    { "warm", stoker_command_warm }, { "evict", stoker_command_evict },
    { "plan", stoker_command_plan }, { "cluster", stoker_command_cluster },
    { "sync", sync_writes },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (commands); i++) {
    if (!g_str_equal (name, commands[i].name))
      continue;
    g_autoptr (GPtrArray) paths =
        stoker_wire_receive_paths (fd, creds ? LARGEST_GUEST_LIST : STOKER_WIRE_LARGEST_FRAME);
    if (!paths)
      return refusal ("the list of paths is too long, or was cut short");
    gboolean valid = TRUE;
    for (guint j = 0; valid && j < paths->len; j++)
      valid = stoker_path_is_plain (paths->pdata[j]);
    return valid ? commands[i].run (&(StokerCommand){ client->control->vfs, fd, request, paths, creds })
                 : refusal ("malformed list of paths");
  }
  return refusal ("the daemon does not know this command");
}

/* Base64, because these are for programs, and must be the very bytes. */
static json_t *
describe_places (const StokerVfs *vfs)
{
  const StokerPlaces *places = vfs->places;
  g_autofree char *source = g_base64_encode ((const guchar *)places->source, strlen (places->source) + 1);
  g_autofree char *as_given =
      g_base64_encode ((const guchar *)places->source_as_given, strlen (places->source_as_given) + 1);
  return json_pack ("{s:[s, s], s:I}", "sources", source, as_given, "age",
                    (json_int_t)(stoker_now () - vfs->started_at));
}

static void
reload (const Client *client)
{
  StokerControl *control = client->control;
  g_autoptr (GError) error = NULL;
  if (!stoker_reload_prepare (control->setup, stoker_cache_source (control->vfs->cache), client->fd,
                              &error)) {
    g_warning ("not reloaded: %s", error->message);
    answer (client->fd, json_pack ("{s:o}", "error", stoker_json_text (error->message)));
    return;
  }
  STOKER_LOCK_GUARD (&control->lock);
  control->hands_over = TRUE;
  eventfd_write (control->stop_event, 1);
}

gboolean
stoker_control_hands_over (StokerControl *control)
{
  STOKER_LOCK_GUARD (&control->lock);
  return control->hands_over;
}

/* Why the caller may not ask this, or NULL. Only root can ask the source in a guest's name. */
static const char *
find_objection (const StokerCaller *caller, const char *name, const json_t *request)
{
  static const char *const for_all[] = { "ping", "status", "confirm", NULL };
  static const char *const on_paths[] = { "refresh", "inspect", "warm", "evict", "plan", "sync", NULL };
  static const char *const on_the_mount[] = { "hold", "stop", "reload", "cluster", NULL };
  if (caller->came_by_tunnel && g_strv_contains (on_the_mount, name))
    return "this cannot be done from another namespace, such as a container's";
  if (!caller->creds || g_strv_contains (for_all, name))
    return NULL;
  if (json_is_true (json_object_get (request, "pin")))
    return "only the user who mounted it, or root, may pin";
  return g_strv_contains (on_paths, name) && stoker_creds_can_assume ()
             ? NULL
             : "only the user who mounted it, or root, may do this";
}

static void
converse (Client *client)
{
  StokerControl *control = client->control;
  int fd = client->fd;
  stoker_wire_set_timeout (fd, CLIENT_TIMEOUT);
  g_autoptr (json_t) request = stoker_wire_receive (fd, STOKER_WIRE_LARGEST_REQUEST);
  const char *name = json_string_value (json_object_get (request, "command"));
  if (!name)
    return;

  g_debug ("control: %.32s", name);
  const char *objection = find_objection (&client->caller, name, request);
  if (objection) {
    answer (fd, refusal (objection));
  } else if (g_str_equal (name, "ping")) {
    answer (fd, describe_places (control->vfs));
  } else if (g_str_equal (name, "status")) {
    answer (fd, stoker_caller_status (control->vfs, client->caller.creds));
  } else if (g_str_equal (name, "confirm")) {
    stoker_writes_confirm (control->vfs, client->caller.creds, request);
    answer (fd, json_object ());
  } else if (g_str_equal (name, "hold")) {
    hold (client, request);
  } else if (g_str_equal (name, "reload")) {
    reload (client);
  } else if (g_str_equal (name, "stop")) {
    STOKER_LOCK_GUARD (&control->lock);
    stop_for_locked (control, fd);
  } else {
    answer (fd, run_on_paths (client, request, name));
  }
}

/* Clients */

static gboolean
count_guest_in (StokerControl *control, uid_t uid)
{
  STOKER_LOCK_GUARD (&control->lock);
  guint count = 0;
  for (guint i = 0; i < control->guests->len; i++)
    count += g_array_index (control->guests, uid_t, i) == uid;
  if (count == CLIENTS_A_GUEST || control->guests->len == GUEST_CLIENTS)
    return FALSE;
  g_array_append_val (control->guests, uid);
  return TRUE;
}

static void
count_guest_out (StokerControl *control, uid_t uid)
{
  STOKER_LOCK_GUARD (&control->lock);
  guint i = 0;
  while (g_array_index (control->guests, uid_t, i) != uid)
    i++;
  g_array_remove_index_fast (control->guests, i);
}

static void
serve_client (void *data)
{
  g_autofree Client *client = data;
  converse (client);
  if (client->caller.creds)
    count_guest_out (client->control, client->caller.uid);
  close (client->fd);
}

static void
serve_inherited_holder (void *data)
{
  g_autofree Client *client = data;
  serve_holder (client);
  close (client->fd);
}

static void
dispatch (StokerJob serve, const Client *client)
{
  stoker_pool_push (stoker_pool (STOKER_POOL_CONTROL), serve, g_memdup2 (client, sizeof *client));
}

void
stoker_control_admit (StokerControl *control, int fd, const StokerCaller *caller)
{
  gboolean is_stranger = caller->creds && !control->vfs->options->allow_other;
  if (is_stranger || (caller->creds && !count_guest_in (control, caller->uid))) {
    answer (fd, refusal (is_stranger ? "only the user who mounted it, or root, may control it"
                                     : "too many of your commands are running; try again"));
    close (fd);
    return;
  }
  dispatch (serve_client, &(Client){ control, fd, *caller, .command = -1 });
}

static void *
accept_clients (void *data)
{
  StokerControl *control = data;
  for (;;) {
    StokerCaller caller;
    int fd = accept4 (control->listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0)
      g_usleep (10 * STOKER_MS); /* out of descriptors, most likely */
    else if (stoker_caller_identify (fd, &caller))
      stoker_control_admit (control, fd, &caller);
    else
      close (fd);
  }
  return NULL;
}

static void
inherit_clients (StokerControl *control)
{
  g_autoptr (GArray) holders = stoker_fdstore_take (STOKER_STORED_HOLDER);
  g_autoptr (GArray) commands = stoker_fdstore_take (STORED_COMMAND);
  g_autoptr (GArray) end_waiters = stoker_fdstore_take (STORED_END_WAITER);
  STOKER_LOCK_GUARD (&control->lock);
  for (guint i = 0; i < end_waiters->len; i++)
    g_array_append_vals (control->end_waiters,
                         &(int){ (int)g_array_index (end_waiters, StokerStoredFd, i).fd }, 1);

  control->holders = holders->len;
  for (guint i = 0; i < holders->len; i++) {
    const StokerStoredFd *holder = &g_array_index (holders, StokerStoredFd, i);
    Client client = { control, (int)holder->fd, .key = holder->key, .command = -1 };
    for (guint j = 0; j < commands->len; j++)
      if (g_array_index (commands, StokerStoredFd, j).key == client.key)
        client.command = (int)g_array_index (commands, StokerStoredFd, j).fd;
    dispatch (serve_inherited_holder, &client);
  }
  if (stoker_shared_status ()->stopping || (control->setup->is_shared && !holders->len))
    stop_for_locked (control, -1);
}

StokerControl *
stoker_control_start (StokerVfs *vfs, const StokerSetup *setup, int stop_event)
{
  StokerControl *control = g_new (StokerControl, 1);
  *control = (StokerControl){ .vfs = vfs,
                              .setup = setup,
                              .stop_event = stop_event,
                              .listener = (int)stoker_fdstore_take_one (STOKER_STORED_CONTROL).fd,
                              .guests = g_array_new (FALSE, FALSE, sizeof (uid_t)),
                              .end_waiters = g_array_new (FALSE, FALSE, sizeof (int)) };
  inherit_clients (control);
  pthread_detach (stoker_thread_start ("control", accept_clients, control));
  return control;
}
