/* The files of a generation that is not committed yet.
 *
 * All their names begin with the generation and a random token, so no two committers share one. Small files
 * are put off, and then written side by side, because each costs several round trips. */
#pragma once

#include "lib/store/delta.h"
#include "lib/store/handle.h"

typedef struct {
  StokerStore *store;
  StokerIo *io;
  guint64 generation, token;
  guint writer;

  pthread_mutex_t lock; /* guards the rest, for appenders */
  gboolean needs_store; /* the store's own directories may be missing */
  gboolean started;     /* some file may exist */
  guint names_given;
  GPtrArray *small_files;
  GPtrArray *directories; /* to sync */
  StokerDeltaWriter *deltas;
} StokerDraft;

StokerDraft *stoker_draft_new (StokerStore *store, guint64 generation, guint64 token, guint writer,
                               gboolean needs_store);
void stoker_draft_free (StokerDraft *draft);

/* Comes before any file is made. */
gboolean stoker_draft_start (StokerDraft *draft, GError **error);
/* A name in blocks/ that is this writer's alone. */
char *stoker_draft_new_name (StokerDraft *draft);
/* The name in blocks/ that all writers give the block of @tensor_name. */
char *stoker_draft_shared_name (const StokerDraft *draft, const char *tensor_name);

/* These take over their arguments, and leave the work to stoker_draft_sync(). */
void stoker_draft_put_file (StokerDraft *draft, char *path, GString *contents);
void stoker_draft_put_directory (StokerDraft *draft, char *path);

/* The writer of this draft's deltas. Ending it makes them readable; the next call begins another file. */
StokerDeltaWriter *stoker_draft_deltas (StokerDraft *draft);
gboolean stoker_draft_end_deltas (StokerDraft *draft, GError **error);

/* Makes all that was written or put off durable, with its names. */
gboolean stoker_draft_sync (StokerDraft *draft, GError **error);
/* Syncs, and commits @manifest. Sets @maybe_committed if the files must stay even though it failed. */
gboolean stoker_draft_publish (StokerDraft *draft, StokerManifest *manifest, gboolean *maybe_committed,
                               GError **error);
/* Removes this writer's files, or for writer 0 those of all writers, as far as it can. */
void stoker_draft_discard (StokerDraft *draft);

/* Removes a file of deltas or a block, and counts the files. What is gone already is no failure. */
int stoker_remove_piece (StokerIo *io, const char *name, atomic_uint *removed);
