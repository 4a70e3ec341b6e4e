/* The calls that change the source, each made once, in the name of @creds.
 *
 * Any thread; every call may block for as long as the source does. Failures are the source's own, as
 * negative errno: unlike a read, a change is never retried here. */
#pragma once

#include "cache/source/posix/posix.h"

enum {
  STOKER_SET_MODE = 1,
  STOKER_SET_UID = 2,
  STOKER_SET_GID = 4,
  STOKER_SET_SIZE = 8,
  STOKER_SET_ATIME = 16,
  STOKER_SET_MTIME = 32,
  STOKER_SET_ATIME_NOW = 64, /* the source's clock decides, and any writer may ask for it */
  STOKER_SET_MTIME_NOW = 128,
};

/* Those fields of @to that @which names. */
typedef struct {
  guint32 which;
  StokerAttr to;
} StokerAttrChange;

#define STOKER_DEFAULT_ACL "system.posix_acl_default"

/* The process that has asked for a change. */
typedef struct {
  mode_t umask; /* of what is made for it, unless a default ACL on the source overrules that */
  /* Asked just before each call that changes the source. If not, that fails with -ECANCELED. */
  gboolean (*is_waiting) (void *data);
  void *data;
} StokerRequester;

/* This thread's changes are made for @who, until it passes NULL: then they have no umask, and are all sent.
 */
void stoker_source_act_for (const StokerRequester *who);

/* @flags and @mode are open(2)'s. Returns a descriptor, which the caller closes, and fills @attr, which may
 * be NULL. That is checked on the server only if there are bytes to read. */
int stoker_source_open_as (StokerSource *source, const StokerCreds *creds, const char *path, int flags,
                           mode_t mode, StokerAttr *attr);
/* Another descriptor of the same file, even if that has no name. */
int stoker_source_reopen (const StokerCreds *creds, int fd, int flags);
/* With @asks_server, past the share's own cache. */
int stoker_source_look (StokerSource *source, int fd, gboolean asks_server, StokerAttr *attr);
int stoker_source_look_at (StokerSource *source, const StokerCreds *creds, const char *path,
                           gboolean asks_server, StokerAttr *attr);

/* Is @fd on a local or parallel filesystem, whose writers see each other's bytes without a close? */
gboolean stoker_source_is_coherent (int fd);

/* Makes a directory, a link to @target or a special file, as @mode says. */
int stoker_source_make (StokerSource *source, const StokerCreds *creds, const char *path, mode_t mode,
                        dev_t device, const char *target);
int stoker_source_remove (StokerSource *source, const StokerCreds *creds, const char *path, gboolean is_dir);
/* @flags are renameat2's. */
int stoker_source_rename (StokerSource *source, const StokerCreds *creds, const char *from, const char *to,
                          unsigned flags);
int stoker_source_link (StokerSource *source, const StokerCreds *creds, const char *from, const char *to);

/* These take an O_PATH descriptor too. */
int stoker_source_set_attrs (const StokerCreds *creds, int fd, const StokerAttrChange *change);
/* With no @name, the list of names. */
gssize stoker_source_get_xattr (const StokerCreds *creds, int fd, const char *name, void *value, gsize room);
/* With no @value, removes it. */
int stoker_source_set_xattr (const StokerCreds *creds, int fd, const char *name, const void *value,
                             gsize size, int flags);

/* Short only if the source then failed. With @appends, at the end of the file as the source sees that. */
gssize stoker_source_write (const StokerCreds *creds, int fd, const void *data, gsize size, guint64 offset,
                            gboolean appends);
int stoker_source_allocate (const StokerCreds *creds, int fd, int mode, guint64 offset, guint64 size);
/* Waits until the range has left this machine, without syncing it. */
int stoker_source_write_back (int fd, guint64 offset, gsize size);
int stoker_source_sync (int fd, gboolean data_only);
/* Does what a close would, which is when NFS sends its data and tells of errors, but keeps @fd open. */
int stoker_source_flush (int fd);
/* Syncs the names in a directory, where the source can. */
int stoker_source_sync_dir (StokerSource *source, const StokerCreds *creds, const char *path);
