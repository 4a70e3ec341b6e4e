/* stoker partition */
#include "lib/graph/partition.h"
#include "tools/cli/cli.h"

#include <fcntl.h>
#include <malloc.h>

#define COMMAND "partition"

typedef struct {
  char *parts, *seed, *nodes, *memory, *edge_shape, *columns, *type_order;
  GStrv assignments;
  gboolean recursive, json;
} Flags;

static void
flags_clear (Flags *flags)
{
  char *texts[] = { flags->parts,      flags->seed,    flags->nodes,     flags->memory,
                    flags->edge_shape, flags->columns, flags->type_order };
  for (gsize i = 0; i < G_N_ELEMENTS (texts); i++)
    g_free (texts[i]);
  g_strfreev (flags->assignments);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Flags, flags_clear)

/* Gives -1 for a flag that is absent. */
static gboolean
parse_count (const char *flag, char *text, gint64 *count, GError **error)
{
  *count = -1;
  return !text || g_ascii_string_to_signed (g_strstrip (text), 10, 0, G_MAXINT64, count, NULL)
         || stoker_fail (error, STOKER_ERROR_USAGE, text, "%s must be a whole number, and not negative",
                         flag);
}

static gboolean
parse_edge_shape (const char *text, StokerEdgeShape *shape, GError **error)
{
  if (text && g_ascii_strcasecmp (text, "2xE") == 0)
    *shape = STOKER_EDGES_2_BY_E;
  else if (text && g_ascii_strcasecmp (text, "Ex2") == 0)
    *shape = STOKER_EDGES_E_BY_2;
  return !text || *shape || stoker_fail (error, STOKER_ERROR_USAGE, text, "--edge-shape is 2xE or Ex2");
}

static GStrv
split_list (const char *text)
{
  GStrv items = text ? g_strsplit (text, ",", -1) : NULL;
  for (char **item = items; item && *item; item++)
    g_strstrip (*item);
  return items;
}

static void
draw_progress (uint64_t done, uint64_t total, void *data)
{
  stoker_cli_draw_progress (done, total);
}

/* METIS prints remarks on small graphs, about a state that is mended afterwards. They must not get into the
 * report. */
static json_t *
partition_quietly (const char *input, const char *store, const StokerPartitionOptions *options,
                   GError **error)
{
  stoker_autofd int output = fcntl (STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
  stoker_autofd int nowhere = open ("/dev/null", O_WRONLY | O_CLOEXEC);
  gboolean diverted = output >= 0 && nowhere >= 0 && dup2 (nowhere, STDOUT_FILENO) >= 0;
  if (options->progress)
    fputs ("Reading and dividing the graph...", stderr); /* METIS tells nothing of its progress */
  json_t *report = stoker_partition (input, store, options, error);
  fflush (stdout);
  if (diverted)
    dup2 (output, STDOUT_FILENO);
  stoker_cli_clear_progress ();
  return report;
}

static json_int_t
integer_at (const json_t *object, const char *key)
{
  return json_integer_value (json_object_get (object, key));
}

static void
print_report (const json_t *report)
{
  const json_t *parts = json_object_get (report, "parts");
  printf ("%5s %12s %12s\n", "part", "nodes", "edges");
  for (gsize i = 0; i < json_array_size (parts); i++)
    printf ("%5zu %12lld %12lld\n", i, integer_at (json_array_get (parts, i), "nodes"),
            integer_at (json_array_get (parts, i), "edges"));
  json_int_t edges = integer_at (report, "edges");
  json_int_t cut = integer_at (report, "edge_cut");
  printf ("%5s %12lld %12lld\n\n", "all", integer_at (report, "nodes"), edges);
  printf ("balance   %.3f (the largest part's nodes over the mean)\n",
          json_real_value (json_object_get (report, "balance")));
  printf ("edge cut  %lld (%.1f%% of the edges)\n", cut, 100.0 * (double)cut / (double)MAX (edges, 1));
  if (integer_at (report, "unused_ids"))
    printf ("gaps      %lld ids have no edge and no attribute, and do not count as nodes\n",
            integer_at (report, "unused_ids"));
}

static int
partition (char **words)
{
  g_auto (Flags) flags = { 0 };
  const GOptionEntry entries[] = {
    { "parts", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags.parts },
    { "recursive", .arg = G_OPTION_ARG_NONE, .arg_data = &flags.recursive },
    { "seed", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags.seed },
    { "memory", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags.memory },
    { "assignment", .arg = G_OPTION_ARG_FILENAME_ARRAY, .arg_data = &flags.assignments },
    { "nodes", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags.nodes },
    { "columns", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags.columns },
    { "edge-shape", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags.edge_shape },
    { "type-order", .arg = G_OPTION_ARG_FILENAME, .arg_data = &flags.type_order },
    { "json", .arg = G_OPTION_ARG_NONE, .arg_data = &flags.json },
    { 0 },
  };
  g_auto (GStrv) operands = stoker_cli_parse (COMMAND, words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) != 2 || !flags.parts)
    return stoker_cli_usage_error (COMMAND, "needs an INPUT, a STORE and --parts");
  if (flags.assignments && (flags.recursive || flags.seed))
    return stoker_cli_usage_error (COMMAND,
                                   "--recursive and --seed are for METIS, which --assignment replaces");

  g_auto (GStrv) columns = split_list (flags.columns);
  g_auto (GStrv) type_order = split_list (flags.type_order);
  StokerPartitionOptions options = {
    .recursive = flags.recursive,
    .memory = flags.memory,
    .columns = (const char *const *)columns,
    .type_order = (const char *const *)type_order,
    .assignments = (const char *const *)flags.assignments,
    .progress = isatty (STDERR_FILENO) ? draw_progress : NULL,
  };
  /* METIS shrinks each level's large arrays after filling them. Left to itself, glibc soon takes those from
   * the heap, whose holes nearly double the peak. */
  mallopt (M_MMAP_THRESHOLD, STOKER_MIB);

  g_autoptr (GError) error = NULL;
  gboolean parsed = parse_count ("--parts", flags.parts, &options.parts, &error)
                    && parse_count ("--seed", flags.seed, &options.seed, &error)
                    && parse_count ("--nodes", flags.nodes, &options.nodes, &error)
                    && parse_edge_shape (flags.edge_shape, &options.edge_shape, &error);
  json_t *report = parsed ? partition_quietly (operands[0], operands[1], &options, &error) : NULL;
  if (!report)
    return stoker_cli_report (error);
  (flags.json ? stoker_cli_print_json : print_report) (report);
  json_decref (report);
  return 0;
}

const StokerCliCommand stoker_cli_graph_commands[] = {
  { COMMAND, partition, "INPUT STORE --parts N [OPTIONS]",
    "Divide a graph into parts that PyG's loaders read",
    "INPUT is a directory of .npy files, an .npz, a store, or a list of edges (- is standard input).\n\n"
    "  --parts N                 the number of parts\n"
    "  --recursive               bisect again and again, in place of METIS's k-way method\n"
    "  --seed N                  another seed for METIS; every run is repeatable\n"
    "  --memory SIZE             the most that features take at a time; default 256M\n"
    "  --assignment [TYPE=]FILE  each node's part, in place of METIS; once for each node type\n"
    "  --nodes N                 the number of nodes, where the last ones have no edge\n"
    "  --columns NAME,...        a text list's columns: source, target, attributes, and - to pass over\n"
    "  --edge-shape 2xE|Ex2      a row of sources and one of targets, or a row for each edge\n"
    "  --type-order TYPE,...     the order of node and edge types, which sets their global ids\n"
    "  --json\n" },
  { 0 },
};
