/* Names, attributes and links. */
#include "daemon/fuse/ops.h"
#include "daemon/reads/environments.h"
#include "daemon/reads/openers.h"
#include "daemon/reads/reads.h"
#include "daemon/reads/recheck.h"
#include "daemon/vfs/change.h"
#include "daemon/writes/joined/joined.h"
#include "daemon/writes/writes.h"

#define LONGEST_TIMEOUT (86400 * STOKER_SECOND)
#define HARD_LINK_TIMEOUT (60 * STOKER_SECOND) /* its node may forget the name, and then cannot revoke it */

static double
seconds (gint64 microseconds)
{
  return (double)MIN (microseconds, LONGEST_TIMEOUT) / STOKER_SECOND;
}

struct fuse_entry_param
stoker_entry_param (StokerVfs *vfs, guint64 node, const StokerFound *found)
{
  gboolean is_hard_link = !S_ISDIR (found->attr.mode) && found->attr.nlink > 1;
  gint64 longest = stoker_freshness_longest_age (stoker_cache_freshness (vfs->cache));
  struct fuse_entry_param entry = {
    .ino = node,
    .entry_timeout =
        seconds (MIN (found->name_left, is_hard_link ? MIN (HARD_LINK_TIMEOUT, longest) : longest)),
    .attr_timeout = seconds (MIN (found->attr_left, longest)),
  };
  if (stoker_openers_may_have_early (stoker_openers_of (vfs), node))
    entry.entry_timeout = 0;
  if (stoker_joined_is_claimed (vfs, node))
    entry.entry_timeout = entry.attr_timeout = 0;
  stoker_attr_to_stat (&found->attr, &entry.attr);
  guint64 number = stoker_nodes_number (vfs->nodes, node);
  entry.attr.st_ino = number ? number : entry.attr.st_ino;
  stoker_writes_show (vfs, node, &found->attr, &entry.attr);
  return entry;
}

typedef struct {
  StokerRequest request;
  char name[NAME_MAX + 1];
} Lookup;

static int
attempt_lookup (StokerRequest *request, const StokerCall *call)
{
  StokerFound found;
  guint64 node = 0;
  StokerVfs *vfs = request->vfs;
  int result = stoker_lookup_for_kernel (request, call, ((Lookup *)request)->name, &found, &node);
  gint64 absence_life =
      result == -ENOENT ? stoker_lookup_absence_life (request, ((Lookup *)request)->name) : 0;
  if (absence_life)
    stoker_reply_entry (stoker_request_claim (request),
                        &(struct fuse_entry_param){ .entry_timeout = seconds (absence_life) });
  if (result < 0)
    return absence_life ? 0 : result;

  struct fuse_entry_param entry = stoker_entry_param (vfs, node, &found);
  if (!stoker_reply_entry (stoker_request_claim (request), &entry))
    stoker_nodes_forget (request->vfs->nodes, node, 1);
  return 0;
}

static void
on_lookup (fuse_req_t req, fuse_ino_t parent, const char *name)
{
  Lookup lookup = { .request = stoker_request_begin (req) };
  lookup.request.name_offset = offsetof (Lookup, name);
  if (g_strlcpy (lookup.name, name, sizeof lookup.name) > NAME_MAX)
    stoker_request_finish (&lookup.request, -ENAMETOOLONG);
  else
    stoker_request_run (&lookup.request, sizeof lookup, attempt_lookup, stoker_pool (STOKER_POOL_NAMES));
}

static void
on_forget (fuse_req_t req, fuse_ino_t node, uint64_t lookups)
{
  stoker_nodes_forget (stoker_request_count (req)->nodes, node, lookups);
  fuse_reply_none (req);
}

static void
on_forget_multi (fuse_req_t req, size_t count, struct fuse_forget_data *forgets)
{
  StokerVfs *vfs = stoker_request_count (req);
  for (size_t i = 0; i < count; i++)
    stoker_nodes_forget (vfs->nodes, forgets[i].ino, forgets[i].nlookup);
  fuse_reply_none (req);
}

static void
run_plain (fuse_req_t req, StokerAttempt attempt)
{
  StokerRequest request = stoker_request_begin (req);
  stoker_request_run (&request, sizeof request, attempt, stoker_pool (STOKER_POOL_NAMES));
}

static int
attempt_getattr (StokerRequest *request, const StokerCall *call)
{
  StokerFound found;
  int result = stoker_admit (request, call, FALSE);
  if (result == 0)
    result = stoker_describe (request->vfs, call, request->node, 0, &found);
  if (result == 0 && stoker_request_unpark (request)) {
    struct fuse_entry_param entry = stoker_entry_param (request->vfs, request->node, &found);
    STOKER_REPLY (stoker_request_claim (request), attr, &entry.attr, entry.attr_timeout);
  }
  return result;
}

