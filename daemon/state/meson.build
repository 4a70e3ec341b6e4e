daemon_libraries += static_library(
  'stoker-state',
  files(
    'creds-table.c',
    'fdstore.c',
    'handles.c',
    'name-arena.c',
    'node-versions.c',
    'nodes.c',
    'open-file.c',
    'region.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
