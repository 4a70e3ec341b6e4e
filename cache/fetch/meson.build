cache_libraries += static_library(
  'stoker-fetch',
  files(
    'fetch-ahead.c',
    'fetch-peers.c',
    'fetch.c',
    'fetches.c',
    'files.c',
    'serve-peers.c',
    'spare-window.c',
    'throttle.c',
    'validate.c',
  ),
  dependencies: cache_dependencies,
)
