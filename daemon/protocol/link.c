#include "daemon/protocol/link.h"

#include <sys/socket.h>

#define TIMEOUT (5 * STOKER_SECOND)

typedef union {
  struct cmsghdr header;
  char room[CMSG_SPACE (sizeof (int))];
} Enclosure;

gboolean
stoker_link_send (int link, const StokerLinkMessage *message)
{
  int fd = (int)message->stored.fd;
  Enclosure enclosure = { .room = "" };
  struct iovec body = { (void *)message, offsetof (StokerLinkMessage, text) + strlen (message->text) };
  struct msghdr packet = { .msg_iov = &body, .msg_iovlen = 1 };
  if (fd >= 0) {
    packet.msg_control = &enclosure;
    packet.msg_controllen = sizeof enclosure;
    enclosure.header.cmsg_len = CMSG_LEN (sizeof fd);
    enclosure.header.cmsg_level = SOL_SOCKET;
    enclosure.header.cmsg_type = SCM_RIGHTS;
    memcpy (CMSG_DATA (&enclosure.header), &fd, sizeof fd);
  }
  /* A user may have only so many descriptors under way. */
  for (gint64 deadline = stoker_now () + TIMEOUT; sendmsg (link, &packet, MSG_NOSIGNAL) < 0;
       g_usleep (STOKER_MS))
    if ((errno != EINTR && errno != ETOOMANYREFS && errno != ENOBUFS) || stoker_now () > deadline)
      return FALSE;
  return TRUE;
}

int
stoker_link_receive (int link, StokerLinkMessage *message)
{
  Enclosure enclosure;
  struct iovec body = { message, sizeof *message - 1 };
  struct msghdr packet = {
    .msg_iov = &body, .msg_iovlen = 1, .msg_control = &enclosure, .msg_controllen = sizeof enclosure
  };
  ssize_t got = recvmsg (link, &packet, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got < (ssize_t)offsetof (StokerLinkMessage, text))
    return 0;
  ((char *)message)[got] = '\0';

  int fd = -1;
  if (CMSG_FIRSTHDR (&packet))
    memcpy (&fd, CMSG_DATA (&enclosure.header), sizeof fd);
  message->stored.fd = fd;
  return packet.msg_flags & MSG_CTRUNC ? -EMFILE : 1;
}
