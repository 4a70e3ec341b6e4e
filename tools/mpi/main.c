/* stoker-mpi: arguments, and the start and end of MPI. */
#include "tools/mpi/node.h"

#define DEFAULT_TIMEOUT (60 * STOKER_SECOND)
#define SHORTEST_TIMEOUT STOKER_SECOND

typedef struct {
  const char *name;
  gboolean (*run) (StokerRank *rank, GError **error);
  const char *synopsis; /* a command takes the flags that stand here */
  const char *summary;
  guint least_operands, most_operands;
  gboolean shares; /* which calls MPI from a second thread */
  /* If set, it runs before MPI starts, and all words but the command's own flags are its operands. */
  gboolean (*prepare) (StokerRank *rank, GError **error);
} Command;

static const Command commands[] = {
  { "run", stoker_rank_run,
    "SOURCE [MOUNTPOINT | --in-place] [OPTIONS] [--writers N] [--bandwidth SIZE] [--marker NAME]... "
    "[--timeout DURATION] [--json] -- COMMAND...",
    "Mount on each node with the OPTIONS of `stoker run`, join the mounts, run COMMAND, flush and unmount",
    .most_operands = G_MAXUINT, .shares = TRUE, .prepare = stoker_rank_prepare_run },
  { "flush", stoker_rank_flush,
    "MOUNTPOINT [--writers N] [--bandwidth SIZE] [--follow] [--marker NAME]... [--timeout DURATION] [--json]",
    "Bring what the nodes have written to the share, in turns and in the cluster's order",
    .least_operands = 1, .most_operands = 1 },
  { "share", stoker_rank_share, "MOUNTPOINT [--writers N] [--marker NAME]... [--timeout DURATION] [--json]",
    "Join the nodes' mounts into one cache, until SIGTERM or SIGUSR1", .least_operands = 1,
    .most_operands = 1, .shares = TRUE },
  { "warm", stoker_rank_warm, "PATH... [--readers N] [--shard] [--pin] [--timeout DURATION] [--json]",
    "Fill every node's cache, with one read of each byte from the share", .least_operands = 1,
    .most_operands = G_MAXUINT, .shares = TRUE },
  { "import", stoker_rank_import,
    "INPUT... STORE [--writers N] [--aggregate SIZE] [--timeout DURATION] [--json]",
    "Import tensors into a store, as one generation", .least_operands = 2, .most_operands = G_MAXUINT },
};

/* The flags that take a value, as typed. */
typedef struct {
  char *turns, *bandwidth, *aggregate, *timeout;
} Values;

static void
clear_values (Values *values)
{
  g_free (values->turns);
  g_free (values->bandwidth);
  g_free (values->aggregate);
  g_free (values->timeout);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Values, clear_values)

static GArray *
flags_of (const Command *command, StokerRank *rank, Values *values)
{
  const GOptionArg text = G_OPTION_ARG_FILENAME; /* which GLib does not convert */
  const GOptionEntry all[] = {
    { "writers", .arg = text, .arg_data = &values->turns, "how many ranks write at once; default: 8" },
    { "readers", .arg = text, .arg_data = &values->turns,
      "how many ranks read from the share at once; default: 8" },
    { "bandwidth", .arg = text, .arg_data = &values->bandwidth,
      "the most that all ranks together send in a second" },
    { "aggregate", .arg = text, .arg_data = &values->aggregate,
      "a smaller tensor is left to one rank; default: 1M" },
    { "follow", .arg_data = &rank->follow, "go on until SIGTERM or SIGUSR1, and then flush a last time" },
    { "marker", .arg = G_OPTION_ARG_FILENAME_ARRAY, .arg_data = &rank->markers,
      "a file name that lands last, in place of the usual ones" },
    { "shard", .arg_data = &rank->shard, "give each node its own part" },
    { "pin", .arg_data = &rank->pin, "keep the files until they are evicted by name" },
    { "timeout", .arg = text, .arg_data = &values->timeout,
      "give up on a silent rank or daemon; default: 60s" },
    { "json", .arg_data = &rank->as_json, "report as JSON" },
  };
  GArray *flags = g_array_new (TRUE, TRUE, sizeof (GOptionEntry));
  for (gsize i = 0; i < G_N_ELEMENTS (all); i++)
    if (strstr (command->synopsis, all[i].long_name))
      g_array_append_val (flags, all[i]);
  return flags;
}

