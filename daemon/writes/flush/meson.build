daemon_libraries += static_library(
  'stoker-flush',
  files(
    'conflicts.c',
    'edits.c',
    'filesystem.c',
    'flusher.c',
    'land-edits.c',
    'land-names.c',
    'land-put.c',
    'land.c',
    'landing.c',
    'upload.c',
  ),
  dependencies: daemon_dependencies,
)
