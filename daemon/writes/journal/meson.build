daemon_libraries += static_library(
  'stoker-journal',
  files(
    'digest.c',
    'frames.c',
    'journal.c',
    'record.c',
    'spans.c',
    'step.c',
    'versions.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