static void
print_help (FILE *stream, const Command *only)
{
  for (const Command *command = commands; command < commands + G_N_ELEMENTS (commands); command++) {
    if (only && command != only)
      continue;
    fprintf (stream, "stoker-mpi %s %s\n  %s.\n", command->name, command->synopsis, command->summary);
    g_autoptr (GArray) flags = flags_of (command, &(StokerRank){ 0 }, &(Values){ 0 });
    for (const GOptionEntry *flag = (GOptionEntry *)flags->data; flag->long_name; flag++)
      fprintf (stream, "    --%-10s %s\n", flag->long_name, flag->description);
    fputc ('\n', stream);
  }
  fprintf (stream, "Start one rank for each mount, with mpirun or srun. Alone, it acts as one rank.\n");
}

static gboolean
parse_size (const char *flag, const char *text, guint64 *bytes, GError **error)
{
  StokerSize size = { 0 };
  if (!text)
    return TRUE;
  gboolean is_rate = g_str_equal (flag, "--bandwidth") && g_str_has_suffix (text, "/s");
  g_autofree char *amount = g_strndup (text, strlen (text) - (is_rate ? 2 : 0));
  if (!stoker_size_parse (amount, &size) || size.relative)
    return stoker_fail (error, STOKER_ERROR_USAGE, flag, "'%s' is not a size such as 512K or 1.5G", text);
  *bytes = size.bytes;
  return TRUE;
}

static gboolean
apply_values (StokerRank *rank, const Values *values, const char *turns_flag, GError **error)
{
  guint64 turns = STOKER_MPI_DEFAULT_WRITERS;
  if (values->turns && !g_ascii_string_to_unsigned (values->turns, 10, 1, G_MAXINT, &turns, NULL))
    return stoker_fail (error, STOKER_ERROR_USAGE, turns_flag, "'%s' is not a number from 1 up",
                        values->turns);
  rank->turns = turns;
  if (values->timeout
      && (!stoker_duration_parse (values->timeout, &rank->timeout) || rank->timeout < SHORTEST_TIMEOUT))
    return stoker_fail (error, STOKER_ERROR_USAGE, "--timeout", "'%s' is not a duration of 1s or more",
                        values->timeout);
  return parse_size ("--bandwidth", values->bandwidth, &rank->bandwidth, error)
         && parse_size ("--aggregate", values->aggregate, &rank->aggregate, error);
}

static const char *
turns_flag (const Command *command)
{
  return strstr (command->synopsis, "--readers") ? "--readers" : "--writers";
}

/* @words are what the rank's own flags have left. --bandwidth is an option of a mount too. */
static GStrv
words_to_pass_on (char **words, char **command, const Values *values)
{
  g_autoptr (GStrvBuilder) builder = g_strv_builder_new ();
  g_autofree char *bandwidth =
      values->bandwidth ? g_strconcat ("--bandwidth=", values->bandwidth, NULL) : NULL;
  if (bandwidth)
    g_strv_builder_add (builder, bandwidth);
  for (; *words; words++)
    g_strv_builder_add (builder, *words);
  for (; *command; command++)
    g_strv_builder_add (builder, *command);
  return g_strv_builder_end (builder);
}

