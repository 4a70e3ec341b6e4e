#include "daemon/writes/overlay/acl-rules.h"

#include "lib/base/base.h"

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>

typedef struct posix_acl_xattr_entry Entry;
typedef struct posix_acl_xattr_header Header;

static const Entry *
entries_of (GBytes *acl, gsize *count)
{
  gsize size = 0;
  const char *bytes = acl ? g_bytes_get_data (acl, &size) : NULL;
  *count = size > sizeof (Header) ? (size - sizeof (Header)) / sizeof (Entry) : 0;
  return *count ? (const void *)(bytes + sizeof (Header)) : NULL;
}

/* Where an entry's rights stand in the mode, or -1. */
static int
shift_of (const Entry *entries, gsize count, gsize index)
{
  guint tag = GUINT16_FROM_LE (entries[index].e_tag);
  for (gsize i = 0; tag == ACL_GROUP_OBJ && i < count; i++)
    if (GUINT16_FROM_LE (entries[i].e_tag) == ACL_MASK)
      return -1;
  return tag == ACL_USER_OBJ ? 6 : tag == ACL_GROUP_OBJ || tag == ACL_MASK ? 3 : tag == ACL_OTHER ? 0 : -1;
}

mode_t
stoker_acl_mode (GBytes *acl)
{
  gsize count = 0;
  const Entry *entries = entries_of (acl, &count);
  mode_t mode = 0;
  for (gsize i = 0; i < count; i++) {
    int shift = shift_of (entries, count, i);
    mode |= shift < 0 ? 0 : (GUINT16_FROM_LE (entries[i].e_perm) & S_IRWXO) << shift;
  }
  return mode;
}

static GBytes *
acl_of_tags (const guint16 *tags, gsize count)
{
  Header header = { GUINT32_TO_LE (POSIX_ACL_XATTR_VERSION) };
  GByteArray *bytes = g_byte_array_append (g_byte_array_new (), (const guint8 *)&header, sizeof header);
  for (gsize i = 0; i < count; i++) {
    Entry entry = { GUINT16_TO_LE (tags[i]), 0, GUINT32_TO_LE ((guint32)ACL_UNDEFINED_ID) };
    g_byte_array_append (bytes, (const guint8 *)&entry, sizeof entry);
  }
  return g_byte_array_free_to_bytes (bytes);
}

GBytes *
stoker_acl_with_mode (GBytes *acl, mode_t mode)
{
  g_autoptr (GBytes) from =
      acl ? g_bytes_ref (acl) : acl_of_tags ((const guint16[]){ ACL_USER_OBJ, ACL_GROUP_OBJ, ACL_OTHER }, 3);
  gsize count = 0, size = g_bytes_get_size (from);
  const Entry *entries = entries_of (from, &count);
  char *bytes = g_memdup2 (g_bytes_get_data (from, NULL), size);
  for (gsize i = 0; i < count; i++) {
    int shift = shift_of (entries, count, i);
    if (shift >= 0)
      ((Entry *)(void *)(bytes + sizeof (Header)))[i].e_perm = GUINT16_TO_LE (mode >> shift & S_IRWXO);
  }
  return g_bytes_new_take (bytes, size);
}

gboolean
stoker_is_in_group (const StokerCreds *creds, gid_t gid)
{
  for (guint i = 0; creds && i < creds->group_count; i++)
    if (creds->groups[i] == gid)
      return TRUE;
  return creds ? creds->gid == gid : getegid () == gid || group_member (gid);
}

gboolean
stoker_acl_permits (GBytes *acl, const StokerAttr *attr, const StokerCreds *creds, int mask)
{
  uid_t uid = stoker_uid_of (creds);
  if (uid == 0)
    return !(mask & X_OK) || S_ISDIR (attr->mode) || attr->mode & (S_IXUSR | S_IXGRP | S_IXOTH);
  if (uid == attr->uid)
    return (attr->mode >> 6 & mask) == mask;
  gsize count = 0;
  const Entry *entries = entries_of (acl, &count);
  gboolean by_group_bits = (attr->mode >> 3 & mask) == mask;
  gboolean is_in_a_group = stoker_is_in_group (creds, attr->gid), is_granted = is_in_a_group && !count;
  for (gsize i = 0; i < count; i++) {
    guint tag = GUINT16_FROM_LE (entries[i].e_tag);
    guint32 id = tag == ACL_GROUP_OBJ ? attr->gid : GUINT32_FROM_LE (entries[i].e_id);
    gboolean grants =
        shift_of (entries, count, i) >= 0 || (GUINT16_FROM_LE (entries[i].e_perm) & mask) == mask;
    if (tag == ACL_USER && id == uid)
      return grants && by_group_bits;
    if ((tag == ACL_GROUP_OBJ || tag == ACL_GROUP) && stoker_is_in_group (creds, id)) {
      is_in_a_group = TRUE;
      is_granted |= grants;
    }
  }
  return is_in_a_group ? is_granted && by_group_bits : (attr->mode & mask) == mask;
}

/* RFC 7530, section 6.2.1: a count, and then for each entry its type, flags, mask and name. */
gboolean
stoker_nfs4_acl_is_inherited (const void *xdr, gsize size)
{
  enum { FILE_INHERIT = 0x1, DIRECTORY_INHERIT = 0x2 };
  guint32 head[4];
  for (gsize at = sizeof (guint32); at + sizeof head <= size;) {
    memcpy (head, (const char *)xdr + at, sizeof head);
    if (GUINT32_FROM_BE (head[1]) & (FILE_INHERIT | DIRECTORY_INHERIT))
      return TRUE;
    at += sizeof head + stoker_round_up (GUINT32_FROM_BE (head[3]), sizeof (guint32));
  }
  return FALSE;
}
