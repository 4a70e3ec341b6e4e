/* What a writable view has beyond any other. drafts.h says how it is used. */
#pragma once

#include "daemon/views/pages.h"
#include "daemon/views/versions.h"

typedef struct {
  const StokerCreds *creds; /* of its first writer, in whose name it is committed */
  guint64 first_row, end_row;

  /* The next three change only under the write_lock. */
  pthread_mutex_t write_lock; /* held by a write or a commit */
  atomic_ullong page_count;   /* that have not been committed */
  atomic_int refusal;         /* why the rows, as they are now, were refused; or 0 */
  char *saved_as;             /* the name of their refusal */

  pthread_mutex_t lock; /* innermost; the next four change only under this and the write_lock */
  StokerViewVersion *base;
  StokerView *view; /* of base */
  StokerPages *pages;
  gboolean base_is_stale; /* the last commit went through, but its generation could not be read */

  /* Guarded by the root's lock. */
  StokerGenerationRef follows; /* what its next commit builds on */
  guint writers;
  guint expected; /* writers who have been sent to look the name up again */
  gint64 expected_until;
  gboolean is_refused; /* its last commit was refused */
  gboolean is_stored;  /* the supervisor has the descriptor of its pages */
} StokerViewDraft;

/* Takes over @pages, which are laid over @view of @base. */
StokerViewDraft *stoker_draft_state_new (StokerViewVersion *base, StokerView *view, const StokerCreds *creds,
                                         StokerPages *pages);
void stoker_draft_state_free (StokerViewDraft *draft);
