/* The inside of the index, shared by index.c and index-listings.c. */
#pragma once

#include "cache/index.h"
#include "lib/base/base.h"
#include "lib/base/pool.h"

typedef struct Dir {
  char *path;
  struct Dir *parent, *first_child, *next_sibling;
  StokerListing *listing;
  GHashTable *extras; /* name -> StokerEntry */
  gint64 floor;       /* checks up to this time do not count */
  gint64 named_at;    /* when the listing's names were last known to be right; 0 once known to be wrong */
  gint64 listed_at;   /* when its attributes were read; 0 for a stored listing */
  gint64 changed_at;  /* by the daemon, or refreshed: a check that began before may have missed that */
  guint32 estimated_names;
  guint last_absent; /* the hash of the name that the last check did not find, or 0 */
  guint32 misses;    /* lookups that a fresh listing would have answered */
  gboolean busy;     /* a thread is listing or confirming it */
  gboolean queued;
  gboolean disputed; /* a check has contradicted the listing, so its version proves nothing */
} Dir;

struct StokerIndex {
  StokerSource *source;
  StokerChunks *chunks;
  const StokerFreshness *freshness;
  const GArray *class_rules;
  StokerPool *listers;

  pthread_mutex_t lock; /* guards the rest and every Dir; never held across I/O */
  pthread_cond_t dir_idle;
  GHashTable *dirs; /* path -> Dir, which is never freed */
  Dir above_root;   /* holds the root as its extra "" */
};

/* index.c */

Dir *stoker_index_dir_locked (StokerIndex *index, const char *path);
Dir *stoker_index_next_below (const Dir *top, Dir *dir);
StokerEntry *stoker_index_entry_locked (Dir *dir, const char *name);
gint64 stoker_index_time_left (const Dir *dir, gint64 checked_at, gint64 age, gint64 now);
void stoker_index_describe_locked (StokerIndex *index, const Dir *dir, const StokerEntry *entry,
                                   gint64 named_at, StokerFound *found);
StokerClass stoker_index_classify (StokerIndex *index, const char *path, const StokerAttr *attr,
                                   guint32 siblings, gboolean in_block);
gboolean stoker_index_is_bigfile_block (const StokerListing *listing);
/* Frees the names in a tree that is gone. @top may be NULL. */
void stoker_index_empty_below_locked (Dir *top);
void stoker_index_note_directory_locked (Dir *dir, const StokerAttr *attr, gint64 checked_at);
/* Returns the newest that is known of the name, which is @seen unless a later check was faster. */
const StokerEntry *stoker_index_record_locked (StokerIndex *index, Dir *dir, const char *path,
                                               StokerEntry *seen);
int stoker_index_check (StokerIndex *index, const StokerCall *call, const char *path, StokerFound *found);

/* index-listings.c */

void stoker_index_set_idle_locked (StokerIndex *index, Dir *dir);
gboolean stoker_index_confirm_names (StokerIndex *index, const StokerCall *call, Dir *dir);
void stoker_index_list_soon_locked (StokerIndex *index, const StokerCreds *creds, Dir *dir, gint64 since,
                                    StokerListMode mode);
