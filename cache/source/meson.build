cache_libraries += static_library(
  'stoker-source',
  files(
    'posix/change.c',
    'posix/data.c',
    'posix/habits.c',
    'posix/names.c',
    'posix/paths.c',
    'posix/posix.c',
    'posix/rights.c',
    'posix/root.c',
    'posix/stat.c',
    'source.c',
  ),
  dependencies: cache_dependencies,
)
