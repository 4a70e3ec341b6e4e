/* The source index: what is known of the source's names and attributes, a directory at a time.
 *
 * Any thread. A function that takes a @call may block on the source; given NULL instead, it answers from
 * memory or returns -EAGAIN. @since asks for a check that began at that time or later; 0 asks only for what
 * the freshness rules do. */
#pragma once

#include "cache/chunks.h"
#include "cache/freshness.h"
#include "cache/source.h"

typedef struct StokerIndex StokerIndex;

typedef struct {
  StokerAttr attr;
  StokerClass klass;
  gboolean bare; /* only the inode number and the type are known */
  gint64 checked_at;
  gint64 name_left; /* for how much longer the name may be trusted, */
  gint64 attr_left; /* and the attributes */
} StokerFound;

/* Borrows its arguments, and lasts as long as the process. Large listings are kept in @chunks. */
StokerIndex *stoker_index_new (StokerSource *source, StokerChunks *chunks, const StokerFreshness *freshness,
                               const GArray *class_rules);

int stoker_index_lookup (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                         StokerFound *found);
/* The last that was seen of @path, however old. */
gboolean stoker_index_peek (StokerIndex *index, const char *path, StokerFound *found);
/* Was @path the last name to be checked in its directory, and not found? */
gboolean stoker_index_was_absent (StokerIndex *index, const char *path);

typedef enum {
  STOKER_LIST_NAMES,   /* the attributes may be old */
  STOKER_LIST_CHECKED, /* list again if they are */
} StokerListMode;

int stoker_index_list (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                       StokerListMode mode, StokerListing **listing);
/* The listing in memory, however old, or NULL. */
StokerListing *stoker_index_peek_listing (StokerIndex *index, const char *path);
/* The paths of the directories at or below @path that have one. */
GStrv stoker_index_listed_below (StokerIndex *index, const char *path);
/* What is known now of an entry of a listing of @path. FALSE if the name has gone. */
gboolean stoker_index_entry (StokerIndex *index, const char *path, const StokerListing *listing,
                             guint32 position, StokerFound *found);

/* Lists @path in the background, unless that is done or under way. */
void stoker_index_list_soon (StokerIndex *index, const StokerCreds *creds, const char *path);
/* The same for a walker, which needs only the names. */
void stoker_index_list_names_soon (StokerIndex *index, const StokerCreds *creds, const char *path,
                                   gint64 since);

/* No check made so far of @path, or of anything below it, counts any longer. */
void stoker_index_distrust (StokerIndex *index, const char *path);

/* The daemon itself has just changed @path, which now has @attr, or with NULL has gone. Describes it in
 * @found, which may be NULL. With @is_new_name, its directory has changed too. */
void stoker_index_record (StokerIndex *index, const char *path, const StokerAttr *attr, gboolean is_new_name,
                          StokerFound *found);
/* The same, where it is not known what @path is now. */
void stoker_index_forget (StokerIndex *index, const char *path, gboolean is_new_name);

/* A hash of the versions of the file at @path and of all directories above it, as last seen. */
guint64 stoker_index_lineage (StokerIndex *index, const char *path);
