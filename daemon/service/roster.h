/* Numbers for credentials, which mean the same to the next serving process. Any thread. */
#pragma once

#include "cache/creds.h"

/* Call once, before the others. */
void stoker_roster_open (void);
/* 0 stands for NULL, the daemon's own. */
guint32 stoker_roster_number (const StokerCreds *creds);
const StokerCreds *stoker_roster_creds (guint32 number);
