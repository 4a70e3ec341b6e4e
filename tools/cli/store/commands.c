#include "tools/cli/cli.h"

const StokerCliCommand stoker_cli_store_commands[] = {
  { 0 },
};
