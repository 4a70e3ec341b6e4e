#pragma once

#include "cache/index/resolver.h"

struct StokerResolver {
  StokerSource *source;
  StokerIndex *index;
  StokerLinkStore store;
};
