/* The source index: what is known of the source's names and attributes, a directory at a time.
 *
 * - Every fact carries the time at which its check began, so a slow answer cannot pass for a new one.
 * - An unchanged directory proves nothing of its names, since a bucket's have no times: only a listing does.
 * - It stays within its memory limit by forgetting the directories that were used longest ago. The exception
 * is a directory that alone takes most of the limit: while it is in use, the others have a quarter beside it.
 *
 * Any thread. A function that takes a @call may block on the source; given NULL instead, it answers from
 * memory or returns -EAGAIN. @since asks for a check that began at that time or later; 0 asks only for what
 * the freshness rules do of a stable path. */
#pragma once

#include "cache/model/file-info.h"
#include "cache/model/freshness.h"
#include "cache/source/source.h"

typedef struct StokerIndex StokerIndex;

typedef struct {
  StokerAttr attr;
  StokerClass klass;
  gboolean bare;            /* only the inode number and the type are known */
  gboolean is_cached;       /* the share's client keeps its name */
  gboolean is_in_large_set; /* of small files, or a directory above such files */
  gboolean is_in_environment;
  gboolean is_doubted; /* the share's client may have had this since before a refresh */
  gint64 checked_at;
  gint64 name_left; /* for how much longer the name may be trusted, */
  gint64 attr_left; /* and the attributes */
} StokerFound;

StokerFileInfo stoker_file_info (const char *path, const StokerFound *found);

typedef struct {
  gsize limit;
  /* Is told, with the index's lock held, each time its size has changed by much. May be NULL. */
  void (*report) (void *data, gsize size);
  void *data;
} StokerIndexMemory;

/* Borrows its arguments, and lasts as long as the process. */
StokerIndex *stoker_index_new (StokerSource *source, const StokerFreshness *freshness,
                               const GArray *class_rules, StokerIndexMemory memory);

int stoker_index_lookup (StokerIndex *index, const StokerCall *call, const char *path, gint64 since,
                         StokerFound *found);
/* Asks the source, whatever is known. */
int stoker_index_check (StokerIndex *index, const StokerCall *call, const char *path, StokerAsk ask,
                        StokerFound *found);
/* An open of @path that began at @began has found @attr. Describes that in @found. Returns FALSE if the file
 * has changed, so that the client may have been wrong about its name. */
gboolean stoker_index_note_open (StokerIndex *index, const char *path, const StokerAttr *attr, gint64 began,
                                 StokerFound *found);
/* The last that was seen of @path, however old. */
gboolean stoker_index_peek (StokerIndex *index, const char *path, StokerFound *found);
/* For how much longer @path is known to be absent, if that is in an environment or a large set; otherwise 0.
 */
gint64 stoker_index_absence_left (StokerIndex *index, const char *path);
/* Was @path the last name to be checked in its directory, and not found? */
gboolean stoker_index_was_absent (StokerIndex *index, const char *path);

typedef enum {
  STOKER_LIST_NAMES, /* for an answer */
  STOKER_LIST_HINTS, /* to guide prefetch, which checks each file anyway: any within --ttl will do */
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
/* The same for a walker, who will be shown it. */
void stoker_index_list_names_soon (StokerIndex *index, const StokerCreds *creds, const char *path);

/* The file at @path is in use. Lists its directory again in the background, if that is of a large set and its
 * listing will soon have run out. */
void stoker_index_renew_soon (StokerIndex *index, const char *path);

/* No check made so far of @path, or of anything below it, counts any longer. */
void stoker_index_distrust (StokerIndex *index, const char *path);
/* The same, and nor does whatever the share's client may still have cached of them. */
void stoker_index_refresh (StokerIndex *index, const char *path);

/* The daemon itself has just changed @path, which now has @attr, or with NULL has gone. Describes it in
 * @found, which may be NULL. With @is_new_name, its directory has changed too. */
void stoker_index_record (StokerIndex *index, const char *path, const StokerAttr *attr, gboolean is_new_name,
                          StokerFound *found);
/* The same, where it is not known what @path is now. */
void stoker_index_forget (StokerIndex *index, const char *path, gboolean is_new_name);

/* The directory @path is never forgotten. */
void stoker_index_pin (StokerIndex *index, const char *path);

/* Has the daemon changed anything in the directory @path since then? */
gboolean stoker_index_changed_since (StokerIndex *index, const char *path, gint64 since);

/* A hash of the versions of the file at @path and of all directories above it, as last seen. */
guint64 stoker_index_lineage (StokerIndex *index, const char *path);
