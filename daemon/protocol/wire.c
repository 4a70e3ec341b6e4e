#include "daemon/protocol/wire.h"

#include "lib/base/base.h"
#include "lib/base/text.h"

#include <sys/un.h>

#define LEAST_PATH_COST 32

static int
open_socket (const char *name, gboolean listens)
{
  struct sockaddr_un address = { .sun_family = AF_UNIX };
  gsize length = MIN (strlen (name), sizeof address.sun_path - 1);
  memcpy (address.sun_path + 1, name, length);
  socklen_t size = offsetof (struct sockaddr_un, sun_path) + 1 + length;

  int fd = socket (AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0)
    return -errno;
  const struct sockaddr *generic = (const struct sockaddr *)&address;
  if (listens ? bind (fd, generic, size) == 0 && listen (fd, SOMAXCONN) == 0
              : connect (fd, generic, size) == 0)
    return fd;
  int failure = errno;
  close (fd);
  return -failure;
}

int
stoker_wire_listen (const char *name)
{
  return open_socket (name, TRUE);
}

int
stoker_wire_connect (const char *name)
{
  return open_socket (name, FALSE);
}

gboolean
stoker_wire_peer (int fd, struct ucred *peer)
{
  socklen_t size = sizeof *peer;
  return getsockopt (fd, SOL_SOCKET, SO_PEERCRED, peer, &size) == 0;
}

void
stoker_wire_set_timeout (int fd, gint64 timeout)
{
  struct timeval limit = { timeout / STOKER_SECOND, timeout % STOKER_SECOND };
  setsockopt (fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt (fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

static gboolean
transfer (int fd, void *bytes, gsize size, gboolean sends)
{
  for (gsize done = 0; done < size;) {
    ssize_t moved = TEMP_FAILURE_RETRY (sends ? send (fd, (char *)bytes + done, size - done, MSG_NOSIGNAL)
                                              : recv (fd, (char *)bytes + done, size - done, 0));
    if (moved <= 0)
      return FALSE;
    done += moved;
  }
  return TRUE;
}

static gboolean
send_frame (int fd, char *bytes, gsize size)
{
  guint32 length = size;
  return size <= STOKER_WIRE_LARGEST_FRAME && transfer (fd, &length, sizeof length, TRUE)
         && transfer (fd, bytes, size, TRUE);
}

/* A NUL follows the bytes. */
static char *
receive_frame (int fd, gsize limit, gsize *size)
{
  guint32 length = 0;
  if (!transfer (fd, &length, sizeof length, FALSE) || length > limit)
    return NULL;
  g_autofree char *bytes = g_try_malloc ((gsize)length + 1);
  if (!bytes || !transfer (fd, bytes, length, FALSE))
    return NULL;
  bytes[length] = '\0';
  *size = length;
  return g_steal_pointer (&bytes);
}

gboolean
stoker_wire_send (int fd, const json_t *message)
{
  g_autofree char *text = json_dumps (message, JSON_COMPACT);
  return text && send_frame (fd, text, strlen (text));
}

gboolean
stoker_wire_send_paths (int fd, const GPtrArray *paths)
{
  g_autoptr (GString) frame = g_string_new (NULL);
  for (guint i = 0; i < paths->len; i++)
    g_string_append_len (frame, paths->pdata[i], (gssize)strlen (paths->pdata[i]) + 1);
  return send_frame (fd, frame->str, frame->len);
}

json_t *
stoker_wire_receive (int fd, gsize limit)
{
  gsize size = 0;
  g_autofree char *text = receive_frame (fd, limit, &size);
  g_autoptr (json_t) message = text ? json_loadb (text, size, 0, NULL) : NULL;
  return json_is_object (message) ? g_steal_pointer (&message) : NULL;
}

GPtrArray *
stoker_wire_receive_paths (int fd, gsize limit)
{
  gsize size = 0;
  g_autofree char *frame = receive_frame (fd, limit, &size);
  gsize count = 0;
  for (gsize at = 0; frame && at < size; at++)
    count += !frame[at];
  if (!frame || count > limit / LEAST_PATH_COST)
    return NULL;
  GPtrArray *paths = g_ptr_array_new_with_free_func (g_free);
  for (gsize at = 0; at < size; at += strlen (frame + at) + 1)
    g_ptr_array_add (paths, g_strdup (frame + at));
  return paths;
}

json_t *
stoker_json_text (const char *text)
{
  if (!text)
    return json_null ();
  g_autofree char *printable = g_utf8_validate (text, -1, NULL) ? NULL : stoker_text_printable (text);
  return json_string (printable ? printable : text);
}
