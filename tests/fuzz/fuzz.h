/* What every fuzz target defines. It returns 0, and aborts if it finds a fault. */
#pragma once

#include "lib/base/base.h"

#include <stdint.h>

int LLVMFuzzerTestOneInput (const uint8_t *data, size_t size);
