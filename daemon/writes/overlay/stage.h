/* The stage: changes that have been answered and are not yet on the source. Private to daemon/writes/.
 *
 * A *step* is one change, by path, as the flusher will make it. An *item* is a file or directory that steps
 * are about. A *name* is a name in a directory that steps give or take. The mount shows the source with the
 * names and items laid over it. Nodes keep the names that the source has, so the read path knows nothing of
 * all this.
 *
 * A file's bytes lie in *layers*: steps with a data file each. A PUT has the whole file, and an EDIT some
 * ranges over whatever lies below. One layer of a file is open to writes, and a sealed one never changes.
 *
 * Invariants:
 * 1. Steps land in the order of their ranks. An open layer has none, unless it holds later steps back.
 * 2. A step's paths are right at its rank, because whatever changes a path first ranks the open layers on it.
 * 3. The journal has all of a change, in one frame, before that is answered.
 * 4. The journal is synced before steps land, and those that land between two syncs do not depend on each
 * other. So after a crash each can tell for itself whether it has landed.
 * 5. A data file is deleted only after the end of its step has been synced.
 *
 * The stage's lock guards every step, item and name. It is held across writes to the journal, and never
 * across a call to the source. It comes after the tree and the nodes' locks, and before the node table's and
 * the index's. */
#pragma once

#include "cache/fetch/written.h"
#include "cache/source/posix/change.h"
#include "daemon/vfs/change.h"
#include "daemon/writes/journal/digest.h"
#include "daemon/writes/journal/journal.h"
#include "daemon/writes/journal/spans.h"
#include "daemon/writes/journal/state.h"
#include "daemon/writes/overlay/disk-table.h"
#include "daemon/writes/writes.h"

#define STOKER_STAGING_DIR "stoker-writes"
#define STOKER_STORED_DIR "stoker-kept"
#define STOKER_STORED_DIRECT "direct" /* the supervisor's name for those descriptors */
#define STOKER_LOST_ITS_NAME "a file was written after it had lost the one name that this node knew"
#define STOKER_NO_CUT G_MAXUINT64

typedef struct StokerItem StokerItem;
typedef struct StokerStep StokerStep;
typedef struct StokerFlusher StokerFlusher;
typedef struct StokerDirs StokerDirs;
typedef struct StokerRights StokerRights;
typedef struct StokerDataFiles StokerDataFiles;
typedef struct StokerUser StokerUser;
typedef struct StokerNotes StokerNotes;

typedef struct {
  StokerItem *dir, *item; /* references; no item where the name has been taken away */
  guint steps;            /* it goes with the last of them */
  char text[];
} StokerStagedName;

struct StokerItem {
  guint refs; /* with the last, its node goes back to the source's layer */
  guint64 id;
  guint64 node;          /* a lookup of which is counted; 0 if a recovery has not found it */
  guint64 former_node;   /* in the process before */
  StokerAttr attr;       /* as the mount shows it */
  StokerAttr on_share;   /* as it was last seen or left there; no mode if it is not there yet */
  char *aside;           /* where its edits go, after a conflict */
  gboolean is_lost;      /* some of its data has been set aside or dropped, so it cannot be read or written */
  gboolean is_ours;      /* this node has written it whole */
  gboolean covers;       /* its node is in the staged layer */
  gboolean has_own_mode; /* the source would judge rights by an older one */
  gboolean is_for_owner_alone; /* until it lands, as its ACL is not known */
  gboolean is_touched;         /* since the last frame */
  GQueue steps;                /* those of which it is the item, oldest first */
  GSList *names;               /* that lead to it */
  GHashTable *children;        /* of a directory: text -> StokerStagedName */
  GHashTable *xattrs;          /* name -> GBytes, or NULL for one that is removed */
  GBytes *target;              /* of a link, with a NUL */
  GBytes *acl;                 /* a POSIX one but for the mode; a new directory hands it down. May be NULL */

  /* For shown.c */
  guint64 number;            /* of its inode, as the mount shows it */
  guint64 key, keyed_number; /* under which it was last recorded, and its number on the source then */
  guint64 lineage;
  guint64 listed_names; /* a hash of a directory's, if it has been listed with its present times */
  gboolean is_outdated; /* the source's times are to be shown */

