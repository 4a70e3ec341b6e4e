/* The kernel forgets an ACL whenever it refreshes a file's attributes, so the answers are remembered here.
 * A tree has few distinct ACLs. Each gets a number, and a grant says that a version has that number. */
#include "cache/model/racy.h"
#include "daemon/fuse/ops.h"
#include "daemon/vfs/change.h"

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>

#define MOST_ACLS 256 /* any other is asked for each time */

typedef struct {
  StokerRequest request;
  gsize room;
} Question;

static pthread_mutex_t lock;     /* innermost; guards additions */
static GBytes *known[MOST_ACLS]; /* never freed; the first is NULL, for a file without one */
static atomic_uint known_count = 1;

static gboolean
recall (const StokerGrants *grants, guint64 token, GBytes **acl)
{
  for (guint number = 0; number < known_count; number++) {
    if (stoker_grants_has (grants, token + number)) {
      *acl = known[number];
      return TRUE;
    }
  }
  return FALSE;
}

static void
remember (StokerGrants *grants, guint64 token, GBytes *acl)
{
  STOKER_LOCK_GUARD (&lock);
  guint number = acl ? 1 : 0;
  while (acl && number < known_count && !g_bytes_equal (known[number], acl))
    number++;
  if (number == MOST_ACLS)
    return;
  if (number == known_count) {
    known[number] = g_bytes_new (g_bytes_get_data (acl, NULL), g_bytes_get_size (acl));
    known_count++;
  }
  stoker_grants_add (grants, token + number);
}

/* As chmod would, since one may be waiting for the flush. */
static void
impose_mode (struct posix_acl_xattr_entry *entries, gsize count, mode_t mode)
{
  gboolean has_mask = FALSE;
  for (gsize i = 0; i < count; i++)
    has_mask |= GUINT16_FROM_LE (entries[i].e_tag) == ACL_MASK;
  for (gsize i = 0; i < count; i++) {
    guint tag = GUINT16_FROM_LE (entries[i].e_tag);
    guint shift = tag == ACL_USER_OBJ ? 6 : tag == ACL_OTHER ? 0 : 3;
    if (shift != 3 || tag == (has_mask ? ACL_MASK : ACL_GROUP_OBJ))
      entries[i].e_perm = GUINT16_TO_LE (mode >> shift & S_IRWXO);
  }
}

static int
reply (Question *question, GBytes *acl, mode_t mode)
{
  const gsize header = sizeof (struct posix_acl_xattr_header);
  gsize size = acl ? g_bytes_get_size (acl) : 0;
  if (size <= header)
    return -ENODATA;
  if (question->room && size > question->room)
    return -ERANGE;
  g_autofree char *bytes = g_memdup2 (g_bytes_get_data (acl, NULL), size);
  impose_mode ((void *)(bytes + header), (size - header) / sizeof (struct posix_acl_xattr_entry), mode);
  if (question->room)
    stoker_request_reply_data (&question->request, bytes, size);
  else
    STOKER_REPLY (stoker_request_claim (&question->request), xattr, size);
  return 0;
}

static int
ask_source (Question *question, const StokerCall *call, const StokerAttr *attr)
{
  StokerCache *cache = question->request.vfs->cache;
  g_autofree char *path = stoker_nodes_path (question->request.vfs->nodes, question->request.node);
  if (!path)
    return -ESTALE;
  guint64 token =
      stoker_grants_token (stoker_cache_grants (cache), NULL, path, stoker_attr_own_content (attr));
  GBytes *recalled = NULL;
  if (recall (stoker_cache_grants (cache), token, &recalled))
    return reply (question, recalled, attr->mode);

  g_autoptr (GBytes) acl = NULL;
  gboolean is_settled = stoker_racy_for (attr) == 0;
  int result = call ? stoker_source_read_acl (stoker_cache_source (cache), call, path, attr, &acl) : -EAGAIN;
  if (result == 0 && is_settled)
    remember (stoker_cache_grants (cache), token, acl);
  return result < 0 ? result : reply (question, acl, attr->mode);
}

/* For a file that is being written, or is not flushed yet. */
static int
ask_provider (Question *question, const StokerCall *call, mode_t mode)
{
  StokerChangeRequest asked = { .request = question->request,
                                .verb = STOKER_VERB_GET_XATTR,
                                .name = STOKER_ACCESS_ACL };
  int result = stoker_change_offer (&asked, call);
  g_autoptr (GBytes) acl = asked.bytes;
  if (result == STOKER_PASS || result == -EOPNOTSUPP)
    return -ENODATA;
  return result < 0 ? result : reply (question, acl, mode);
}

/* An ACL gives no more than the group's bits. What it takes away from a file is found at the open. */
static gboolean
acl_could_matter (mode_t mode)
{
  return S_ISDIR (mode) || (mode >> 3 & ~mode & S_IRWXO) != 0;
}

static int
attempt_acl (StokerRequest *request, const StokerCall *call)
{
  StokerFound found;
  int result = stoker_describe (request->vfs, call, request->node, 0, &found);
  if (result < 0 || !acl_could_matter (found.attr.mode))
    return result < 0 ? result : -ENODATA;
  return stoker_layer_of (request->vfs, request->node) == STOKER_LAYER_SOURCE
             ? ask_source ((Question *)request, call, &found.attr)
             : ask_provider ((Question *)request, call, found.attr.mode);
}

void
stoker_op_get_acl (fuse_req_t req, size_t room)
{
  Question question = { stoker_request_begin (req), room };
  stoker_request_run (&question.request, sizeof question, attempt_acl, stoker_pool (STOKER_POOL_NAMES));
}
