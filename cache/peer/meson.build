cache_libraries += static_library(
  'stoker-peer',
  files('calls.c', 'members.c'),
  dependencies: cache_dependencies,
)