  guint writers;
  pid_t last_writer;       /* a thread; 0 if it is not known */
  gboolean is_log;         /* by its name: nothing holds its appends back */
  gboolean is_appended;    /* it is sent while it is open, like a log */
  gboolean is_replaceable; /* emptying it starts a PUT, not an EDIT */
  StokerStep *open_layer;
  GArray *spans;          /* of its EDITs, over */
  StokerStep *whole;      /* this, or else the source's file, */
  guint64 base_size;      /* of which so much counts */
  StokerSourceFile *base; /* the source's file, once it has been read */
  guint64 base_key;       /* under which the supervisor keeps that, if it does */
};

/* These numbers and the flags' are stored. */
typedef enum {
  STOKER_STEP_PUT = 1,
  STOKER_STEP_EDIT,
  STOKER_STEP_MAKE,
  STOKER_STEP_LINK,
  STOKER_STEP_REMOVE,
  STOKER_STEP_RENAME,
  STOKER_STEP_ATTRS,
  STOKER_STEP_XATTR,
} StokerStepKind;

/* The bits that are left out are those of the state, in state.c. */
enum {
  STOKER_STEP_AT_REST = 1 << 2,    /* closed or renamed, and not written since */
  STOKER_STEP_WAS_SYNCED = 1 << 3, /* by its writer, with some bytes in it */
  STOKER_STEP_DURABLE = 1 << 4,    /* its data, as recorded, has been synced */
  STOKER_STEP_LOG = 1 << 6,        /* it may pass steps that it does not depend on */
  STOKER_STEP_COLLECTIVE = 1 << 7, /* it waits for a round */
  STOKER_STEP_HAS_DIGEST = 1 << 8,
  STOKER_STEP_IN_BAY = 1 << 10,   /* its temporary file is in a temporary directory */
  STOKER_STEP_BEGUN = 1 << 12,    /* an EDIT of which a part may have landed */
  STOKER_STEP_CAUTIOUS = 1 << 13, /* something before it is lost, so it may destroy nothing */
  STOKER_STEP_REMOVES_XATTR = 1 << 14,
  STOKER_STEP_STREAM = 1 << 15,    /* it is sent as it stands, whole or not */
  STOKER_STEP_WITHDRAWS = 1 << 17, /* it removes a marker beside which its node then writes, */
  STOKER_STEP_EARLY = 1 << 18,     /* and in a round lands before all plain files */
  STOKER_STEP_UNSTORED = 1 << 19,  /* a sync of its data has failed, so the disk may hold other bytes */
  STOKER_STEP_WITHHELD = 1 << 20,  /* it would announce a file that is lost, so it is set aside in its turn */
  STOKER_STEP_DIRECT = 1 << 21,    /* its data is in its temporary file on the source; see direct.h */
  STOKER_STEP_SYNCED_EMPTY = 1 << 22, /* by its writer, and not written since */
};

typedef enum {
  STOKER_NOT_LANDED,
  STOKER_LANDED_IN_PLACE,
  STOKER_LANDED_ASIDE,
  STOKER_LANDED_ALREADY
} StokerOutcome;

typedef struct {
  guint64 unstarted_bytes; /* for which the disk has not been told to start writing */
  guint64 written_to, freed_to;
  gboolean is_followed;
} StokerWriteback;

struct StokerStep {
  guint refs;
  guint64 id, rank;
  StokerStepKind kind;
  _Atomic StokerStepState state; /* changed by stoker_step_set_state_locked alone */
  _Atomic guint32 flags;         /* changed under the lock */
  gint64 made_at;                /* on the wall clock, when it got its rank, or else began */
  const StokerCreds *creds;
  StokerUser *user;
  char *path;
  char *new_path;             /* of a LINK or a RENAME; an XATTR's name */
  StokerItem *item, *victim;  /* references until it ends; the victim is what a PUT or a RENAME replaces */
  StokerStagedName *names[2]; /* those of its paths, where the mount has them */
  StokerAttrChange attrs;     /* of a layer, the file's after it */
  GBytes *bytes;              /* a link's target, an xattr's value, or else its item's ACL */
  GList in_queue, in_user, in_item, in_open, in_layers;
  gboolean is_touched;

  /* A layer */
  guint64 cut;                  /* an EDIT truncates the file to this first */
  GArray *spans;                /* and then writes these */
  guint64 digest;               /* of a PUT's file, or of an EDIT's spans laid end to end */
  StokerDigest *running_digest; /* for as long as it is written in order; a write takes it meanwhile */
  guint writes_under_way, syncs_under_way, sync_waiters;
  guint64 writes;     /* so far */
  gboolean is_moving; /* its data file is being copied, and writes wait */
  StokerWriteback writeback;
  guint64 charge;     /* to the staging limit */
  guint64 failed_at;  /* the offset of the write that made it FAILED */
  gint64 holds_until; /* when a CLOSING one gives up its rank */

