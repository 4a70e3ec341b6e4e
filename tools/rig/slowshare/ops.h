/* What the FUSE handlers have in common. They decide which calls cost a round trip, and what the kernel may
 * keep. */
#pragma once

#include <unistd.h>

#include "descriptors.h"
#include "nodes.h"
#include "state.h"

/* Is set before the first request, and never changes. */
extern struct fuse_session *share_session;

void share_add_attribute_handlers (struct fuse_lowlevel_ops *handlers);
void share_add_directory_handlers (struct fuse_lowlevel_ops *handlers);
void share_add_file_handlers (struct fuse_lowlevel_ops *handlers);
void share_add_lock_handlers (struct fuse_lowlevel_ops *handlers);
void share_add_name_handlers (struct fuse_lowlevel_ops *handlers);

double share_cache_seconds (void);
struct fuse_entry_param share_new_entry (void);

/* As share_node_find(), with the attributes that the share shows. */
int share_fill_entry (const SharePlace *place, int fd, struct fuse_entry_param *entry);

/* Returns 0 or a negative errno. */
int share_round_trip (fuse_req_t req, ShareCall call, fuse_ino_t id);

/* These make a round trip and find the node. They return a descriptor, or -1 after replying with the error.
 * @name, or NULL, is what the call is about in that directory.
 * The second opens as the caller, and has the kernel drop attributes that have changed (close-to-open). */
int share_ask_server (fuse_req_t req, ShareCall call, fuse_ino_t id, const char *name, struct stat *st);
int share_open_on_server (fuse_req_t req, fuse_ino_t id, int flags, struct stat *st);

/* Ends what share_power_begin_change() began, and records a change to @node unless @result is negative.
 * Returns @result. */
int share_end_change (int result, ShareCall call, ShareNode *node);

/* Sets the size of @node, which @fd leads to. Returns 0 or a negative errno. */
int share_resize (ShareNode *node, int fd, off_t size);

/* Gives @file a handle, which takes @fd. */
ShareHandle *share_attach_handle (struct fuse_file_info *file, ShareNode *node, int fd);

static inline ShareHandle *
share_handle_of (const struct fuse_file_info *file)
{
  return (ShareHandle *)(uintptr_t)file->fh;
}

/* Drop the record locks that @owner has on the file of @handle, and those taken through @handle. */
void share_locks_drop_owner (const ShareHandle *handle, uint64_t owner);
void share_locks_drop_handle (const ShareHandle *handle);
bool share_locks_are_on_server (void);
