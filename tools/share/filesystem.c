#include "filesystem.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "link.h"
#include "nodes.h"

#define MAX_READ_BYTES (1 << 20)
#define MAX_BACKGROUND_READS 256
#define NAMES_PER_ROUND_TRIP 128

/* The kernel sends one request at a time for an open directory. */
typedef struct {
  DIR *stream;
  off_t offset;
  guint prepaid_names; /* what is left of the last round trip's answer */
} Listing;

static struct fuse_session *session;

static int
round_trip (fuse_req_t req)
{
  return share_link_round_trip (fuse_req_ctx (req)->pid);
}

static double
cache_seconds (void)
{
  return (double)share_settings[SHARE_CACHE_MS] / 1000;
}

/* Makes a round trip and finds the node. Returns a descriptor, or -1 after replying with the error. */
static int
ask_server (fuse_req_t req, fuse_ino_t id, struct stat *st)
{
  int result = round_trip (req);

  if (result == 0)
    result = share_node_locate (share_node_from_id (id), st);
  if (result >= 0)
    return result;
  fuse_reply_err (req, -result);
  return -1;
}

/* As ask_server(), but for reading. Close-to-open consistency: changed attributes are dropped. */
static int
open_on_server (fuse_req_t req, fuse_ino_t id, struct stat *st)
{
  ShareNode *node = share_node_from_id (id);
  int result = round_trip (req);

  if (result == 0)
    result = share_node_open (node, req, st);
  if (result < 0) {
    fuse_reply_err (req, -result);
    return -1;
  }
  if (share_node_update_attributes (node, st))
    fuse_lowlevel_notify_inval_inode (session, id, -1, 0);
  return result;
}

static void
handle_init (void *data, struct fuse_conn_info *connection)
{
  connection->want &= ~(FUSE_CAP_READDIRPLUS_AUTO | FUSE_CAP_SPLICE_READ);
  connection->want |= connection->capable & (FUSE_CAP_POSIX_ACL | FUSE_CAP_CACHE_SYMLINKS);
  connection->max_write = MAX_READ_BYTES; /* bounds reads too */
  connection->max_background = MAX_BACKGROUND_READS;
  connection->congestion_threshold = MAX_BACKGROUND_READS;
}

static void
handle_lookup (fuse_req_t req, fuse_ino_t parent, const char *name)
{
  struct fuse_entry_param entry = { .attr_timeout = cache_seconds (), .entry_timeout = cache_seconds () };
  struct stat st;
  int result;
  int fd;

  share_counters[SHARE_LOOKUPS]++;
  if ((fd = ask_server (req, parent, &st)) < 0)
    return;
  result = share_node_find_child (share_node_from_id (parent), fd, name, &entry);
  close (fd);
  if (result == 0)
    fuse_reply_entry (req, &entry);
  else
    fuse_reply_err (req, -result);
}

static void
handle_getattr (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  struct stat st;
  int fd;

  share_counters[SHARE_GETATTRS]++;
  if ((fd = ask_server (req, id, &st)) < 0)
    return;
  close (fd);
  share_node_update_attributes (share_node_from_id (id), &st);
  fuse_reply_attr (req, &st, cache_seconds ());
}

static void
handle_readlink (fuse_req_t req, fuse_ino_t id)
{
  char target[PATH_MAX + 1] = { 0 };
  struct stat st;
  int fd = ask_server (req, id, &st);

  if (fd < 0)
    return;
  if (readlinkat (fd, "", target, PATH_MAX) < 0)
    fuse_reply_err (req, errno);
  else
    fuse_reply_readlink (req, target);
  close (fd);
}

static void
handle_statfs (fuse_req_t req, fuse_ino_t id)
{
  struct statvfs usage;
  struct stat st;
  int fd = ask_server (req, FUSE_ROOT_ID, &st);

  if (fd < 0)
    return;
  if (fstatvfs (fd, &usage) != 0)
    fuse_reply_err (req, errno);
  else
    fuse_reply_statfs (req, &usage);
  close (fd);
}

