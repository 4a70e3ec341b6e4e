#include "daemon/protocol/cluster.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define SLOTS_SIZE (STOKER_SLOT_COUNT * STOKER_SLOT_SIZE)

/* One byte, with a descriptor. */
typedef struct {
  struct msghdr message;
  struct iovec payload;
  char byte;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE (sizeof (int))];
} Envelope;

static void
init_envelope (Envelope *envelope)
{
  *envelope = (Envelope){ .payload = { &envelope->byte, 1 },
                          .message = { .msg_iov = &envelope->payload,
                                       .msg_iovlen = 1,
                                       .msg_control = envelope->control,
                                       .msg_controllen = sizeof envelope->control } };
}

static guint8 *
map_slots (int fd)
{
  void *slots = mmap (NULL, SLOTS_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  return slots == MAP_FAILED ? NULL : slots;
}

guint8 *
stoker_slots_offer (int socket)
{
  stoker_autofd int fd = memfd_create ("stoker-slots", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0 || ftruncate (fd, SLOTS_SIZE) != 0 || fcntl (fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0)
    return NULL;
  Envelope envelope;
  init_envelope (&envelope);
  struct cmsghdr *head = (struct cmsghdr *)envelope.control;
  *head =
      (struct cmsghdr){ .cmsg_len = CMSG_LEN (sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
  memcpy (CMSG_DATA (head), &fd, sizeof fd);
  return TEMP_FAILURE_RETRY (sendmsg (socket, &envelope.message, MSG_NOSIGNAL)) == 1 ? map_slots (fd) : NULL;
}

guint8 *
stoker_slots_accept (int socket)
{
  Envelope envelope;
  init_envelope (&envelope);
  envelope.message.msg_controllen = CMSG_LEN (sizeof (int)); /* the padding would admit a second one */
  if (TEMP_FAILURE_RETRY (recvmsg (socket, &envelope.message, MSG_CMSG_CLOEXEC)) != 1)
    return NULL;
  struct cmsghdr *head = CMSG_FIRSTHDR (&envelope.message);
  if (!head || head->cmsg_level != SOL_SOCKET || head->cmsg_type != SCM_RIGHTS)
    return NULL;
  stoker_autofd int fd = -1;
  memcpy (&fd, CMSG_DATA (head), sizeof fd);

  /* Memory that could shrink would let the rank kill the daemon with SIGBUS. */
  struct stat st;
  int seals = fcntl (fd, F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat (fd, &st) != 0 || (guint64)st.st_size != SLOTS_SIZE)
    return NULL;
  return map_slots (fd);
}

void
stoker_slots_unmap (guint8 *slots)
{
  munmap (slots, SLOTS_SIZE);
}
