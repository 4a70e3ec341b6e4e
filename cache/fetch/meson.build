cache_libraries += static_library(
  'stoker-fetch',
  files(
    'fetch.c',
    'files.c',
    'throttle.c',
    'validate.c',
    'written.c',
  ),
  dependencies: cache_dependencies,
)
