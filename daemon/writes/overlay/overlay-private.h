/* The overlay's structs, which only this folder sees. overlay.h has the words and the invariants. A *name* is
 * a name in a directory that steps give or take.
 *
 * The overlay's lock guards every step, item and name. It is held across writes to the journal, and never
 * across a call to the source. It comes after the tree and the nodes' locks, and before the node table's and
 * the index's. */
#pragma once

#include "daemon/vfs/change.h"
#include "daemon/writes/journal/digest.h"
#include "daemon/writes/journal/journal.h"
#include "daemon/writes/overlay/claims.h"
#include "daemon/writes/overlay/disk-table.h"
#include "daemon/writes/overlay/work.h"

/* The supervisor's names for descriptors. */
#define STOKER_STORED_BASE "base"
#define STOKER_STORED_DIRECT "direct"
#define STOKER_LOST_ITS_NAME "a file was written after it had lost the one name that this node knew"

typedef struct StokerItem StokerItem;
typedef struct StokerDirs StokerDirs;
typedef struct StokerRights StokerRights;
typedef struct StokerDataFiles StokerDataFiles;
typedef struct StokerUser StokerUser;
typedef struct StokerNotes StokerNotes;
typedef struct StokerStake StokerStake;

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
  gboolean has_own_mode; /* the source would decide rights by an older one */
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
  guint64 listed_names;      /* a hash of a directory's, if it has been listed with its present times */
  gboolean is_outdated;      /* the source's times are to be shown */
  gboolean has_unseen_ctime; /* the source has changed that in on_share, and no name is known to ask by */

  guint writers;
  pid_t last_writer;       /* a thread; 0 if it is not known */
  gboolean is_log;         /* by its name: nothing holds its appends back */
  gboolean is_appended;    /* it is sent while it is open, like a log */
  gboolean is_replaceable; /* emptying it starts a PUT, not an EDIT */
  StokerStep *open_step;
  GArray *spans;          /* the ranges that its EDITs have */
  StokerStep *whole;      /* the PUT below those, or NULL for the source's file */
  guint64 base_size;      /* so much of what lies below them counts */
  StokerSourceFile *base; /* the source's file, once it has been read */
  guint64 base_key;       /* under which the supervisor has the base, or 0 */
};

typedef struct {
  guint64 unstarted_bytes; /* for which the disk has not been told to start writing */
  guint64 written_to, freed_to;
  gboolean is_followed;
} StokerWriteback;

struct StokerStep {
  guint refs;
  guint64 id, seq;
  StokerStepKind kind;
  _Atomic StokerStepState state; /* changed by stoker_step_set_state_locked alone */
  _Atomic guint32 flags;         /* changed under the lock */
  gint64 made_at;                /* on the wall clock, when it got its sequence number, or else began */
  const StokerCreds *creds;
  StokerUser *user;
  char *path;
  char *new_path;             /* of a LINK or a RENAME; an XATTR's name */
  StokerItem *item, *victim;  /* references until it ends; the victim is what a PUT or a RENAME replaces */
  StokerStagedName *names[2]; /* those of its paths, where the mount has them */
  StokerStake *stakes[2];     /* its claims to them; see stakes.h */
  StokerAttrChange attrs;     /* of a data step, the file's after it */
  GBytes *bytes;              /* a link's target, an xattr's value, or else its item's ACL */
  GList in_queue, in_user, in_item, in_open, in_data_steps;
  gboolean is_touched;

  /* A data step */
  guint64 cut;                  /* an EDIT truncates the file to this first */
  GArray *spans;                /* the ranges that an EDIT writes */
  guint64 digest;               /* of a PUT's file, or of an EDIT's spans laid end to end */
  StokerDigest *running_digest; /* for as long as it is written in order; a write takes it meanwhile */
  guint writes_under_way, syncs_under_way, sync_waiters;
  guint64 writes;     /* so far */
  gboolean is_moving; /* its data file is being copied, and writes wait */
  StokerWriteback writeback;
  guint64 charge;       /* to the staging limit */
  guint64 failed_at;    /* the offset of the write that made it FAILED */
  gint64 closing_until; /* when a CLOSING one gives up its sequence number, */
  guint announcers;     /* unless its close is still waiting for other nodes */

  /* The flusher's */
  gboolean is_busy;     /* a thread has it, and nobody else changes or ends it */
  gboolean was_tried;   /* by the flusher, or perhaps by the process before */
  gboolean is_late;     /* in a round: it lands after every node's plain files */
  gboolean is_deferred; /* late, and not uploaded before: another node has moved its directory away */
  gboolean is_verified; /* its upload is whole, as far as this process has seen */
  gboolean has_conflict;
  StokerAttr uploaded; /* for an EDIT, its mtime is when the landing began */
  int error;           /* of the last try */
  guint failures;
  gint64 retry_at, retry_pause;
  StokerUpload upload;
};

/* What a set of steps is about; see footprint.h. */
typedef struct {
  GHashTable *paths, *above, *items;
} StokerFootprint;

/* How far collective steps may go, by sequence number. All else ignores it. */
typedef struct {
  guint64 uploads, plain, late;
  gint64 late_until; /* late steps must also have been made by this time */
  guint64 rate;      /* bytes a second, or 0 */
  guint64 early;
  gboolean is_in_round;
} StokerGate;

typedef struct {
  pthread_cond_t work; /* for the flusher's threads */
  StokerGate gate;
  guint mpi_flushers;        /* `stoker-mpi flush` commands that are connected */
  guint busy_steps, uploads; /* that the flusher has, and of those the ones that it is uploading */
  GQueue abandoned;          /* references to ended steps whose temporary files are still to be removed */
  guint64 hurried_seq;
  /* A round uploads everything before anything lands, so the search for the next upload goes on from where it
   * stood, with the directories that it had passed. A wake or a failure sends it back to the start. */
  GList *searched_to;
  StokerFootprint searched_dirs;
  gint64 paid_until; /* the gate's rate is spent up to this time */
  gboolean is_stopped;
} StokerSchedule;

