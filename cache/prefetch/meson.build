cache_libraries += static_library(
  'stoker-prefetch',
  files(
    'engine.c',
    'fill.c',
    'following.c',
    'jobs.c',
    'listed.c',
    'load.c',
    'plans.c',
    'prefetch.c',
    'readahead.c',
    'reads.c',
    'shards.c',
    'warm.c',
    'whole.c',
  ),
  dependencies: cache_dependencies,
)
