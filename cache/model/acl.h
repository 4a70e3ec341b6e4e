/* Access control lists, as the xattrs that hold them. */
#pragma once

#include <glib.h>

#define STOKER_NFS4_ACL "system.nfs4_acl"

/* Is @name that of an xattr with a POSIX or NFSv4 ACL? */
gboolean stoker_is_acl_xattr (const char *name);

/* On NFSv4 every file has an ACL. Returns NULL for one that says no more than the mode bits do. Otherwise
 * returns the POSIX ACL that comes closest, and refuses nothing that this one allows; its entries for the
 * owner, the mask and others are left for the mode to fill in. Looks up the names of users and groups. */
GBytes *stoker_acl_from_nfs4 (const void *xdr, gsize size);
