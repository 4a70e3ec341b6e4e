#include "cache/model/acl.h"

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>

static void
append_word (GByteArray *xdr, guint32 word)
{
  word = GUINT32_TO_BE (word);
  g_byte_array_append (xdr, (const guint8 *)&word, sizeof word);
}

/* @text is as nfs4_getfacl prints it, with spaces between the entries. */
static GByteArray *
encode (const char *text)
{
  g_auto (GStrv) entries = g_strsplit (text, " ", -1);
  GByteArray *xdr = g_byte_array_new ();
  append_word (xdr, g_strv_length (entries));
  for (char **entry = entries; *entry; entry++) {
    g_auto (GStrv) fields = g_strsplit (*entry, ":", 4);
    append_word (xdr, *fields[0] == 'A' ? 0 : *fields[0] == 'D' ? 1 : 2);
    append_word (xdr, (strchr (fields[1], 'g') ? 0x40 : 0) | (strchr (fields[1], 'i') ? 0x8 : 0));
    append_word (xdr, (strchr (fields[3], 'r') ? 0x1 : 0) | (strchr (fields[3], 'w') ? 0x2 : 0)
                          | (strchr (fields[3], 'x') ? 0x20 : 0));
    append_word (xdr, strlen (fields[2]));
    g_byte_array_append (xdr, (const guint8 *)fields[2], strlen (fields[2]));
    g_byte_array_append (xdr, (const guint8 *)"\0\0\0", -xdr->len % 4);
  }
  return xdr;
}

/* The entries that the mode does not fill in. */
static char *
translate (const char *text)
{
  g_autoptr (GByteArray) xdr = encode (text);
  g_autoptr (GBytes) acl = stoker_acl_from_nfs4 (xdr->data, xdr->len);
  if (!acl)
    return NULL;
  GString *shown = g_string_new (NULL);
  struct posix_acl_xattr_entry entry;
  for (gsize at = sizeof (struct posix_acl_xattr_header); at < g_bytes_get_size (acl); at += sizeof entry) {
    memcpy (&entry, (const char *)g_bytes_get_data (acl, NULL) + at, sizeof entry);
    if (entry.e_tag == ACL_USER || entry.e_tag == ACL_GROUP)
      g_string_append_printf (shown, "%c%u=%u ", entry.e_tag == ACL_USER ? 'u' : 'g', entry.e_id,
                              entry.e_perm);
    else if (entry.e_tag == ACL_GROUP_OBJ)
      g_string_append_printf (shown, "g=%u ", entry.e_perm);
  }
  return g_strchomp (g_string_free (shown, FALSE));
}

static void
test_translation (void)
{
  static const char *const cases[][2] = {
    { "A::OWNER@:rwx A:g:GROUP@:rx A::EVERYONE@:rx", NULL },
    { "A::OWNER@:rwx A:fdi:7:rwx U::7:rwx", NULL },
    { "A::OWNER@:rwx D::7:rwx A::GROUP@:rx A::EVERYONE@:rx", "u7=0 g=5" },
    { "A::9:r A::7:r A::7:x A:g:5:rw", "u7=7 u9=6 g=0 g5=6" },
    { "A::GROUP@:r D:g:5:rwx A::EVERYONE@:rx", "g=5 g5=0" },
    { "A::EVERYONE@:r D::7:rwx", "u7=4 g=4" },
    { "D::root@example.org:r A::EVERYONE@:rx", "u0=1 g=5" },
    { "D::no-such-user@example.org:r A::EVERYONE@:rx", "g=5" },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (cases); i++) {
    g_autofree char *found = translate (cases[i][0]);
    g_assert_cmpstr (found, ==, cases[i][1]);
  }
}

static void
test_one_that_is_cut_short_counts (void)
{
  g_autoptr (GByteArray) xdr = encode ("A::OWNER@:rwx");
  for (gsize size = 5; size < xdr->len - 2; size++) {
    g_autofree void *copy = g_memdup2 (xdr->data, size);
    g_autoptr (GBytes) acl = stoker_acl_from_nfs4 (copy, size);
    g_assert_nonnull (acl);
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/acl/translation", test_translation);
  g_test_add_func ("/acl/cut-short", test_one_that_is_cut_short_counts);
  return g_test_run ();
}
