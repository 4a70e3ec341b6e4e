/* What may be shown without a login. */
#pragma once

#include "daemon/vfs/vfs.h"

#include <jansson.h>

/* Takes out of a status @report the mountpoint and the datasets, unless they are open to all. Waits briefly
 * for the source; while that hangs, its last answers hold. For one thread. */
void stoker_report_redact (StokerVfs *vfs, json_t *report);
