/* What passes between a supervisor and its serving process.
 *
 * The two may be of different releases, so none of this changes without STOKER_LINK_VERSION, and the
 * supervisor understands as little as it can: it keeps things, and gives them to the next process. Only the
 * StokerHandoff and the message STOKER_LINK_UNFIT are the same in all versions, so that a process can say
 * that it cannot take over.
 *
 * A serving process is started as `stoker serve FD MOUNTPOINT`. FD holds a StokerHandoff, and then a
 * StokerStoredFd for each thing, whose descriptor it has inherited. */
#pragma once

#include "lib/base/base.h"

#define STOKER_LINK_VERSION 2

/* Kinds that the supervisor knows. */
#define STOKER_STORED_PROGRAM "program"
#define STOKER_STORED_NEXT_PROGRAM "next-program" /* is tried once, in place of the program */

typedef struct {
  char kind[16];
  guint64 key;
  guint64 facts[6];
  gint64 fd; /* or -1 */
} StokerStoredFd;

typedef struct {
  guint32 version;
  gint32 link;        /* a socket for StokerLinkMessage */
  gint32 shared;      /* a memfd with StokerSharedStatus */
  gint32 predecessor; /* a pipe that closes once no thread of the process before is left; or -1 */
} StokerHandoff;

/* Memory that all the processes of a mount share. */
typedef struct {
  pthread_mutex_t life; /* robust, and held by the serving process's main thread */
  atomic_uint heartbeat;
  atomic_bool dying;      /* of a fault; its core dump may take long, or never end */
  atomic_bool stopping;   /* the mount is to end, however many processes that takes */
  atomic_bool last_life;  /* no other process could carry on */
  atomic_ullong last_key; /* of a StokerStoredFd */
  atomic_ullong drops;    /* STOKER_LINK_DROP messages that have been carried out */
  guint32 lives, crashes; /* before this one */
  char last_end[512];     /* how the one before ended, if badly */

  atomic_ullong latest_request; /* the kernel's number of the last one that was read */
  guint64 init_request[64];     /* which the kernel sends only once */
} StokerSharedStatus;

typedef enum {
  STOKER_LINK_STORE,    /* replaces a thing of the same kind and key */
  STOKER_LINK_DROP,     //
  STOKER_LINK_NOTICE,   /* text for the service manager */
  STOKER_LINK_READY,    //
  STOKER_LINK_UNFIT,    /* it cannot start; the text says why */
  STOKER_LINK_HANDOVER, /* it ends so that another can start */
  STOKER_LINK_ENDED,    /* and so has the mount; any text says what went wrong */
} StokerLinkWord;

typedef struct {
  guint64 word;
  StokerStoredFd stored;
  char text[2048];
} StokerLinkMessage;

/* The descriptor in @message goes along. */
gboolean stoker_link_send (int link, const StokerLinkMessage *message);
/* Never waits. Returns 1, 0 if nothing is there, or -EMFILE for a message whose descriptor was lost. */
int stoker_link_receive (int link, StokerLinkMessage *message);
