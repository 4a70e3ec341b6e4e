/* A draft's rows become a delta, under the store's own rule: its base must be the newest generation. Commits
 * of this mount's other drafts do not count against it, where those are of other tensors or other rows. */
#pragma once

#include "daemon/views/files.h"

/* Commits the rows that have changed. Those that cannot be are saved as a refusal if they never can, or if
 * this
 * @is_last. Any thread; blocks. */
int stoker_view_draft_commit (StokerViewFile *file, gboolean is_last);
/* How much longer than --source-timeout the draft's commit may take. */
gint64 stoker_view_draft_commit_time (const StokerViewDraft *draft);
