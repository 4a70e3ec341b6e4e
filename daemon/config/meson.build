daemon_libraries += static_library(
  'stoker-config',
  files(
    'config.c',
    'options.c',
    'setup.c',
    'source-wait.c',
    'stable.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
