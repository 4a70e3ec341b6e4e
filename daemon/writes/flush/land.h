/* The landing of steps, shared by land.c, land-put.c, land-names.c and land-edits.c.
 *
 * The steps are busy, and the lock is not held. Each of these can be run again after a failure or a crash at
 * any point. They return 0 also for a step that they skip and report. */
#pragma once

#include "daemon/writes/flush/conflicts.h"
#include "daemon/writes/flush/flusher.h"
#include "daemon/writes/through/apply.h"

/* A step, and what the lock guards of its items, as it was when the landing began. */
typedef struct {
  StokerStage *stage;
  StokerVfs *vfs;
  StokerSource *source;
  StokerStep *step;
  StokerPlace from, to;    /* the same, unless the step has two paths */
  StokerItem item, victim; /* copies, of which only the plain members may be used */
  gboolean is_cautious;
  gboolean has_renamed; /* its temporary file, so that has gone */
  int result;           /* of its tidying */
} StokerLanding;

int stoker_land_put (StokerLanding *landing);
/* What is left to do once it has its name, which need not be done in order. */
int stoker_land_tidy_put (const StokerLanding *landing);
int stoker_land_name (const StokerLanding *landing);
int stoker_land_attrs (const StokerLanding *landing);
/* Consecutive EDITs of one file. */
int stoker_land_edits (StokerLanding *landings, guint count);

/* Where the item has gone after a conflict, or NULL. */
char *stoker_landing_aside (const StokerLanding *landing);
/* Asks the server. */
int stoker_landing_look (const StokerLanding *landing, const char *path, StokerAttr *seen);
/* Keeps the item readable for its open handles, before it loses a name. */
void stoker_landing_rescue (const StokerLanding *landing, StokerItem *item);
/* The item is now at @path on the source, in this version, and may be another inode. */
void stoker_landing_record (const StokerLanding *landing, const char *path, const StokerAttr *version);
/* The step has changed the item's inode, but not its bytes, from @before; it is now at @path. */
int stoker_landing_refresh (const StokerLanding *landing, const char *path, const StokerAttr *before);
/* Reports that @path was not as expected. With no @aside, the step is skipped. */
void stoker_landing_clash (const StokerLanding *landing, const char *path, const char *aside);
