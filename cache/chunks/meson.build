cache_libraries += static_library(
  'stoker-chunks',
  files(
    'cache-dir.c',
    'catalog.c',
    'chunks.c',
    'disk-writer.c',
    'eviction.c',
    'extents.c',
    'records.c',
    'segments.c',
  ),
  dependencies: cache_dependencies,
)
