/* The right to read what is cached of a bucket. s3/permits.c has the rules. Any thread. */
#pragma once

#include "cache/source/source.h"

/* May the daemon's credentials, which can lose their rights while no version changes, still read the file? An
 * answer holds for --ttl. Given no @call it answers from memory or with -EAGAIN. Other sources say yes. */
int stoker_source_permit (StokerSource *source, const StokerCall *call, const char *path);
/* Asks now, if the file is in a large set and its open would have to. Blocks. */
void stoker_source_permit_ahead (StokerSource *source, const char *path);
/* What a later mount needs to ask less; NULL for other sources. Permits wait until @note, which may be NULL,
 * has been restored. */
GBytes *stoker_source_save_permits (StokerSource *source);
void stoker_source_restore_permits (StokerSource *source, GBytes *note);
