/* The source: the slow storage behind the mount, whatever its kind. source-ops.h is what a kind implements.
 *
 * - Paths are relative to the source's root, which is "". No call follows a link, unless --follow-symlinks
 *   says so.
 * - Any thread may call. Whatever takes a StokerCall may block for as long as the source does, and fails with
 *   a negative errno.
 * - A source lasts as long as the process, because a thread may be stuck in a call to a dead server. */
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

/* @freshness, which is borrowed, says which paths will be opened again and again. Call this before the source
 * is shared between threads. */
void stoker_source_configure (StokerSource *source, const StokerFreshness *freshness, gint64 timeout);
/* A call that gives up after that timeout. */
StokerCall stoker_source_call (const StokerSource *source, const StokerCreds *creds);

const StokerPlaces *stoker_source_places (const StokerSource *source);
/* If so, bucket.h has more. */
gboolean stoker_source_is_bucket (const StokerSource *source);
/* Differs between sources, and stays the same when the share is mounted again. */
guint64 stoker_source_fingerprint (const StokerSource *source);
/* Goes up when the root has become another directory, or the same on a new mount of the share. */
guint stoker_source_epoch (const StokerSource *source);
/* Shorter reads waste the link. */
gsize stoker_source_best_read_size (const StokerSource *source);
/* The last error that was not a plain answer such as ENOENT, or NULL. */
char *stoker_source_last_error (StokerSource *source);

/* Names */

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
/* Lists past the client's cache of the directory, though that may still supply the attributes. */
int stoker_source_list_anew (StokerSource *source, const StokerCall *call, const char *path,
                             StokerListing **listing);

/* Files */

/* A file that is open for reading, and the version that it had then. It is counted, and never changes. */
typedef struct StokerSourceFile StokerSourceFile;

/* The version is the one that a reader of the share would get by the same open. */
int stoker_source_open (StokerSource *source, const StokerCall *call, const char *path,
                        StokerSourceFile **file);
StokerSourceFile *stoker_source_file_ref (StokerSourceFile *file);
/* The last one closes it, which may block. @file may be NULL. */
void stoker_source_file_unref (StokerSourceFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerSourceFile, stoker_source_file_unref)

typedef struct {
  StokerAttr attr;
  gint64 checked_at; /* when the call that gave @attr began */
  /* Where inode numbers do not last, another file can take the name and version until the tick is over. */
  gboolean is_provisional;
} StokerOpenVersion;

const StokerOpenVersion *stoker_source_file_version (const StokerSourceFile *file);
/* Reads at least @size bytes, unless the file ends, into a buffer from stoker_buffer_new (@room). @offset is
 * a whole number of blocks. */
gssize stoker_source_file_read (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size,
                                gsize room, guint64 offset);
/* Gives the version that a read would get now. */
int stoker_source_file_stat (StokerSourceFile *file, const StokerCall *call, gboolean asks_server,
                             StokerAttr *attr);
/* Asks the server for that version, and gives another reference to the same open file that carries it. */
int stoker_source_file_renew (StokerSourceFile *file, const StokerCall *call, StokerSourceFile **renewed);
/* Returns another reference to the same open file, whose version is not provisional. */
StokerSourceFile *stoker_source_file_confirm (StokerSourceFile *file);

/* What only a filesystem has. Any other source has no links and no ACLs, and lets everybody read. */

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
/* May all users list the way from the root to @path, and read that? May block. */
gboolean stoker_source_is_public (StokerSource *source, const char *path);
/* Would the share's client find @path without asking its server? Never blocks. */
gboolean stoker_source_keeps_name (StokerSource *source, const char *path);
/* Has that client been seen to answer a stat() by itself? Never blocks. */
gboolean stoker_source_keeps_attributes (const StokerSource *source);
/* Is it a filesystem that shows the mtime as the ctime? */
gboolean stoker_source_lacks_ctime (StokerSource *source);
int stoker_source_statfs (StokerSource *source, const StokerCall *call, struct statvfs *result);
/* Names this very mount of the share, if a probe has found that its opens validate; otherwise NULL. */
char *stoker_source_probed_mount (StokerSource *source);
/* Spares the probe, if @mount is what an earlier process was given and the share has stayed mounted. */
void stoker_source_skip_probe (StokerSource *source, const char *mount);
