/* The inside of a StokerCommit, shared by the files that implement it. */
#pragma once

#include "lib/store/whole.h"

/* What this commit does to a tensor. One that it leaves alone has none. */
typedef enum {
  STOKER_CHANGE_WHOLE = 1,
  STOKER_CHANGE_DELTA,
  STOKER_CHANGE_REMOVE,
  STOKER_CHANGE_SLICES
} StokerChange;

struct StokerCommit {
  StokerDraft *draft;
  gboolean joined;
  gboolean keeps_files; /* they are, or may be, part of a generation */
  gboolean finished;
  guint64 handle_base; /* the handle's base when the commit began */
  StokerManifest
      *base; /* the generation before; NULL if there is none, or a joined commit has not needed it */
  StokerManifest *next; /* in a joined commit, the changed tensors alone */
  GHashTable *changes;  /* name -> StokerChange */
  GPtrArray *appenders;
  json_t *slices; /* name -> [[first row, rows, first file, sum of each file...], ...] */
};

/* stoker_commit_begin() for one who holds the handle's turn. */
StokerCommit *stoker_commit_begin_in_turn (StokerStore *store, unsigned flags, GError **error);
StokerCommit *stoker_commit_new (StokerDraft *draft);

/* Notes a change. Refuses a second one to a tensor, unless both are slices. */
gboolean stoker_commit_claim (StokerCommit *commit, const char *name, StokerChange change, GError **error);
/* Refuses a delta of tensor @name unless its base has the contents of the newest generation. */
gboolean stoker_commit_check_base (StokerCommit *commit, const char *name, GError **error);
gboolean stoker_refuse_baseless (const char *name, GError **error);
/* Returns a JSON object, empty for NULL. */
json_t *stoker_parse_extra (const char *extra, GError **error);

/* append.c */
void stoker_appender_free (StokerAppender *appender);
gboolean stoker_commit_end_appenders (StokerCommit *commit, GError **error);

/* ranks.c: turns the slices into entries. */
gboolean stoker_commit_join_slices (StokerCommit *commit, GError **error);

/* chains.c */

/* Rewrites the tensors whose chains this commit made too long. */
gboolean stoker_commit_shorten_chains (StokerCommit *commit, GError **error);
/* Writes these entries anew, whole. */
gboolean stoker_commit_rewrite (StokerCommit *commit, const GPtrArray *entries, GError **error);