  /* The flusher's */
  gboolean is_busy;     /* a thread has it, and nobody else changes or ends it */
  gboolean was_tried;   /* or may have been, by the process before */
  gboolean is_late;     /* in a round: it lands after every node's plain files */
  gboolean is_deferred; /* late, and not uploaded before: another node has moved its directory away */
  gboolean is_verified; /* its upload is whole, as far as this process has seen */
  gboolean has_clashed;
  StokerAttr uploaded; /* for an EDIT, its mtime is when the landing began */
  int error;           /* of the last try */
  guint failures;
  gint64 retry_at, retry_pause;
  atomic_ullong sent;
  /* These are for the thread that has it, without the lock. */
  StokerOutcome outcome;
  guint spoilt_names; /* of its temporary file; they are not used again */
  StokerAttr twin;    /* the file with the same bytes that was there already */
  StokerWritten *written;
};

struct StokerStage {
  StokerVfs *vfs;
  char *cache_dir;
  int dir; /* the number never changes: a repair uses dup3() */
  StokerDataFiles *files;
  StokerFlusher *flusher;
  StokerPool *crew;
  StokerPool *followers; /* of writers; they never wait for the source */
  StokerDirs *dirs;
  StokerRights *rights;
  atomic_bool is_ready; /* what an earlier process left is laid over the source */
  atomic_uint item_count;
  atomic_bool has_bypassed; /* a change has gone to the source for lack of room */
  atomic_bool has_shown;    /* that table has records */
  atomic_bool has_xattrs;   /* the source is known to */
  GPtrArray *heirs,
      *litter; /* until it is ready: inherited writers, and given-up steps with temporary files */

  pthread_mutex_t lock;   /* guards the rest */
  pthread_cond_t changed; /* for all who wait for steps to end, for room or for readiness */
  GHashTable *items;      /* by node */
  GQueue queue;           /* the steps that have a rank, in its order */
  GQueue open_layers;     /* and those that are not sealed */
  GQueue layers;          /* all of those, in no order */
  GSList *users;
  StokerDiskTable shown;
  guint64 next_id, last_rank;
  guint64 last_destructive_rank; /* of a step that removes or replaces something */
  guint64 synced_rank;           /* the layers up to this one are durable */
  guint64 unsyncings;            /* how often that has had to go back */
  guint64 files_made,
      files_named;            /* how many data files there have been, and of how many the names are synced */
  gint64 holds_replies_until; /* to closes, renames and unlinks, while a round cuts */
  guint64 cut_rank;           /* the last that has been marked late or not */
  guint rounds_under_way;
  gboolean is_closed;     /* to new changes, as the mount ends */
  gint64 given_up_at;     /* by the drain before an unmount */
  gboolean expects_syncs; /* of large files, by their writers */
  gboolean is_tending;
  guint64 tended_progress;

  StokerJournal journal;
  gboolean is_behind;        /* an append has failed, so the journal must be written anew */
  gboolean is_renewing;      /* it is being written anew without the lock, and cannot be synced */
  gboolean lands_unrecorded; /* the user wants the data off a disk that fails, */
  guint64 forced_rank;       /* and up to this step even if nothing vouches for it */
  gboolean accepts_losses;   /* the user wants what follows a file to land without it */
  guint64 rewritten_size;
  GPtrArray *touched_steps, *touched_items; /* references */
  GArray *new_ranges;                       /* of (step ID, from, to), for the next frame */
  GArray *garbage;                          /* of (step ID, charge): data files that can go */

  guint64 used, kept,
      granted;         /* of the cache directory's limit: by layers, by what is set aside, and in all */
  guint64 most_to_use; /* as the chunk cache last said */
  guint64 shortfall;   /* of that limit, which the disk does not have */
  guint64 yielded;     /* by the chunk cache: what is granted, and the shortfall at that time */
  gint64 disk_full_at;
  gboolean is_granting, journal_lacks_room;
  gboolean is_repairing, checks_all_files;
  guint disposals;           /* of direct files, under way */
  guint is_collecting;       /* how many threads are */
  struct json_t *filesystem; /* as it is recorded; may be NULL */
  gint64 described_at;
  StokerNotes *notes;
  guint64 conflicts;
  char *last_error;
};

