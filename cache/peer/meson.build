cache_libraries += static_library(
  'stoker-peer',
  files('calls.c', 'members.c', 'ranges.c'),
  dependencies: cache_dependencies,
)
