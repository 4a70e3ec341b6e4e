/* Verification as users get it: the store's own check, and a search for real files that hide views. */
#pragma once

#include "lib/store/store.h"

/* The report of stoker_store_verify(). */
json_t *stoker_store_report (StokerStore *store, guint64 generation, GError **error);
