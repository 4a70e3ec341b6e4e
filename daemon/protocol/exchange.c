#include "daemon/protocol/exchange.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

/* One byte, with the two descriptors. */
typedef struct {
  struct msghdr message;
  struct iovec payload;
  char byte;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE (2 * sizeof (int))];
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

/* Memory that could shrink would let one side kill the other with SIGBUS. */
gboolean
stoker_exchange_map (StokerExchangeEnd *end)
{
  struct stat st;
  int seals = fcntl (end->memory, F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat (end->memory, &st) != 0
      || (guint64)st.st_size != sizeof (StokerExchange))
    return FALSE;
  void *shared = mmap (NULL, sizeof (StokerExchange), PROT_READ | PROT_WRITE, MAP_SHARED, end->memory, 0);
  end->shared = shared == MAP_FAILED ? NULL : shared;
  return end->shared != NULL;
}

gboolean
stoker_exchange_create (StokerExchangeEnd *own, int *other_socket)
{
  int pair[2];
  if (socketpair (AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) != 0)
    return FALSE;
  *own =
      (StokerExchangeEnd){ pair[0], memfd_create ("stoker-exchange", MFD_CLOEXEC | MFD_ALLOW_SEALING), NULL };
  *other_socket = pair[1];
  return own->memory >= 0 && ftruncate (own->memory, sizeof (StokerExchange)) == 0
         && fcntl (own->memory, F_ADD_SEALS, F_SEAL_SHRINK) == 0 && stoker_exchange_map (own);
}

gboolean
stoker_exchange_offer (int connection, int socket, int memory)
{
  const int fds[] = { socket, memory };
  Envelope envelope;
  init_envelope (&envelope);
  struct cmsghdr *head = (struct cmsghdr *)envelope.control;
  *head = (struct cmsghdr){ .cmsg_len = CMSG_LEN (sizeof fds),
                            .cmsg_level = SOL_SOCKET,
                            .cmsg_type = SCM_RIGHTS };
  memcpy (CMSG_DATA (head), fds, sizeof fds);
  return TEMP_FAILURE_RETRY (sendmsg (connection, &envelope.message, MSG_NOSIGNAL)) == 1;
}

gboolean
stoker_exchange_accept (int connection, StokerExchangeEnd *end)
{
  int fds[] = { -1, -1 };
  Envelope envelope;
  init_envelope (&envelope);
  gboolean has_come = TEMP_FAILURE_RETRY (recvmsg (connection, &envelope.message, MSG_CMSG_CLOEXEC)) == 1;
  struct cmsghdr *head = has_come ? CMSG_FIRSTHDR (&envelope.message) : NULL;
  if (head && head->cmsg_level == SOL_SOCKET && head->cmsg_type == SCM_RIGHTS)
    memcpy (fds, CMSG_DATA (head), MIN (head->cmsg_len - CMSG_LEN (0), sizeof fds));
  *end = (StokerExchangeEnd){ fds[0], fds[1], NULL };
  return stoker_exchange_map (end);
}

void
stoker_exchange_close (StokerExchangeEnd *end)
{
  if (end->shared)
    munmap (g_steal_pointer (&end->shared), sizeof (StokerExchange));
  stoker_close (&end->socket);
  stoker_close (&end->memory);
}
