/* The journal as a file: checksummed frames, each a GVariant, after a header. docs/formats.md has the format.
 *
 * frames.h has what a frame holds. The caller locks. Failures are negative errno.
 *
 * Invariants:
 * 1. A frame is whole or absent: one that is cut short was never answered for.
 * 2. A journal gets its name only once it is synced, and each later sync leaves a mark. So a tear that a mark
 *    follows is damage, and one after the last mark is a power cut.
 * 3. Format 1 never changes, and is read for ever. */
#pragma once

#include "lib/base/descriptor.h"

#define STOKER_JOURNAL_FORMAT 1
#define STOKER_JOURNAL_NAME "journal"
#define STOKER_DATA_SUFFIX ".data"

typedef struct {
  guint64 fingerprint; /* of the source */
  guint64 first_id;    /* a step below this that no frame names has ended */
  char *source, *boot_id;
} StokerJournalHeader;

/* What could be read of a journal. */
typedef struct {
  gboolean has_header;
  guint32 format;
  StokerJournalHeader header;
  GPtrArray *frames; /* of GBytes; a NULL stands for a stretch that is damaged */
  gboolean is_damaged;
} StokerJournalContent;

const char *stoker_boot_id (void);

/* An absent journal is an empty one. A last frame that is cut short is no damage: it was never answered for.
 * Nor is a tail that a power cut has torn before it was synced, which is left out. */
int stoker_journal_read (int dir, StokerJournalContent *content);
void stoker_journal_content_clear (StokerJournalContent *content);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerJournalContent, stoker_journal_content_clear)

typedef struct {
  int dir;
  StokerDescriptor *file; /* NULL while there is none */
  guint64 size, reserved, marked;
  GString *arrears; /* what has been appended since the latest rewrite began, until that takes it */
} StokerJournal;

/* Replaces it, durably, by one with these @frames, which are GBytes. Lets go of @lock for the syncs, unless
 * that is NULL. Others may then append, but not sync or remove it. A rewrite of theirs takes over. */
int stoker_journal_rewrite (StokerJournal *journal, const StokerJournalHeader *header,
                            const GPtrArray *frames, pthread_mutex_t *lock);
/* Not synced. After a failure, only a rewrite may follow. */
int stoker_journal_append (StokerJournal *journal, GBytes *frame);
/* Appends the word that all before it is synced. Call just before that, so that the one sync covers both. */
int stoker_journal_mark (StokerJournal *journal);
/* Sets blocks aside, so that a full disk leaves the flusher room to record its work. */
int stoker_journal_reserve (StokerJournal *journal, guint64 headroom);
/* The caller syncs the directory. */
int stoker_journal_remove (StokerJournal *journal);
