/* Finding, reaching and removing mounts. These read the kernel's table and never touch a live mount, so
 * they work when its daemon hangs. */
#pragma once

#include <glib.h>
#include <sys/types.h>

typedef struct {
  char *mountpoint;
  char *root;        /* the directory of the filesystem that is mounted there: "/" unless it is a bind */
  char *name;        /* a Stoker mount's is that of its control socket */
  char *journal_dir; /* the cache directory of a Stoker mount that may have unflushed writes, or NULL */
  gboolean is_stoker;
  gboolean is_trigger; /* an automounter's, with nothing mounted on it yet */
  gboolean allows_others;
  uid_t owner;
  guint minor;
} StokerMount;

void stoker_mount_free (StokerMount *mount);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerMount, stoker_mount_free)

/* What the kernel's table is to show as a mount's source. That outlives its processes, so it has
 * @journal_dir, unless that is NULL. The result is escaped for a list of mount options. */
char *stoker_mount_label (const char *name, const char *journal_dir);

/* Of StokerMount, without those that another covers. */
GPtrArray *stoker_mounts_list (void);
/* The same in the namespace of @thread, with paths from its root. */
GPtrArray *stoker_mounts_seen_by (pid_t thread);
/* The mount that @path, which is absolute and free of links, lies on. */
StokerMount *stoker_mount_find (const char *path);
/* The same as stoker_path_resolve(), but what lies inside a Stoker mount is left as written. */
char *stoker_mount_resolve_path (const char *path);

gboolean stoker_mount_is_open_to_caller (const StokerMount *mount);
/* A socket connected to its daemon, or -1. */
int stoker_mount_connect (const StokerMount *mount, GError **error);
/* The same, but from another network or user namespace it goes through the mount, and keeps that busy. */
int stoker_mount_reach (const StokerMount *mount, GError **error);
/* Gives one that is dying a few seconds to let go of its cache directory. */
gboolean stoker_mount_is_dead (const StokerMount *mount);
/* The system's own, as libfuse prefers too: one earlier in $PATH, such as conda's, is not setuid. May be
 * NULL. */
char *stoker_fusermount_find (void);
gboolean stoker_mount_remove (const StokerMount *mount, gboolean lazily, GError **error);
/* Removes it lazily, if the mount at @mountpoint is still the one of this @name. */
void stoker_mount_remove_own (const char *mountpoint, const char *name);
/* Frees whoever is stuck in a mount whose daemon has died, and removes it. */
gboolean stoker_mount_clear_dead (const StokerMount *mount, GError **error);

/* Keeps other commands from mounting at @mountpoint until the descriptor is closed. May be -1. */
int stoker_mountpoint_lock (const char *mountpoint);
