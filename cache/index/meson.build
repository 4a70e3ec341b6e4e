cache_libraries += static_library(
  'stoker-index',
  files(
    'dirs.c',
    'entries.c',
    'environments.c',
    'gather.c',
    'grants.c',
    'index.c',
    'jobs.c',
    'listings.c',
    'resolver.c',
    'runs.c',
    'sets.c',
    'walk-ahead.c',
    'walk.c',
  ),
  dependencies: cache_dependencies,
)
