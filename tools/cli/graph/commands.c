#include "tools/cli/cli.h"

const StokerCliCommand stoker_cli_graph_commands[] = {
  { 0 },
};
