#include "tools/cli/node/node.h"

const StokerCliCommand stoker_cli_node_commands[] = {
  { "top", stoker_cli_top, "[MOUNTPOINT] [--interval DURATION] [--once] [--json]",
    "Watch mounts at work; q ends it",
    "  --interval DURATION  between two frames (default: 1s)\n"
    "  --once               print one frame, as is done in a pipe\n"
    "  --json               print what a frame is made from, as `stoker status --json` does\n" },
  { "reload", stoker_cli_reload, "MOUNTPOINT | --config FILE",
    "Apply a changed config file, or an upgrade, to a running mount",
    "  --config FILE  take the mountpoint from there\n" },
  { "doctor", stoker_cli_doctor, "[SOURCE [--write]] [--cache-dir DIR] [--json]",
    "Check this machine and a share, and say what to fix",
    "  --write          make and remove one file in SOURCE, to measure its clock\n"
    "  --cache-dir DIR  check this disk, in place of the default one\n" },
  { "mount-helper", stoker_cli_mount_helper, NULL, NULL, NULL },
  { 0 },
};
