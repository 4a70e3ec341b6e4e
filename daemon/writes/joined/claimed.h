/* The provider that lays the other nodes' claims over everything else. */
#pragma once

#include "daemon/vfs/provider.h"

extern const StokerProvider stoker_claimed_provider;
