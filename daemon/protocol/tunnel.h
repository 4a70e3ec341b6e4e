/* The control protocol through the mount itself, for a command that cannot reach the daemon's socket, as in
 * a container. Each ioctl carries a piece of the byte stream either way. */
#pragma once

#include <glib.h>
#include <sys/ioctl.h>

typedef struct {
  guint64 tunnel; /* 0 asks for a new one */
  guint32 size;   /* of the bytes, in the question and then in the answer */
  guint16 taken;  /* how many of the question's */
  guint16 ends;   /* the sender has no more to say */
  guint8 bytes[8000];
} StokerTunnelPiece;

#define STOKER_TUNNEL_IOCTL _IOWR ('S', 0xe1, StokerTunnelPiece)

/* Returns a socket that a thread connects to the daemon of the mount at @path, or a negative errno. */
int stoker_tunnel_connect (const char *path);