static inline gboolean
stoker_step_is_layer (const StokerStep *step)
{
  return step->kind == STOKER_STEP_PUT || step->kind == STOKER_STEP_EDIT;
}

static inline gboolean
stoker_step_is_sealed (const StokerStep *step)
{
  return step->state >= STOKER_STEP_SEALED;
}

static inline gboolean
stoker_step_has_ended (const StokerStep *step)
{
  return step->state == STOKER_STEP_DONE;
}

/* May it have a temporary file on the source? Ask before it ends. */
static inline gboolean
stoker_step_has_upload (const StokerStep *step)
{
  return step->state == STOKER_STEP_UPLOADING || step->state == STOKER_STEP_UPLOADED;
}

static inline gboolean
stoker_step_is_direct (const StokerStep *step)
{
  return (step->flags & STOKER_STEP_DIRECT) != 0;
}

/* What is done through a descriptor is done in its opener's name. */
static inline const StokerCreds *
stoker_change_creds (const StokerChangeRequest *change)
{
  return change->file ? change->file->creds : change->request.creds;
}

static inline gboolean
stoker_step_is_early (const StokerStep *step)
{
  return (step->flags & STOKER_STEP_EARLY) != 0;
}

static inline gboolean
stoker_layer_has_failed (const StokerStep *layer)
{
  return layer && layer->state == STOKER_STEP_FAILED;
}

static inline gboolean
stoker_layer_is_unstored (const StokerStep *layer)
{
  return (layer->flags & STOKER_STEP_UNSTORED) != 0;
}

static inline gboolean
stoker_item_is_on_share (const StokerItem *item)
{
  return item->on_share.mode != 0;
}

/* items.c */

/* Finds the node's item, or makes one from what the source's layer says. Takes @call and @since as a provider
 * does. */
int stoker_item_get (StokerStage *stage, const StokerCall *call, guint64 node, gint64 since,
                     StokerItem **item);
StokerItem *stoker_item_find_locked (StokerStage *stage, guint64 node);
/* Returns the first reference. It has no node until one is attached, whose lookup it then owns. */
StokerItem *stoker_item_new_locked (StokerStage *stage, guint64 id, const StokerAttr *attr);
/* The same for something that is on the source as @attr says. */
StokerItem *stoker_item_adopt_locked (StokerStage *stage, guint64 node, const StokerAttr *attr);
void stoker_item_attach_locked (StokerStage *stage, StokerItem *item, guint64 node);
StokerItem *stoker_item_ref_locked (StokerItem *item);
void stoker_item_unref_locked (StokerStage *stage, StokerItem *item);
/* Call before what the mount shows of it changes. */
void stoker_item_cover_locked (StokerStage *stage, StokerItem *item);
/* Lets go of what only open handles kept, if there are none. */
void stoker_item_reap_locked (StokerStage *stage, StokerItem *item);
void stoker_item_describe_locked (StokerStage *stage, const StokerItem *item, StokerFound *found);

/* References that last until the end of the block, and go without the lock being held. */
typedef struct {
  StokerStage *stage;
  StokerItem *dir, *new_dir, *item, *victim;
} StokerCast;

void stoker_cast_clear (StokerCast *cast);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (StokerCast, stoker_cast_clear)

/* names.c: all under the lock */

StokerStagedName *stoker_name_find_locked (StokerStage *stage, guint64 dir, const char *text);
/* The step is about this name, which from now on leads to @item, or with NULL nowhere. */
void stoker_name_bind_locked (StokerStage *stage, StokerStep *step, guint which, StokerItem *dir,
                              const char *text, StokerItem *item);
void stoker_name_unbind_locked (StokerStage *stage, StokerStep *step, guint which);
/* Gives a PUT of a file that has a name already that name, so that no lookup meets the new inode too soon. */
void stoker_name_hold_locked (StokerStage *stage, StokerStep *step);
/* If steps are about the name, it leads nowhere from now on. */
void stoker_name_hide_locked (StokerStage *stage, StokerItem *dir, const char *text);
/* The node's directory in the mount, or 0. Sets @text, which the caller frees, unless that is NULL. */
guint64 stoker_mount_parent_locked (StokerStage *stage, guint64 node, char **text);
/* Where the mount has the node now; NULL if nowhere. */
char *stoker_mount_path_locked (StokerStage *stage, guint64 node);
/* Is the name, or that of a directory above it, one that steps are about? @text may be NULL. */
gboolean stoker_path_is_pending_locked (StokerStage *stage, guint64 dir, const char *text);

