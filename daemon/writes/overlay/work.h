/* The work that the flusher takes from the overlay, and what it tells the overlay meanwhile.
 *
 * A work is a copy of a step. From its taking to its finish the step is *busy*: nobody else changes or ends
 * it, so the work's pointers stay good. The functions take the overlay's lock themselves, and fail with a
 * negative errno. */
#pragma once

#include "cache/source/posix/change.h"
#include "cache/written.h"
#include "daemon/writes/journal/frames.h"
#include "daemon/writes/overlay/overlay.h"
#include "daemon/writes/through/apply.h"

typedef struct StokerStep StokerStep;

typedef enum {
  STOKER_PHASE_UPLOAD, /* whole files, ahead of their turn; any number of threads */
  STOKER_PHASE_LAND,   /* everything, in order; one thread */
  STOKER_PHASE_LOG,    /* appends to logs, past what they do not depend on; one thread */
} StokerPhase;

/* The last three ask for nothing but the removal of a temporary file. */
typedef enum {
  STOKER_TASK_UPLOAD,    /* a PUT, to its temporary file */
  STOKER_TASK_LAND,      /* a batch of steps that do not depend on each other, or of EDITs of one file */
  STOKER_TASK_TAKE_BACK, /* an upload that takes the room of an earlier one */
  STOKER_TASK_GIVE_UP,   /* a step that is withheld, which may have no upload */
  STOKER_TASK_CLEAN_UP,  /* a step that has been set aside */
} StokerTask;

typedef enum {
  STOKER_NOT_LANDED,
  STOKER_LANDED_IN_PLACE,
  STOKER_LANDED_ASIDE,
  STOKER_LANDED_ALREADY
} StokerOutcome;

/* What the flusher remembers of a PUT from one work to the next. It belongs to the thread that has the
 * work. */
typedef struct {
  StokerOutcome outcome;
  guint spoilt_names;   /* of its temporary file; they are not used again */
  StokerAttr duplicate; /* the file with the same bytes that was there already */
  StokerWritten *written;
  atomic_ullong sent;
} StokerUpload;

typedef struct {
  guint64 node;
  StokerAttr attr;     /* as the mount shows it */
  StokerAttr on_share; /* as it was last seen or left there; no mode if it is not there yet */
  char *aside;         /* where it has gone after a conflict, or NULL */
  gboolean covers;     /* its node is the overlay's */
  gboolean is_ours;    /* this node has written it whole */
} StokerWorkItem;

typedef struct {
  StokerTask task;
  StokerOverlay *overlay;
  StokerVfs *vfs;
  StokerSource *source;
  StokerStep *original;
  StokerUpload *upload;

  StokerStepRecord step;
  StokerPlace from, to;        /* the same, unless the step has two paths */
  StokerAttrChange attrs;      /* of a PUT or an EDIT, the file's after it */
  guint failures;              /* so far */
  StokerWorkItem item, victim; /* the victim is what a PUT or a RENAME replaces */
  gboolean has_victim;
  gboolean is_cautious;     /* it may destroy nothing */
  gboolean is_in_round;     /* of a collective flush */
  gboolean has_left_memory; /* its data is best read past the page cache */

  /* The flusher sets these. */
  gboolean has_conflict; /* the source will not be as the mount has shown it */
  gboolean has_renamed;  /* its temporary file, so that has gone */
  int result;            /* of its tidying */
} StokerWork;

typedef struct {
  guint done; /* so many of the works have succeeded */
  int error;  /* of the next, or 0 */
} StokerResult;

static inline gboolean
stoker_work_is_direct (const StokerWork *work)
{
  return (work->step.flags & STOKER_STEP_DIRECT) != 0;
}

/* Waits for work, and returns an array of StokerWork; NULL once the overlay has been stopped. It holds one
 * batch to land, or one other task, which an upload's TAKE_BACKs follow. */
GArray *stoker_overlay_take (StokerOverlay *overlay, StokerPhase phase);
/* Call once for each work that has been taken. These have the same task. */
void stoker_overlay_finish (StokerOverlay *overlay, const StokerWork *works, guint count,
                            StokerResult result);

/* Data */

/* Returns a descriptor of its data file. */
int stoker_work_open_data (const StokerWork *work, int flags);
/* Call before its data is sent. Without a digest there is only the disk's word, so it is synced, and gives
 * -ENOTRECOVERABLE if that has ever failed. */
int stoker_work_validate (const StokerWork *work);
/* Reads all its data, and gives -EBADMSG if that does not match its digest. */
int stoker_work_check_digest (const StokerWork *work);
/* Waits until a round's rate allows @size more bytes. FALSE if it is to stop sending. */
gboolean stoker_work_await_rate (const StokerWork *work, gsize size);
/* Shows those who wait for the flush that it moves. */
void stoker_work_note_progress (const StokerWork *work, guint64 amount);

/* Uploads */

/* Its temporary file is about to be written. */
void stoker_work_begin_upload (const StokerWork *work);
/* For a DIRECT one, in place of making and filling that file. Returns a descriptor, and fills @made. */
int stoker_work_finish_direct (StokerWork *work, StokerAttr *made);
/* Its temporary file is whole and synced, in the version @attr. */
void stoker_work_end_upload (const StokerWork *work, const StokerAttr *attr);
/* Is it the last of a run of files that go through temporary directories? */
gboolean stoker_work_is_last_in_temp_dirs (const StokerWork *work);

/* Landing */

/* Call before @item, which is the work's item or victim, loses a name. Its open handles can then still
 * read. */
void stoker_work_rescue (const StokerWork *work, const StokerWorkItem *item);
/* Closes the item's file on the source, of which nothing is read any longer. */
void stoker_work_close_base (const StokerWork *work);
/* The item is now at @path on the source, in this version, and may be another inode. */
void stoker_work_record (const StokerWork *work, const char *path, const StokerAttr *version);
/* The item's version that has been recorded last. */
StokerAttr stoker_work_on_share (const StokerWork *work);
/* Records durably whether a part of an EDIT may have landed. */
void stoker_work_mark_begun (StokerWork *work, gboolean has_begun);
/* Could the file be as @seen because this EDIT, and those that follow it, have landed in part? */
gboolean stoker_work_fits_half_done (const StokerWork *work, const StokerAttr *seen);
/* Call once a batch has landed. Looks at what else it has changed on the source. Blocks. */
void stoker_work_refresh_shown (const StokerWork *works, guint count);

/* Reports */

/* A remark for the log, the status and the next sync. */
void stoker_work_note (const StokerWork *work, const char *path, const char *format, ...)
    G_GNUC_PRINTF (3, 4);
/* Something is not on the share as it was made. That fails the user's next sync, so the text says what to
 * do. */
void stoker_work_incident (const StokerWork *work, const char *path, const char *format, ...)
    G_GNUC_PRINTF (3, 4);
/* It has met another node's change. */
void stoker_work_note_conflict (StokerWork *work);
/* It will never land, so nothing behind it may be destroyed in the trust that it has. */
void stoker_work_note_loss (StokerWork *work);
