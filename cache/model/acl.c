#include "cache/model/acl.h"

#include <grp.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <pwd.h>

/* RFC 7530, section 6.2.1. */
enum { ACE_ALLOW = 0, ACE_DENY = 1 };
enum { ACE_INHERIT_ONLY = 0x8, ACE_IS_GROUP = 0x40 };
enum { ACE_READ_DATA = 0x1, ACE_WRITE_DATA = 0x2, ACE_EXECUTE = 0x20 };

#define NO_ID ((guint32)ACL_UNDEFINED_ID)

typedef struct {
  guint16 tag; /* as in a POSIX ACL, with ACL_OTHER for EVERYONE@ */
  guint32 id;  /* NO_ID also for a name that this node does not know */
  guint16 rights;
  gboolean allows;
} Ace;

gboolean
stoker_is_acl_xattr (const char *name)
{
  return g_strv_contains (
      (const char *[]){ "system.posix_acl_access", "system.posix_acl_default", STOKER_NFS4_ACL, NULL }, name);
}

static guint32
id_of_name (const char *name, gboolean is_group)
{
  enum { ROOM = 256 * 1024 }; /* a group comes with all its members */
  g_autofree char *room = g_malloc (ROOM);
  struct passwd user, *found_user = NULL;
  struct group group, *found_group = NULL;
  if (is_group)
    getgrnam_r (name, &group, room, ROOM, &found_group);
  else
    getpwnam_r (name, &user, room, ROOM, &found_user);
  return found_group ? group.gr_gid : found_user ? user.pw_uid : NO_ID;
}

static void
identify (Ace *ace, char *who, gboolean is_group)
{
  guint64 number = 0;
  ace->id = NO_ID;
  ace->tag = g_str_equal (who, "OWNER@")      ? ACL_USER_OBJ
             : g_str_equal (who, "GROUP@")    ? ACL_GROUP_OBJ
             : g_str_equal (who, "EVERYONE@") ? ACL_OTHER
             : is_group                       ? ACL_GROUP
                                              : ACL_USER;
  if (ace->tag != ACL_USER && ace->tag != ACL_GROUP)
    return;
  ace->id = g_ascii_string_to_unsigned (who, 10, 0, NO_ID, &number, NULL) ? (guint32)number
                                                                          : id_of_name (who, is_group);
  if (ace->id == NO_ID)
    ace->id = id_of_name (g_strdelimit (who, "@", '\0'), is_group);
}

/* Those that bear on the file itself. FALSE if it is malformed. */
static gboolean
decode (const guint8 *xdr, gsize size, GArray *aces)
{
  struct {
    guint32 type, flags, mask, length;
  } head;
  for (gsize at = sizeof (guint32); at < size;) {
    if (size - at < sizeof head)
      return FALSE;
    memcpy (&head, xdr + at, sizeof head);
    guint32 type = GUINT32_FROM_BE (head.type), flags = GUINT32_FROM_BE (head.flags);
    guint32 mask = GUINT32_FROM_BE (head.mask), length = GUINT32_FROM_BE (head.length);
    at += sizeof head;
    if (length > size - at)
      return FALSE;
    g_autofree char *who = g_strndup ((const char *)xdr + at, length);
    at += (length + 3) & ~3U;
    if (type > ACE_DENY || flags & ACE_INHERIT_ONLY)
      continue;
    Ace ace = { .rights = (mask & ACE_READ_DATA ? ACL_READ : 0) | (mask & ACE_WRITE_DATA ? ACL_WRITE : 0)
                          | (mask & ACE_EXECUTE ? ACL_EXECUTE : 0),
                .allows = type == ACE_ALLOW };
    identify (&ace, who, (flags & ACE_IS_GROUP) != 0);
    g_array_append_val (aces, ace);
  }
  return TRUE;
}

/* The first entry that applies decides each right. Somebody who is named may also be in any group, or have a
 * name that is not known here, so what those are allowed counts. */
static guint16
rights_of (const GArray *aces, guint16 tag, guint32 id)
{
  guint16 allowed = 0, decided = 0;
  for (guint i = 0; i < aces->len; i++) {
    const Ace *ace = &g_array_index (aces, Ace, i);
    gboolean applies = ace->tag == ACL_OTHER || (ace->tag == tag && ace->id == id);
    gboolean is_unknown = ace->id == NO_ID && (ace->tag == ACL_USER || ace->tag == ACL_GROUP);
    gboolean may_apply =
        is_unknown || (tag == ACL_USER && (ace->tag == ACL_GROUP || ace->tag == ACL_GROUP_OBJ));
    if (ace->allows && (applies || may_apply))
      allowed |= ace->rights & ~decided;
    if (applies)
      decided |= ace->rights;
  }
  return allowed;
}

static int
compare_aces (const void *left, const void *right)
{
  const Ace *a = left, *b = right;
  return a->tag != b->tag ? a->tag - b->tag : a->id < b->id ? -1 : a->id > b->id;
}

static GBytes *
encode (const GArray *aces)
{
  static const Ace always[] = { { ACL_USER_OBJ, NO_ID, 0, FALSE },
                                { ACL_GROUP_OBJ, NO_ID, 0, FALSE },
                                { ACL_MASK, NO_ID, 0, FALSE },
                                { ACL_OTHER, NO_ID, 0, FALSE } };
  g_autoptr (GArray) sorted = g_array_new (FALSE, FALSE, sizeof (Ace));
  g_array_append_vals (sorted, always, G_N_ELEMENTS (always));
  for (guint i = 0; i < aces->len; i++)
    if (g_array_index (aces, Ace, i).id != NO_ID)
      g_array_append_val (sorted, g_array_index (aces, Ace, i));
  g_array_sort (sorted, compare_aces);

  struct posix_acl_xattr_header header = { GUINT32_TO_LE (POSIX_ACL_XATTR_VERSION) };
  GByteArray *bytes = g_byte_array_append (g_byte_array_new (), (const guint8 *)&header, sizeof header);
  for (guint i = 0; i < sorted->len; i++) {
    const Ace *ace = &g_array_index (sorted, Ace, i);
    if (i && compare_aces (ace - 1, ace) == 0)
      continue;
    struct posix_acl_xattr_entry entry = { GUINT16_TO_LE (ace->tag),
                                           GUINT16_TO_LE (rights_of (aces, ace->tag, ace->id)),
                                           GUINT32_TO_LE (ace->id) };
    g_byte_array_append (bytes, (const guint8 *)&entry, sizeof entry);
  }
  return g_byte_array_free_to_bytes (bytes);
}

GBytes *
stoker_acl_from_nfs4 (const void *xdr, gsize size)
{
  g_autoptr (GArray) aces = g_array_new (FALSE, FALSE, sizeof (Ace));
  gboolean says_more = !decode (xdr, size, aces);
  for (guint i = 0; i < aces->len; i++)
    says_more |=
        g_array_index (aces, Ace, i).tag == ACL_USER || g_array_index (aces, Ace, i).tag == ACL_GROUP;
  return says_more ? encode (aces) : NULL;
}
