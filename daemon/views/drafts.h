/* Writable .npy views.
 *
 * Writers get a node of their own, so that what they put in the kernel's pages does not reach those who have
 * the view open. A lookup cannot know what it is for: a writer's first open therefore fails with ESTALE, upon
 * which the kernel looks the name up again, and finds the draft. Later writers are led to the same one.
 *
 * The name also leads there while the draft has rows that are not committed, because RELEASE comes after
 * close() has returned. Otherwise it leads to the newest generation. Any thread. */
#pragma once

#include "daemon/state/open-file.h"
#include "daemon/views/files.h"

/* @place must have been found. Takes over @fd, which is as stoker_pages_new() wants it, or a negative
 * errno. */
int stoker_view_draft_new (const StokerViewPlace *place, guint64 key, const StokerCreds *creds, int fd,
                           StokerViewFile **file);

/* The draft that the name at @place leads to, or NULL. */
StokerViewFile *stoker_view_drafts_find (const StokerViewPlace *place);
/* Is the draft of @file one that its name could lead to, where @generation is the newest? */
gboolean stoker_view_draft_is_current (StokerViewFile *file, guint64 generation);

/* Counts a writer of @file, if that has a draft which its name could lead to. */
gboolean stoker_view_draft_admit (StokerViewFile *file, guint64 generation);
/* Has the name lead to a draft of the newest generation, for a writer who will come back. */
int stoker_view_drafts_expect_writer (const StokerViewPlace *place, const StokerCreds *creds);
/* Returns TRUE if no writer is left. */
gboolean stoker_view_draft_note_close (StokerViewFile *file, atomic_bool *is_counted);
gboolean stoker_view_draft_has_writers (StokerViewFile *file);
/* Gives a writer's open file its state: an atomic_bool that is set once its close has been counted. */
void stoker_view_draft_init_writer (StokerOpenFile *writer);

/* Returns references to the files of all drafts that are in use. */
GPtrArray *stoker_view_drafts_all (StokerViews *views);
/* Ends the drafts for which no writer came. */
void stoker_view_drafts_expire (StokerViews *views);

/* Ends the draft if it has neither writers nor rows to commit. Its node lives on for whoever reads it. */
void stoker_view_draft_end_if_unused (StokerViewFile *file);

/* A commit is framed by these two, under the root's commit_lock. The first returns what it builds on. After a
 * failure, @to is zero. */
StokerGenerationRef stoker_view_draft_begin_commit (StokerViewFile *file);
void stoker_view_draft_end_commit (StokerViewFile *file, StokerGenerationRef from, StokerGenerationRef to);
/* Returns an I/O that writes, as the draft's writer, to a store at @below in that of @file. */
StokerCachedIo *stoker_view_draft_io (StokerViewFile *file, const char *below);

/* Drafts outlive the serving process. From the first writer on, the supervisor stores the descriptor of the
 * pages, whose first page has a record of what they are laid over. */
#define STOKER_DRAFT_FD_KIND "view-draft"
#define STOKER_DRAFT_RECORD_VERSION 1

enum { STOKER_DRAFT_FACT_NODE, STOKER_DRAFT_FACT_CREDS, STOKER_DRAFT_FACT_COUNT };

typedef struct {
  guint64 version;
  StokerGenerationRef base, follows;
  guint64 base_is_stale;
  guint64 view_size;
} StokerDraftRecord;

/* Takes the descriptor back from the supervisor, and gives up the lookup that kept @node alive. */
void stoker_view_drafts_unstore (StokerVfs *vfs, guint64 key, guint64 node);
