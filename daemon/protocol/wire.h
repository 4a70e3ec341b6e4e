/* protocol/: what the daemon and the commands in tools/ must agree on. It uses lib/ alone. A command and a
 * daemon may be of different releases, so keys are only ever added.
 *
 * The control socket's framing: a 32-bit length in this machine's byte order, then that many bytes.
 *
 * A request is a JSON object with a "command", and then, for a command on paths, a frame of paths that
 * each end in a NUL. The answer is any number of objects with "progress", and one without. That one has
 * "error" if the command failed. Sockets are in the abstract namespace. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <sys/socket.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC (json_t, json_decref)

#define STOKER_WIRE_LARGEST_REQUEST ((gsize)64 << 10)
#define STOKER_WIRE_LARGEST_FRAME ((gsize)1 << 30)

/* These return a descriptor or a negative errno. */
int stoker_wire_listen (const char *name);
int stoker_wire_connect (const char *name);
gboolean stoker_wire_peer (int fd, struct ucred *peer);
/* For each send and receive; 0 for none. */
void stoker_wire_set_timeout (int fd, gint64 timeout);

gboolean stoker_wire_send (int fd, const json_t *message);
gboolean stoker_wire_send_paths (int fd, const GPtrArray *paths);
/* These return NULL at the end of the stream, and for anything malformed or larger than the limit. */
json_t *stoker_wire_receive (int fd, gsize limit);
/* Takes @limit / 32 paths at most, since the shortest needs that much memory. */
GPtrArray *stoker_wire_receive_paths (int fd, gsize limit);

/* A JSON string for any bytes: as they are if they are UTF-8, else made printable. null for NULL. */
json_t *stoker_json_text (const char *text);