/* The kernel asks before a read. Where opens are not seen, a file that has lost its name is still read as far
 * as it is cached, and for that its size will do. */
static int
attempt_getattr_to_read (StokerRequest *request, const StokerCall *call)
{
  StokerNode node;
  int result = attempt_getattr (request, call);
  if (result != -ESTALE || !stoker_nodes_get (request->vfs->nodes, request->node, &node) || node.layer
      || !S_ISREG (node.type))
    return result;
  STOKER_REPLY (stoker_request_claim (request), attr,
                &(struct stat){ .st_mode = S_IFREG, .st_size = (off_t)node.content.size }, 0);
  return 0;
}

static void
on_getattr (fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
  gboolean is_unseen_open = info && ((StokerVfs *)fuse_req_userdata (req))->skips_opens;
  run_plain (req, is_unseen_open ? attempt_getattr_to_read : attempt_getattr);
}

static int
attempt_readlink (StokerRequest *request, const StokerCall *call)
{
  StokerChangeRequest asked = { .request = *request, .verb = STOKER_VERB_READLINK };
  int overlaid = stoker_change_offer (&asked, call);
  if (overlaid != STOKER_PASS) {
    g_autoptr (GBytes) bytes = asked.bytes;
    if (overlaid == 0)
      STOKER_REPLY (stoker_request_claim (request), readlink, g_bytes_get_data (bytes, NULL));
    return overlaid;
  }

  g_autofree char *target = NULL;
  int result = stoker_read_link (request, call, &target);
  if (result == -ESTALE && call) /* that uses up the one retry of an open that came this way */
    stoker_openers_note_stale (stoker_openers_of (request->vfs), request->caller, 0);
  if (result == 0)
    STOKER_REPLY (stoker_request_claim (request), readlink, target);
  return result;
}

static void
on_readlink (fuse_req_t req, fuse_ino_t node)
{
  run_plain (req, attempt_readlink);
}

typedef struct {
  StokerRequest request;
  int mask;
} Access;

/* An ACL cannot take rights from the owner, and rarely takes those that everybody has. */
static gboolean
mode_allows (const StokerAttr *attr, int mask)
{
  if (attr->uid == geteuid ())
    return (attr->mode >> 6 & mask) == mask;
  return (attr->mode >> 3 & attr->mode & mask) == mask;
}

/* Only the daemon's own user sends this: with --allow-other the kernel decides. */
static int
attempt_access (StokerRequest *request, const StokerCall *call)
{
  int mask = ((Access *)request)->mask;
  StokerFound found;
  g_autofree char *path = NULL;
  int result = stoker_change_offer (
      &(StokerChangeRequest){ .request = *request, .verb = STOKER_VERB_ACCESS, .flags = mask }, call);
  if (mask ? result != STOKER_PASS : !stoker_environment_has_node (request->vfs, request->node))
    return mask ? result : 0;
  result = stoker_recheck_locate (request->vfs, call, request->node, 0, FALSE, 0, &found, &path);
  /* The mode does not tell of a source that is mounted read-only. */
  if (result < 0 || (!(mask & W_OK) && mode_allows (&found.attr, mask)))
    return result;
  return call ? stoker_source_access (stoker_cache_source (request->vfs->cache), call, path, mask) : -EAGAIN;
}

static void
on_access (fuse_req_t req, fuse_ino_t node, int mask)
{
  Access access = { stoker_request_begin (req), mask };
  stoker_request_run (&access.request, sizeof access, attempt_access, stoker_pool (STOKER_POOL_NAMES));
}

static int
attempt_statfs (StokerRequest *request, const StokerCall *call)
{
  struct statvfs space;
  int result =
      call ? stoker_source_statfs (stoker_cache_source (request->vfs->cache), call, &space) : -EAGAIN;
  if (result == 0)
    STOKER_REPLY (stoker_request_claim (request), statfs, &space);
  return result;
}

static void
on_statfs (fuse_req_t req, fuse_ino_t node)
{
  run_plain (req, attempt_statfs);
}

void
stoker_ops_add_names (struct fuse_lowlevel_ops *ops)
{
  ops->lookup = on_lookup;
  ops->forget = on_forget;
  ops->forget_multi = on_forget_multi;
  ops->getattr = on_getattr;
  ops->readlink = on_readlink;
  ops->access = on_access;
  ops->statfs = on_statfs;
}
