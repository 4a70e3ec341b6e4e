daemon_libraries += static_library(
  'stoker-supervisor',
  files(
    'guardian.c',
    'start.c',
    'supervisor.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
