/* What the names in manifests/ say. */
#pragma once

#include "lib/store/manifest.h"

/* manifests/dropped-GENERATION-TIME, an empty file: all generations up to that one were dropped then. */
typedef struct {
  guint64 generation, time_seconds;
} StokerDrop;

typedef struct {
  GPtrArray *names;
  GArray *stored; /* of guint64, rising: generations with a manifest, dropped ones too */
  GArray *drops;
  guint64 dropped;  /* the last generation that was dropped, or 0 */
  guint64 newest;   /* or 0 */
  guint first_kept; /* in stored */
} StokerHistory;

/* A store without manifests/ has no generations. */
StokerHistory *stoker_history_read (StokerIo *io, GError **error);
void stoker_history_free (StokerHistory *history);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerHistory, stoker_history_free)

char *stoker_drop_path (const StokerDrop *drop);
