/* The report behind `stoker status`. Any thread; nothing here asks the source. */
#pragma once

#include "daemon/protocol/wire.h"
#include "daemon/vfs/vfs.h"

/* Call about once a second, for the figures that are of the last few. */
void stoker_status_sample (StokerVfs *vfs);
json_t *stoker_status_report (StokerVfs *vfs);
