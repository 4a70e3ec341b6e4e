/* The requests of a view's writer. Any thread. */
#pragma once

#include "daemon/vfs/change.h"
#include "daemon/views/files.h"

/* Takes an open for writing, a write, an allocation, a flush, a sync or a release, as a provider does. */
int stoker_view_draft_change (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call);
