/* Listing and syncing directories. */
#include <dirent.h>
#include <limits.h>
#include <string.h>

#include "ops.h"
#include "power.h"

#define NAMES_PER_ROUND_TRIP 128
#define UNKNOWN_INODE 0xffffffff /* as libfuse lists a name that it has not numbered */

/* The kernel sends one request at a time for an open directory. */
typedef struct {
  DIR *stream;
  off_t offset;
  guint prepaid_names; /* what is left of the last round trip's answer */
} Listing;

static Listing *
listing_of (const struct fuse_file_info *file)
{
  return (Listing *)(uintptr_t)file->fh;
}

static void
listing_free (Listing *listing)
{
  closedir (listing->stream);
  g_free (listing);
}

static void
handle_opendir (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  struct stat st;
  DIR *stream;
  int fd;

  share_counters[SHARE_LISTINGS]++;
  if ((fd = share_open_on_server (req, id, O_RDONLY, &st)) < 0)
    return;
  if ((stream = fdopendir (fd)) == NULL) {
    fuse_reply_err (req, errno);
    close (fd);
    return;
  }

  file->fh = (uintptr_t)g_new0 (Listing, 1);
  listing_of (file)->stream = stream;
  if (fuse_reply_open (req, file) != 0)
    listing_free (listing_of (file));
}

/* An entry without a node ID gives the kernel the name and type alone. */
static struct fuse_entry_param
describe_name (fuse_ino_t directory, DIR *stream, const struct dirent *name)
{
  struct fuse_entry_param entry = share_new_entry ();
  SharePlace place = { share_node_from_id (directory), dirfd (stream), name->d_name };
  bool is_dot = strcmp (name->d_name, ".") == 0 || strcmp (name->d_name, "..") == 0;

  if (is_dot || !share_settings[SHARE_LISTING_ATTRIBUTES] || share_fill_entry (&place, -1, &entry) != 0)
    entry.attr = (struct stat){ .st_ino = share_settings[SHARE_OWN_INODES] ? UNKNOWN_INODE : name->d_ino,
                                .st_mode = DTTOIF (name->d_type) };
  return entry;
}

static void
handle_readdirplus (fuse_req_t req, fuse_ino_t id, size_t size, off_t offset, struct fuse_file_info *file)
{
  Listing *listing = listing_of (file);
  g_autofree char *buffer = g_malloc (size);
  size_t used = 0;
  int result = 0;

  if (offset != listing->offset)
    seekdir (listing->stream, offset);
  listing->offset = offset;

  /* Stopping while the longest name would still fit means that no entry has to be put back. */
  while (size - used >= fuse_add_direntry_plus (req, NULL, 0, "", NULL, 0) + NAME_MAX + 1) {
    const struct dirent *name = readdir (listing->stream);
    struct fuse_entry_param entry;

    if (name == NULL)
      break;
    if (listing->prepaid_names == 0) {
      if ((result = share_round_trip (req, SHARE_CALL_QUERY, id)) != 0) {
        seekdir (listing->stream, listing->offset);
        break;
      }
      listing->prepaid_names = NAMES_PER_ROUND_TRIP;
    }
    listing->prepaid_names--;
    listing->offset = name->d_off;
    entry = describe_name (id, listing->stream, name);
    used += fuse_add_direntry_plus (req, buffer + used, size - used, name->d_name, &entry, name->d_off);
  }

  if (used == 0 && result != 0)
    fuse_reply_err (req, -result);
  else
    fuse_reply_buf (req, buffer, used);
}

static void
handle_releasedir (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  listing_free (listing_of (file));
  fuse_reply_err (req, 0);
}

static void
handle_fsyncdir (fuse_req_t req, fuse_ino_t id, int data_only, struct fuse_file_info *file)
{
  ShareNode *node = share_node_from_id (id);
  int result = share_round_trip (req, SHARE_CALL_SYNC, id);

  share_counters[SHARE_SYNCS]++;
  if (result == 0 && (result = share_power_begin_change ()) == 0) {
    share_power_sync_names (node);
    share_end_change (0, SHARE_CALL_SYNC, node);
  }
  fuse_reply_err (req, -result);
}

void
share_add_directory_handlers (struct fuse_lowlevel_ops *handlers)
{
  handlers->opendir = handle_opendir;
  handlers->readdirplus = handle_readdirplus;
  handlers->fsyncdir = handle_fsyncdir;
  handlers->releasedir = handle_releasedir;
}
