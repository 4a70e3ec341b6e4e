#include "daemon/control/metrics.h"

#include "daemon/control/callers.h"
#include "daemon/control/public.h"
#include "daemon/protocol/prometheus.h"
#include "daemon/state/fdstore.h"
#include "lib/base/hash.h"
#include "lib/base/thread.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>

#define STORED_LISTENER "metrics"
#define MAX_CLIENTS 64 /* the oldest makes way */
#define LARGEST_REQUEST 8192
#define TIMEOUT (10 * STOKER_SECOND)
#define PAGE_LIFE (100 * STOKER_MS) /* so that a flood of scrapes costs little */

typedef struct {
  int fd;
  gint64 deadline;
  gsize received, sent;
  char *answer;
  char request[LARGEST_REQUEST + 1];
} Client;

/* Set before the thread starts. */
static int listener = -1;
static guint64 address_hash;

static int
listen_at (const struct addrinfo *place)
{
  int fd = socket (place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), yes = 1;
  if (fd >= 0 && setsockopt (fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0
      && bind (fd, place->ai_addr, place->ai_addrlen) == 0 && listen (fd, SOMAXCONN) == 0)
    return fd;
  int failure = errno;
  stoker_close (&fd);
  return -failure;
}

gboolean
stoker_metrics_listen (const char *address, GError **error)
{
  StokerStoredFd stored = stoker_fdstore_take_one (STORED_LISTENER);
  listener = (int)stored.fd;
  address_hash = address ? stoker_hash (address, strlen (address), 0) : 0;
  if (listener >= 0 && address_hash == stored.facts[0])
    return TRUE;
  if (listener >= 0) { /* the new address may overlap it */
    shutdown (listener, SHUT_RDWR);
    stoker_close (&listener);
    stoker_fdstore_drop (STORED_LISTENER, 0);
  }
  if (!address)
    return TRUE;

  const char *port = strrchr (address, ':');
  gsize brackets = *address == '[';
  g_autofree char *host = g_strndup (address + brackets, port - address - 2 * brackets);
  struct addrinfo *places = NULL, wanted = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV };
  int failure = getaddrinfo (host, port + 1, &wanted, &places);
  if (failure)
    return stoker_fail (error, STOKER_ERROR_FAILED, address, "cannot serve metrics: %s",
                        gai_strerror (failure));
  listener = listen_at (places);
  for (const struct addrinfo *place = places->ai_next; place && listener == -EADDRNOTAVAIL;
       place = place->ai_next)
    listener = listen_at (place);
  freeaddrinfo (places);
  if (listener < 0)
    return stoker_fail_errno (error, address, "cannot serve metrics", listener);
  stoker_fdstore_put (STORED_LISTENER, 0, listener, &address_hash, 1);
  return TRUE;
}

static const char *
current_page (StokerVfs *vfs)
{
  static char *page;
  static gint64 made_at;
  if (!page || stoker_now () - made_at > PAGE_LIFE) {
    json_t *report = stoker_caller_status (vfs, NULL);
    stoker_report_redact (vfs, report);
    g_autoptr (json_t) reports = json_pack ("[o]", report);
    g_free (page);
    page = stoker_prometheus_format (reports);
    made_at = stoker_now ();
  }
  return page;
}

static char *
answer_to (const char *request, StokerVfs *vfs)
{
  gboolean is_known =
      g_str_has_prefix (request, "GET /metrics ") || g_str_has_prefix (request, "GET /metrics?");
  const char *body = is_known ? current_page (vfs) : "See /metrics\n";
  return g_strdup_printf ("HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                          "Content-Length: %zu\r\nConnection: close\r\n\r\n%s",
                          is_known ? "200 OK" : "404 Not Found", strlen (body), body);
}

/* Returns FALSE when it is done with the client. */
static gboolean
advance (Client *client, StokerVfs *vfs)
{
  if (!client->answer) {
    ssize_t got =
        recv (client->fd, client->request + client->received, LARGEST_REQUEST - client->received, 0);
    if (got <= 0)
      return got < 0 && errno == EAGAIN;
    client->received += got;
    if (strncmp (client->request, "GET ", MIN (client->received, 4)) != 0)
      return FALSE;
    if (!strstr (client->request, "\r\n\r\n") && !strstr (client->request, "\n\n"))
      return client->received < LARGEST_REQUEST;
    client->answer = answer_to (client->request, vfs);
  }
  const char *rest = client->answer + client->sent;
  ssize_t sent = send (client->fd, rest, strlen (rest), MSG_NOSIGNAL);
  client->sent += MAX (sent, 0);
  return sent < 0 ? errno == EAGAIN : rest[sent] != '\0';
}

static void
free_client (void *data)
{
  g_autofree Client *client = data;
  close (client->fd);
  g_free (client->answer);
}

static void
take_client (GPtrArray *clients)
{
  int fd = accept4 (listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0) {
    g_usleep (10 * STOKER_MS); /* out of descriptors, most likely */
    return;
  }
  if (clients->len == MAX_CLIENTS)
    g_ptr_array_remove_index (clients, 0);
  Client *client = g_new0 (Client, 1);
  client->fd = fd;
  client->deadline = stoker_now () + TIMEOUT;
  g_ptr_array_add (clients, client);
}

static void *
serve (void *vfs)
{
  g_autoptr (GPtrArray) clients = g_ptr_array_new_with_free_func (free_client);
  for (;;) {
    struct pollfd events[MAX_CLIENTS + 1] = { { listener, POLLIN, 0 } };
    for (guint i = 0; i < clients->len; i++) {
      const Client *client = clients->pdata[i];
      events[i + 1] = (struct pollfd){ client->fd, client->answer ? POLLOUT : POLLIN, 0 };
    }
    poll (events, clients->len + 1, clients->len ? 1000 : -1);
    for (guint i = clients->len; i-- > 0;) {
      Client *client = clients->pdata[i];
      if ((events[i + 1].revents && !advance (client, vfs)) || stoker_now () > client->deadline)
        g_ptr_array_remove_index (clients, i);
    }
    if (events[0].revents)
      take_client (clients);
  }
  return NULL;
}

void
stoker_metrics_start (StokerVfs *vfs)
{
  if (listener >= 0)
    pthread_detach (stoker_thread_start ("metrics", serve, vfs));
}