/* steps.c: all under the lock */

/* The stage owns it until it ends. Takes @path. */
StokerStep *stoker_step_new_locked (StokerStage *stage, guint64 id, StokerStepKind kind, StokerItem *item,
                                    const StokerCreds *creds, char *path);
StokerStep *stoker_step_ref_locked (StokerStep *step);
void stoker_step_unref_locked (StokerStage *stage, StokerStep *step);
/* Asserts the table of state.h, gives or takes the rank, and touches the step. It may have that state
 * already. */
void stoker_step_set_state_locked (StokerStage *stage, StokerStep *step, StokerStepState state);
/* Gives a new step the state and rank that the journal has for it. Call in the order of the ranks. */
void stoker_step_restore_locked (StokerStage *stage, StokerStep *step, StokerStepState state, guint64 rank);
/* Puts one that has a rank at the end of the order. */
void stoker_step_move_to_end_locked (StokerStage *stage, StokerStep *step);
void stoker_step_seal_locked (StokerStage *stage, StokerStep *step);
/* Seals a layer whose writers have gone, or that somebody @insists on. One that has failed stays in the mount
 * for its owner to remove or write again, and is set aside once it would hold anything back. */
void stoker_step_finish_locked (StokerStage *stage, StokerStep *layer, gboolean insists);
/* Notes the file's attributes and checksum in an open layer. */
void stoker_step_snapshot_locked (StokerStage *stage, StokerStep *layer);
/* @digest, which may be NULL, counts only if it covers all of the layer. */
void stoker_step_set_digest_locked (StokerStep *layer, const StokerDigest *digest);
/* Ranks an open layer for good, as when its path is about to change. */
void stoker_step_pin_locked (StokerStage *stage, StokerStep *layer);
/* It will not land, though the file's handles may go on using it. */
void stoker_step_cancel_locked (StokerStage *stage, StokerStep *step);
/* It has landed, or been given up. */
void stoker_step_end_locked (StokerStage *stage, StokerStep *step);
/* Ends it, and keeps its data where the user can get it. */
int stoker_step_set_aside_locked (StokerStage *stage, StokerStep *step, const char *why);
guint64 stoker_step_bytes (const StokerStep *step);

/* notes.c */

/* A remark: it is logged, shown in the status and told to the next sync. */
void stoker_stage_note_locked (StokerStage *stage, const char *path, const char *format, ...)
    G_GNUC_PRINTF (3, 4);
/* The same for a change of this user's that is not on the share as it was made. It fails that sync, so it
 * says what to do. */
void stoker_stage_incident_locked (StokerStage *stage, const StokerCreds *creds, const char *path,
                                   const char *format, ...) G_GNUC_PRINTF (4, 5);
/* What a message calls it. */
const char *stoker_step_noun (const StokerStep *step);
const char *stoker_step_error_text (int error);
void stoker_stage_set_error_locked (StokerStage *stage, const char *path, int error);

/* frames.c: all under the lock */

void stoker_touch_step_locked (StokerStage *stage, StokerStep *step);
void stoker_touch_item_locked (StokerStage *stage, StokerItem *item);
void stoker_touch_range_locked (StokerStage *stage, const StokerStep *layer, guint64 from, guint64 to);
/* Call before a change is made: fails if the journal could not take it. */
int stoker_stage_prepare_locked (StokerStage *stage);
/* Records all that has been touched. After a failure the change stands, but may not survive a crash. */
int stoker_stage_commit_locked (StokerStage *stage);
/* Lets go of the lock meanwhile. */
int stoker_stage_sync_journal_locked (StokerStage *stage);
/* Holds the lock across two syncs, so it is for a start and for failures. */
int stoker_stage_rewrite_locked (StokerStage *stage);
/* The same while others go on. Lets go of the lock meanwhile. */
int stoker_stage_renew_journal_locked (StokerStage *stage);
/* Does that if there is no journal; without a @call it then gives -EAGAIN. A commit would hold the lock. */
int stoker_stage_begin_journal_locked (StokerStage *stage, StokerChangeRequest *change,
                                       const StokerCall *call);
