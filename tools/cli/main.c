#include "tools/cli/cli.h"
#include "tools/client/node-run.h"

#include <fcntl.h>

static const StokerCliCommand mount_commands[] = {
  { "mount", stoker_cli_mount, "SOURCE MOUNTPOINT [OPTIONS]",
    "Serve SOURCE, a directory or s3://BUCKET[/PREFIX], at MOUNTPOINT", NULL },
  { "run", stoker_cli_run, "SOURCE [MOUNTPOINT | --in-place] [OPTIONS] -- COMMAND...",
    "Mount for the length of COMMAND, at $STOKER_MOUNT", NULL },
  { "unmount", stoker_cli_unmount, "MOUNTPOINT [--lazy]", "Send what is unflushed, and end a mount",
    "  --lazy       end it even while it is in use\n" },
  { "sync", stoker_cli_sync,
    "MOUNTPOINT [--set-aside PATH] [--timeout DURATION] [--alone] [--force] [--json]",
    "Wait until all that was written is on the share",
    "  --set-aside PATH    give up on its changes, and keep their data in the cache directory;\n"
    "                      removals and markers that wait behind it are skipped, unless --force\n"
    "  --timeout DURATION  give up after so long without progress\n"
    "  --alone             with --writes collective, send this node's plain files without a round\n"
    "  --force             send the rest too, even if the journal cannot be written\n" },
  { "status", stoker_cli_status, "[MOUNTPOINT] [--json | --prometheus]",
    "Show whether jobs are waiting for storage", "" },
  { "inspect", stoker_cli_inspect, "PATH [--json]", "Show a path's class, pattern and cached share", "" },
  { "warm", stoker_cli_warm, "PATH... [--from LIST] [--pin] [--partial] [--json]",
    "Fetch files into the cache",
    "  --from LIST  also take paths from LIST, or from standard input for -\n"
    "  --pin        keep them until they are evicted by name\n"
    "  --partial    if they do not all fit, fetch as many as do\n" },
  { "evict", stoker_cli_evict, "PATH... [--from LIST] [--json]", "Drop files from the cache, pinned or not",
    "" },
  { "refresh", stoker_cli_refresh, "PATH... [--from LIST] [--json]", "Check paths against the source now",
    "" },
  { "plan", stoker_cli_plan, "MOUNTPOINT [LIST] [--json]", "Announce the order in which files will be read",
    "" },
  { "cache", stoker_cli_cache, "[DIR...] [--clear SOURCE] [--json]",
    "Show what cache directories hold for each source",
    "  --clear SOURCE  drop its cached data, pinned or not; unflushed writes stay\n" },
  { STOKER_RUN_NODE, stoker_cli_run_node, NULL, NULL, NULL },
  { "serve", stoker_cli_serve, NULL, NULL, NULL },
  { 0 },
};

static const StokerCliCommand *const tables[] = { mount_commands, stoker_cli_node_commands,
                                                  stoker_cli_store_commands, stoker_cli_graph_commands,
                                                  stoker_cli_scan_commands };

static void
print_overview (FILE *stream)
{
  fprintf (stream, "Stoker serves a dataset on slow shared storage from this node's memory and "
                   "disk.\n\nUsage: stoker COMMAND ...\n\n");
  for (gsize i = 0; i < G_N_ELEMENTS (tables); i++)
    for (const StokerCliCommand *command = tables[i]; command->name; command++)
      if (command->summary)
        fprintf (stream, "  %-9s %s\n", command->name, command->summary);
  fprintf (stream, "\n`stoker COMMAND --help` tells more. Options of mount and run:\n");
  stoker_options_print_help (stream);
}

static void
print_command_help (const StokerCliCommand *command)
{
  printf ("Usage: stoker %s %s\n\n%s.\n", command->name, command->synopsis, command->summary);
  if (!command->flags || *command->flags)
    printf ("\n%s", command->flags ? command->flags : "");
  if (!command->flags)
    stoker_options_print_help (stdout);
}

static gboolean
is_help (const char *word)
{
  return g_str_equal (word, "--help") || g_str_equal (word, "-h");
}

static gboolean
asks_for_help (char **words)
{
  while (*words && !g_str_equal (*words, "--") && !is_help (*words))
    words++;
  return *words && is_help (*words);
}

static int
dispatch (char **words)
{
  const char *name = g_str_equal (*words, "umount") ? "unmount" : *words;
  const StokerCliCommand *nearest = mount_commands;
  for (gsize i = 0; i < G_N_ELEMENTS (tables); i++)
    for (const StokerCliCommand *command = tables[i]; command->name; command++)
      if ((command->summary || g_str_equal (name, command->name))
          && stoker_text_distance (name, command->name) < stoker_text_distance (name, nearest->name))
        nearest = command;

  if (g_str_equal (name, "--version")) {
    printf ("stoker %s\n", STOKER_VERSION);
  } else if (is_help (name) || g_str_equal (name, "help")) {
    print_overview (stdout);
  } else if (!g_str_equal (name, nearest->name)) {
    g_autoptr (GError) error = NULL;
    stoker_fail (&error, STOKER_ERROR_USAGE, name, "unknown command; the nearest is '%s'", nearest->name);
    return stoker_cli_report (error);
  } else if (nearest->summary && asks_for_help (words + 1)) {
    print_command_help (nearest);
  } else {
    return nearest->run (words + 1);
  }
  return 0;
}

int
main (int argc, char **argv)
{
  /* With a standard stream closed, a file opened later would take its place. */
  int fd = -1;
  while ((fd = open ("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
    continue;
  stoker_close (&fd);

  if (argc < 2) {
    print_overview (stderr);
    return STOKER_EXIT_USAGE;
  }
  gboolean asks_about_one = argc > 2 && g_str_equal (argv[1], "help");
  int status = dispatch (asks_about_one ? (char *[]){ argv[2], "--help", NULL } : argv + 1);
  if (fflush (stdout) == 0)
    return status;
  perror ("stoker: standard output");
  return STOKER_EXIT_FAILURE;
}
