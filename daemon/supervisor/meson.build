daemon_libraries += static_library(
  'stoker-supervisor',
  files(
    'guardian.c',
    'start.c',
    'supervisor.c',
  ),
  dependencies: daemon_dependencies,
)
