#include "daemon/protocol/tunnel.h"

#include "lib/base/base.h"
#include "lib/base/thread.h"

#include <fcntl.h>
#include <sys/socket.h>

typedef struct {
  int mount, socket;
  guint64 tunnel;
} Pump;

static gboolean
send_all (int fd, const guint8 *bytes, gsize size)
{
  for (ssize_t sent = 0; size; size -= sent, bytes += sent)
    if ((sent = TEMP_FAILURE_RETRY (send (fd, bytes, size, MSG_NOSIGNAL))) <= 0)
      return FALSE;
  return TRUE;
}

/* The daemon holds back an empty answer for a moment, which paces this. */
static void *
pump (void *data)
{
  g_autofree Pump *self = data;
  StokerTunnelPiece piece;
  for (gboolean is_open = TRUE; is_open;) {
    ssize_t waiting = recv (self->socket, piece.bytes, sizeof piece.bytes, MSG_PEEK | MSG_DONTWAIT);
    piece.tunnel = self->tunnel;
    piece.size = MAX (waiting, 0);
    piece.ends = waiting == 0;
    is_open = ioctl (self->mount, STOKER_TUNNEL_IOCTL, &piece) == 0 && piece.size <= sizeof piece.bytes
              && send_all (self->socket, piece.bytes, piece.size) && !piece.ends
              && (!piece.taken || recv (self->socket, piece.bytes, MIN (piece.taken, waiting), 0) > 0);
  }
  close (self->mount);
  close (self->socket);
  return NULL;
}

int
stoker_tunnel_connect (const char *path)
{
  StokerTunnelPiece piece = { 0 };
  int pair[2];
  stoker_autofd int mount = open (path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (mount < 0 || ioctl (mount, STOKER_TUNNEL_IOCTL, &piece) != 0
      || socketpair (AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
    return -errno;
  pthread_detach (stoker_thread_start ("tunnel", pump,
                                       g_memdup2 (&(Pump){ mount, pair[1], piece.tunnel }, sizeof (Pump))));
  mount = -1;
  return pair[0];
}
