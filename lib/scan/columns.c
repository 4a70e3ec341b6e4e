#include "lib/scan/columns.h"

#include "lib/base/text.h"

#define LONGEST_COMPARED_NAME 256

int
stoker_column_find (const StokerColumn *columns, guint count, const char *name)
{
  for (guint i = 0; i < count; i++)
    if (g_str_equal (columns[i].name, name))
      return (int)i;
  return -1;
}

char *
stoker_column_describe_unknown (const StokerColumn *columns, guint count, const char *name)
{
  g_autofree char *start = g_strndup (name, LONGEST_COMPARED_NAME);
  const char *nearest = NULL;
  guint least = G_MAXUINT;
  for (guint i = 0; i < count; i++) {
    guint distance = stoker_text_distance (start, columns[i].name);
    if (distance < least) {
      least = distance;
      nearest = columns[i].name;
    }
  }
  return nearest ? g_strdup_printf ("unknown column '%s'; the nearest is '%s'", start, nearest)
                 : g_strdup_printf ("unknown column '%s'", start);
}
