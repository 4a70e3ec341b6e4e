#include "lib/base/text.h"
#include "lib/scan/scan.h"
#include "tools/cli/cli.h"

#include <math.h>

#define PROGRESS_INTERVAL (100 * STOKER_MS)

/* As typed. Each is NULL unless it was given. */
typedef struct {
  char *where, *weights, *memory, *subsample, *seed, *chunk_rows, *rank, *world, *split, *generation;
  GStrv columns;
  gboolean bootstrap, json;
} Flags;

static void
clear_flags (Flags *flags)
{
  char *texts[] = { flags->where,      flags->weights, flags->memory, flags->subsample, flags->seed,
                    flags->chunk_rows, flags->rank,    flags->world,  flags->split,     flags->generation };
  for (gsize i = 0; i < G_N_ELEMENTS (texts); i++)
    g_free (texts[i]);
  g_strfreev (flags->columns);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Flags, clear_flags)

/* Texts are taken as file names, which GLib does not convert from the locale. */
static GStrv
parse_flags (char **words, Flags *flags)
{
  const GOptionEntry entries[] = {
    { "where", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->where },
    { "weights", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->weights },
    { "memory", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->memory },
    { "subsample", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->subsample },
    { "seed", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->seed },
    { "chunk-rows", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->chunk_rows },
    { "rank", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->rank },
    { "world", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->world },
    { "split", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->split },
    { "generation", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags->generation },
    { "column", .arg = G_OPTION_ARG_FILENAME_ARRAY, .arg_data = &flags->columns },
    { "bootstrap", .arg = G_OPTION_ARG_NONE, .arg_data = &flags->bootstrap },
    { "json", .arg = G_OPTION_ARG_NONE, .arg_data = &flags->json },
    { 0 },
  };
  return stoker_cli_parse ("scan", words, entries);
}

static gboolean
parse_whole (const char *flag, char *text, guint64 least, guint64 most, guint64 *number, GError **error)
{
  return !text || g_ascii_string_to_unsigned (g_strstrip (text), 10, least, most, number, NULL)
         || stoker_fail (error, STOKER_ERROR_USAGE, flag,
                         "'%s' is not a whole number from %" G_GUINT64_FORMAT " to %" G_GUINT64_FORMAT, text,
                         least, most);
}

static gboolean
parse_share (char *text, double *share, GError **error)
{
  if (!text)
    return TRUE;
  char *end = NULL;
  double number = g_ascii_strtod (g_strstrip (text), &end);
  gboolean is_percentage = g_str_equal (end + strspn (end, " "), "%");
  if (end == text || (*end && !is_percentage))
    return stoker_fail (error, STOKER_ERROR_USAGE, "--subsample", "'%s' is not a share such as 0.1 or 10%%",
                        text);
  *share = is_percentage ? number / 100 : number;
  return TRUE;
}

static gboolean
parse_split (const char *text, StokerSplit *split, GError **error)
{
  static const char *const names[] = { "contiguous", "files", "interleaved" };
  for (gsize i = 0; text && i < G_N_ELEMENTS (names); i++)
    if (g_ascii_strcasecmp (text, names[i]) == 0) {
      *split = (StokerSplit)i;
      return TRUE;
    }
  return !text
         || stoker_fail (error, STOKER_ERROR_USAGE, "--split", "'%s' is not contiguous, files or interleaved",
                         text);
}

static StokerScan *
plan (const char *path, Flags *flags, GError **error)
{
  static const char *const no_columns[] = { NULL };
  StokerScanOptions options = STOKER_SCAN_OPTIONS_INIT;
  guint64 generation = 0, rank = 0, world = 1;
  if (!parse_share (flags->subsample, &options.subsample, error)
      || !parse_split (flags->split, &options.split, error)
      || !parse_whole ("--seed", flags->seed, 0, G_MAXUINT64, &options.seed, error)
      || !parse_whole ("--chunk-rows", flags->chunk_rows, 1, G_MAXINT64, &options.chunk_rows, error)
      || !parse_whole ("--generation", flags->generation, 1, G_MAXINT64, &generation, error)
      || !parse_whole ("--world", flags->world, 1, G_MAXUINT32, &world, error)
      || !parse_whole ("--rank", flags->rank, 0, world - 1, &rank, error))
    return NULL;
  options.rank = rank;
  options.world = world;
  options.where = flags->where;
  options.weights = flags->weights;
  options.memory = flags->memory;
  options.bootstrap = flags->bootstrap;
  options.columns = (const char *const *)flags->columns;
  if (!options.columns && (options.where || options.weights))
    options.columns = no_columns;

  g_autoptr (StokerStore) store = stoker_store_open (path, 0, error);
  g_autoptr (StokerSnapshot) snapshot = store ? stoker_snapshot_open (store, generation, error) : NULL;
  return snapshot ? stoker_scan_new (snapshot, &options, error) : NULL;
}

