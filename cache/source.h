/* Every call to the source is here or in source-change.h. All work from a descriptor of its root, so the
 * mount may cover it, and none follows a link unless --follow-symlinks says so.
 *
 * Any thread; every call may block for as long as the source does. Failures are negative errno. */
#pragma once

#include "cache/creds.h"
#include "cache/links.h"
#include "cache/listing.h"

#include <fcntl.h>
#include <sys/statvfs.h>

typedef struct StokerSource StokerSource;

/* In whose name, and for how long errors that may pass are retried before they become -EIO. */
typedef struct {
  const StokerCreds *creds;
  gint64 deadline;
} StokerCall;

/* @mountpoint is absolute. The source lasts as long as the process. */
StokerSource *stoker_source_new (const char *path, const char *mountpoint, gboolean follow_symlinks,
                                 GError **error);
/* The same source again, from what stoker_source_root() and the next two gave in another process. Takes
 * @root and the strings of @places, and makes no call that could block. */
StokerSource *stoker_source_adopt (int root, const StokerPlaces *places, guint64 fingerprint,
                                   gboolean follow_symlinks);
int stoker_source_root (const StokerSource *source);
const StokerPlaces *stoker_source_places (const StokerSource *source);
/* Differs between sources, and stays the same when the share is mounted again. */
guint64 stoker_source_fingerprint (const StokerSource *source);
/* The last error that was not a plain answer such as ENOENT, or NULL. */
char *stoker_source_last_error (StokerSource *source);

/* Asks the server itself. Fills @entry's attr and followed. */
int stoker_source_stat (StokerSource *source, const StokerCall *call, const char *path, StokerEntry *entry);
/* Entries are bare where the source charges a round trip for each one's attributes. */
int stoker_source_list (StokerSource *source, const StokerCall *call, const char *path,
                        StokerListing **listing);
int stoker_source_readlink (StokerSource *source, const StokerCall *call, const char *path, char **target);
/* Opens this version of a file or directory as the caller, and closes it; -ESTALE for another version. */
int stoker_source_may_read (StokerSource *source, const StokerCall *call, const char *path,
                            StokerContentId content);
#define STOKER_ACCESS_ACL "system.posix_acl_access"
/* Leaves @acl NULL if the file has no POSIX ACL; -ESTALE if the path leads to another than @attr's. */
int stoker_source_read_acl (StokerSource *source, const StokerCall *call, const char *path,
                            const StokerAttr *attr, GBytes **acl);
/* @mode is access(2)'s. */
int stoker_source_access (StokerSource *source, const StokerCall *call, const char *path, int mode);
int stoker_source_statfs (StokerSource *source, const StokerCall *call, struct statvfs *result);

/* Returns a descriptor for reading, which the caller closes, and what it leads to. */
int stoker_source_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr);
/* Reads at least @size bytes, unless the file ends, into a buffer from stoker_buffer_new (@room). @offset is
 * a whole number of blocks. @path is for messages. */
ssize_t stoker_source_read (StokerSource *source, const StokerCall *call, const char *path, int fd,
                            guint8 *buffer, gsize size, gsize room, guint64 offset);
/* Asks the server for the version behind @fd, and updates @attr but for its atime and incarnation. */
int stoker_source_recheck (StokerSource *source, const StokerCall *call, const char *path, int fd,
                           StokerAttr *attr);

/* These never wait for a lock. The lock belongs to @fd. @command is F_OFD_SETLK or F_OFD_GETLK. */
int stoker_source_flock (int fd, int operation);
int stoker_source_range_lock (int fd, int command, struct flock *range);
