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
    'source-link.c',
    'source-lookup.c',
    'source-open.c',
    'source-read.c',
  ),
  dependencies: daemon_dependencies,
)
