#include "lib/base/trace.h"

gboolean stoker_is_tracing;
