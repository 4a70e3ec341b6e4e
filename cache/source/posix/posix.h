/* A source that is a directory on any filesystem. Every call works from a descriptor of its root, so the
 * mount may cover it. Any thread. */
#pragma once

#include "cache/source/source.h"
#include "lib/base/descriptor.h"

/* @mountpoint is absolute. */
StokerSource *stoker_posix_source_new (const char *path, const char *mountpoint, gboolean follow_symlinks,
                                       GError **error);
/* The same source again, from its root, places and fingerprint in another process. Takes @root and the
 * strings of @places, and makes no call that could block. */
StokerSource *stoker_posix_source_adopt (int root, const StokerPlaces *places, guint64 fingerprint,
                                         gboolean follow_symlinks);
/* The descriptor of the root, which stays the source's; -1 if the source is of another kind. */
int stoker_source_root (const StokerSource *source);

/* A file that was opened by change.h or by an earlier process, with a zeroed version. Takes a reference. */
StokerSourceFile *stoker_posix_file_new (StokerSource *source, StokerDescriptor *descriptor);
/* The descriptor, which stays the file's, for the supervisor to store or for change.h. Negative if the source
 * is of another kind. */
int stoker_posix_file_fd (const StokerSourceFile *file);

/* These never wait for a lock. The lock belongs to @fd. @command is F_OFD_SETLK or F_OFD_GETLK. */
int stoker_source_flock (int fd, int operation);
int stoker_source_range_lock (int fd, int command, struct flock *range);

/* The type, origin and place of the mount that @path lies on, with spaces between them. */
char *stoker_posix_describe_filesystem (const char *path);
/* Is the filesystem of @dir of a type whose inode numbers last? May block. */
gboolean stoker_posix_has_lasting_inodes (int dir);
/* Is it a directory whose inode number may differ from client to client? May block before its first use. */
gboolean stoker_source_is_renumbered (StokerSource *source);
/* May all users pass through the directories above @path, which is absolute? May block. */
gboolean stoker_path_is_reachable_by_all (const char *path);