typedef struct {
  StokerAudience audience;
  atomic_bool are_bound;
  GHashTable *stakes;     /* by path */
  GPtrArray *news;        /* the stakes that have changed since they were last told */
  guint64 changes, heard; /* of stakes so far, and how many of those all nodes have heard */
  gboolean tells_all, has_warned;
  gint64 retry_at; /* 0 unless the last try has failed */
  pthread_cond_t work, told;
} StokerClaims;

struct StokerOverlay {
  StokerVfs *vfs;
  char *cache_dir;
  int dir; /* the number never changes: a repair uses dup3() */
  StokerDataFiles *files;
  atomic_ullong progress; /* rises with every byte that is sent and every step that ends */
  StokerDirs *dirs;
  StokerRights *rights;
  atomic_bool is_ready; /* what an earlier process left is laid over the source */
  atomic_uint item_count;
  atomic_bool has_bypassed;     /* a change has gone to the source for lack of room */
  atomic_bool has_shown;        /* the table of shown.c has records */
  atomic_bool has_xattrs;       /* the source is known to support them */
  GPtrArray *inherited_writers; /* the open files of the process before, until it is ready */

  pthread_mutex_t lock;   /* guards the rest */
  pthread_cond_t changed; /* for all who wait for steps to end, for room or for readiness */
  GHashTable *items;      /* by node */
  GQueue queue;           /* the steps that have a sequence number, in its order */
  GQueue open_steps;      /* the steps that are not sealed */
  GQueue data_steps;      /* all PUTs and EDITs, in no order */
  GSList *users;
  StokerSchedule schedule;
  StokerClaims claims;
  StokerDiskTable shown;
  guint64 next_id, last_seq;
  guint64 last_destructive_seq; /* of a step that removes or replaces something */
  guint64 synced_seq;           /* the data steps up to this one are durable */
  guint64 unsyncings;           /* how often synced_seq has had to go back */
  guint64 files_made;           /* data files, so far */
  guint64 files_named;          /* of so many data files the names are synced */
  gint64 pauses_replies_until;  /* to closes, renames and unlinks, while a round cuts */
  guint64 cut_seq;              /* the last that has been marked late or not */
  guint rounds_under_way;
  guint round_waiters;
  gboolean is_closed;     /* to new changes, as the mount ends */
  gint64 given_up_at;     /* by the drain before an unmount */
  gboolean expects_syncs; /* of large files, by their writers */
  gboolean is_maintaining;
  guint64 maintained_progress;

  StokerJournal journal;
  gboolean is_behind;        /* an append has failed, so the journal must be written anew */
  gboolean is_renewing;      /* the journal is being written anew without the lock, and cannot be synced */
  gboolean lands_unrecorded; /* the user wants the data off a disk that fails */
  guint64 forced_seq;        /* data up to this step is sent even if nothing validates it */
  gboolean accepts_losses;   /* the user wants what follows a file to land without it */
  guint64 rewritten_size;
  GPtrArray *touched_steps, *touched_items; /* references */
  GArray *new_ranges;                       /* of StokerRangeRecord, for the next frame */
  GArray *garbage;                          /* of (step ID, charge): data files that can go */

  /* Bytes of the cache directory's limit */
  guint64 used; /* by data steps */
  guint64 set_aside;
  guint64 granted;     /* to the overlay in all */
  guint64 most_to_use; /* as the chunk cache last said */
  guint64 shortfall;   /* which the limit allows, and the disk does not have */
  guint64 yielded;     /* by the chunk cache: what is granted, and the shortfall at that time */
  gint64 disk_full_at;
  gboolean is_granting, journal_lacks_room;
  gboolean is_repairing, checks_all_files;
  guint disposals;    /* of direct files, under way */
  guint collectors;   /* threads that are deleting data files */
  json_t *filesystem; /* as it is recorded; may be NULL */
  StokerNotes *notes;
  guint64 conflicts;
  char *last_error;
};

static inline gboolean
stoker_step_has_data (const StokerStep *step)
{
  return stoker_kind_has_data (step->kind);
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
stoker_data_step_has_failed (const StokerStep *step)
{
  return step && step->state == STOKER_STEP_FAILED;
}

static inline gboolean
stoker_data_step_is_unstored (const StokerStep *step)
{
  return (step->flags & STOKER_STEP_UNSTORED) != 0;
}

static inline gboolean
stoker_item_is_on_share (const StokerItem *item)
{
  return item->on_share.mode != 0;
}

/* The path that it gives a name or changes. */
static inline const char *
stoker_step_target (const StokerStep *step)
{
  return step->kind == STOKER_STEP_LINK || step->kind == STOKER_STEP_RENAME ? step->new_path : step->path;
}

static inline StokerItem *
stoker_item_find_locked (StokerOverlay *overlay, guint64 node)
{
  return g_hash_table_lookup (overlay->items, GSIZE_TO_POINTER (node));
}

static inline StokerItem *
stoker_item_ref_locked (StokerItem *item)
{
  if (item)
    item->refs++;
  return item;
}

static inline StokerStep *
stoker_step_ref_locked (StokerStep *step)
{
  step->refs++;
  return step;
}

/* There may be new work for the flusher. */
static inline void
stoker_schedule_wake_locked (StokerOverlay *overlay)
{
  overlay->schedule.searched_to = NULL;
  pthread_cond_broadcast (&overlay->schedule.work);
}