/* Makes the steps and items of a journal, with no nodes or names. Adds the IDs of ended steps to @ended. */
void stoker_stage_load_locked (StokerStage *stage, const StokerJournalContent *content, GHashTable *ended);
gboolean stoker_journal_has_steps (const StokerJournalContent *content);

/* data-files.c and staging.c */

/* Any thread. Returns a descriptor or a negative errno. */
int stoker_staging_open (const StokerStage *stage, guint64 id, int flags);
/* The IDs of all data files. */
GArray *stoker_staging_list (const StokerStage *stage);
/* Gives a file of the staging directory a name for the user, durably. Sets @kept_as to its whole path. */
int stoker_staging_keep_locked (StokerStage *stage, const char *name, guint64 id, const char *path,
                                char **kept_as);
char *stoker_staging_name (guint64 id);
/* What the kept files take. */
guint64 stoker_staging_kept_bytes (const StokerStage *stage);
/* Deletes the data files of ended steps, and gives their room back. Lets go of the lock meanwhile. */
void stoker_staging_collect_locked (StokerStage *stage, gboolean is_idle);
/* The same on another thread, if there are any. */
void stoker_staging_collect_soon_locked (StokerStage *stage);
/* The layer is being written, whatever a sync has found of it. */
void stoker_staging_unsync_locked (StokerStage *stage, const StokerStep *layer);
/* Makes the layers that have a rank durable, and @also. The caller syncs the journal. Lets go of the lock
 * meanwhile. */
int stoker_staging_sync_locked (StokerStage *stage, StokerStep *also);

/* repair.c: each puts back what has been removed from the disk, if anything has. */

int stoker_staging_repair_dir_locked (StokerStage *stage);
/* With the directory. */
int stoker_staging_repair_journal_locked (StokerStage *stage);
/* -EIO if its data is gone. Lets go of the lock meanwhile, so the caller has a reference. */
int stoker_layer_repair_locked (StokerStage *stage, StokerStep *layer);
/* The same for a caller who cannot let go. */
int stoker_layer_repair_now_locked (StokerStage *stage, const StokerStep *layer);
/* All of it, though of a long backlog it checks a part at a time. Lets go of the lock meanwhile. */
int stoker_staging_repair_locked (StokerStage *stage);

/* writeback.c */

void stoker_writeback_note_locked (StokerStage *stage, StokerStep *layer, guint64 offset, gsize size);
/* Its writer has synced it, or has gone. */
void stoker_writeback_learn_locked (StokerStage *stage, const StokerStep *layer);

/* soundness.c */

/* Ends one of its syncs_under_way: a call to which the kernel may report a failed write-back. */
void stoker_layer_end_sync_locked (StokerStage *stage, StokerStep *layer, int result);
/* Its data is on the disk if this succeeds and it is not unstored. Lets go of the lock meanwhile. */
int stoker_layer_sync_locked (StokerStage *stage, StokerStep *layer);
/* Call before a busy layer is sent. One without a digest has only the disk's word, so it is synced, and gives
 * -ENOTRECOVERABLE if it is unstored. */
int stoker_layer_vouch (StokerStage *stage, StokerStep *layer);
/* Reads it all, and gives -EBADMSG if that does not match. It has a digest, and is not being changed. */
int stoker_layer_check_digest (const StokerStage *stage, const StokerStep *layer);

/* staged.c: the provider */

extern const StokerProvider stoker_staged_provider;

/* With no @call, -EAGAIN until the stage is ready. */
int stoker_stage_await (StokerStage *stage, const StokerCall *call);
/* A lookup that does not wait for that. */
int stoker_stage_lookup (StokerStage *stage, const StokerCall *call, guint64 parent, const char *name,
                         StokerFound *found, guint64 *node);

/* bases.c */

/* A reference to a descriptor of the item's file on the source. Blocks. */
int stoker_item_open_base (StokerStage *stage, const StokerCall *call, StokerItem *item,
                           StokerSourceFile **base);
/* It may soon be the only way to the file, so the next process gets it too. */
void stoker_item_keep_base_locked (StokerItem *item);
/* May be NULL. The caller lets go of it without the lock. */
StokerSourceFile *stoker_item_steal_base_locked (StokerItem *item);
/* Call once the recovered items have their nodes. Blocks. */
void stoker_stage_inherit_bases (StokerStage *stage);

/* back.c, back-names.c, back-attrs.c, back-files.c: the changes */

