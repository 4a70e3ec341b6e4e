daemon_libraries += static_library(
  'stoker-reads',
  files(
    'backing.c',
    'changed.c',
    'check-costs.c',
    'environments.c',
    'openers.c',
    'processes.c',
    'reads.c',
    'recheck.c',
    'refresh.c',
    'source-lookup.c',
    'source-open.c',
    'source-read.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
