#pragma once

#include "tools/cli/cli.h"

int stoker_cli_reload (char **words);
int stoker_cli_top (char **words);
int stoker_cli_doctor (char **words);
int stoker_cli_mount_helper (char **words);
