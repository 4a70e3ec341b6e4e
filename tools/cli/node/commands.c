#include "tools/cli/cli.h"

const StokerCliCommand stoker_cli_node_commands[] = {
  { 0 },
};
