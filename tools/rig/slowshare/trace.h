/* The changes that were made, in order, while the setting is on. Any thread may call these. */
#pragma once

#include "nodes.h"
#include "state.h"

/* A place without a name stands for its parent. @to is NULL but for a rename. */
void share_trace_add (ShareCall call, const SharePlace *place, const SharePlace *to);

/* Appends the JSON member "changes": [[seconds, call, path, new path], ...], with percent-encoded paths. */
void share_trace_append (GString *json);
void share_trace_reset (void);
