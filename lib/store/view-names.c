/* A tensor's name as the name of a file. */
#include "lib/base/hash.h"
#include "lib/store/layout.h"
#include "lib/store/snapshot.h"

char *
stoker_view_file_name (const char *name, const char *suffix)
{
  GString *file = g_string_new (NULL);
  gboolean only_dots = !*suffix && !name[strspn (name, ".")];
  for (const char *at = name; *at; at++) {
    if (*at == '/' || *at == '%' || g_ascii_iscntrl (*at) || only_dots)
      g_string_append_printf (file, "%%%02X", *at);
    else
      g_string_append_c (file, *at);
  }
  if (file->len + strlen (suffix) > NAME_MAX) {
    gsize kept = STOKER_SHORTENED_NAME;
    while (kept && (file->str[kept] & 0xc0) == 0x80)
      kept--;
    g_string_append_printf (g_string_truncate (file, kept), "~%016" G_GINT64_MODIFIER "x",
                            stoker_hash (name, strlen (name), 0));
  }
  return g_string_free (g_string_append (file, suffix), FALSE);
}

char *
stoker_name_of_stem (const char *stem)
{
  g_autofree char *name = g_uri_unescape_string (stem, NULL);
  g_autofree char *again = name ? stoker_view_file_name (name, "_") : NULL;
  gboolean ours = again && strlen (again) == strlen (stem) + 1 && g_str_has_prefix (again, stem);
  return ours ? g_steal_pointer (&name) : g_strdup (stem);
}
