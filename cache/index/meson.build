cache_libraries += static_library(
  'stoker-index',
  files(
    'gather.c',
    'grants.c',
    'index-listings.c',
    'index-sets.c',
    'index.c',
    'resolver.c',
    'walk-ahead.c',
    'walk.c',
  ),
  dependencies: cache_dependencies,
)
