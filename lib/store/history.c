#include "lib/store/history.h"

static int
compare_numbers (const void *a, const void *b)
{
  guint64 one = *(const guint64 *)a, other = *(const guint64 *)b;
  return (one > other) - (one < other);
}

char *
stoker_drop_path (const StokerDrop *drop)
{
  return g_strdup_printf ("manifests/dropped-%" G_GUINT64_FORMAT "-%" G_GUINT64_FORMAT, drop->generation,
                          drop->time_seconds);
}

/* Returns what follows a number that has no leading zero, or NULL. */
static const char *
take_number (const char *text, guint64 *number)
{
  char *end = NULL;
  *number = *text >= '1' && *text <= '9' ? g_ascii_strtoull (text, &end, 10) : 0;
  return *number <= STOKER_MAX_GENERATION ? end : NULL;
}

static void
add_name (StokerHistory *history, const char *name)
{
  StokerDrop drop;
  gboolean is_drop = g_str_has_prefix (name, "dropped-");
  const char *rest = take_number (is_drop ? name + strlen ("dropped-") : name, &drop.generation);
  if (rest && !is_drop && g_str_equal (rest, ".json")) {
    g_array_append_val (history->stored, drop.generation);
    history->newest = MAX (history->newest, drop.generation);
  } else if (rest && is_drop && *rest == '-' && !g_strcmp0 (take_number (rest + 1, &drop.time_seconds), "")) {
    g_array_append_val (history->drops, drop);
    history->dropped = MAX (history->dropped, drop.generation);
  }
}

StokerHistory *
stoker_history_read (StokerIo *io, GError **error)
{
  g_autoptr (StokerHistory) history = g_new0 (StokerHistory, 1);
  history->names = g_ptr_array_new_with_free_func (g_free);
  history->stored = g_array_new (FALSE, FALSE, sizeof (guint64));
  history->drops = g_array_new (FALSE, FALSE, sizeof (StokerDrop));
  int result = io->ops->list (io, "manifests", history->names);
  if (result != -ENOENT && !stoker_io_check (io, result, "manifests", "cannot list", error))
    return NULL;

  for (guint i = 0; i < history->names->len; i++)
    add_name (history, history->names->pdata[i]);
  g_array_sort (history->stored, compare_numbers);
  /* The newest stays whatever a marker says, or a store that lost a manifest would lose all its files. */
  while (history->first_kept + 1 < history->stored->len
         && g_array_index (history->stored, guint64, history->first_kept) <= history->dropped)
    history->first_kept++;
  return g_steal_pointer (&history);
}

void
stoker_history_free (StokerHistory *history)
{
  g_ptr_array_unref (history->names);
  g_array_unref (history->stored);
  g_array_unref (history->drops);
  g_free (history);
}
