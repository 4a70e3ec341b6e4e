/* stoker import and stoker export. */
#include "lib/base/text.h"
#include "tools/cli/store/store.h"

static void
report (const StokerSnapshot *snapshot, gboolean as_json)
{
  gsize count = 0;
  guint64 bytes = 0, generation = stoker_snapshot_generation (snapshot);
  const StokerTensor *tensors = stoker_snapshot_tensors (snapshot, &count);
  for (gsize i = 0; i < count; i++)
    bytes += stoker_tensor_bytes (&tensors[i]);
  g_autofree char *size = stoker_size_format (bytes);
  g_autoptr (json_t) answer = json_pack ("{sIsIsI}", "generation", (json_int_t)generation, "tensors",
                                         (json_int_t)count, "bytes", (json_int_t)bytes);
  if (as_json)
    stoker_cli_print_json (answer);
  else
    printf ("generation %" G_GUINT64_FORMAT ": %zu tensor%s, %s\n", generation, count, count == 1 ? "" : "s",
            size);
}

int
stoker_cli_import (char **words)
{
  gboolean as_json = FALSE;
  const GOptionEntry entries[] = { { "json", .arg_data = &as_json }, { 0 } };
  g_auto (GStrv) inputs = stoker_cli_store_parse ("import", words, entries, 2, G_MAXUINT);
  if (!inputs)
    return STOKER_EXIT_USAGE;
  g_autofree char *path = g_steal_pointer (&inputs[g_strv_length (inputs) - 1]);

  g_autoptr (GError) error = NULL;
  g_autoptr (StokerStore) store = stoker_cli_store_open (path, STOKER_STORE_CREATE, &error);
  guint64 generation = store ? stoker_store_import (store, (const char *const *)inputs, &error) : 0;
  stoker_cli_clear_progress ();
  g_autoptr (StokerSnapshot) snapshot = generation ? stoker_snapshot_open (store, generation, &error) : NULL;
  if (!snapshot)
    return stoker_cli_report (error);
  report (snapshot, as_json);
  return 0;
}

static char *
choose_format (const char *given, const char *path)
{
  static const char *const extensions[] = { "safetensors", "pt", "pth", "npy", NULL };
  const char *dot = strrchr (path, '.');
  g_autofree char *format = g_ascii_strdown (given ? given + (*given == '.') : dot ? dot + 1 : "", -1);
  if (!given && !g_strv_contains (extensions, format))
    return NULL;
  return g_strdup (g_str_equal (format, "pth") ? "pt" : format);
}

int
stoker_cli_export (char **words)
{
  gboolean as_json = FALSE;
  g_autofree char *given = NULL, *number = NULL;
  const GOptionEntry entries[] = { { "format", .arg = G_OPTION_ARG_FILENAME, .arg_data = &given },
                                   { "generation", .arg = G_OPTION_ARG_FILENAME, .arg_data = &number },
                                   { "json", .arg_data = &as_json },
                                   { 0 } };
  g_auto (GStrv) paths = stoker_cli_store_parse ("export", words, entries, 2, 2);
  if (!paths)
    return STOKER_EXIT_USAGE;
  g_autofree char *format = choose_format (given, paths[1]);
  if (!format)
    return stoker_cli_usage_error ("export", "--format is missing");

  g_autoptr (GError) error = NULL;
  guint64 generation = 0;
  if (!stoker_cli_store_number ("--generation", number, &generation, &error))
    return stoker_cli_report (error);
  g_autoptr (StokerStore) store = stoker_cli_store_open (paths[0], 0, &error);
  g_autoptr (StokerSnapshot) snapshot = store ? stoker_snapshot_open (store, generation, &error) : NULL;
  gboolean exported =
      snapshot
      && stoker_store_export (store, stoker_snapshot_generation (snapshot), format, paths[1], &error);
  stoker_cli_clear_progress ();
  if (!exported)
    return stoker_cli_report (error);
  report (snapshot, as_json);
  return 0;
}
