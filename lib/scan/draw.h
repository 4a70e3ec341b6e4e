/* A row's chances. They depend on the seed and the row's number in the table, and on nothing else. Users rely
 * on getting the same sample from every release. Each call is for the STOKER_LANES rows from @first. */
#pragma once

#include "lib/scan/lanes.h"

/* Clears @keep for the rows that fall outside @share. */
void stoker_draw_subsample (guint64 seed, guint64 first, double share, guint8 *keep);
/* Poisson(1) counts. */
void stoker_draw_bootstrap (guint64 seed, guint64 first, double *counts);
