/* The inside of the index, shared by the files of this folder. */
#pragma once

#include "cache/index/index.h"
#include "lib/base/base.h"

/* In an environment even a call that retries no error waits so long for another thread's answer. */
#define STOKER_SHORTEST_WAIT (5 * STOKER_SECOND)

/* A directory's names come from its listing. Those that were checked one by one and are not in it are its
 * extras. */
typedef struct Dir {
  char *path;
  struct Dir *parent, *first_child, *next_sibling, *previous_sibling;
  GList link;        /* in the order of use */
  gsize size;        /* that it is counted with, its listing and extras included */
  guint pins;        /* by those who use it without the lock */
  gint64 used_at;    /* kept only for an oversized one */
  gint64 lost_at;    /* the latest floor or change of the Dirs below it that have been freed */
  gint64 crowded_at; /* when one of those was last freed */
  StokerListing *listing;
  GHashTable *extras;   /* name -> StokerEntry */
  gint64 floor;         /* checks up to this time do not count */
  gint64 named_at;      /* when the listing began, as long as its names are not known to be wrong; else 0 */
  gint64 listed_at;     /* when it began */
  gint64 changed_at;    /* by the daemon, or refreshed: a check that began before may have missed that */
  gint64 doubted_until; /* after a refresh, what the share's client has cached is no check until then */
  gint64 missed_at;
  guint32 estimated_names;
  guint32 children;     /* of the Dirs that there are */
  guint32 most_peers;   /* the largest group of small files of one kind in the listing */
  guint last_absent;    /* the hash of the name that the last check did not find, or 0 */
  guint32 misses;       /* lookups that a fresh listing would have answered */
  guint32 quick_misses; /* lookups of listed files in quick succession */
  gboolean busy;        /* a thread is listing it */
  gboolean queued;
  gboolean is_environment; /* or is in one */
  gboolean has_marker;     /* of an environment */
  gint64 probed_at;        /* for those markers */
  gint64 confirmed_at;     /* when a check began that found it to be this inode: */
  guint64 confirmed_ino;
  gint64 walked_at;        /* when a directory in it was last listed, in a bucket */
  guint32 keys_below_each; /* of those, on average; 0 if unknown */
  gboolean holds_set;      /* a file in or below it has been found to be in a large set */
} Dir;

enum { STOKER_INDEX_CONDITIONS = 256 };

struct StokerIndex {
  StokerSource *source;
  const StokerFreshness *freshness;
  const GArray *class_rules;

  pthread_mutex_t lock;                          /* guards the rest and every Dir; never held across I/O */
  pthread_cond_t ended[STOKER_INDEX_CONDITIONS]; /* a listing or a check has, by a hash of its path */
  GHashTable *dirs;                              /* path -> Dir */
  GQueue order;         /* the least recently used first, and each Dir before its parent */
  Dir *latest;          /* the one that was used last, or NULL */
  Dir *oversized;       /* the same, of those that take most of the limit */
  GHashTable *checking; /* the paths in environments whose checks are under way */
  GQueue jobs;          /* that wait for a thread */
  guint threads;        /* of the background pool, that run them */
  StokerIndexMemory memory;
  gsize size, reported_size;
  guint epoch;    /* the source's, at the last check */
  Dir above_root; /* holds the root as its extra "" */
};

/* dirs.c */

/* Holds the lock until the end of the block. Any Dir that is not pinned may be freed then. */
static inline pthread_cond_t *
stoker_index_end_of (StokerIndex *index, const char *path)
{
  return &index->ended[g_str_hash (path) % STOKER_INDEX_CONDITIONS];
}

#define STOKER_INDEX_GUARD(index)                                                                            \
  __attribute__ ((cleanup (stoker_index_unlock), unused)) StokerIndex *locked_index =                        \
      stoker_index_lock (index)
StokerIndex *stoker_index_lock (StokerIndex *index);
void stoker_index_unlock (StokerIndex **index);

