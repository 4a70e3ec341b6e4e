/* Small JSON files beside the journal, each replaced whole. The caller locks. */
#pragma once

#include "lib/base/base.h"

#include <jansson.h>

/* NULL if there is none, or it cannot be read. */
json_t *stoker_record_load (int dir, const char *name);
/* Durably. With no @record, removes it. Returns 0 or a negative errno. */
int stoker_record_save (int dir, const char *name, const json_t *record);
