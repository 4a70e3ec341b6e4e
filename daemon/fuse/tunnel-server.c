#include "daemon/fuse/tunnel-server.h"

#include "daemon/fuse/ops.h"
#include "daemon/protocol/tunnel.h"
#include "daemon/state/fdstore.h"

#include <poll.h>
#include <sys/socket.h>

#define TUNNELS_A_USER 64
#define LONGEST_SILENCE (30 * STOKER_SECOND)
#define WAIT_MS 20

typedef struct {
  guint64 id;
  uid_t uid;
  int fd;
  gint64 used_at;
} Tunnel;

typedef struct {
  StokerRequest request;
  uid_t uid;
  StokerTunnelPiece piece;
} Exchange;

static pthread_mutex_t lock; /* innermost; guards the rest */
static pthread_cond_t started;
static StokerTunnelAccept accept_tunnel;
static void *accept_data;
static GArray *tunnels; /* the oldest first */

static void
close_tunnel (void *tunnel)
{
  close (((Tunnel *)tunnel)->fd);
}

void
stoker_tunnels_start (StokerTunnelAccept accept, void *data)
{
  STOKER_LOCK_GUARD (&lock);
  accept_tunnel = accept;
  accept_data = data;
  tunnels = g_array_new (FALSE, FALSE, sizeof (Tunnel));
  g_array_set_clear_func (tunnels, close_tunnel);
  pthread_cond_broadcast (&started);
}

void
stoker_tunnels_expire (void)
{
  STOKER_LOCK_GUARD (&lock);
  for (guint i = tunnels->len; i-- > 0;)
    if (stoker_now () - g_array_index (tunnels, Tunnel, i).used_at > LONGEST_SILENCE)
      g_array_remove_index (tunnels, i);
}

/* A command may exit before it has said goodbye, so a user's stalest tunnel makes way. */
static void
add_tunnel (const Tunnel *fresh)
{
  STOKER_LOCK_GUARD (&lock);
  guint count = 0, stalest = 0;
  for (guint i = 0; i < tunnels->len; i++) {
    const Tunnel *tunnel = &g_array_index (tunnels, Tunnel, i);
    if (tunnel->uid == fresh->uid
        && (!count++ || tunnel->used_at < g_array_index (tunnels, Tunnel, stalest).used_at))
      stalest = i;
  }
  if (count >= TUNNELS_A_USER)
    g_array_remove_index (tunnels, stalest);
  g_array_append_vals (tunnels, fresh, 1);
}

static int
open_tunnel (StokerRequest *request, uid_t uid, StokerTunnelPiece *piece)
{
  int pair[2];
  if (socketpair (AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
    return -errno;
  *piece = (StokerTunnelPiece){ .tunnel = stoker_fdstore_new_key () };
  add_tunnel (&(Tunnel){ piece->tunnel, uid, pair[0], stoker_now () });
  accept_tunnel (accept_data, pair[1], uid, uid ? stoker_request_identify (request) : NULL);
  return 0;
}

/* Returns a duplicate of its socket, or -1. */
static int
find_tunnel (guint64 id, uid_t uid, gboolean removes)
{
  STOKER_LOCK_GUARD (&lock);
  for (guint i = 0; i < tunnels->len; i++) {
    Tunnel *tunnel = &g_array_index (tunnels, Tunnel, i);
    if (tunnel->id != id || tunnel->uid != uid)
      continue;
    tunnel->used_at = stoker_now ();
    if (!removes)
      return fcntl (tunnel->fd, F_DUPFD_CLOEXEC, 0);
    g_array_remove_index (tunnels, i);
    break;
  }
  return -1;
}

static int
pass_piece (uid_t uid, StokerTunnelPiece *piece)
{
  stoker_autofd int fd = find_tunnel (piece->tunnel, uid, piece->ends);
  if (fd < 0)
    return -ECONNRESET;
  ssize_t sent = send (fd, piece->bytes, MIN (piece->size, sizeof piece->bytes), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent <= 0)
    poll (&(struct pollfd){ .fd = fd, .events = POLLIN | (piece->size ? POLLOUT : 0) }, 1, WAIT_MS);
  ssize_t got = recv (fd, piece->bytes, sizeof piece->bytes, MSG_DONTWAIT);
  piece->ends = got == 0 || (got < 0 && errno != EAGAIN);
  piece->taken = MAX (sent, 0);
  piece->size = MAX (got, 0);
  if (piece->ends)
    find_tunnel (piece->tunnel, uid, TRUE);
  return 0;
}

static void
exchange (void *data)
{
  g_autofree Exchange *self = data;
  {
    STOKER_LOCK_GUARD (&lock);
    while (!accept_tunnel)
      pthread_cond_wait (&started, &lock);
  }
  int result = self->piece.tunnel ? pass_piece (self->uid, &self->piece)
                                  : open_tunnel (&self->request, self->uid, &self->piece);
  if (result < 0)
    stoker_reply_status (self->request.reply, result);
  else
    STOKER_REPLY (self->request.reply, ioctl, 0, &self->piece,
                  offsetof (StokerTunnelPiece, bytes) + self->piece.size);
}

/* Any other is refused. Python asks whether each file that it opens is a terminal. */
static void
on_ioctl (fuse_req_t req, fuse_ino_t node, unsigned command, void *argument, struct fuse_file_info *info,
          unsigned flags, const void *in, size_t in_size, size_t out_size)
{
  if (command != (unsigned)STOKER_TUNNEL_IOCTL || in_size != sizeof (StokerTunnelPiece)) {
    stoker_request_count (req);
    stoker_refuse (req, ENOTTY);
    return;
  }
  Exchange *self = g_new (Exchange, 1);
  self->request = stoker_request_take (req);
  self->uid = fuse_req_ctx (req)->uid;
  memcpy (&self->piece, in, in_size);
  stoker_pool_push (stoker_pool (STOKER_POOL_CONTROL), exchange, self);
}

void
stoker_ops_add_ioctl (struct fuse_lowlevel_ops *ops)
{
  ops->ioctl = on_ioctl;
}