/* These find or make a Dir, and count as a use of it. */
Dir *stoker_index_dir_locked (StokerIndex *index, const char *path);
Dir *stoker_index_parent_locked (StokerIndex *index, const char *path);
/* Walks @top and all below it, ending with NULL. */
Dir *stoker_index_next_below (const Dir *top, Dir *dir);
StokerEntry *stoker_index_entry_locked (Dir *dir, const char *name);
/* Returns the entry of a name that has gone. */
StokerEntry *stoker_index_add_extra_locked (StokerIndex *index, Dir *dir, const char *name);
void stoker_index_remove_extra_locked (StokerIndex *index, Dir *dir, const char *name);
/* Takes @listing, which may be NULL. The caller has taken or freed the old listing and the extras. */
void stoker_index_set_listing_locked (StokerIndex *index, Dir *dir, StokerListing *listing);
/* Call when the names in @dir may have changed. */
void stoker_index_find_markers_locked (Dir *dir);
void stoker_index_distrust_below_locked (Dir *top, gint64 until);
/* Frees the names in a tree that is gone. @top may be NULL. */
void stoker_index_empty_below_locked (StokerIndex *index, Dir *top);
void stoker_index_note_directory_locked (Dir *dir, const StokerAttr *attr, gint64 checked_at);
/* In a tree that does not fit, a listing that is made on a guess would be freed before it had paid. */
gboolean stoker_index_is_crowded (const Dir *dir);

/* jobs.c */

typedef struct Job Job;
struct Job {
  void (*run) (const Job *job);
  StokerIndex *index;
  const StokerCreds *creds;
  Dir *dir;   /* pinned until the job has run */
  char *path; /* may be NULL; the job owns it */
  StokerListMode mode;
  gint64 since;
};

/* Runs a copy of @job in the background. */
void stoker_index_queue_locked (const Job *job);

/* entries.c */

gint64 stoker_index_time_left (const Dir *dir, gint64 checked_at, gint64 age, gint64 now);
void stoker_index_describe_locked (StokerIndex *index, Dir *dir, const char *name, const StokerEntry *entry,
                                   StokerFound *found);
StokerClass stoker_index_classify (StokerIndex *index, const char *path, const StokerAttr *attr,
                                   guint32 siblings, gboolean in_block, gboolean in_environment);
gboolean stoker_index_is_bigfile_block (const StokerListing *listing);
/* Is @known the server's word on a file of an environment, to which @seen from the client's cache adds
 * nothing? */
gboolean stoker_index_outweighs_locked (StokerIndex *index, const Dir *dir, const StokerEntry *known,
                                        const StokerEntry *seen);
/* Returns the newest that is known of the name, which is @seen unless a later check was faster. */
const StokerEntry *stoker_index_record_locked (StokerIndex *index, Dir *dir, const char *path,
                                               StokerEntry *seen);

/* index.c */

/* stoker_index_check() without the listings that it may start. */
int stoker_index_ask (StokerIndex *index, const StokerCall *call, const char *path, StokerAsk ask,
                      StokerFound *found);

/* listings.c */

gboolean stoker_index_listing_holds_locked (StokerIndex *index, const Dir *dir, gint64 since,
                                            StokerListMode mode);
/* The caller has made @dir busy. */
void stoker_index_adopt_listing (StokerIndex *index, Dir *dir, StokerListing *listing, gint64 listed_at);
void stoker_index_list_soon_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir,
                                    StokerListMode mode);
/* A lookup of @name had to ask the source. Lists or checks ahead, where more such lookups are likely. */
void stoker_index_note_miss_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, const char *name,
                                    const StokerFound *found);

/* runs.c */

/* The caller has made @dir busy. Makes the neighbours busy that are worth listing with it, and returns them
 * and
 * @dir by name; or NULL. */
GPtrArray *stoker_index_claim_run_locked (StokerIndex *index, Dir *dir, gint64 since, StokerListMode mode);
/* Lists those, and lets go of all but @own. Returns its listing, or NULL if that has to be made by itself. */
StokerListing *stoker_index_list_run (StokerIndex *index, const StokerCall *call, GPtrArray *run, Dir *own,
                                      StokerListMode mode);

/* sets.c */

/* Fills in the entries' peers. Returns the most that any has. */
guint32 stoker_index_count_peers (StokerListing *listing);
gboolean stoker_index_is_in_set_locked (StokerIndex *index, Dir *dir, const char *name,
                                        const StokerEntry *entry);
/* Are the directory's own names those of a large set? */
gboolean stoker_index_is_set_locked (const Dir *dir);
