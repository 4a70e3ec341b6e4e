cache_libraries += static_library(
  'stoker-source',
  files(
    'source-change.c',
    'source-data.c',
    'source-habits.c',
    'source-names.c',
    'source-rights.c',
    'source-root.c',
    'source.c',
  ),
  dependencies: cache_dependencies,
)
