/* Numbers for credentials, which mean the same to the next serving process. Any thread. */
#pragma once

#include "cache/model/creds.h"

/* Call once, before the others. */
void stoker_creds_table_open (void);
/* 0 stands for NULL, the daemon's own. */
guint32 stoker_creds_table_number (const StokerCreds *creds);
const StokerCreds *stoker_creds_table_creds (guint32 number);