/* Access control lists are the only extended attributes. They cost no round trip, as if they had come with
 * the file's other attributes. */
static void
handle_getxattr (fuse_req_t req, fuse_ino_t id, const char *name, size_t size)
{
  g_autofree char *path = NULL;
  g_autofree char *value = NULL;
  struct stat st;
  ssize_t length;
  int fd;

  if (!g_str_has_prefix (name, "system.posix_acl_")) {
    fuse_reply_err (req, EOPNOTSUPP);
    return;
  }
  if ((fd = share_node_locate (share_node_from_id (id), &st)) < 0) {
    fuse_reply_err (req, -fd);
    return;
  }

  path = g_strdup_printf ("/proc/self/fd/%d", fd);
  value = g_malloc (size);
  length = getxattr (path, name, value, size);
  if (length < 0)
    fuse_reply_err (req, errno == EOPNOTSUPP ? ENODATA : errno);
  else if (size == 0)
    fuse_reply_xattr (req, length);
  else
    fuse_reply_buf (req, value, length);
  close (fd);
}

static void
handle_open (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  ShareNode *node = share_node_from_id (id);
  struct stat st;
  int fd;

  share_counters[SHARE_OPENS]++;
  if ((fd = open_on_server (req, id, &st)) < 0)
    return;
  file->fh = share_node_hold (node, fd);
  file->keep_cache = !share_node_update_pages (node, &st);
  if (fuse_reply_open (req, file) != 0)
    share_node_release (node);
}

static void
handle_read (fuse_req_t req, fuse_ino_t id, size_t size, off_t offset, struct fuse_file_info *file)
{
  g_autofree char *buffer = g_malloc (size);
  int fd = (int)file->fh;
  ssize_t length = share_link_read (fuse_req_ctx (req)->pid, fd, buffer, size, offset);
  struct stat st;

  /* An NFS server knows of no open files, so it does not keep a removed one for its readers. */
  if (length >= 0 && fstat (fd, &st) == 0 && st.st_nlink == 0)
    length = -ESTALE;
  if (length < 0) {
    fuse_reply_err (req, (int)-length);
    return;
  }
  share_node_count_read (share_node_from_id (id), length);
  fuse_reply_buf (req, buffer, length);
}

static void
handle_release (fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
  share_node_release (share_node_from_id (id));
  fuse_reply_err (req, 0);
}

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
  if ((fd = open_on_server (req, id, &st)) < 0)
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
  struct fuse_entry_param entry = { .attr_timeout = cache_seconds (), .entry_timeout = cache_seconds () };
  bool is_dot = strcmp (name->d_name, ".") == 0 || strcmp (name->d_name, "..") == 0;

  if (is_dot || !share_settings[SHARE_LISTING_ATTRIBUTES]
      || share_node_find_child (share_node_from_id (directory), dirfd (stream), name->d_name, &entry) != 0)
    entry.attr = (struct stat){ .st_ino = name->d_ino, .st_mode = DTTOIF (name->d_type) };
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
      if ((result = round_trip (req)) != 0) {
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

struct fuse_session *
share_filesystem_new (void)
{
  static const struct fuse_lowlevel_ops handlers = {
    .init = handle_init,
    .lookup = handle_lookup,
    .getattr = handle_getattr,
    .readlink = handle_readlink,
    .statfs = handle_statfs,
    .getxattr = handle_getxattr,
    .open = handle_open,
    .read = handle_read,
    .release = handle_release,
    .opendir = handle_opendir,
    .readdirplus = handle_readdirplus,
    .releasedir = handle_releasedir,
  };
  char *options[] = { "slowshare", "-oro,default_permissions,subtype=slowshare", "-oallow_other" };
  /* An ordinary user may not ask for the last one. */
  struct fuse_args args = FUSE_ARGS_INIT (geteuid () == 0 ? 3 : 2, options);

  session = fuse_session_new (&args, &handlers, sizeof handlers, NULL);
  fuse_opt_free_args (&args);
  return session;
}
