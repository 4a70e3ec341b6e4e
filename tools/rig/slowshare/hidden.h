/* NFS's "silly rename": a file that loses its name while this client has it open stays in its directory
 * under a hidden name, until its last close. Any thread may call these. */
#pragma once

#include "nodes.h"

/* Moves the file at @place to a hidden name if it is open. Returns 1 if so, 0 if not, or a negative errno:
 * -EBUSY for a name that is hidden already. */
int share_hide_if_open (const SharePlace *place);

/* Removes the hidden names of the files that have been closed. */
void share_hidden_collect (void);

/* Gives hidden files whose close is on its way the time to go. */
void share_hidden_await (void);
