/* Every call to the source is here or in source-change.h. All work from a descriptor of its root, so the
 * mount may cover it, and none follows a link unless --follow-symlinks says so.
 *
 * Any thread; every call may block for as long as the source does. Failures are negative errno. */
#pragma once

#include "cache/model/creds.h"
#include "cache/model/freshness.h"
#include "cache/model/links.h"
#include "cache/model/listing.h"

#include <fcntl.h>
#include <sys/statvfs.h>

typedef struct StokerSource StokerSource;

/* In whose name, and until when errors that may pass are retried before they become -EIO. With a deadline of
 * STOKER_FOREVER from now, they are retried for half a minute and then passed on. */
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
/* Says which paths will be opened again and again. Call it before the source is shared between threads. */
void stoker_source_set_freshness (StokerSource *source, const StokerFreshness *freshness);
int stoker_source_root (const StokerSource *source);
/* Goes up when the root has become another directory, or the same on a new mount of the share. */
guint stoker_source_epoch (const StokerSource *source);
const StokerPlaces *stoker_source_places (const StokerSource *source);
/* Differs between sources, and stays the same when the share is mounted again. */
guint64 stoker_source_fingerprint (const StokerSource *source);
/* Names this very mount of the share, if a probe has found that its opens validate; otherwise NULL. */
char *stoker_source_probed_mount (StokerSource *source);
/* Spares the probe, if @mount is what that gave in an earlier process and the share has stayed mounted. */
void stoker_source_skip_probe (StokerSource *source, const char *mount);
/* The last error that was not a plain answer such as ENOENT, or NULL. */
char *stoker_source_last_error (StokerSource *source);

/* What a check asks the server itself, past the caches of the share's client. With none it is a stat(). */
typedef enum {
  STOKER_ASK_NOTHING = 0,
  STOKER_ASK_EXISTS = 1, /* that the file which the client has under the name is still there */
  STOKER_ASK_ATTRS = 2,  /* that, and its attributes */
  STOKER_ASK_NAME = 4,   /* which file has the name */
} StokerAsk;

/* Fills @entry's attr, followed and is_cached. */
int stoker_source_stat (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask,
                        StokerEntry *entry);
/* Entries are bare where the source charges a round trip for each one's attributes. */
int stoker_source_list (StokerSource *source, const StokerCall *call, const char *path,
                        StokerListing **listing);
/* The same, past the client's cache of the directory, though that may still supply the attributes. */
int stoker_source_list_anew (StokerSource *source, const StokerCall *call, const char *path,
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

/* Returns a descriptor for reading, which the caller closes, and the version that a reader of the share would
 * get by the same open. */
int stoker_source_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr);
/* Reads at least @size bytes, unless the file ends, into a buffer from stoker_buffer_new (@room). @offset is
 * a whole number of blocks. @path is for messages. */
ssize_t stoker_source_read (StokerSource *source, const StokerCall *call, const char *path, int fd,
                            guint8 *buffer, gsize size, gsize room, guint64 offset);
/* The version behind @fd, which was opened as @path. */
int stoker_source_recheck (StokerSource *source, const StokerCall *call, const char *path, int fd,
                           gboolean asks_server, StokerAttr *attr);

/* These never wait for a lock. The lock belongs to @fd. @command is F_OFD_SETLK or F_OFD_GETLK. */
int stoker_source_flock (int fd, int operation);
int stoker_source_range_lock (int fd, int command, struct flock *range);