static void
draw_progress (guint64 done, guint64 total, void *data)
{
  gint64 *drawn = data;
  if (stoker_now () - *drawn < PROGRESS_INTERVAL)
    return;
  *drawn = stoker_now ();
  stoker_cli_draw_progress (done, total);
}

/* JSON has no infinity and no NaN. */
static void
print_json (const StokerScan *scan, StokerScanTotals totals)
{
  g_autoptr (json_t) report = json_pack (
      "{sI so sI sI sI sI}", "rows", (json_int_t)totals.rows, "sum_weights",
      isfinite (totals.sum_weights) ? json_real (totals.sum_weights) : json_null (), "chunk_rows",
      (json_int_t)scan->chunk_rows, "budget_bytes", (json_int_t)scan->budget_bytes, "table_rows",
      (json_int_t)scan->table_rows, "generation", (json_int_t)stoker_snapshot_generation (scan->snapshot));
  json_dumpf (report, stdout, JSON_REAL_PRECISION (17));
  putchar ('\n');
}

static void
print_text (const StokerScan *scan, StokerScanTotals totals)
{
  g_autofree char *budget = stoker_size_format (scan->budget_bytes);
  printf ("rows            %" G_GUINT64_FORMAT " of %" G_GUINT64_FORMAT "\n", totals.rows, scan->table_rows);
  printf ("sum of weights  %.15g\n", totals.sum_weights);
  printf ("chunks          %" G_GUINT64_FORMAT " rows, in a budget of %s\n", scan->chunk_rows, budget);
}

static int
run_scan (char **words)
{
  g_auto (Flags) flags = { 0 };
  g_auto (GStrv) operands = parse_flags (words, &flags);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) != 1)
    return stoker_cli_usage_error ("scan", *operands ? "takes one STORE; put the condition in quotes"
                                                     : "needs a STORE");

  g_autoptr (GError) error = NULL;
  g_autoptr (StokerScan) scan = plan (operands[0], &flags, &error);
  if (!scan)
    return stoker_cli_report (error);
  StokerScanTotals totals = { 0 };
  gint64 drawn = stoker_now ();
  gboolean has_counted = stoker_scan_count (scan, TRUE, draw_progress, &drawn, &totals, &error);
  stoker_cli_clear_progress ();
  if (!has_counted)
    return stoker_cli_report (error);
  (flags.json ? print_json : print_text) (scan, totals);
  return 0;
}

const StokerCliCommand stoker_cli_scan_commands[] = {
  { "scan", run_scan, "STORE [OPTIONS] [--json]", "Count a table's rows and sum their weights",
    "  --where EXPR     keep the rows that meet a condition, such as 'x > 0 and label in (1, 2)'\n"
    "  --subsample F    keep each row with this chance\n"
    "  --bootstrap      multiply each weight by a Poisson(1) count\n"
    "  --seed N         of those two; default: 0\n"
    "  --weights NAME   the column of weights; default: each row counts 1\n"
    "  --memory SIZE    bytes, a percentage, or auto (the default)\n"
    "  --chunk-rows N   rows to read at once; default: from the budget\n"
    "  --column NAME    read this column too; with no --column, --where or --weights, all are read\n"
    "  --world N        divide the rows among N ranks\n"
    "  --rank N         scan this rank's rows, counted from 0\n"
    "  --split KIND     contiguous (the default), files or interleaved\n"
    "  --generation N   default: the newest\n" },
  { 0 },
};