/* @words start with the command's name. */
static gboolean
parse (StokerRank *rank, const Command *command, char **words, GError **error)
{
  g_auto (Values) values = { 0 };
  g_autoptr (GArray) flags = flags_of (command, rank, &values);
  GOptionEntry rest = { G_OPTION_REMAINING, .arg = G_OPTION_ARG_FILENAME_ARRAY, .arg_data = &rank->operands };
  GOptionEntry implied = { "follow", .arg_data = &rank->follow };
  g_array_append_vals (flags, command->prepare ? &implied : &rest, 1);
  g_autoptr (GOptionContext) context = g_option_context_new (NULL);
  g_option_context_set_help_enabled (context, FALSE);
  g_option_context_set_ignore_unknown_options (context, command->prepare != NULL);
  g_option_context_add_main_entries (context, (GOptionEntry *)flags->data, NULL);

  g_auto (GStrv) arguments = g_strdupv (words);
  /* GLib would drop the "--", so it is not shown what begins there. */
  guint own = 0;
  while (words[own] && !(command->prepare && g_str_equal (words[own], "--")))
    own++;
  for (char **word = arguments + own; *word; word++)
    g_clear_pointer (word, g_free);
  g_autoptr (GError) failure = NULL;
  if (!g_option_context_parse_strv (context, &arguments, &failure))
    return stoker_fail (error, STOKER_ERROR_USAGE, command->name, "%s; see `stoker-mpi %s --help`",
                        failure->message, command->name);
  if (command->prepare)
    rank->operands = words_to_pass_on (arguments + 1, words + own, &values);
  guint operands = rank->operands ? g_strv_length (rank->operands) : 0;
  if (operands < command->least_operands || operands > command->most_operands)
    return stoker_fail (error, STOKER_ERROR_USAGE, command->name, "takes %s", command->synopsis);
  return apply_values (rank, &values, turns_flag (command), error);
}

static char *
describe_options (const StokerRank *rank, const Command *command)
{
  return g_strdup_printf ("the command %s\n%s %u\n--bandwidth %" G_GUINT64_FORMAT
                          "\n--aggregate %" G_GUINT64_FORMAT
                          "\n--timeout %gs\n%s--follow\n%s--shard\n%s--pin",
                          command->name, turns_flag (command), rank->turns, rank->bandwidth, rank->aggregate,
                          (double)rank->timeout / STOKER_SECOND, rank->follow ? "" : "no ",
                          rank->shard ? "" : "no ", rank->pin ? "" : "no ");
}

static gboolean
prepare (StokerRank *rank, const Command *command, char **words, GError **error)
{
  if (!command)
    return stoker_fail (error, STOKER_ERROR_USAGE, *words, "unknown command; see `stoker-mpi --help`");
  return parse (rank, command, words, error) && (!command->prepare || command->prepare (rank, error));
}

/* @failure is one that this rank has met already. */
static gboolean
run (StokerRank *rank, const Command *command, const GError *failure, GError **error)
{
  g_autofree char *terms = command ? describe_options (rank, command) : NULL;
  if (!stoker_team_agree_on (&rank->team, failure, terms, error) || !command)
    return FALSE;
  stoker_heartbeat_start (rank);
  gboolean done = command->run (rank, error);
  stoker_heartbeat_stop (rank);
  return done;
}

static const Command *
find_command (const char *name)
{
  for (gsize i = 0; i < G_N_ELEMENTS (commands); i++)
    if (g_str_equal (name, commands[i].name))
      return &commands[i];
  return NULL;
}

static gboolean
has_flag (char **words, const char *flag)
{
  for (; *words && !g_str_equal (*words, "--"); words++)
    if (g_str_equal (*words, flag))
      return TRUE;
  return FALSE;
}

static gboolean
has_launcher (void)
{
  return g_getenv ("PMIX_RANK") || g_getenv ("PMI_RANK");
}

/* Few MPI libraries can find the other tasks then. A command of `stoker-mpi run` is meant to be alone. */
static gboolean
is_task_without_pmi (void)
{
  const char *tasks = g_getenv ("SLURM_STEP_NUM_TASKS");
  return tasks && !g_str_equal (tasks, "1") && !has_launcher () && !g_getenv ("STOKER_NODE_RANK");
}

/* Without a launcher, Open MPI would start a helper process, for which it wants ssh. Without that helper, all
 * of a user's commands would share one session directory, and remove it under each other. */
static void
prepare_to_be_alone (void)
{
  g_setenv ("OMPI_MCA_ess_singleton_isolated", "1", FALSE);
  if (!has_launcher ())
    g_setenv ("OMPI_MCA_orte_create_session_dirs", "0", FALSE);
  if (!has_launcher () && !is_task_without_pmi ())
    stoker_hide_slurm_from_mpi ();
}

