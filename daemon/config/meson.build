daemon_libraries += static_library(
  'stoker-config',
  files(
    'config.c',
    'options.c',
    'setup.c',
    'source-wait.c',
    'stable.c',
  ),
  dependencies: daemon_dependencies,
)
