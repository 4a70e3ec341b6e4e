#include "tools/cli/store/store.h"

const StokerCliCommand stoker_cli_store_commands[] = {
  { "import", stoker_cli_import, "INPUT... STORE [--json]",
    "Commit .npy, .npz, safetensors or bigfile data to a tensor store", "" },
  { "export", stoker_cli_export, "STORE OUT --format FORMAT [--generation N] [--json]",
    "Write a store's tensors as ordinary files",
    "  --format FORMAT  safetensors or pt: OUT is a file, and its extension may stand for this option\n"
    "                   npy, bigfile or pyg: OUT is a directory\n"
    "  --generation N   default: the newest\n" },
  { "ls", stoker_cli_ls, "STORE [--generation N] [--json]", "List a store's tensors and generations",
    "  --generation N  default: the newest\n" },
  { "verify", stoker_cli_verify, "STORE [--generation N] [--json]", "Check a store against its checksums",
    "  --generation N  default: all\n" },
  { "compact", stoker_cli_compact, "STORE [--keep N] [--grace DURATION] [--json]",
    "Fold a store's deltas, and delete what it no longer needs",
    "  --keep N          drop all but the newest N generations; default: keep all\n"
    "  --grace DURATION  how long the files of dropped generations stay for their readers; default: 1h\n" },
  { 0 },
};
