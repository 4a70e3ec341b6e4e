cache_libraries += static_library(
  'stoker-prefetch',
  files(
    'fill.c',
    'follow.c',
    'load.c',
    'plans.c',
    'prefetch.c',
    'task.c',
    'warm.c',
    'whole.c',
  ),
  dependencies: cache_dependencies,
)
