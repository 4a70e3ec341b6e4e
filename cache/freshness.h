/* How long what was learnt from the source may be used: the table in docs/consistency.md. No I/O. */
#pragma once

#include "cache/classify.h"
#include "cache/listing.h"

typedef struct {
  gint64 ttl;
  gboolean read_only;
  gboolean immutable;
  atomic_llong sweep_pass; /* how long a pass of the sweep takes; the sweep keeps it current */
} StokerFreshness;

/* Ages up to which a check holds. A name's limit is the shorter, so that a file that was just opened by
 * its name can still be read. */
typedef struct {
  gint64 name;
  gint64 attr;
} StokerAges;

StokerAges stoker_freshness_ages (const StokerFreshness *freshness, const StokerEntry *entry);
/* Of a directory's set of names. */
gint64 stoker_freshness_listing_age (const StokerFreshness *freshness);
/* Of the knowledge that a name does not exist. */
gint64 stoker_freshness_absence_age (const StokerFreshness *freshness);
/* Of a dataset file's attributes, which the sweep renews while the kernel remembers the file. */
gint64 stoker_freshness_swept_age (const StokerFreshness *freshness);

gboolean stoker_freshness_checks_open (const StokerFreshness *freshness, StokerClass klass);
