/* What it costs to check files at open that turn out to be cached and unchanged, and where they are. That is
 * the time which --stable would save, or on a bucket a longer --ttl. Any thread. */
#pragma once

#include <glib.h>

typedef struct StokerCheckCosts StokerCheckCosts;

StokerCheckCosts *stoker_check_costs_new (void);
void stoker_check_costs_note (StokerCheckCosts *costs, const char *path, gint64 duration);
/* Sets how many there were, and their time together. Returns the directory to make stable, if they are a good
 * part of the @waited that all requests have; otherwise NULL. */
char *stoker_check_costs_report (StokerCheckCosts *costs, gint64 waited, guint64 *count, gint64 *duration);
