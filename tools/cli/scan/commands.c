#include "tools/cli/cli.h"

const StokerCliCommand stoker_cli_scan_commands[] = {
  { 0 },
};
