/* The daemon's end of tunnel.h. The kernel says who calls, whatever namespaces they are in. */
#pragma once

#include "cache/model/creds.h"

/* Takes @fd, a socket whose other end is a tunnel of this user's. Never blocks. */
typedef void (*StokerTunnelAccept) (void *data, int fd, uid_t uid, const StokerCreds *creds);

/* Until this is called, callers wait. */
void stoker_tunnels_start (StokerTunnelAccept accept, void *data);
/* Closes those whose client has gone quiet. */
void stoker_tunnels_expire (void);
