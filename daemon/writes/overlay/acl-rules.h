/* What ACLs hand down and allow, worked out from their xattrs. No I/O. */
#pragma once

#include "cache/model/attr.h"
#include "cache/model/creds.h"

#include <unistd.h>

/* The permission bits that a POSIX ACL stands for, and that a default one leaves to a new file. */
mode_t stoker_acl_mode (GBytes *acl);
/* As after a chmod. With no @acl, one that says no more than @mode. */
GBytes *stoker_acl_with_mode (GBytes *acl, mode_t mode);
/* Decides as the kernel would a file with @attr's owner and mode, and @acl, which may be NULL. @mask is
 * access(2)'s. */
gboolean stoker_acl_permits (GBytes *acl, const StokerAttr *attr, const StokerCreds *creds, int mask);
/* Does a directory's NFSv4 ACL hand anything down? */
gboolean stoker_nfs4_acl_is_inherited (const void *xdr, gsize size);

gboolean stoker_is_in_group (const StokerCreds *creds, gid_t gid);

static inline uid_t
stoker_uid_of (const StokerCreds *creds)
{
  return creds ? creds->uid : geteuid ();
}
