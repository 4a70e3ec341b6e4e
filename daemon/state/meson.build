state_library = static_library(
  'stoker-state',
  files(
    'creds-table.c',
    'fdstore.c',
    'handles.c',
    'name-arena.c',
    'node-slots.c',
    'node-versions.c',
    'nodes.c',
    'open-file.c',
    'region.c',
  ),
  dependencies: daemon_dependencies,
)
daemon_libraries += state_library