static gboolean
has_entries (const char *path)
{
  g_autoptr (GDir) dir = g_dir_open (path, 0, NULL);
  return dir && g_dir_read_name (dir);
}

/* Open MPI would load the libraries of fabrics that the node lacks, of which PSM alone sleeps for 0.2 s, and
 * hwloc's plugins to find the nearest device. */
static void
skip_absent_fabrics (void)
{
  if (!has_entries ("/sys/class/net") || has_entries ("/sys/class/infiniband")
      || has_entries ("/sys/class/cxi") || g_getenv ("OMPI_MCA_pml"))
    return;
  g_setenv ("OMPI_MCA_mtl", "^psm,psm2,ofi", FALSE);
  g_setenv ("HWLOC_PLUGINS_PATH", "", FALSE);
}

/* Sets @failure, unless that is set already, if MPI has started but will not do for @command. */
static void
start_mpi (const Command *command, GError **failure)
{
  gboolean shares = command && command->shares, lacks_pmi = is_task_without_pmi ();
  if (lacks_pmi && !g_strcmp0 (g_getenv ("SLURM_PROCID"), "0"))
    fprintf (stderr,
             "stoker-mpi: warning: this step has no PMI server; if MPI fails, use `srun --mpi=pmix`\n");
  prepare_to_be_alone ();
  skip_absent_fabrics ();
  int granted = 0, size = 0;
  MPI_Init_thread (NULL, NULL, shares ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &granted);
  MPI_Comm_size (MPI_COMM_WORLD, &size);
  if (*failure || !shares)
    return;
  if (granted < MPI_THREAD_MULTIPLE)
    stoker_fail (failure, STOKER_ERROR_UNSUPPORTED, command->name,
                 "this MPI library lacks MPI_THREAD_MULTIPLE");
  else if (lacks_pmi && size == 1)
    stoker_fail (failure, STOKER_ERROR_USAGE, command->name, "MPI has not found the step's other tasks");
}

int
main (int argc, char **argv)
{
  if (argc < 2) {
    print_help (stderr, NULL);
    return STOKER_EXIT_USAGE;
  }
  const Command *command = find_command (argv[1]);
  if (has_flag (argv + 1, "--help") || has_flag (argv + 1, "-h") || g_str_equal (argv[1], "help")) {
    print_help (stdout, command);
    return 0;
  }
  if (g_str_equal (argv[1], "--version")) {
    printf ("stoker-mpi %s\n", STOKER_VERSION);
    return 0;
  }

  if (has_flag (argv + 1, "--follow") && !(command && command->prepare))
    stoker_flush_catch_signals ();
  StokerRank rank = { .aggregate = STOKER_MPI_DEFAULT_AGGREGATE, .timeout = DEFAULT_TIMEOUT };
  g_autoptr (GError) failure = NULL;
  prepare (&rank, command, argv + 1, &failure);
  start_mpi (command, &failure);
  stoker_team_init (&rank.team, MPI_COMM_WORLD);

  g_autoptr (GError) error = NULL;
  int status = 0;
  if (!run (&rank, command, failure, &error)) {
    status =
        g_error_matches (error, STOKER_ERROR, STOKER_ERROR_USAGE) ? STOKER_EXIT_USAGE : STOKER_EXIT_FAILURE;
    if (rank.team.rank == 0)
      fprintf (stderr, "stoker-mpi: %s\n", error->message);
  }
  if (fflush (stdout) != 0) {
    perror ("stoker-mpi: standard output");
    status = STOKER_EXIT_FAILURE;
  }
  g_strfreev (rank.operands);
  g_strfreev (rank.markers);
  alarm (stoker_div_up (MAX (rank.timeout, SHORTEST_TIMEOUT),
                        STOKER_SECOND)); /* MPI's end waits for every rank */
  g_clear_pointer (&rank.node, stoker_node_free);
  stoker_team_clear (&rank.team);
  MPI_Finalize ();
  return rank.status ? rank.status : status;
}
