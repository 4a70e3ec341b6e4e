/* Writable .npy views.
 *
 * Writers get a node of their own, so that what they put in the kernel's pages does not reach those who have
 * the view open. A lookup cannot know what it is for: a writer's first open therefore fails with ESTALE, upon
 * which the kernel looks the name up again, and finds the draft. Later writers are led to the same one.
 *
 * The name also leads there while the draft has rows that are not committed, because RELEASE comes after
 * close() has returned. Otherwise it leads to the newest generation. Any thread. */
#pragma once

#include "daemon/vfs/change.h"
#include "daemon/views/files.h"
#include "daemon/views/pages.h"

struct StokerViewDraft {
  const StokerCreds *creds; /* of its first writer, in whose name it is committed */
  guint64 first_row, end_row;

  /* These change only under the turn. */
  pthread_mutex_t turn;     /* held by a write or a commit */
  atomic_ullong page_count; /* that have not been committed */
  atomic_int refusal;       /* why the rows, as they are now, were kept; or 0 */
  char *kept_as;            /* the name that they are kept under */

  pthread_mutex_t lock; /* innermost; the next four change only under both this and the turn */
  StokerEdition *base;
  StokerView *view; /* of base */
  StokerPages *pages;
  gboolean lags; /* the last commit went through, but its generation could not be read to be the base */

  /* Guarded by the root's lock. */
  StokerStep follows; /* what its next commit builds on */
  guint writers;
  guint expected; /* writers who have been sent to look the name up again */
  gint64 expected_until;
  gboolean is_refused; /* its last commit was */
  gboolean is_left;    /* with the supervisor */
};

/* Of a @place that has been found. Takes over @fd, which is as stoker_pages_new() wants it, or a negative
 * errno. */
int stoker_view_draft_new (const StokerViewPlace *place, guint64 key, const StokerCreds *creds, int fd,
                           StokerViewFile **file);
void stoker_view_draft_free (StokerViewDraft *draft);

/* The draft that the name at @place leads to, or NULL. */
StokerViewFile *stoker_view_drafts_lead (const StokerViewPlace *place);
/* Is the draft of @file one that its name could lead to, where @generation is the newest? */
gboolean stoker_view_draft_is_current (StokerViewFile *file, guint64 generation);

gboolean stoker_view_draft_has_writers (StokerViewFile *file);
/* Gives a writer's open file its state: an atomic_bool that is set once its close has been counted. */
void stoker_view_draft_own (StokerOpenFile *writer);

int stoker_view_draft_read (StokerViewFile *file, const StokerCall *call, guint64 offset, gsize size,
                            guint8 *buffer);
/* For the verbs from STOKER_VERB_OPEN on. */
int stoker_view_draft_change (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call);
/* References to the files of all drafts that are in use. */
GPtrArray *stoker_view_drafts_all (StokerViews *views);
/* Ends those for which no writer came. */
void stoker_view_drafts_expire (StokerViews *views);

/* commit.c. Commits the rows that have changed. Those that cannot be are kept if they never can, or if this
 * @is_last. Blocks. */
int stoker_view_draft_commit (StokerViewFile *file, gboolean is_last);
/* Moves it on past the commits of other drafts that have not touched its rows. The caller holds the root's
 * lock. */
void stoker_view_draft_catch_up (StokerViewFile *file);
/* How much longer than --source-timeout that may take. */
gint64 stoker_view_draft_commit_time (const StokerViewDraft *draft);
