/* `stoker reload`: a new serving process takes over, from the program that is installed now and with the
 * config file as it is now. Both are on trial: if it cannot start, the old ones are used again. */
#pragma once

#include "cache/source/source.h"
#include "daemon/config/setup.h"

/* The setup for this process: one on trial if there is one, or else the one in force. */
gboolean stoker_reload_inherit (StokerSetup *setup, GError **error);
/* This process serves: puts its program and setup in force, and answers whoever asked for the reload. */
void stoker_reload_conclude (const StokerSetup *setup);

/* Any thread. On success the caller must hand over, and the next process answers @client. */
gboolean stoker_reload_prepare (const StokerSetup *setup, const StokerSource *source, int client,
                                GError **error);