int stoker_back_change (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_make (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_link (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_remove (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_rename (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_set_attrs (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_get_xattr (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_set_xattr (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_open (StokerChangeRequest *change, const StokerCall *call);
int stoker_back_transfer (StokerChangeRequest *change, const StokerCall *call);

/* Could it be made on the source instead, once its user has nothing waiting? */
gboolean stoker_back_may_bypass_locked (StokerStage *stage, const StokerChangeRequest *change);
/* Holds a reply back while a round cuts. */
int stoker_back_await_cut (StokerStage *stage, const StokerCall *call);
int stoker_back_may_read (StokerStage *stage, const StokerCall *call, guint64 node);
/* @flags are open(2)'s. Also finds out if the file can be replaced. */
int stoker_back_may_write (StokerStage *stage, const StokerCall *call, const StokerCreds *creds,
                           StokerItem *item, int flags);
void stoker_back_become_writer_locked (StokerStage *stage, StokerItem *item,
                                       const StokerChangeRequest *change);
void stoker_pin_layers_below_locked (StokerStage *stage, const char *path);
/* Its names have changed, and it has so many more directories. */
void stoker_dir_changed_locked (StokerStage *stage, StokerItem *dir, int subdirs);
/* With no @value, removes it. */
void stoker_item_set_xattr_locked (StokerItem *item, const char *name, GBytes *value);

/* layers.c. Those that take a @call may let go of the lock meanwhile, and may be out of room: see room.h. */

/* The most that it can add to the stage. */
guint64 stoker_change_room (const StokerChangeRequest *change);
/* It has found none, and its caller is told so. */
void stoker_back_fail_write_locked (StokerStage *stage, const StokerChangeRequest *change);
/* Between these, nobody else writes to its data file. The first lets go of the lock meanwhile. */
void stoker_layer_begin_move_locked (StokerStage *stage, StokerStep *layer);
void stoker_layer_end_move_locked (StokerStage *stage, StokerStep *layer);
/* Its open layer is direct, and is being closed. Blocks on the source, without the lock. */
int stoker_item_close_direct_locked (StokerStage *stage, StokerItem *item);
/* Call before a change is made that needs @bytes. */
int stoker_back_prepare_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call,
                                guint64 bytes);
/* Is it a log? @flags are those of its new writer. */
void stoker_item_classify_locked (StokerStage *stage, StokerItem *item, const char *path, int flags);
/* Starts a layer, which becomes the item's open one. A PUT empties the file. Takes @path, which may be NULL.
 */
int stoker_layer_begin_locked (StokerStage *stage, StokerItem *item, StokerStepKind kind,
                               const StokerCreds *creds, char *path);
/* A file with several links may be written while this node knows none of its names. Once it does, those
 * layers can land after all. */
void stoker_item_name_layers_locked (StokerStage *stage, StokerItem *item);
/* An open PUT looks finished. */
void stoker_layer_rest_locked (StokerStage *stage, StokerStep *layer);
/* Lays a layer's cut and ranges over the item. */
void stoker_item_stack_locked (StokerItem *item, StokerStep *layer);
/* Its last layers are a log's, which nothing holds back. */
void stoker_item_let_pass_locked (StokerStage *stage, StokerItem *item);
int stoker_item_truncate_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call,
                                 StokerItem *item, const StokerCreds *creds, guint64 size);
/* With no @data, zeros. Lets go of the lock for the disk, too. */
int stoker_item_write_locked (StokerStage *stage, StokerChangeRequest *change, const StokerCall *call,
                              StokerItem *item, const guint8 *data, gsize size, guint64 offset);

/* drain.c and writes.c */

/* Lets the collective steps so far land without a round: the plain ones, and if it @forces, the late ones
 * too. */
void stoker_stage_flush_alone_locked (StokerStage *stage, gboolean forces);
/* Call after changes have landed. May let go of the lock, and block on the source. */
void stoker_stage_renew_filesystem_locked (StokerStage *stage);
/* Writes the small files beside the journal anew, as into a new staging directory. */
void stoker_stage_save_records_locked (StokerStage *stage);
/* Makes durable what is left, or removes the journal if nothing is. */
void stoker_stage_close_locked (StokerStage *stage);

/* recovery.c and relay.c */

/* Takes up what the journal holds. */
gboolean stoker_stage_recover (StokerStage *stage, GError **error);
/* Lays that over the source, and makes the stage ready. Blocks for as long as the source fails. */
void stoker_stage_lay_over (StokerStage *stage);
